#ifndef PTXGEN_SUPPORT_1
#define PTXGEN_SUPPORT_1

#include <cuda.h>
#include <limits.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int number;
    const char *target;
    int oldest_sm, newest_sm, oldest_driver;
    unsigned block[3], dynamic_shared;
    const char *entry, *ptx;
} ptxgen_variant;

typedef struct {
    CUmodule module;
    CUfunction function;
    const ptxgen_variant *variant;
} ptxgen_loaded;

static inline CUresult ptxgen_release(ptxgen_loaded *loaded) {
    CUresult status = loaded->module ? cuModuleUnload(loaded->module) : CUDA_SUCCESS;
    loaded->module = NULL;
    loaded->function = NULL;
    loaded->variant = NULL;
    return status;
}

// Loads, into the current context, the first variant that both its GPU and the driver take.
static inline CUresult ptxgen_load_best(ptxgen_loaded *loaded, const ptxgen_variant *variants, int count) {
    CUdevice device = 0;
    CUmodule module = NULL;
    CUresult status, refusal = CUDA_ERROR_NO_BINARY_FOR_GPU;
    const ptxgen_variant *best = NULL;
    int major = 0, minor = 0, driver = 0, i;
    loaded->module = NULL;
    ptxgen_release(loaded);
    status = cuCtxGetDevice(&device);
    if (!status) status = cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    if (!status) status = cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    if (!status) status = cuDriverGetVersion(&driver);
    if (status) return status;
    for (i = 0; i < count && !best; i++) {
        if (10 * major + minor < variants[i].oldest_sm || 10 * major + minor > variants[i].newest_sm) continue;
        if (driver >= variants[i].oldest_driver) best = &variants[i];
        refusal = CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    }
    status = best ? cuModuleLoadDataEx(&module, best->ptx, 0, NULL, NULL) : refusal;
    if (status) return status;
    loaded->module = module;
    loaded->variant = best;
    status = cuModuleGetFunction(&loaded->function, module, best->entry);
    if (!status && best->dynamic_shared) {
        int bytes = (int)best->dynamic_shared;
        status = cuFuncSetAttribute(loaded->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
    }
    if (status) ptxgen_release(loaded);
    return status;
}

// An empty grid does nothing.
static inline CUresult ptxgen_start(
    const ptxgen_loaded *loaded, CUstream stream, const unsigned grid[3], const unsigned block[3], void **arguments) {
    if (!grid[0] || !grid[1] || !grid[2]) return CUDA_SUCCESS;
    return cuLaunchKernel(loaded->function, grid[0], grid[1], grid[2], block[0], block[1], block[2],
                          loaded->variant->dynamic_shared, stream, arguments, NULL);
}

// The steps of a grid's formula. One that divides by zero or leaves the range of uint64_t clears *ok.
static inline uint64_t ptxgen_if(int *ok, int sound, uint64_t value) {
    if (!sound) *ok = 0;
    return value;
}
static inline uint64_t ptxgen_natural(int *ok, int64_t a) { return ptxgen_if(ok, a >= 0, (uint64_t)a); }
static inline unsigned ptxgen_size(int *ok, uint64_t a) { return (unsigned)ptxgen_if(ok, a <= INT_MAX, a); }
static inline uint64_t ptxgen_add(int *ok, uint64_t a, uint64_t b) { return ptxgen_if(ok, a + b >= a, a + b); }
static inline uint64_t ptxgen_sub(int *ok, uint64_t a, uint64_t b) { return ptxgen_if(ok, a >= b, a - b); }
static inline uint64_t ptxgen_min(int *ok, uint64_t a, uint64_t b) { return ptxgen_if(ok, 1, a < b ? a : b); }
static inline uint64_t ptxgen_max(int *ok, uint64_t a, uint64_t b) { return ptxgen_if(ok, 1, a > b ? a : b); }
static inline uint64_t ptxgen_div(int *ok, uint64_t a, uint64_t b) { return ptxgen_if(ok, b != 0, b ? a / b : 0); }
static inline uint64_t ptxgen_mul(int *ok, uint64_t a, uint64_t b) {
    return ptxgen_if(ok, !a || b <= UINT64_MAX / a, a * b);
}
static inline uint64_t ptxgen_cdiv(int *ok, uint64_t a, uint64_t b) { return ptxgen_div(ok, a, b) + (b && a % b); }

#endif
