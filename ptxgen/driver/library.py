"""Finding libcuda and calling into it."""

import ctypes
import os
import sys
from ctypes import c_char_p, c_int
from functools import cache
from typing import Any

from ptxgen.driver.declarations import SIGNATURES
from ptxgen.driver.status import Status, advice
from ptxgen.errors import DriverError, NoGpuError

Release = tuple[int, int]
"""A version of CUDA."""


def library_names(platform: str = sys.platform) -> tuple[str, ...]:
    """Return the names to try for libcuda; the second is WSL's. Plain libcuda.so may be the toolkit's link stub."""
    return ("nvcuda.dll",) if platform == "win32" else ("libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1")


class Driver:
    """An initialised libcuda. Each call is bound on first use, so that an old driver loses only what it lacks."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.name = library._name
        self._library = library
        self._functions: dict[str, Any] = {}
        self._process = os.getpid()
        try:
            self.call("cuInit", 0)
            major, rest = divmod(self.query("cuDriverGetVersion"), 1000)
        except DriverError as error:
            raise NoGpuError(f"The CUDA driver cannot start: {error}") from None
        self.release: Release = major, rest // 10

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def require(self, release: Release, what: str) -> None:
        if self.release < release:
            raise DriverError(
                "{} needs a driver for CUDA {}.{}, and this one is for {}.{}; install a newer one.".format(
                    what, *release, *self.release
                ),
                Status.NOT_SUPPORTED,
            )

    def untyped(self, name: str, *, blocks: bool = True) -> Any:
        """Return a driver function without `argtypes`, which is quicker to call.

        Pass it only ctypes objects, never ints.
        """
        try:
            return (self._library if blocks else ctypes.PyDLL(self.name, handle=self._library._handle))[name]
        except AttributeError:
            raise DriverError(f"The CUDA driver has no {name}; install a newer one.") from None

    def _function(self, name: str) -> Any:
        if name not in self._functions:
            function = self.untyped(name)
            function.argtypes, function.restype = SIGNATURES[name], c_int
            self._functions[name] = function
        return self._functions[name]

    def call(self, name: str, *arguments: object, allowed: int = 0) -> bool:
        """Call the driver, and return whether the call succeeded. A failure other than `allowed` is raised."""
        if self.forked:
            raise DriverError("CUDA cannot be used in a forked child; start processes with the `spawn` method.")
        if (status := self._function(name)(*arguments)) and status != allowed:
            raise self.error(name, status)
        return not status

    def query(self, name: str, *arguments: object) -> int:
        """Call a function that returns a value through its first argument."""
        result = SIGNATURES[name][0]._type_()
        self.call(name, ctypes.byref(result), *arguments)
        return int(result.value or 0)

    def error(self, name: str, status: int) -> DriverError:
        summary = f"{self._text('cuGetErrorName', status)} ({status}): {self._text('cuGetErrorString', status)}"
        return DriverError(f"{name} failed with {summary}.\n{advice(status)}".strip(), status)

    def _text(self, name: str, status: int) -> str:
        text = c_char_p()
        self._function(name)(status, ctypes.byref(text))
        return (text.value or b"an unknown error").decode(errors="replace")


@cache
def load_driver() -> Driver:
    loader = getattr(ctypes, "WinDLL", ctypes.CDLL)
    reasons = []
    for name in library_names():
        try:
            library = loader(name)
        except OSError as error:
            reasons.append(error)
        else:
            return Driver(library)
    way_out = "macOS has none" if sys.platform == "darwin" else "install NVIDIA's, or give the container the GPU"
    raise NoGpuError(f"No CUDA driver was found ({reasons[0]}); {way_out}.")
