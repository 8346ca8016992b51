"""Finding libcuda and calling into it."""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from ptxgen.driver.status import Status, advice
from ptxgen.errors import DriverError, NoGpuError

# Plain libcuda.so may be the toolkit's link stub. The second name is WSL's.
LIBRARY_NAMES = ("nvcuda.dll",) if sys.platform == "win32" else ("libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1")

_INT_OUT, _HANDLE_OUT = POINTER(c_int), POINTER(c_void_p)

# cuda.h renames calls by macro, and the bare export keeps the old ABI; these are the exact names.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_INT_OUT,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (_INT_OUT,),
    "cuDeviceGet": (_INT_OUT, c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (_INT_OUT, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLE_OUT, c_int),
    "cuCtxGetCurrent": (_HANDLE_OUT,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_HANDLE_OUT,),
    "cuCtxSynchronize": (),
    "cuModuleLoadDataEx": (_HANDLE_OUT, c_void_p, c_uint, _INT_OUT, POINTER(c_void_p)),
    "cuModuleGetFunction": (_HANDLE_OUT, c_void_p, c_char_p),
    "cuModuleUnload": (c_void_p,),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemsetD8Async": (c_uint64, c_ubyte, c_size_t, c_void_p),
    "cuStreamSynchronize": (c_void_p,),
}


class Driver:
    """An initialised libcuda. Each call is bound on first use, so that an old driver loses only what it lacks."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._functions: dict[str, Any] = {}
        try:
            self.call("cuInit", 0)
        except DriverError as error:
            raise NoGpuError(f"The CUDA driver cannot start: {error}") from None

    def _function(self, name: str) -> Any:
        if name not in self._functions:
            try:
                function = self._library[name]
            except AttributeError:
                raise DriverError(f"The CUDA driver has no {name}; install a newer one.") from None
            function.argtypes, function.restype = SIGNATURES[name], c_int
            self._functions[name] = function
        return self._functions[name]

    def call(self, name: str, *arguments: object) -> None:
        if status := self._function(name)(*arguments):
            summary = f"{self._text('cuGetErrorName', status)} ({status}): {self._text('cuGetErrorString', status)}"
            message = f"{name} failed with {summary}.\n{advice(status)}".strip()
            if status == Status.UNSUPPORTED_PTX_VERSION:
                message += " This one supports CUDA {}.{}.".format(*self.version())
            raise DriverError(message, status)

    def query(self, name: str, *arguments: object) -> int:
        """Call a function that returns a value through its first argument."""
        result = SIGNATURES[name][0]._type_()
        self.call(name, ctypes.byref(result), *arguments)
        return int(result.value or 0)

    def version(self) -> tuple[int, int]:
        major, rest = divmod(self.query("cuDriverGetVersion"), 1000)
        return major, rest // 10

    def _text(self, name: str, status: int) -> str:
        text = c_char_p()
        self._function(name)(status, ctypes.byref(text))
        return (text.value or b"an unknown error").decode(errors="replace")


@cache
def load_driver() -> Driver:
    loader = getattr(ctypes, "WinDLL", ctypes.CDLL)
    reasons = []
    for name in LIBRARY_NAMES:
        try:
            library = loader(name)
        except OSError as error:
            reasons.append(error)
        else:
            return Driver(library)
    raise NoGpuError(f"No CUDA driver was found ({reasons[0]}).")
