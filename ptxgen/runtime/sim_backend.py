"""The simulator's memory, streams and graphs. Work runs as soon as it is enqueued, an order that a GPU allows too."""

import itertools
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
from ptxgen.sim.pages import physical_memory
from ptxgen.sim.sanitizer.predecessors import Footprint
from ptxgen.sim.spaces import ALLOCATION_BITS, Heap, Region
from ptxgen.sim.storage import Array, numpy_at

_Work = list[Callable[[], None]]
_Execute = Callable[[Code, Shape, Sequence[bytes], list[Footprint]], list[Footprint]]
"""Runs a launch that may overlap the given earlier ones, and returns those that the next launch may overlap."""
_VECTOR = 16


class SimBackend(Backend):
    place = HOST

    def __init__(self, target: Target, heap: Heap, execute: _Execute) -> None:
        super().__init__()
        self.max_shared = target.max_shared
        self._target, self._heap, self._execute = target, heap, execute
        self._streams = itertools.count(16)
        self._captures: dict[int, _Work] = {}
        self._adopted: weakref.WeakValueDictionary[tuple[int, int, bool], Handle] = weakref.WeakValueDictionary()
        self._running = threading.RLock()
        self._ahead: dict[int, list[Footprint]] = {}
        """By stream, the kernels that a GPU might still be running.

        The sanitiser checks a dependent launch against them.
        """

    def _give(self, stream: int, work: Callable[[], None]) -> None:
        if stream in self._captures:
            self._captures[stream].append(work)
            return
        with self._running:
            work()

    def synchronize(self) -> None:
        with self._running:
            self._ahead.clear()

    def memory(self) -> tuple[int, int]:
        total = physical_memory() or 1 << ALLOCATION_BITS
        return max(0, total - sum(region.size for region in list(self._heap.regions.values()))), total

    def allocate(self, size: int) -> Handle:
        return Handle(self._heap.allocate(size), self._heap.free)

    def allocate_pinned(self, size: int) -> Handle:
        data = Region.fresh("global", "", size).data
        return Handle(data.ctypes.data, lambda _: data)

    def hold(self, owners: object) -> object:
        return owners

    def reach(self, address: int, size: int, writable: bool) -> tuple[int, object]:
        """Give a host array a device address that is as aligned as its own.

        The same array gets the same address again, so that races on it are found.
        """
        offset = address % _VECTOR
        key = address - offset, offset + size, writable
        if (mapping := self._adopted.get(key)) is None:
            mapping = self._adopted[key] = Handle(self._heap.adopt(*key[:2], writable=writable), self._heap.free)
        return mapping.value + offset, mapping

    def expose(self, address: int) -> int:
        region = self._heap.at(address)
        region.undefined = None  # What others write cannot be followed.
        return region.data.ctypes.data

    def _drain(self, stream: int) -> None:
        self._ahead.pop(stream, None)

    def _locate(self, address: int) -> tuple[Region, int]:
        return self._heap.at(address), address % (1 << ALLOCATION_BITS)

    def _bytes(self, address: int, size: int, on_host: bool) -> Array:
        if on_host:
            return numpy_at(address, np.uint8, (size,))
        region, start = self._locate(address)
        return region.data[start : start + size]

    def _write(self, address: int, data: Array, undefined: Array | None = None) -> None:
        """Write to device memory. `undefined` are the bits of the data that nothing has defined."""
        self._bytes(address, data.nbytes, False).view(data.dtype)[:] = data
        region, start = self._locate(address)
        if undefined is None and data.nbytes == region.size:
            region.undefined = None
        elif region.undefined is not None:
            region.undefined.write(start, data.nbytes, undefined)

    def fill(self, address: int, word: int, width: int, count: int, stream: int) -> None:
        def run() -> None:
            self._drain(stream)
            self._write(address, np.broadcast_to(np.array(word, f"u{width}"), count))

        self._give(stream, run)

    def copy(self, direction: Direction, destination: int, source: int, size: int, stream: int) -> None:
        def run() -> None:
            self._drain(stream)
            data = self._bytes(source, size, direction == "HtoD")
            if direction == "DtoH":
                self._bytes(destination, size, True)[:] = data
            elif direction == "HtoD":
                self._write(destination, data)
            else:
                region, start = self._locate(source)
                self._write(destination, data, region.undefined.read(start, size) if region.undefined else None)

        self._give(stream, run)

    def encode(self, tiling: Tiling) -> bytes:
        return tensor_map.encode(*tiling[:-1])

    def load(self, image: Program | bytes, assembler: str) -> LoadedModule:
        if isinstance(image, bytes):
            raise UnsupportedError("The simulator runs PTX, not a cubin; load the PTX that it was made from.")
        return SimModule(image, self._target, self._heap, self._submit)

    def _submit(self, code: Code, shape: Shape, arguments: Sequence[bytes], stream: int) -> None:
        def run() -> None:
            ahead = self._ahead.pop(stream, [])
            if not shape.dependent:
                ahead.clear()
            self._ahead[stream] = self._execute(code, shape, arguments, ahead)

        self._give(stream, run)

    def create_stream(self) -> Handle:
        return Handle(next(self._streams), self._drain)

    def finish_stream(self, stream: int, *, wait: bool) -> bool:
        self._drain(stream)
        return True

    def create_event(self, *, timing: bool) -> Handle:
        """Create an event, whose value is the capture in which it was last recorded."""
        return Handle(None)

    def record(self, event: Handle, stream: int) -> None:
        event.value = self._captures.get(stream)

    def wait_for(self, event: Handle, stream: int) -> None:
        if any(event.value is work for work in self._captures.values()):
            self._captures[stream] = event.value

    def finish_event(self, event: Handle, *, wait: bool) -> bool:
        self._ahead.clear()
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
        """A graph's first kernel overlaps nothing before it, nor its last anything after it."""
        for work in (self._ahead.clear, *graph.value, self._ahead.clear):
            self._give(stream, work)
