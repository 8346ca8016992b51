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
"""How much that is no longer used may be kept before the GPU is waited for, so as to release it."""
_LEAST_WEIGHT = SPARE_BYTES // 64


class Handle:
    """Something of a device's, which is released with the last reference."""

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
    """The context that PyTorch and CuPy use too. It is retained for good, since the last release would reset it.

    `is_capturing` tells whether a graph is being captured, which waiting for the GPU would break.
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
        """For the quick way to launch, which compares these."""
        self._garbage: deque[_Garbage] = deque()
        self._garbage_weight = 0
        _CONTEXTS.add(self)

    def attribute(self, attribute: Constant) -> int:
        return self.driver.query("cuDeviceGetAttribute", attribute, self._device)

    @contextmanager
    def current(self) -> Iterator[Driver]:
        """Each thread has its own current context, and other libraries change it, so it is left as it was found.

        A thread that has none keeps that of GPU 0, which CUDA's runtime would give it anyway.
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
        """For allocating, loading and querying, which would else break any graph that PyTorch is capturing."""
        with self.current() as driver:
            mode = ctypes.c_int(Constant.STREAM_CAPTURE_MODE_RELAXED)
            driver.call("cuThreadExchangeStreamCaptureMode", mode)
            try:
                yield driver
            finally:
                self._restore("cuThreadExchangeStreamCaptureMode", mode)

    def _restore(self, call: str, argument: object) -> None:
        """Put the thread's state back. That is worth a second try."""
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
        """What has a `size`, even of 0, may be in use by the GPU: it is released only after a wait."""
        with self.beside_captures() as driver:
            return Handle(driver.query(name, *arguments), lambda value: self.discard(release, value, size))

    def discard(self, call: str | None, value: object, size: int | None) -> None:
        """It raises nothing, since the garbage collector calls it. What fails is tried again by `synchronize`."""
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
    """No context is current in a forked child, so that even the quick way to launch meets the driver's check."""
    for context in _CONTEXTS:
        context.handle_bytes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
