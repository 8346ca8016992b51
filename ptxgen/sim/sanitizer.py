"""Finding the shared-memory hazards that running in lock-step would hide."""

import numpy as np

from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import SHARED_BASE, Access, Batch, LaneFault, Observer
from ptxgen.sim.storage import Array

_NOBODY = -1


class _Touches:
    """For each byte, a thread that has touched it since the last barrier, and at which PTX line."""

    def __init__(self, size: int) -> None:
        self.thread = np.full(size, _NOBODY, np.int16)
        self.line = np.zeros(size, np.int32)

    def record(self, where: Array, threads: Array, line: int) -> None:
        self.thread[where], self.line[where] = threads, line

    def by_another_warp(self, where: Array, threads: Array) -> Array:
        others = self.thread[where]
        conflict: Array = (others != _NOBODY) & (others // WARP_SIZE != threads // WARP_SIZE)
        return conflict


class Sanitizer(Observer):
    """Stops at a race between two warps on shared memory, or at the use of bytes that `cp.async` has not delivered.

    Several threads may store one value to one address, as compilers have them do.
    """

    def start(self, batch: Batch) -> None:
        size = len(batch.shared)
        # Two readers from different warps are enough: any writer is in another warp than one of them.
        self._readers = _Touches(size), _Touches(size)
        self._writers = _Touches(size)
        self._in_flight = _Touches(size)
        self._values = np.zeros(size, np.uint8)

    def barrier(self, batch: Batch) -> None:
        blocks = np.unique(batch.block_of[batch.active_lanes()])
        for touches in (*self._readers, self._writers):
            touches.thread.reshape(len(batch.blocks), batch.shared_stride)[blocks] = _NOBODY

    def access(self, batch: Batch, access: Access) -> None:
        if access.space != "shared":
            return
        where = (access.addresses[:, None] + np.arange(access.size)).ravel()
        lanes = np.repeat(access.lanes, access.size)
        threads, line = batch.thread_of[lanes].astype(np.int16), batch.instruction.line

        def refuse(conflict: Array, touches: _Touches, what: str) -> None:
            if conflict.any():
                first = conflict.argmax()
                byte, verb = where[first], "reads" if access.kind == "read" else "writes"
                other = batch.describe(lanes[first] - threads[first] + touches.thread[byte])
                address = SHARED_BASE + byte % batch.shared_stride
                message = what.format(other=other, line=f"PTX line {touches.line[byte]}")
                raise LaneFault(lanes[first], f"{verb} shared address {address:#x}, {message}")

        if access.kind == "land":
            self._in_flight.thread[where] = _NOBODY
            self._writers.record(where, threads, line)
            return
        in_flight, stored = self._in_flight.thread[where] != _NOBODY, self._writers.by_another_warp(where, threads)
        undelivered = "which {other} is still copying to ({line}).\nCommit the cp.async and wait for its group first."
        race = "which {other} %s at {line}.\nThat is a race: put a barrier between the two."
        if access.data is None:
            refuse(in_flight, self._in_flight, undelivered)
            refuse(stored, self._writers, race % "wrote")
            latest, earlier = self._readers
            displaced = where[latest.by_another_warp(where, threads)]
            earlier.thread[displaced], earlier.line[displaced] = latest.thread[displaced], latest.line[displaced]
            latest.record(where, threads, line)
            rivals = latest.by_another_warp(where, threads)
            earlier.record(where[rivals], threads[rivals], line)
            return
        data = access.data.ravel()
        changes = self._values[where] != data
        refuse(in_flight & changes, self._in_flight, undelivered)
        refuse(stored & changes, self._writers, race % "wrote")
        for readers in self._readers:
            refuse(readers.by_another_warp(where, threads), readers, race % "read")
        self._values[where] = data
        self._writers.record(where, threads, line)
        refuse(self._values[where] != data, self._writers, race % "writes too,")
        if access.kind == "issue":
            self._in_flight.record(where, threads, line)
