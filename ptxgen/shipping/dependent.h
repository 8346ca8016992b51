#ifndef PTXGEN_DEPENDENT_1
#define PTXGEN_DEPENDENT_1

#include <string.h>

// As ptxgen_start, but the kernel may start before the one ahead of it in the stream has ended.
static inline CUresult ptxgen_start_dependent(
    const ptxgen_loaded *loaded, CUstream stream, const unsigned grid[3], const unsigned block[3], void **arguments) {
    CUlaunchAttribute attribute;
    CUlaunchConfig config;
    if (!grid[0] || !grid[1] || !grid[2]) return CUDA_SUCCESS;
    memset(&attribute, 0, sizeof attribute);
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
    memset(&config, 0, sizeof config);
    config.gridDimX = grid[0], config.gridDimY = grid[1], config.gridDimZ = grid[2];
    config.blockDimX = block[0], config.blockDimY = block[1], config.blockDimZ = block[2];
    config.sharedMemBytes = loaded->variant->dynamic_shared;
    config.hStream = stream;
    config.attrs = &attribute;
    config.numAttrs = 1;
    return cuLaunchKernelEx(&config, loaded->function, arguments, NULL);
}

#endif
