// A strict stand-in for libcuda.so.1, to test a loader where there is no GPU.
//
// It is compiled against NVIDIA's cuda.h, so its exported names, signatures and constants are the header's. Where the
// manual leaves a choice, it takes the one that is hardest on the caller: work runs as late as it may, and in no order
// that was not asked for. It cannot compile or run PTX; a test does that through the hooks in `stand_in`.
#include "state.h"

#include "devices.h"
#include "streams.h"

#include "graphs.h"
#include "memory.h"
#include "modules.h"

#include "launch.h"
#include "tensor_map.h"
