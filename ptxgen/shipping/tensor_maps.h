#ifndef PTXGEN_TENSOR_MAPS_1
#define PTXGEN_TENSOR_MAPS_1

#include <string.h>

// How a kernel describes a tensor map. Axes go outermost first, as in C.
typedef struct {
    unsigned rank, bits, alignment, box[5], steps[5];
    int element, swizzle, fill, l2_promotion;
} ptxgen_description;

// `shape` counts elements. `strides` are the bytes of all axes but the last, or NULL for a dense array.
static inline CUresult ptxgen_encode(
    CUtensorMap *map, const ptxgen_description *how, CUdeviceptr address, const uint64_t *shape,
    const uint64_t *strides) {
    cuuint64_t sizes[5] = {0}, pitches[5] = {0}, word;
    cuuint32_t box[5] = {0}, steps[5] = {0};
    uint64_t dense = shape[how->rank - 1] * how->bits / 8;
    double extent = (double)dense;  // It may pass 2^64.
    int strided = 0, major = 0;
    unsigned i;
    CUdevice device = 0;
    CUresult status;
    // The driver wants the map aligned, which cuda.h does not see to in C99.
    char room[2 * sizeof *map], *aligned = room + (0 - (uintptr_t)room) % sizeof *map;
    for (i = 0; i < how->rank; i++) {
        unsigned axis = how->rank - 1 - i;
        if (!shape[axis] || shape[axis] > (uint64_t)1 << 31) return CUDA_ERROR_INVALID_VALUE;
        sizes[i] = shape[axis];
        box[i] = how->box[axis];
        steps[i] = how->steps[axis];
        if (!i) continue;
        pitches[i - 1] = strides ? strides[axis] : dense;
        // The stride of an axis of one element is never taken, but the driver checks it all the same.
        if (sizes[i] == 1) pitches[i - 1] = (dense + how->alignment - 1) / how->alignment * how->alignment;
        else if (pitches[i - 1] != dense) strided = 1;
        extent += (double)(sizes[i] - 1) * (double)pitches[i - 1];
        dense *= sizes[i];
    }
    status = cuTensorMapEncodeTiled(
        (CUtensorMap *)(void *)aligned, (CUtensorMapDataType)how->element, how->rank, (void *)(uintptr_t)address,
        sizes, pitches, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, (CUtensorMapSwizzle)how->swizzle,
        (CUtensorMapL2promotion)how->l2_promotion, (CUtensorMapFloatOOBfill)how->fill);
    if (!status) memcpy(map, aligned, sizeof *map);
    if (status || !strided || extent >= 128 * 1024) return status;

    // On Blackwell the driver can set bit 85 for a small tensor that is not dense, and copies then fault now and then.
    // NVIDIA's release notes for driver 595.71.05 say to clear it.
    status = cuCtxGetDevice(&device);
    if (!status) status = cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    if (status || major < 10 || major > 12) return status;
    memcpy(&word, (char *)map + 8, 8);
    word &= ~((cuuint64_t)1 << 21);
    memcpy((char *)map + 8, &word, 8);
    return CUDA_SUCCESS;
}

#endif
