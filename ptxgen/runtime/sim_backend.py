"""The simulator's memory, streams and graphs. Work runs as it is given, which is an order that a GPU allows."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from ptxgen.driver.context import Handle
from ptxgen.errors import InputError, UnsupportedError
from ptxgen.ir.program import Program
from ptxgen.isa.targets import Target
from ptxgen.runtime.backend import HOST, Backend, Direction, LoadedModule, Shape, Tiling
from ptxgen.runtime.sim_kernels import SimModule
from ptxgen.sim import tensor_map
from ptxgen.sim.code import Code
from ptxgen.sim.spaces import ALLOCATION_BITS, Heap, Region
from ptxgen.sim.storage import Array, numpy_at

_Work = list[Callable[[], None]]
_VECTOR = 16


class SimBackend(Backend):
    place = HOST

    def __init__(self, target: Target, heap: Heap, execute: Callable[[Code, Shape, Sequence[bytes]], None]) -> None:
        super().__init__()
        self.max_shared = target.max_shared
        self._target, self._heap, self._execute = target, heap, execute
        self._streams = itertools.count(16)
        self._captures: dict[int, _Work] = {}
        self._adopted: weakref.WeakValueDictionary[tuple[int, int, bool], Handle] = weakref.WeakValueDictionary()
        self._running = threading.RLock()

    def _give(self, stream: int, work: Callable[[], None]) -> None:
        if stream in self._captures:
            self._captures[stream].append(work)
            return
        with self._running:
            work()

    def synchronize(self) -> None:
        with self._running:
            return

    def memory(self) -> tuple[int, int]:
        known = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 1 << ALLOCATION_BITS
        return max(0, total - sum(region.size for region in list(self._heap.regions.values()))), total

    def allocate(self, size: int) -> Handle:
        return Handle(self._heap.allocate(size), self._heap.free)

    def allocate_pinned(self, size: int) -> Handle:
        data = Region.fresh("global", "", size).data
        return Handle(data.ctypes.data, lambda _: data)

    def hold(self, owners: object) -> object:
        return owners

    def reach(self, address: int, size: int, writable: bool) -> tuple[int, object]:
        """A misaligned array gets a misaligned address. The same one twice gets the same, so that races are seen."""
        offset = address % _VECTOR
        key = address - offset, offset + size, writable
        if (mapping := self._adopted.get(key)) is None:
            mapping = self._adopted[key] = Handle(self._heap.adopt(*key[:2], writable=writable), self._heap.free)
        return mapping.value + offset, mapping

    def expose(self, address: int) -> int:
        region = self._heap.at(address)
        region.undefined = None  # What others write cannot be followed.
        return region.data.ctypes.data

    def _span(self, address: int, size: int, on_host: bool = False) -> tuple[Array, Array | None]:
        """Its bytes, and which of their bits are undefined."""
        if on_host:
            return numpy_at(address, np.uint8, (size,)), None
        region, start = self._heap.at(address), address % (1 << ALLOCATION_BITS)
        part = slice(start, start + size)
        return region.data[part], None if region.undefined is None else region.undefined[part]

    def _write(self, address: int, data: Array, undefined: Array | None, on_host: bool = False) -> None:
        into, doubts = self._span(address, data.nbytes, on_host)
        into.view(data.dtype)[:] = data
        if doubts is not None and undefined is None and data.nbytes == self._heap.at(address).size:
            self._heap.at(address).undefined = None
        elif doubts is not None:
            doubts[:] = 0 if undefined is None else undefined

    def fill(self, address: int, word: int, width: int, count: int, stream: int) -> None:
        self._give(stream, lambda: self._write(address, np.broadcast_to(np.array(word, f"u{width}"), count), None))

    def copy(self, direction: Direction, destination: int, source: int, size: int, stream: int) -> None:
        up, down = direction == "HtoD", direction == "DtoH"
        self._give(stream, lambda: self._write(destination, *self._span(source, size, up), down))

    def encode(self, tiling: Tiling) -> bytes:
        return tensor_map.encode(*tiling[:-1])

    def load(self, image: Program | bytes, assembler: str) -> LoadedModule:
        if isinstance(image, bytes):
            raise UnsupportedError("The simulator runs PTX, not a cubin; load the PTX that it was made from.")
        return SimModule(image, self._target, self._heap, self._submit)

    def _submit(self, code: Code, shape: Shape, arguments: Sequence[bytes], stream: int) -> None:
        self._give(stream, lambda: self._execute(code, shape, arguments))

    def create_stream(self) -> Handle:
        return Handle(next(self._streams))

    def finish_stream(self, stream: int, *, wait: bool) -> bool:
        return True

    def create_event(self, *, timing: bool) -> Handle:
        """Its value is the capture that it was recorded in."""
        return Handle(None)

    def record(self, event: Handle, stream: int) -> None:
        event.value = self._captures.get(stream)

    def wait_for(self, event: Handle, stream: int) -> None:
        if any(event.value is work for work in self._captures.values()):
            self._captures[stream] = event.value

    def finish_event(self, event: Handle, *, wait: bool) -> bool:
        return True

    def elapsed(self, start: Handle, end: Handle) -> float:
        raise InputError("The simulator has no clock, and its own time says nothing of a GPU's; time it on one.")

    def is_capturing(self, stream: int) -> bool:
        return stream in self._captures

    def begin_capture(self, stream: int) -> None:
        self._captures[stream] = []

    def end_capture(self, stream: int) -> Handle:
        work = self._captures[stream]
        for joined in [each for each, other in self._captures.items() if other is work]:
            del self._captures[joined]
        return Handle(work)

    def replay(self, graph: Handle, stream: int) -> None:
        for work in graph.value:
            self._give(stream, work)
