"""The driver's status codes for which an error message can suggest a remedy, and those remedies."""

from enum import IntEnum


class Status(IntEnum):
    """Status codes, named as in cuda.h without the prefix `CUDA_ERROR_`."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEINITIALIZED = 4
    STUB_LIBRARY = 34
    NO_DEVICE = 100
    INVALID_IMAGE = 200
    NO_BINARY_FOR_GPU = 209
    INVALID_PTX = 218
    JIT_COMPILER_NOT_FOUND = 221
    UNSUPPORTED_PTX_VERSION = 222
    INVALID_HANDLE = 400
    NOT_READY = 600
    LAUNCH_OUT_OF_RESOURCES = 701
    NOT_SUPPORTED = 801
    SYSTEM_DRIVER_MISMATCH = 803
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_UNJOINED = 904
    STREAM_CAPTURE_ISOLATION = 905


STICKY = frozenset({226, 700, 702, 710, *range(714, 720), 721, 810, 911})
"""After one of these the context is lost, and every later call fails too."""

_ADVICE: dict[int, str] = {
    Status.OUT_OF_MEMORY: "Close arrays that are no longer needed, or work on smaller pieces.",
    Status.NOT_INITIALIZED: "If this process was forked from one that uses CUDA, start it with `spawn` instead.",
    Status.INVALID_IMAGE: "The cubin is damaged, or from a newer CUDA than the driver; assemble it again.",
    Status.INVALID_HANDLE: "A stream or an event has been destroyed, or belongs to another GPU.",
    Status.STREAM_CAPTURE_INVALIDATED: "Something waited for the GPU during the capture; do that before or after it.",
    Status.STREAM_CAPTURE_UNJOINED: "The capturing stream must wait for each stream that has branched from it.",
    Status.STREAM_CAPTURE_ISOLATION: "A capture cannot wait for work outside it; wait for that before it starts.",
    Status.STUB_LIBRARY: "That libcuda is the toolkit's link stub; take its folder off the library path.",
    Status.NO_DEVICE: "Check CUDA_VISIBLE_DEVICES and nvidia-smi.",
    Status.NO_BINARY_FOR_GPU: "Build the kernel for this GPU's target.",
    Status.INVALID_PTX: "`ptxgen check` reports on the PTX without a GPU.",
    Status.JIT_COMPILER_NOT_FOUND: "The driver's PTX compiler is missing; install the whole driver.",
    Status.LAUNCH_OUT_OF_RESOURCES: "The block needs more registers than there are; use fewer threads.",
    Status.SYSTEM_DRIVER_MISMATCH: "libcuda and the kernel module differ in version; reboot after a driver update.",
}


def advice(status: int) -> str:
    if status in STICKY:
        return (
            "A kernel faulted, perhaps in an earlier launch, and the context is lost: restart the process. "
            'PTXGEN_SYNC=1 finds the launch, and the device "sim" the thread and the line of a bad access.'
        )
    return _ADVICE.get(status, "")
