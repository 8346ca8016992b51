// Launches a generated kernel with the CUDA driver alone. In this folder:
//
//     ptxgen gen kernels.toml -o build
//     cc main.c -Ibuild -I/usr/local/cuda/include -lcuda -o build/example
#include <stdio.h>

#include "scale_to_e4m3.h"

#define CHECK(call)                                            \
    do {                                                       \
        CUresult status = (call);                              \
        if (status != CUDA_SUCCESS) {                          \
            fprintf(stderr, "%s: error %d\n", #call, status);  \
            return 1;                                          \
        }                                                      \
    } while (0)

int main(void) {
    const float values[4] = {1, 2.2f, -3, 1000};
    unsigned char codes[4];
    CUdevice device;
    CUcontext context;
    CUdeviceptr x, out;
    scale_to_e4m3_kernel kernel;

    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxPushCurrent(context));
    CHECK(scale_to_e4m3_load(&kernel));
    CHECK(cuMemAlloc(&x, sizeof values));
    CHECK(cuMemAlloc(&out, sizeof codes));

    CHECK(cuMemcpyHtoDAsync(x, values, sizeof values, NULL));
    CHECK(scale_to_e4m3_launch(&kernel, NULL, out, x, 0.5f, 2));
    CHECK(cuMemcpyDtoHAsync(codes, out, sizeof codes, NULL));
    CHECK(cuStreamSynchronize(NULL));
    printf("%s: %02x %02x %02x %02x\n", kernel.loaded.variant->target, codes[0], codes[1], codes[2], codes[3]);

    CHECK(cuMemFree(x));
    CHECK(cuMemFree(out));
    CHECK(scale_to_e4m3_unload(&kernel));
    CHECK(cuCtxPopCurrent(NULL));
    CHECK(cuDevicePrimaryCtxRelease(device));
    return 0;
}
