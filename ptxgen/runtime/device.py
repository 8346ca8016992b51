"""`Device`: the memory, modules and streams that a GPU and the simulator have in common."""

import math
import operator
import os
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from attrs import define, field
from numpy.typing import DTypeLike, NDArray

from ptxgen.driver.context import Handle
from ptxgen.driver.declarations import LEGACY_STREAM
from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, dtype_title
from ptxgen.isa.targets import Target
from ptxgen.runtime import foreign, shipped, streams, tensor_map
from ptxgen.runtime.array import Array
from ptxgen.runtime.backend import HOST, Backend, Direction
from ptxgen.runtime.function import Function
from ptxgen.runtime.loan import Loan
from ptxgen.runtime.module import Module, Source
from ptxgen.runtime.pool import Pool
from ptxgen.runtime.streams import Event, Graph, Stream
from ptxgen.sim.storage import numpy_at

ArrayShape = int | Sequence[int]


@define
class _Thread:
    """A thread's current stream, and the streams of the enclosing `with` blocks."""

    stream: int | None = None
    outer: list[tuple[int | None, Handle]] = field(factory=list)
    journal: list[tuple[Any, ...]] | None = None
    """While an operation is being recorded, each piece of work that it gives: its kind, and then its arguments."""

    def note(self, *work: Any) -> None:
        if self.journal is not None:
            self.journal.append(work)


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


class Device:
    """A GPU or the simulator: it holds arrays, and loads and runs kernels. `get_device` returns one.

    `name` is its name for `get_device`, such as "cuda:0", and `target` is the target to build its kernels for.
    """

    def __init__(self, name: str, target: Target, backend: Backend) -> None:
        self.name, self.target = name, target
        self._backend, self._pool, self._local = backend, Pool(backend), _Local()
        self._kinds: dict[object, object] = defaultdict(object)
        self._held: deque[tuple[Handle, object]] = deque()
        """Other libraries' arrays that enqueued work uses, each with the event after which it may be released."""

    def __repr__(self) -> str:
        return f"<device {self}>"

    def empty(self, shape: ArrayShape, dtype: DTypeLike) -> Array:
        """Return an uninitialised array. A dtype may be NumPy's, ml_dtypes', torch's or a PTX name such as "bf16"."""
        return Array(self, *_sized(shape, dtype), None)

    def zeros(self, shape: ArrayShape, dtype: DTypeLike) -> Array:
        """Return an array of zeros."""
        stream = self._stream_number(None)
        self.clear(array := Array(self, *_sized(shape, dtype), stream))
        if not self._backend.is_capturing(stream):
            self._wait(stream)
        return array

    def array(self, values: Any) -> Array:
        """Return a copy of `values` on this device, in C order. The copy has finished when this returns."""
        stream = self._waitable(None, "Copying an array")
        if isinstance(values, Array) and values.device is self:
            self._catch_up(stream)
        elif isinstance(values, Array) or not foreign.is_array(values) or foreign.place_of(values) == HOST:
            host = foreign.to_numpy(values.numpy() if isinstance(values, Array) else values)
            array = Array(self, *_sized(host.shape, host.dtype), stream)
            host = np.ascontiguousarray(host, array.dtype)
            self._copy_now("HtoD", array.address, host.ctypes.data, array.nbytes, stream, host)
            return array
        elif foreign.place_of(values) != self._backend.place:
            from ptxgen.runtime.select import get_device

            return self.array(get_device(f"cuda:{foreign.place_of(values)}").array(values))
        values = values.contiguous() if foreign.is_torch(values) else values
        view = Loan(self, stream, []).look(values, "The array")
        self.copy(array := Array(self, *_sized(view.shape, view.dtype), stream), values, stream)
        self._wait(stream)
        return array

    def pinned(self, shape: ArrayShape, dtype: DTypeLike) -> NDArray[Any]:
        """Return an uninitialised NumPy array in pinned memory, which `copy` can transfer without blocking the host."""
        sizes, element, nbytes = _sized(shape, dtype)
        memory = self._backend.allocate_pinned(max(1, nbytes))
        return numpy_at(memory.value, element, sizes, None, memory)

    def copy(self, destination: object, source: object, stream: object = None) -> None:
        """Enqueue a copy between contiguous arrays of the same shape and dtype. One of them may be on the host."""
        self._thread.note("copy")
        loan = Loan(self, stream, [destination, source])
        into, out_of = (
            loan.look(destination, "The destination", or_host=True),
            loan.look(source, "The source", or_host=True),
        )
        if (into.shape, into.dtype) != (out_of.shape, out_of.dtype):
            found = [f"{view.shape} of {dtype_title(view.dtype)}" for view in (out_of, into)]
            raise InputError(f"The source is {found[0]} and the destination {found[1]}; a copy needs them alike.")
        if not (into.contiguous and out_of.contiguous and into.writable):
            raise InputError("A copy needs contiguous arrays and a destination that can be written to.")
        down, up = (
            view.place == HOST and not isinstance(x, Array) for x, view in [(destination, into), (source, out_of)]
        )
        if up and down and self._backend.place != HOST:
            raise InputError(f"Both arrays are on the host; one must be on {self.name}.")
        direction: Direction = "HtoD" if up else "DtoH" if down else "DtoD"
        address = into.address if direction == "DtoH" else loan.address(destination, into)
        if into.nbytes:
            self._backend.copy(direction, address, out_of.address, into.nbytes, loan.stream)
            loan.given()

    def clear(self, array: object, stream: object = None) -> None:
        """Enqueue setting every byte of an array to zero."""
        self._fill(array, 0, 1, stream)

    def _fill(self, array: object, word: int, width: int, stream: object = None) -> None:
        self._thread.note("fill", array, word, width)
        loan = Loan(self, stream, [array])
        view = loan.look(array, "The array")
        if not (view.contiguous and view.writable):
            raise InputError("Only a contiguous array that can be written to can be cleared.")
        if view.nbytes:
            self._backend.fill(loan.address(array, view), word, width, view.nbytes // width, loan.stream)
            loan.given()

    def tensor_map(
        self,
        array: object,
        box: int | Sequence[int],
        *,
        swizzle: int = 0,
        steps: Sequence[int] | None = None,
        fill: str = "zero",
        l2_promotion: int = 0,
        padded: bool = False,
    ) -> tensor_map.EncodedMap:
        """Return a tensor map with which TMA copies move one `box` of the array at a time.

        `box` and `steps` have a number for each axis, in the array's order. `swizzle` and `l2_promotion` are in bytes.
        `fill` is what is read past the array's edges, "zero" or "nan", and `padded` gives each 16 fp4 values 16 bytes
        of shared memory. The map keeps its array alive.
        """
        return tensor_map.encode(self, array, box, swizzle, steps, fill, l2_promotion, padded)

    def load_module(self, source: Source, *, assembler: str | None = None) -> Module:
        """Load a module from a program, PTX text, a cubin's bytes, or the path of a PTX file or a cubin.

        `assembler` chooses what compiles PTX: "driver", the default, "ptxas" or "nvjitlink".
        """
        return Module(self, source, assembler)

    def load(self, source: Source, entry: str | None = None, *, assembler: str | None = None) -> Function:
        """Load a module as `load_module` does, and return its kernel `entry`, by default its only one."""
        return self.load_module(source, assembler=assembler).function(entry)

    def load_best(self, folder: str | os.PathLike[str], name: str, *, assembler: str | None = None) -> Function:
        """Load the kernel `name` from a folder that `ptxgen gen` wrote, in the best build for this device."""
        return shipped.load_best(self, Path(folder), name, assembler)

    def stream(self, existing: object = None) -> Stream:
        """Return a new stream, which does not wait for the default stream.

        Given another library's stream as `existing`, wrap that instead; its library still owns it.
        """
        if existing is not None:
            return Stream(self, Handle(self._stream_number(existing), lambda _: existing))
        created = self._backend.create_stream()
        return Stream(self, Handle(created.value, partial(self._pool.forget, created)))

    def event(self, *, timing: bool = False) -> Event:
        """Return a new event. With `timing`, it can be used in `milliseconds_since`."""
        return Event(self, timing)

    def capture(self) -> AbstractContextManager[Graph]:
        """Capture a graph: within `with device.capture() as graph:`, this thread's work is recorded and not run."""
        return streams.capture(self)

    def synchronize(self) -> None:
        """Wait for all of the device's work, and raise any error that it caused."""
        self._require_no_capture()
        self._wait(None)

    def memory(self) -> tuple[int, int]:
        """Return the free and the total bytes of the device's memory."""
        return self._backend.memory()

    def trim(self) -> None:
        """Wait for all work, and return to the driver the memory that was kept for reuse."""
        self.synchronize()
        self._pool.workspaces.clear()
        self._pool.trim()

    @property
    def _thread(self) -> _Thread:
        return self._local.thread

    def _require_no_capture(self) -> None:
        if self._backend.any_capture():
            raise InputError("Waiting for the device would break the graph that is being captured; wait after it.")

    def _stream_number(self, stream: object) -> int:
        if type(stream) is int and (not stream or LEGACY_STREAM < stream < 1 << 64):
            return stream
        if stream is None:
            return self._thread.stream or 0
        if type(stream) is not Stream:
            return foreign.stream_number(stream)
        if stream.device is not self:
            raise InputError(f"That stream is of another device ({stream.device.name}); use one of {self.name}.")
        return stream.handle

    def _waitable(self, stream: object, what: str) -> int:
        if self._backend.is_capturing(number := self._stream_number(stream)):
            raise InputError(f"{what} cannot be captured in a graph; do it before or after the capture.")
        return number

    def _wait(self, stream: int | None) -> None:
        self._thread.note("wait")
        self._pool.wait(stream)
        self._let_go()

    def _catch_up(self, stream: int) -> None:
        """Order a stream after all work so far.

        Only the current stream is sure to exist still, so if any other has work, the host waits for the device instead.
        """
        backend, current = self._backend, self._stream_number(None)
        busy = {each for each in self._pool.busy.copy() if each >= 0} - {stream}
        if busy - {current} and not backend.any_capture():
            self._wait(None)
        elif current in busy and not backend.is_capturing(stream) and not backend.is_capturing(current):
            backend.order(current, stream)

    def _copy_now(self, direction: Direction, to: int, source: int, size: int, stream: int, host: object) -> None:
        try:
            if size:
                self._backend.copy(direction, to, source, size, stream)
                self._pool.busy.add(stream)
                self._wait(stream)
        except BaseException:
            self._backend.hold(host)  # The copy may still be under way.
            raise

    def _gave(self, stream: int, owners: list[object], *, hold: bool) -> None:
        """Note that work which uses `owners` has been enqueued. With `hold`, keep them alive until it has finished."""
        backend = self._backend
        self._pool.busy.add(stream)
        if (backend.kept_by_captures or hold) and backend.is_capturing(stream):
            for kept in backend.kept_by_captures:
                kept.extend(owners)
        elif hold and backend.place != HOST:
            try:
                backend.record(event := backend.create_event(timing=False), stream)
            except BaseException:
                backend.hold(owners)
                raise
            self._held.append((event, owners))
            self._let_go()

    def _let_go(self) -> None:
        while self._held:
            try:
                oldest = self._held.popleft()
            except IndexError:
                return
            finished = False
            try:
                finished = self._backend.finish_event(oldest[0], wait=False)
            finally:
                if not finished:
                    self._held.appendleft(oldest)
            if not finished:
                return


def _sized(shape: ArrayShape, dtype: DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    element = as_dtype(dtype)
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise InputError(f"A shape is a list of whole numbers from 0 up, not {shape!r}.")
    if (nbytes := math.prod(sizes) * element.itemsize) >= 1 << 40:
        raise InputError(f"An array of shape {sizes} is over the limit of 1 TiB; split it.")
    return sizes, element, nbytes
