"""The declarations of cuda.h that ptxgen uses. A test compares all of them with the header."""

import ctypes
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from enum import IntEnum
from typing import Any


class Constant(IntEnum):
    """Constants, named as in cuda.h without the prefix `CU_`."""

    DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
    DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38
    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    EVENT_DISABLE_TIMING = 2
    FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0
    FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1
    FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES = 3
    FUNC_ATTRIBUTE_NUM_REGS = 4
    FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 9
    JIT_INFO_LOG_BUFFER = 3
    JIT_INFO_LOG_BUFFER_SIZE_BYTES = 4
    JIT_ERROR_LOG_BUFFER = 5
    JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6
    JIT_LOG_VERBOSE = 12
    JIT_GENERATE_LINE_INFO = 13
    LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4
    LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
    POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
    STREAM_CAPTURE_MODE_RELAXED = 2
    STREAM_NON_BLOCKING = 1
    TENSOR_MAP_INTERLEAVE_NONE = 0
    TENSOR_MAP_SWIZZLE_NONE = 0
    TENSOR_MAP_SWIZZLE_32B = 1
    TENSOR_MAP_SWIZZLE_64B = 2
    TENSOR_MAP_SWIZZLE_128B = 3
    TENSOR_MAP_L2_PROMOTION_NONE = 0
    TENSOR_MAP_L2_PROMOTION_L2_64B = 1
    TENSOR_MAP_L2_PROMOTION_L2_128B = 2
    TENSOR_MAP_L2_PROMOTION_L2_256B = 3
    TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0
    TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA = 1
    TENSOR_MAP_DATA_TYPE_UINT8 = 0
    TENSOR_MAP_DATA_TYPE_UINT16 = 1
    TENSOR_MAP_DATA_TYPE_UINT32 = 2
    TENSOR_MAP_DATA_TYPE_INT32 = 3
    TENSOR_MAP_DATA_TYPE_UINT64 = 4
    TENSOR_MAP_DATA_TYPE_INT64 = 5
    TENSOR_MAP_DATA_TYPE_FLOAT16 = 6
    TENSOR_MAP_DATA_TYPE_FLOAT32 = 7
    TENSOR_MAP_DATA_TYPE_FLOAT64 = 8
    TENSOR_MAP_DATA_TYPE_BFLOAT16 = 9
    TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B = 13
    TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B = 14


LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
TENSOR_MAP_BYTES = 128
"""The size of a tensor map, and also its alignment."""


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("pad", ctypes.c_char * 4), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        *((f"{name}Dim{axis}", c_uint) for name in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_uint),
        ("hStream", c_void_p),
        ("attrs", POINTER(LaunchAttribute)),
        ("numAttrs", c_uint),
    )


_HANDLE, _ADDRESS = c_void_p, c_uint64
_INTS, _UINTS, _SIZES, _WIDES, _HANDLES = map(POINTER, (c_int, c_uint, c_size_t, c_uint64, c_void_p))

# cuda.h renames calls by macro, and the bare export keeps the old ABI; these are the exact names.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_INTS,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (_INTS,),
    "cuDeviceGet": (_INTS, c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (_INTS, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLES, c_int),
    "cuCtxGetCurrent": (_HANDLES,),
    "cuCtxSetCurrent": (_HANDLE,),
    "cuCtxPushCurrent_v2": (_HANDLE,),
    "cuCtxPopCurrent_v2": (_HANDLES,),
    "cuCtxSynchronize": (),
    "cuModuleLoadDataEx": (_HANDLES, c_void_p, c_uint, _INTS, POINTER(c_void_p)),
    "cuModuleGetFunction": (_HANDLES, _HANDLE, c_char_p),
    "cuModuleGetFunctionCount": (_UINTS, _HANDLE),
    "cuModuleEnumerateFunctions": (_HANDLES, c_uint, _HANDLE),
    "cuModuleUnload": (_HANDLE,),
    "cuFuncGetName": (POINTER(c_char_p), _HANDLE),
    "cuFuncGetParamInfo": (_HANDLE, c_size_t, _SIZES, _SIZES),
    "cuFuncGetAttribute": (_INTS, c_int, _HANDLE),
    "cuFuncSetAttribute": (_HANDLE, c_int, c_int),
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": (_INTS, _HANDLE, c_int, c_size_t),
    "cuLaunchKernel": (_HANDLE, *[c_uint] * 7, _HANDLE, POINTER(c_void_p), POINTER(c_void_p)),
    "cuLaunchKernelEx": (POINTER(LaunchConfig), _HANDLE, POINTER(c_void_p), POINTER(c_void_p)),
    "cuMemGetInfo_v2": (_SIZES, _SIZES),
    "cuMemAlloc_v2": (POINTER(_ADDRESS), c_size_t),
    "cuMemFree_v2": (_ADDRESS,),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemcpyHtoDAsync_v2": (_ADDRESS, c_void_p, c_size_t, _HANDLE),
    "cuMemcpyDtoHAsync_v2": (c_void_p, _ADDRESS, c_size_t, _HANDLE),
    "cuMemcpyDtoDAsync_v2": (_ADDRESS, _ADDRESS, c_size_t, _HANDLE),
    "cuMemsetD8Async": (_ADDRESS, c_ubyte, c_size_t, _HANDLE),
    "cuMemsetD32Async": (_ADDRESS, c_uint, c_size_t, _HANDLE),
    "cuPointerGetAttribute": (c_void_p, c_int, _ADDRESS),
    "cuStreamCreate": (_HANDLES, c_uint),
    "cuStreamDestroy_v2": (_HANDLE,),
    "cuStreamQuery": (_HANDLE,),
    "cuStreamSynchronize": (_HANDLE,),
    "cuStreamWaitEvent": (_HANDLE, _HANDLE, c_uint),
    "cuEventCreate": (_HANDLES, c_uint),
    "cuEventDestroy_v2": (_HANDLE,),
    "cuEventRecord": (_HANDLE, _HANDLE),
    "cuEventQuery": (_HANDLE,),
    "cuEventSynchronize": (_HANDLE,),
    "cuEventElapsedTime": (POINTER(c_float), _HANDLE, _HANDLE),  # Before CUDA 12.8.
    "cuEventElapsedTime_v2": (POINTER(c_float), _HANDLE, _HANDLE),
    "cuThreadExchangeStreamCaptureMode": (_INTS,),
    "cuStreamBeginCapture_v2": (_HANDLE, c_int),
    "cuStreamEndCapture": (_HANDLE, _HANDLES),
    "cuStreamIsCapturing": (_HANDLE, _INTS),
    "cuGraphDestroy": (_HANDLE,),
    "cuGraphInstantiateWithFlags": (_HANDLES, _HANDLE, c_uint64),
    "cuGraphLaunch": (_HANDLE, _HANDLE),
    "cuGraphExecDestroy": (_HANDLE,),
    "cuTensorMapEncodeTiled": (c_void_p, c_int, c_uint, c_void_p, _WIDES, _WIDES, _UINTS, _UINTS, *[c_int] * 4),
}
