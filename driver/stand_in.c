/* A stand-in for libcuda.so.1, to test a loader where there is no GPU.
 *
 * It is compiled against NVIDIA's cuda.h, so its exported names, signatures and constants are the header's. It keeps
 * the documented rules on initialisation, contexts, handles and limits. It cannot compile or run PTX: a test does that
 * through the two hooks in `stand_in`.
 */
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ALLOCATIONS = 256, STACK_DEPTH = 8, DEFAULT_SHARED = 48 << 10 };

struct CUctx_st {
    int retained;
};

struct CUfunc_st {
    CUmodule module;
    char name[256];
    int max_dynamic_shared;
};

struct CUmod_st {
    char *ptx;
    struct CUfunc_st function;
};

/* What a test may set and read. */
struct {
    int gpus, sm, version, shared_limit;
    int sticky;
    int live_allocations, live_modules;
    CUresult (*compile)(const char *ptx, char *log, size_t log_size);
    CUresult (*run)(const char *ptx, const char *entry, const unsigned *dims, unsigned shared, void **params);
} stand_in = {.gpus = 1, .sm = 120, .version = CUDA_VERSION, .shared_limit = 99 << 10};

static int initialised;
static struct CUctx_st primary;
static _Thread_local CUcontext stack[STACK_DEPTH];
static _Thread_local int depth;
static struct {
    char *bytes;
    size_t size;
} allocations[MAX_ALLOCATIONS];

#define REQUIRE(condition, status) \
    if (!(condition)) return status
#define REQUIRE_DEVICE(device)                        \
    REQUIRE(initialised, CUDA_ERROR_NOT_INITIALIZED); \
    REQUIRE((device) >= 0 && (device) < stand_in.gpus, CUDA_ERROR_INVALID_DEVICE)
#define REQUIRE_CONTEXT()                           \
    REQUIRE(depth > 0, CUDA_ERROR_INVALID_CONTEXT); \
    REQUIRE(!stand_in.sticky, (CUresult)stand_in.sticky)
#define REQUIRE_STREAM(stream) \
    REQUIRE_CONTEXT();         \
    REQUIRE((stream) == NULL || (stream) == CU_STREAM_LEGACY, CUDA_ERROR_INVALID_HANDLE)

/* Device addresses need more than 32 bits and are no host addresses, so a loader that confuses them fails. */
static CUdeviceptr address_of(size_t slot) { return (CUdeviceptr)(slot + 1) << 48; }

/* The host bytes behind a device address, and how many follow; NULL if it points into no allocation. */
char *stand_in_resolve(CUdeviceptr address, size_t *left) {
    size_t slot = (address >> 48) - 1, offset = address - address_of(slot);
    if (slot >= MAX_ALLOCATIONS || !allocations[slot].bytes || offset >= allocations[slot].size) return NULL;
    *left = allocations[slot].size - offset;
    return allocations[slot].bytes + offset;
}

static char *span(CUdeviceptr address, size_t size) {
    size_t left;
    char *bytes = stand_in_resolve(address, &left);
    return bytes && size <= left ? bytes : NULL;
}

CUresult cuInit(unsigned flags) {
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(stand_in.gpus > 0, CUDA_ERROR_NO_DEVICE);
    initialised = 1;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = stand_in.version;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char **name) {
#define NAME(code)     \
    case code:         \
        *name = #code; \
        return CUDA_SUCCESS
    switch (status) {
        NAME(CUDA_ERROR_INVALID_VALUE);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_NO_DEVICE);
        NAME(CUDA_ERROR_INVALID_CONTEXT);
        NAME(CUDA_ERROR_INVALID_PTX);
        NAME(CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
        NAME(CUDA_ERROR_NOT_FOUND);
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    default:
        *name = NULL;
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuGetErrorString(CUresult status, const char **text) { return cuGetErrorName(status, text); }

CUresult cuDeviceGetCount(int *count) {
    REQUIRE(initialised, CUDA_ERROR_NOT_INITIALIZED);
    *count = stand_in.gpus;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    REQUIRE_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    REQUIRE_DEVICE(device);
    snprintf(name, (size_t)length, "Stand-in GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    REQUIRE_DEVICE(device);
    int major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    REQUIRE(major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, CUDA_ERROR_INVALID_VALUE);
    *value = major ? stand_in.sm / 10 : stand_in.sm % 10;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    REQUIRE_DEVICE(device);
    primary.retained++;
    *context = &primary;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    REQUIRE(initialised, CUDA_ERROR_NOT_INITIALIZED);
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE(context == &primary && primary.retained && depth < STACK_DEPTH, CUDA_ERROR_INVALID_CONTEXT);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    REQUIRE(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    depth--;
    if (context) *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    REQUIRE_CONTEXT();
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    REQUIRE_STREAM(stream);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    REQUIRE_CONTEXT();
    REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE);
    size_t slot = 0;
    while (slot < MAX_ALLOCATIONS && allocations[slot].bytes) slot++;
    REQUIRE(slot < MAX_ALLOCATIONS && size <= 1u << 30, CUDA_ERROR_OUT_OF_MEMORY);
    allocations[slot].bytes = memset(malloc(size), 0xA5, size);
    allocations[slot].size = size;
    stand_in.live_allocations++;
    *address = address_of(slot);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    REQUIRE_CONTEXT();
    size_t slot = (address >> 48) - 1;
    REQUIRE(span(address, 1) && address == address_of(slot), CUDA_ERROR_INVALID_VALUE);
    free(allocations[slot].bytes);
    allocations[slot].bytes = NULL;
    stand_in.live_allocations--;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr destination, const void *source, size_t size, CUstream stream) {
    REQUIRE_STREAM(stream);
    REQUIRE(span(destination, size), CUDA_ERROR_INVALID_VALUE);
    memcpy(span(destination, size), source, size);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *destination, CUdeviceptr source, size_t size, CUstream stream) {
    REQUIRE_STREAM(stream);
    REQUIRE(span(source, size), CUDA_ERROR_INVALID_VALUE);
    memcpy(destination, span(source, size), size);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr destination, unsigned char byte, size_t size, CUstream stream) {
    REQUIRE_STREAM(stream);
    REQUIRE(span(destination, size), CUDA_ERROR_INVALID_VALUE);
    memset(span(destination, size), byte, size);
    return CUDA_SUCCESS;
}

/* Copy a log into the buffer that the options name, and put its length in the slot that held the buffer's size. */
static void write_log(const char *log, CUjit_option buffer_key, CUjit_option size_key, unsigned count,
                      const CUjit_option *keys, void **values) {
    char *buffer = NULL;
    for (unsigned i = 0; i < count; i++)
        if (keys[i] == buffer_key) buffer = values[i];
    for (unsigned i = 0; i < count; i++)
        if (keys[i] == size_key && buffer) {
            snprintf(buffer, (unsigned)(uintptr_t)values[i], "%s", log);
            values[i] = (void *)strlen(buffer);
        }
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *keys, void **values) {
    REQUIRE_CONTEXT();
    char log[4096] = "";
    CUresult status = stand_in.compile ? stand_in.compile(image, log, sizeof log) : CUDA_SUCCESS;
    if (status) {
        write_log(log, CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, count, keys, values);
        return status;
    }
    write_log(log, CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, count, keys, values);
    *module = calloc(1, sizeof **module);
    (*module)->ptx = strdup(image);
    stand_in.live_modules++;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    REQUIRE_CONTEXT();
    free(module->ptx);
    free(module);
    stand_in.live_modules--;
    return CUDA_SUCCESS;
}

/* A module has room for one function. */
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    REQUIRE_CONTEXT();
    char declaration[sizeof module->function.name + 8];
    snprintf(declaration, sizeof declaration, ".entry %s(", name);
    REQUIRE(strstr(module->ptx, declaration), CUDA_ERROR_NOT_FOUND);
    module->function = (struct CUfunc_st){.module = module, .max_dynamic_shared = DEFAULT_SHARED};
    snprintf(module->function.name, sizeof module->function.name, "%s", name);
    *function = &module->function;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE_CONTEXT();
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(value >= 0 && value <= stand_in.shared_limit, CUDA_ERROR_INVALID_VALUE);
    function->max_dynamic_shared = value;
    return CUDA_SUCCESS;
}

/* As on a GPU, a kernel's fault is not the launch's result: every later call returns it. */
CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **params, void **extra) {
    REQUIRE_STREAM(stream);
    REQUIRE(gx && gy && gz && bx && by && bz && bx * by * bz <= 1024 && !extra, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(shared <= (unsigned)function->max_dynamic_shared, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(stand_in.run, CUDA_ERROR_NOT_SUPPORTED);
    const unsigned dims[] = {gx, gy, gz, bx, by, bz};
    stand_in.sticky = stand_in.run(function->module->ptx, function->name, dims, shared, params);
    return CUDA_SUCCESS;
}
