"""Allocating device memory. Freed blocks are kept for reuse, since the driver's own allocator waits for the GPU."""

import itertools
from contextlib import suppress
from typing import Any

from ptxgen.driver.context import SPARE_BYTES, Handle
from ptxgen.driver.declarations import PER_THREAD_STREAM
from ptxgen.driver.status import Status
from ptxgen.errors import DriverError
from ptxgen.runtime.backend import HOST, Backend

ELSEWHERE = -1
"""The stream number that stands for streams which ptxgen does not know."""

_MOST_SPARES = 1024


class Block:
    """An array's memory, which goes back to its pool with the last reference."""

    __slots__ = ("_memory", "_pool", "_size", "address", "exported")

    def __init__(self, pool: "Pool", memory: Handle, size: int) -> None:
        self._pool, self._memory, self._size = pool, memory, size
        self.address: int = memory.value
        self.exported = False

    def __del__(self) -> None:
        if self.exported:
            self._pool.busy.add(ELSEWHERE)
        self._pool.give(self._memory, self._size)


class Pool:
    """A device's spare blocks of memory, and the streams that may still be using them.

    A spare block is safe for work that is ordered after all the `busy` streams. A stream is marked busy after it is
    given work, and unmarked before it is waited for, so threads need no lock.
    """

    def __init__(self, backend: Backend) -> None:
        self.busy: set[int] = set()
        self.workspaces: dict[int, Any] = {}
        """By stream, the scratch memory that operations on that stream share."""
        self._in_foreign_graphs: list[Block] = []
        self._backend = backend
        self._reuses = backend.place != HOST  # On the simulator a stale address must hit nothing.
        self._spares: dict[int, list[Handle]] = {}
        self._spare_bytes = self._spare_count = 0
        self._waits = itertools.count(ELSEWHERE - 1, -1)

    def take(self, size: int, stream: int | None) -> Block:
        """Return a block whose first use will be on `stream`, or on any stream if that is None."""
        size, busy = size or 1, self.busy  # The driver refuses a size of 0.
        if spares := self._spares.get(size):
            try:
                memory = spares.pop()  # First, so that its last work is marked by the time that is looked at.
            except IndexError:
                return self.take(size, stream)
            if not busy or (stream in busy and len(busy) == 1 and stream != PER_THREAD_STREAM):
                self._spare_bytes -= size
                self._spare_count -= 1
                return Block(self, memory, size)
            spares.append(memory)
        return Block(self, self._allocate(size), size)

    def keep_for_capture(self, block: Block, stream: int) -> None:
        """Never reuse `block` if another library is capturing `stream`, since nothing tells when its graph dies."""
        if not self._backend.kept_by_captures and self._backend.is_capturing(stream):
            self._in_foreign_graphs.append(block)

    def _allocate(self, size: int) -> Handle:
        try:
            return self._backend.allocate(size)
        except DriverError as error:
            if error.status != Status.OUT_OF_MEMORY or self._backend.any_capture():
                raise
        self.trim()
        try:
            return self._backend.allocate(size)
        except DriverError as error:
            free, total = self._backend.memory()
            sizes = f"{size:,} bytes were asked for, and {free:,} of {total:,} are free."
            raise DriverError(f"{error} {sizes}", error.status) from None

    def give(self, memory: Handle, size: int) -> None:
        if not self._reuses:
            return
        self._spares.setdefault(size, []).append(memory)
        self._spare_bytes += size
        self._spare_count += 1
        if (self._spare_bytes > SPARE_BYTES or self._spare_count > _MOST_SPARES) and not self._backend.any_capture():
            del memory
            with suppress(DriverError):  # The garbage collector may be the caller.
                self.trim()

    def forget(self, _owner: Handle, stream: int) -> None:
        """Note that a stream is about to be destroyed. Its number may be reused while its work is still running."""
        if stream in self.busy:
            self.busy.add(ELSEWHERE)
        self.workspaces.pop(stream, None)

    def trim(self) -> None:
        self._spares, self._spare_bytes, self._spare_count = {}, 0, 0
        self.wait(None)

    def wait(self, stream: int | None) -> None:
        """Wait for one stream, or for all if `stream` is None."""
        self.busy.add(waiting := next(self._waits))
        known = {each for each in self.busy.copy() if each >= ELSEWHERE}
        finished = known if stream is None else known & {stream} - {PER_THREAD_STREAM}
        self.busy -= finished
        try:
            if stream is None:
                self._backend.synchronize()
            else:
                self._backend.finish_stream(stream, wait=True)
        except BaseException:
            self.busy |= finished
            raise
        finally:
            self.busy.discard(waiting)
