"""Launching a kernel: one `struct` call packs the stream, the shape and the arguments, and one ctypes call launches."""

import ctypes
import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any

from ptxgen.driver.context import Context
from ptxgen.driver.declarations import Constant, LaunchAttribute, LaunchConfig

_STREAM_START = LaunchConfig.hStream.offset
_STREAM_END = _STREAM_START + LaunchConfig.hStream.size
_CONFIG_FORMAT = f"<{_STREAM_START}sQ{ctypes.sizeof(LaunchConfig) - _STREAM_END}s"


Config = tuple[bytes, bytes, object]
"""The bytes of a `LaunchConfig` on either side of its stream, and the attributes that they point to."""


def configure(
    grid: Sequence[int], block: Sequence[int], shared: int, cluster: Sequence[int] | None, dependent: bool
) -> Config:
    wanted = []
    if cluster:
        wanted.append(LaunchAttribute(Constant.LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, b"", tuple(cluster)))
    if dependent:
        wanted.append(LaunchAttribute(Constant.LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, b"", (1,)))
    attributes = (LaunchAttribute * len(wanted))(*wanted) if wanted else None
    whole = bytes(LaunchConfig(*grid, *block, shared, None, attributes, len(wanted)))
    return whole[:_STREAM_START], whole[_STREAM_END:], attributes


def _pointer(address: int) -> object:
    """Return an address as a `byref` object, which ctypes passes fastest. The memory there is not read."""
    return ctypes.byref(ctypes.c_char.from_address(address))


class Launcher:
    """Launches one kernel. `codes` has each argument's `struct` format, which refuses a number that is out of range.

    The driver copies the arguments during the call, and other threads may launch meanwhile. So each thread has its own
    `frame` in `local`: a buffer, the arguments of a launch from that buffer, a place for the current context, a pointer
    to that place, and the result of `companion` in that thread.
    """

    def __init__(self, context: Context, function: int, codes: Sequence[str], companion: Callable[[], object]) -> None:
        context.driver.require((11, 6), "Launching a kernel")
        self.context, self._function, self._companion = context, _pointer(function), companion
        self.launch = context.driver.untyped("cuLaunchKernelEx")
        self.get_current = context.driver.untyped("cuCtxGetCurrent", blocks=False)
        padded = [f"{code}{-struct.calcsize(f'<{code}') % 8}x" for code in codes]
        sizes = (struct.calcsize(f"<{code}") for code in padded)
        *self._offsets, self._size = itertools.accumulate(sizes, initial=ctypes.sizeof(LaunchConfig))
        self.pack = struct.Struct(_CONFIG_FORMAT + "".join(padded)).pack_into
        self.local = threading.local()

    def _buffer(self) -> tuple[bytearray, tuple[object, ...]]:
        start = ctypes.c_char.from_buffer(buffer := bytearray(self._size))
        pointers = (c_void_p * len(self._offsets))(*(ctypes.addressof(start) + offset for offset in self._offsets))
        return buffer, (ctypes.byref(start), self._function, ctypes.byref(pointers) if pointers else None, None)

    def _frame(self) -> tuple[Any, ...]:
        if not hasattr(self.local, "frame"):
            to_current = ctypes.byref(ctypes.c_char.from_buffer(current := bytearray(8)))
            self.local.frame = *self._buffer(), current, to_current, self._companion()
        return self.local.frame

    def run(self, config: Config, stream: int, values: Sequence[object]) -> None:
        buffer, call, *_ = self._frame()
        self.pack(buffer, 0, config[0], stream, config[1], *values)
        self.launch_anywhere(call)

    def bind(self, config: Config, stream: int, values: Sequence[object]) -> Callable[[], None]:
        """Return a function that makes this same launch each time it is called. Threads may share it."""
        buffer, call = self._buffer()
        self.pack(buffer, 0, config[0], stream, config[1], *values)
        context, get_current, launch, local = self.context, self.get_current, self.launch, self.local

        def run(_kept: object = config) -> None:
            try:
                _, _, current, to_current, _ = local.frame
            except AttributeError:
                _, _, current, to_current, _ = self._frame()
            if get_current(to_current) or current != context.handle_bytes:
                self.launch_anywhere(call)
            elif status := launch(*call):
                raise context.driver.error("cuLaunchKernelEx", status)

        return run

    def launch_anywhere(self, call: tuple[object, ...]) -> None:
        with self.context.current() as driver:
            if status := self.launch(*call):
                raise driver.error("cuLaunchKernelEx", status)
