// What a test may set and read, the objects behind the handles, and the checks that every call starts with.
#include <cuda.h>
#include <cuda_occupancy.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

enum { MAX_GPUS = 4, MAX_PARAMS = 64 };

struct KernelInfo {
    int registers, static_shared, local_bytes, max_threads, block[3], cluster[3], params, sizes[MAX_PARAMS];
    char name[256];
};

struct Grid {
    unsigned grid[3], block[3], cluster[3], shared, dependent;
};

extern "C" {
struct {
    int gpus = 1, sm[MAX_GPUS] = {120, 120, 120, 120}, version = CUDA_VERSION;
    int idle = 0;  // Calls are checked, but no work runs.
    int sticky = 0;
    int calls = 0, failing_call = 0, failure = CUDA_ERROR_UNKNOWN;  // The call of that number fails, and does nothing.
    int live = 0;                                                   // Handles and allocations.
    size_t free_bytes = size_t(1) << 30;
    const char *failed = nullptr;
    CUresult (*compile)(const void *image, int sm, uint64_t module, char *log, size_t log_size) = nullptr;
    int (*describe)(uint64_t module, int index, KernelInfo *) = nullptr;
    CUresult (*run)(uint64_t module, int index, const Grid *, const char *arguments) = nullptr;
    void (*map)(CUdeviceptr, void *bytes, size_t size) = nullptr;  // With no bytes, the address is freed.
    void (*encode)(void *map, int type, unsigned rank, void *address, const cuuint64_t *dims, const cuuint64_t *strides,
                   const cuuint32_t *box, const cuuint32_t *steps, int swizzle, int fill) = nullptr;
} stand_in;
}

struct CUctx_st {
    int retained;
};

static CUctx_st contexts[MAX_GPUS];
static thread_local std::vector<CUcontext> stack;
static std::recursive_mutex big_lock;
static pid_t initialised_in;

static CUcontext current() { return stack.empty() ? nullptr : stack.back(); }
static int gpu_of(CUcontext context) { return int(context - contexts); }
static int current_sm() { return stand_in.sm[gpu_of(current())]; }

struct Object {
    CUcontext context = current();
    virtual ~Object() = default;
};

// Handles need more than 32 bits and are never reused, so a cut or stale one finds nothing.
static auto &objects = *new std::map<uintptr_t, std::shared_ptr<Object>>;
static uintptr_t last_handle = uintptr_t(1) << 33;

template <class T> static std::shared_ptr<T> find(const void *handle) {
    auto found = objects.find(uintptr_t(handle));
    return found == objects.end() ? nullptr : std::dynamic_pointer_cast<T>(found->second);
}

template <class T, class Handle> static std::shared_ptr<T> create(Handle *handle) {
    auto object = std::make_shared<T>();
    objects[last_handle += 16] = object;
    *handle = Handle(last_handle);
    stand_in.live++;
    return object;
}

static CUresult destroy(const void *handle) {
    objects.erase(uintptr_t(handle));
    stand_in.live--;
    return CUDA_SUCCESS;
}

static bool fails(const char *call) {
    if (__atomic_add_fetch(&stand_in.calls, 1, __ATOMIC_RELAXED) != stand_in.failing_call) return false;
    stand_in.failed = call;
    return true;
}

#define REQUIRE(condition, status) \
    if (!(condition)) return CUDA_ERROR_##status
#define TRY(call) \
    if (CUresult status = (call)) return status
#define SINCE(release) REQUIRE(stand_in.version >= (release), NOT_SUPPORTED)
#define COUNTED() \
    if (fails(__func__)) return CUresult(stand_in.failure)
#define INITIALISED()                \
    COUNTED();                       \
    std::lock_guard guard(big_lock); \
    REQUIRE(initialised_in && (stand_in.idle || initialised_in == getpid()), NOT_INITIALIZED)
#define ON_DEVICE(device) \
    INITIALISED();        \
    REQUIRE((device) >= 0 && (device) < stand_in.gpus, INVALID_DEVICE)
#define IN_CONTEXT()                                            \
    INITIALISED();                                              \
    REQUIRE(current() && current()->retained, INVALID_CONTEXT); \
    TRY(CUresult(stand_in.sticky))
#define FIND(Type, name, handle)    \
    auto name = find<Type>(handle); \
    REQUIRE(name && name->context == current(), INVALID_HANDLE)
