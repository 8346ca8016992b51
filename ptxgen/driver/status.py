"""The driver's status codes that have a way out, and what it is."""

from enum import IntEnum


class Status(IntEnum):
    """Named as in cuda.h, after `CUDA_ERROR_`."""

    OUT_OF_MEMORY = 2
    DEINITIALIZED = 4
    STUB_LIBRARY = 34
    NO_DEVICE = 100
    NO_BINARY_FOR_GPU = 209
    INVALID_PTX = 218
    JIT_COMPILER_NOT_FOUND = 221
    UNSUPPORTED_PTX_VERSION = 222
    LAUNCH_OUT_OF_RESOURCES = 701
    SYSTEM_DRIVER_MISMATCH = 803


STICKY = frozenset({226, 700, 702, 710, *range(714, 720), 721, 810, 911})
"""After one of these the context is lost, and every later call fails too."""

_ADVICE: dict[int, str] = {
    Status.OUT_OF_MEMORY: "Close arrays that are no longer needed, or work on smaller pieces.",
    Status.STUB_LIBRARY: "That libcuda is the toolkit's link stub; take its folder off the library path.",
    Status.NO_DEVICE: "Check CUDA_VISIBLE_DEVICES and nvidia-smi.",
    Status.NO_BINARY_FOR_GPU: "Build the kernel for this GPU's target.",
    Status.INVALID_PTX: "`ptxgen check` reports on the PTX without a GPU.",
    Status.JIT_COMPILER_NOT_FOUND: "The driver's PTX compiler is missing; install the whole driver.",
    Status.UNSUPPORTED_PTX_VERSION: "The driver is older than the PTX's .version; install a newer one.",
    Status.LAUNCH_OUT_OF_RESOURCES: "The block needs more registers than there are; use fewer threads.",
    Status.SYSTEM_DRIVER_MISMATCH: "libcuda and the kernel module differ in version; reboot after a driver update.",
}


def advice(status: int) -> str:
    if status in STICKY:
        return (
            "A kernel faulted, perhaps in an earlier launch, and the context is lost: restart the process. "
            'The device "sim" names the thread and the line of a bad access.'
        )
    return _ADVICE.get(status, "")
