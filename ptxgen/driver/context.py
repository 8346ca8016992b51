"""A GPU's primary context: making it current, and releasing what was made in it."""

import ctypes
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ptxgen.driver.declarations import Constant
from ptxgen.driver.library import Driver
from ptxgen.driver.status import STICKY, Status
from ptxgen.errors import DriverError, NoGpuError

SPARE_BYTES = 256 << 20
"""How many unused bytes may pile up before the host waits for the GPU in order to free them."""
_LEAST_WEIGHT = SPARE_BYTES // 64


class Handle:
    """A resource of a device, such as memory or a stream, which is released with the last reference."""

    __slots__ = ("__weakref__", "_release", "value")

    def __init__(self, value: Any, release: Callable[[Any], object] | None = None) -> None:
        self.value, self._release = value, release

    def __del__(self) -> None:
        if self._release:
            self._release(self.value)


class _Garbage(NamedTuple):
    call: str | None
    value: object
    weight: int


class Context:
    """A GPU's primary context, which PyTorch and CuPy use too. It is never released, since the last release resets it.

    `is_capturing` tells whether a graph is being captured, in which case waiting for the GPU would break the capture.
    """

    def __init__(self, driver: Driver, ordinal: int, is_capturing: Callable[[], bool]) -> None:
        count = driver.query("cuDeviceGetCount")
        if ordinal >= count:
            raise NoGpuError(f"There is no cuda:{ordinal}; the driver sees {count} GPU(s), numbered from 0.")
        self.driver, self._ordinal, self._is_capturing = driver, ordinal, is_capturing
        self._device = driver.query("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self._device)
        self.name = name.value.decode(errors="replace")
        major = self.attribute(Constant.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        self.sm = 10 * major + self.attribute(Constant.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.handle = driver.query("cuDevicePrimaryCtxRetain", self._device)
        self.handle_bytes = bytearray(ctypes.c_void_p(self.handle))
        """The context's handle as bytes, which the fast launch path compares with the current context's."""
        self._garbage: deque[_Garbage] = deque()
        self._garbage_weight = 0
        _CONTEXTS.add(self)

    def attribute(self, attribute: Constant) -> int:
        return self.driver.query("cuDeviceGetAttribute", attribute, self._device)

    @contextmanager
    def current(self) -> Iterator[Driver]:
        """Make this context current for a `with` block, and then restore the thread's own, which other libraries may
        set.

        A thread that had no context keeps GPU 0's, which CUDA's runtime would give it anyway.
        """
        driver = self.driver
        found = driver.query("cuCtxGetCurrent")
        if not found and not self._ordinal:
            driver.call("cuCtxSetCurrent", found := self.handle)
        if found == self.handle:
            yield driver
            return
        driver.call("cuCtxPushCurrent_v2", self.handle)
        try:
            yield driver
        finally:
            self._restore("cuCtxPopCurrent_v2", ctypes.c_void_p())

    @contextmanager
    def beside_captures(self) -> Iterator[Driver]:
        """As `current`, for allocating, loading and querying, which would otherwise break a capture of PyTorch's."""
        with self.current() as driver:
            mode = ctypes.c_int(Constant.STREAM_CAPTURE_MODE_RELAXED)
            driver.call("cuThreadExchangeStreamCaptureMode", mode)
            try:
                yield driver
            finally:
                self._restore("cuThreadExchangeStreamCaptureMode", mode)

    def _restore(self, call: str, argument: object) -> None:
        """Restore the thread's state with a driver call, and try once more if that fails."""
        try:
            self.driver.call(call, argument)
        except DriverError:
            self.driver.call(call, argument)
            raise

    def call(self, name: str, *arguments: object, allowed: int = 0) -> bool:
        with self.current() as driver:
            return driver.call(name, *arguments, allowed=allowed)

    def query(self, name: str, *arguments: object) -> int:
        with self.current() as driver:
            return driver.query(name, *arguments)

    def create(self, name: str, *arguments: object, release: str, size: int | None = None) -> Handle:
        """Create a resource with the driver call `name`, and return a handle that frees it with the call `release`.

        A resource with a `size`, even 0, may be in use by the GPU, so it is freed only after a wait.
        """
        with self.beside_captures() as driver:
            return Handle(driver.query(name, *arguments), lambda value: self.discard(release, value, size))

    def discard(self, call: str | None, value: object, size: int | None) -> None:
        """Free a resource, now or after the next wait.

        The garbage collector calls this, so it never raises; `synchronize` retries what failed.
        """
        if sys.is_finalizing() or self.driver.forked:
            return
        released = False
        if call and size is None:
            with suppress(DriverError), self.current() as driver:
                released = driver.call(call, value)
        if released:
            return
        self._garbage.append(garbage := _Garbage(call, value, max(size or 0, _LEAST_WEIGHT)))
        self._garbage_weight += garbage.weight
        if self._garbage_weight > SPARE_BYTES and not self._is_capturing():
            with suppress(DriverError):
                self.synchronize()

    def synchronize(self) -> None:
        """Wait for all work, and release what was discarded before that."""
        due: list[_Garbage] = []
        with suppress(IndexError):
            while True:
                due.append(self._garbage.popleft())
        self._garbage_weight = 0
        try:
            with self.beside_captures() as driver:
                driver.call("cuCtxSynchronize")
                while due:
                    if due[-1].call:
                        driver.call(due[-1].call, due[-1].value)
                    due.pop()
        except DriverError as error:
            if error.status not in STICKY and error.status != Status.DEINITIALIZED:
                self._garbage.extend(due)
            raise


_CONTEXTS: weakref.WeakSet[Context] = weakref.WeakSet()


def _disown() -> None:
    """Leave no context current in a forked child, so that even the fast launch path is refused by the driver."""
    for context in _CONTEXTS:
        context.handle_bytes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
