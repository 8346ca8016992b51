"""A GPU's primary context: its memory, modules and launches. All work goes to the legacy stream, in order."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from ptxgen.driver.library import Driver
from ptxgen.driver.status import STICKY, Status
from ptxgen.errors import DriverError, NoGpuError

_LEGACY_STREAM = None
_LOG_BYTES = 1 << 16


class Constant(IntEnum):
    """Named as in cuda.h, after `CU_`."""

    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    JIT_INFO_LOG_BUFFER = 3
    JIT_INFO_LOG_BUFFER_SIZE_BYTES = 4
    JIT_ERROR_LOG_BUFFER = 5
    JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6
    JIT_LOG_VERBOSE = 12
    JIT_GENERATE_LINE_INFO = 13


class Context:
    """The context that PyTorch and CuPy use too. It is retained for good, since the last release would reset it."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        count = driver.query("cuDeviceGetCount")
        if ordinal >= count:
            raise NoGpuError(f"There is no cuda:{ordinal}; the driver sees {count} GPU(s), numbered from 0.")
        self._driver = driver
        self._process = os.getpid()
        device = driver.query("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), device)
        self.name = name.value.decode(errors="replace")
        major = driver.query("cuDeviceGetAttribute", Constant.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = driver.query("cuDeviceGetAttribute", Constant.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        self.sm = 10 * major + minor
        self._handle = driver.query("cuDevicePrimaryCtxRetain", device)

    @contextmanager
    def _current(self) -> Iterator[Driver]:
        """The current context is per thread, and other libraries change it; leave it as it was found."""
        if os.getpid() != self._process:
            raise DriverError("CUDA cannot be used in a forked child; start processes with the `spawn` method.")
        driver = self._driver
        foreign = driver.query("cuCtxGetCurrent") != self._handle
        if foreign:
            driver.call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield driver
        finally:
            if foreign:
                driver.query("cuCtxPopCurrent_v2")

    def _release(self, call: str, handle: int) -> None:
        """There is nothing left to release in a forked child, a lost context or a driver that has shut down."""
        if os.getpid() != self._process:
            return
        try:
            with self._current() as driver:
                driver.call("cuCtxSynchronize")  # A launch may still be using it.
                driver.call(call, handle)
        except DriverError as error:
            if error.status not in STICKY and error.status != Status.DEINITIALIZED:
                raise

    def synchronize(self) -> None:
        with self._current() as driver:
            driver.call("cuCtxSynchronize")

    def allocate(self, size: int) -> int:
        with self._current() as driver:
            return driver.query("cuMemAlloc_v2", size)

    def free(self, address: int) -> None:
        self._release("cuMemFree_v2", address)

    def clear(self, address: int, size: int) -> None:
        with self._current() as driver:
            driver.call("cuMemsetD8Async", address, 0, size, _LEGACY_STREAM)

    def upload(self, address: int, host: int, size: int) -> None:
        self._copy("cuMemcpyHtoDAsync_v2", address, host, size)

    def download(self, host: int, address: int, size: int) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", host, address, size)

    def _copy(self, call: str, destination: int, source: int, size: int) -> None:
        with self._current() as driver:
            driver.call(call, destination, source, size, _LEGACY_STREAM)
            driver.call("cuStreamSynchronize", _LEGACY_STREAM)

    def load_module(self, ptx: str, line_info: bool = False) -> tuple[int, str]:
        """Compile PTX with the driver's JIT; returns the module and the JIT's log."""
        info, errors = ctypes.create_string_buffer(_LOG_BYTES), ctypes.create_string_buffer(_LOG_BYTES)
        options = {  # A number goes in its slot, not behind a pointer.
            Constant.JIT_INFO_LOG_BUFFER: ctypes.addressof(info),
            Constant.JIT_INFO_LOG_BUFFER_SIZE_BYTES: _LOG_BYTES,
            Constant.JIT_ERROR_LOG_BUFFER: ctypes.addressof(errors),
            Constant.JIT_ERROR_LOG_BUFFER_SIZE_BYTES: _LOG_BYTES,
            Constant.JIT_LOG_VERBOSE: 1,
            Constant.JIT_GENERATE_LINE_INFO: int(line_info),
        }
        keys, values = (ctypes.c_int * len(options))(*options), (ctypes.c_void_p * len(options))(*options.values())
        try:
            with self._current() as driver:
                module = driver.query("cuModuleLoadDataEx", ptx.encode() + b"\0", len(options), keys, values)
        except DriverError as error:
            log = errors.value.decode(errors="replace").strip()
            raise DriverError(f"{error}\nThe JIT's log:\n{log}" if log else str(error), error.status) from None
        return module, info.value.decode(errors="replace")

    def unload_module(self, module: int) -> None:
        self._release("cuModuleUnload", module)

    def function(self, module: int, name: str) -> int:
        with self._current() as driver:
            return driver.query("cuModuleGetFunction", module, name.encode())

    def allow_shared(self, function: int, size: int) -> None:
        """Opt in to dynamic shared memory beyond the default 48 KiB."""
        with self._current() as driver:
            driver.call("cuFuncSetAttribute", function, Constant.FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, size)

    def launch(
        self, function: int, grid: Sequence[int], block: Sequence[int], shared: int, arguments: Sequence[bytes]
    ) -> None:
        buffers = [ctypes.create_string_buffer(argument, len(argument)) for argument in arguments]
        pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers)) if buffers else None
        with self._current() as driver:
            driver.call("cuLaunchKernel", function, *grid, *block, shared, _LEGACY_STREAM, pointers, None)
