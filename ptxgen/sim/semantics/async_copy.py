"""`cp.async`. The destination is poisoned when a copy is issued, and the data lands only when it is waited for."""

import numpy as np
from attrs import frozen

from ptxgen.sim.batch import Access, Batch, LaneFault
from ptxgen.sim.semantics.base import Factory, refuse
from ptxgen.sim.semantics.memory import load, require_aligned, shared_offsets
from ptxgen.sim.storage import POISON, Array, rows_of


@frozen
class _Copy:
    """An entry for each lane."""

    lanes: Array
    offsets: Array
    data: Array
    group: Array

    def only(self, which: Array) -> "_Copy":
        return _Copy(self.lanes[which], self.offsets[which], self.data[which], self.group[which])


class _Queue:
    def __init__(self, batch: Batch) -> None:
        self.committed = np.zeros(batch.size, np.int64)
        self.copies: list[_Copy] = []


def _issue(batch: Batch, destinations: Array, sources: Array, sizes: Array, limit: Array | None = None) -> None:
    size, lanes = int(sizes[0]), batch.active_lanes()
    if limit is None:
        wanted = batch.pick(sizes)
    else:
        wanted = batch.pick(np.where(limit, 0, sizes) if limit.dtype == np.bool_ else limit)
    if wanted.max() > size:
        raise LaneFault(lanes[wanted.argmax()], f"gives a source size of {wanted.max()} to a copy of {size} bytes.")
    sources = batch.pick(sources)
    data = np.zeros((len(lanes), size), np.uint8)
    whole, partial = wanted == size, (wanted > 0) & (wanted < size)
    data[whole] = load(batch, "global", lanes[whole], sources[whole], size)
    if partial.any():
        require_aligned("global", lanes[partial], sources[partial], size)
        for byte in range(size):
            which = partial & (wanted > byte)
            data[which, byte] = load(batch, "global", lanes[which], sources[which] + byte, 1)[:, 0]
    offsets = shared_offsets(batch, lanes, batch.pick(destinations), size)
    batch.notify(Access("issue", "shared", lanes, offsets, size, data))
    rows_of(batch.shared, size)[offsets // size] = np.void(bytes([POISON] * size))
    queue = batch.unit(_Queue)
    queue.copies.append(_Copy(lanes, offsets, data, queue.committed[lanes]))


def _commit(batch: Batch) -> None:
    batch.unit(_Queue).committed += batch.active_mask()


def _wait(batch: Batch, pending: Array | int) -> None:
    queue, active = batch.unit(_Queue), batch.active_mask()
    finished = queue.committed - pending
    waiting = []
    for copy in queue.copies:
        due = active[copy.lanes] & (copy.group < finished[copy.lanes])
        if due.any():
            landed, size = copy if due.all() else copy.only(due), copy.data.shape[1]
            batch.notify(Access("land", "shared", landed.lanes, landed.offsets, size, landed.data))
            rows_of(batch.shared, size)[landed.offsets // size] = rows_of(landed.data.ravel(), size)
        if not due.all():
            waiting.append(copy.only(~due) if due.any() else copy)
    queue.copies = waiting


def _wait_all(batch: Batch) -> None:
    _commit(batch)
    _wait(batch, 0)


SEMANTICS: dict[str, Factory] = {
    "cp.async": lambda variant: refuse(variant) if "policy" in variant.sources else _issue,
    "cp.async.commit_group": lambda _: _commit,
    "cp.async.wait_group": lambda _: _wait,
    "cp.async.wait_all": lambda _: _wait_all,
}
