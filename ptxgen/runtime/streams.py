"""Streams, events and graphs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self

from ptxgen.driver.context import Handle
from ptxgen.errors import DriverError, InputError
from ptxgen.runtime.pool import ELSEWHERE

if TYPE_CHECKING:
    from ptxgen.runtime.device import Device


class _Resource:
    def __init__(self, device: "Device", handle: Handle | None) -> None:
        self.device = device
        self._handle = handle

    @property
    def _open(self) -> Handle:
        if self._handle is None:
            raise InputError(f"This {type(self).__name__.lower()} has been closed; keep it open while it is used.")
        return self._handle

    def close(self) -> None:
        """Release the stream, event or graph. Work that has been enqueued still finishes."""
        self._handle = None

    def __reduce__(self) -> Any:
        raise InputError(f"A {type(self).__name__.lower()} belongs to its process, and cannot be pickled or copied.")


class Stream(_Resource):
    """A queue of work that runs in order, from `device.stream()`.

    Within `with stream:` it is this thread's current one.
    """

    @property
    def handle(self) -> int:
        """The driver's `CUstream`, as an integer."""
        return int(self._open.value)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __enter__(self) -> Self:
        thread = self.device._thread
        thread.outer.append((thread.stream, self._open))
        thread.stream = self.handle
        return self

    def __exit__(self, *_: object) -> None:
        thread = self.device._thread
        thread.stream = thread.outer.pop()[0]

    def synchronize(self) -> None:
        """Wait for the stream's work."""
        self.device._wait(self.device._waitable(self, "Waiting for a stream"))

    def done(self) -> bool:
        """Return whether the stream's work has finished, without waiting."""
        return self.device._backend.finish_stream(self.device._waitable(self, "Asking about a stream"), wait=False)

    def wait(self, other: "Event | object") -> None:
        """Make this stream's later work wait for an event, or for the work that is on another stream now."""
        backend = self.device._backend
        if isinstance(other, Stream) and other.device is not self.device:
            other = other.device.event().record(other)
        if not isinstance(other, Event):
            backend.order(self.device._stream_number(other), self.handle)
        elif type(other.device) is type(self.device):
            backend.wait_for(other._open, self.handle)
        else:
            other.synchronize()


class Event(_Resource):
    """A marker in a stream, from `device.event()`, which the host and other streams can wait for."""

    def __init__(self, device: "Device", timing: bool) -> None:
        super().__init__(device, device._backend.create_event(timing=timing))
        self._timing, self._recorded, self._captured = timing, False, False

    def record(self, stream: object = None) -> Self:
        """Place the event after the work that is on `stream` now, by default the current stream. Return the event."""
        number = self.device._stream_number(stream)
        self.device._backend.record(self._open, number)
        self._recorded, self._captured = True, self.device._backend.is_capturing(number)
        return self

    def _finish(self, wait: bool) -> bool:
        if self._captured:
            raise InputError("This event was recorded in a capture, where it only orders streams; record it outside.")
        return self.device._backend.finish_event(self._open, wait=wait)

    def synchronize(self) -> None:
        """Wait for the work that came before the event."""
        self._finish(True)

    def done(self) -> bool:
        """Return whether the work that came before the event has finished, without waiting."""
        return self._finish(False)

    def milliseconds_since(self, start: "Event") -> float:
        """Wait for both events, and return the milliseconds from `start` to this one. Both need `timing=True`."""
        for event in (start, self):
            if not (isinstance(event, Event) and event._timing and event._recorded and event.device is self.device):
                raise InputError("Both events must come from this device's event(timing=True), and be recorded.")
            event.synchronize()
        return self.device._backend.elapsed(start._open, self._open)


class Graph(_Resource):
    """Work that `device.capture()` recorded, with its arguments as they were then.

    It keeps its kernels and arrays alive.
    """

    def __init__(self, device: "Device") -> None:
        super().__init__(device, None)
        self._kept: object = None
        self._complete = False

    def launch(self, stream: object = None) -> None:
        """Enqueue the captured work on `stream`, by default the current one."""
        if not self._complete:
            raise InputError("This graph is not complete; launch it after its `with` block has ended without an error.")
        device = self.device
        number = device._waitable(stream, "Launching a graph")
        device._backend.replay(self._open, number)
        device._pool.busy.add(number)

    def close(self) -> None:
        """Release the graph, with the kernels and arrays that it keeps alive."""
        self._handle = self._kept = None


@contextmanager
def capture(device: "Device") -> Iterator[Graph]:
    backend, graph, kept = device._backend, Graph(device), list[object]()
    with device.stream() as stream:
        backend.kept_by_captures.append(kept)
        device._pool.busy.add(ELSEWHERE)  # The graph may run on any stream.
        try:
            try:
                backend.begin_capture(stream.handle)
                yield graph
            except BaseException:
                with suppress(DriverError):
                    backend.end_capture(stream.handle)
                raise
            graph._handle = backend.end_capture(stream.handle)
        finally:
            backend.kept_by_captures[:] = [other for other in backend.kept_by_captures if other is not kept]
    graph._kept, graph._complete = backend.hold(kept), True
