"""Finding the shared-memory hazards that running in lock-step would hide."""

import numpy as np

from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import SHARED_BASE, Access, Batch, LaneFault, Observer
from ptxgen.sim.storage import Array

_NOBODY = -1

_UNDELIVERED = "which {other} is still copying to ({line}).\nCommit the cp.async and wait for its group first."
_RACE = "which {other} %s at {line}.\nThat is a race: put a barrier between the two."


class _Marks:
    """For each byte, a thread or nobody, and a PTX line."""

    def __init__(self, size: int) -> None:
        self.thread = np.full(size, _NOBODY, np.int16)
        self.line = np.zeros(size, np.int32)

    def put(self, where: Array, threads: Array, lines: Array | int) -> None:
        self.thread[where], self.line[where] = threads, lines

    def of_another_warp(self, where: Array, threads: Array) -> Array:
        others = self.thread[where]
        return (others != _NOBODY) & (others // WARP_SIZE != threads // WARP_SIZE)


class _Witnesses:
    """Who has touched each byte since the last barrier. Two warps are enough: any warp differs from one of them."""

    def __init__(self, size: int) -> None:
        self.marks = _Marks(size), _Marks(size)

    def add(self, where: Array, threads: Array, line: int) -> None:
        latest, other = self.marks
        displaced = where[latest.of_another_warp(where, threads)]
        other.put(displaced, latest.thread[displaced], latest.line[displaced])
        latest.put(where, threads, line)
        rivals = latest.of_another_warp(where, threads)  # Several warps in this one instruction.
        other.put(where[rivals], threads[rivals], line)


class Sanitizer(Observer):
    """Stops at a race between two warps on shared memory, or at the use of bytes that `cp.async` has not delivered.

    Several threads may store one value to one address, as compilers have them do.
    """

    def start(self, batch: Batch) -> None:
        size = len(batch.shared)
        self._readers, self._writers, self._in_flight = _Witnesses(size), _Witnesses(size), _Marks(size)
        self._values = np.zeros(size, np.uint8)

    def barrier(self, batch: Batch) -> None:
        blocks = np.unique(batch.block_of[batch.active_lanes()])
        for marks in (*self._readers.marks, *self._writers.marks):
            marks.thread.reshape(len(batch.blocks), batch.shared_stride)[blocks] = _NOBODY

    def access(self, batch: Batch, access: Access) -> None:
        if access.space != "shared":
            return
        where = (access.addresses[:, None] + np.arange(access.size)).ravel()
        lanes = np.repeat(access.lanes, access.size)
        threads, line = batch.thread_of[lanes].astype(np.int16), batch.instruction.line

        def refuse(conflict: Array, marks: _Marks, what: str) -> None:
            if conflict.any():
                first = conflict.argmax()
                byte, verb = where[first], "reads" if access.kind == "read" else "writes"
                other = batch.describe(lanes[first] - threads[first] + marks.thread[byte])
                message = what.format(other=other, line=f"PTX line {marks.line[byte]}")
                address = SHARED_BASE + byte % batch.shared_stride
                raise LaneFault(lanes[first], f"{verb} shared address {address:#x}, {message}")

        if access.kind == "land":
            self._in_flight.thread[where] = _NOBODY
            self._writers.add(where, threads, line)
            return
        data = None if access.data is None else access.data.ravel()
        matters = True if data is None else self._values[where] != data
        refuse((self._in_flight.thread[where] != _NOBODY) & matters, self._in_flight, _UNDELIVERED)
        for marks in self._writers.marks:
            refuse(marks.of_another_warp(where, threads) & matters, marks, _RACE % "wrote")
        if data is None:
            self._readers.add(where, threads, line)
            return
        for marks in self._readers.marks:
            refuse(marks.of_another_warp(where, threads), marks, _RACE % "read")
        self._values[where] = data
        self._writers.add(where, threads, line)
        refuse(self._values[where] != data, self._writers.marks[0], _RACE % "also writes")
        if access.kind == "issue":
            self._in_flight.put(where, threads, line)
