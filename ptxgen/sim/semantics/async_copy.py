"""`cp.async`. Its data lands only when it is waited for."""

from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.memory import Transfer, require_aligned
from ptxgen.sim.semantics.base import Factory, by_name, space_of
from ptxgen.sim.semantics.mbarriers import Mbarriers
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, Mask


class _Work(Protocol):
    @property
    def lanes(self) -> Array: ...
    def only(self, rows: Mask) -> Self: ...


_Item = TypeVar("_Item", bound=_Work)


class Queue(Generic[_Item]):
    """Asynchronous operations that have not been waited for, in the groups that each lane has committed."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._committed = np.zeros(batch.size, np.int64)
        self._items: list[tuple[int, _Item, Array]] = []
        self.issued = 0

    def add(self, item: _Item) -> None:
        if not self._batch.memory.is_rehearsal:
            self.issued += 1
            self._items.append((self.issued, item, self._committed[item.lanes]))

    def commit(self) -> None:
        self._committed += self._batch.active_mask()

    def finished(self, pending: Array | int) -> list[_Item]:
        """Remove and return the items that the active lanes wait for: all but their latest `pending` groups."""
        limit = np.where(self._batch.active_mask(), self._committed - pending, 0)
        return self.take(lambda _, lanes, groups: groups < limit[lanes])

    def take(self, is_due: Callable[[int, Array, Array], Mask]) -> list[_Item]:
        """Remove and return the items that are due. `is_due` takes an item's number, and each row's lane and group."""
        items, self._items, taken = self._items, [], []
        for number, item, groups in items:
            due = is_due(number, item.lanes, groups)
            some, everything = due.any(), due.all()
            if some:
                taken.append(item if everything else item.only(due))
            if not everything:
                self._items.append((number, item.only(~due), groups[~due]) if some else (number, item, groups))
        return taken


class _Copies(Queue[Transfer]):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.arrivals: dict[tuple[int, int], Array] = {}
        """The lanes whose arrival is still to come, by the mbarrier's slot and the number of their last copy."""


def _issue(
    batch: Batch, dst: Array, src: Array, size: Array, src_size: Array | None = None, ignore_src: Array | None = None
) -> None:
    whole_size, lanes, sources, memory = int(size[0]), batch.active_lanes(), batch.pick(src), batch.memory
    wanted = batch.pick(src_size if src_size is not None else size if ignore_src is None else size * ~ignore_src)
    if wanted.max() > whole_size:
        raise LaneFault(
            lanes[wanted.argmax()], f"gives a source size of {wanted.max()} to a copy of {whole_size} bytes."
        )
    if (whole := wanted == whole_size).all():
        rows = memory.load("global", lanes, sources, whole_size)
    else:
        rows = np.zeros((len(lanes), whole_size), np.uint8)
        rows[whole] = memory.load("global", lanes[whole], sources[whole], whole_size)
        if len(partial := np.flatnonzero((wanted > 0) & ~whole)):
            require_aligned("global", lanes[partial], sources[partial], whole_size)
            which, byte = np.nonzero(np.arange(whole_size) < wanted[partial, None])
            which = partial[which]
            rows[which, byte] = memory.load("global", lanes[which], sources[which] + byte.astype(np.uint64), 1)[:, 0]
    batch.unit(_Copies).add(memory.send("shared", lanes, batch.pick(dst), rows))


def _wait(batch: Batch, pending: Array | int) -> None:
    transfers = (queue := batch.unit(_Copies)).finished(pending)
    for transfer in transfers:
        batch.memory.land(transfer)
    # An arrival that is still to come follows these copies too, though they did not land through its mbarrier.
    for (slot, _), lanes in queue.arrivals.items() if transfers else ():
        if len(waited := lanes[batch.active_mask()[lanes]]):
            batch.order.release("arriving", np.full(len(waited), slot), waited)


def _wait_all(batch: Batch) -> None:
    batch.unit(_Copies).commit()
    _wait(batch, 0)


def _arrive(variant: Variant) -> Compute:
    space = space_of(variant, "mbarrier")

    def run(batch: Batch, addresses: Array) -> None:
        unit, queue, lanes = batch.unit(Mbarriers), batch.unit(_Copies), batch.active_lanes()
        slots, issued = unit.find(space, lanes, batch.pick(addresses)), queue.issued
        if "noinc" not in variant.qualifiers:
            np.add.at(unit.state["pending"], slots, 1)
        batch.order.release("arriving", slots, lanes)

        def landing(slot: int) -> Callable[[int], None]:
            own = lanes[slots == slot]
            queue.arrivals[slot, issued] = np.union1d(queue.arrivals.get((slot, issued), own), own)

            def land(channel: int) -> None:
                queue.arrivals.pop((slot, issued), None)
                for transfer in queue.take(lambda number, senders, _: np.isin(senders, own) & (number <= issued)):
                    batch.memory.land(transfer, channel)
                unit.state["pending"][slot] -= len(own)

            return land

        for slot in np.unique(slots).tolist():
            unit.defer(slot, landing(slot))

    return run


SEMANTICS: dict[str, Factory] = {
    "cp.async": lambda variant: by_name(variant, _issue),
    "cp.async.commit_group": lambda _: lambda batch: batch.unit(_Copies).commit(),
    "cp.async.wait_group": lambda _: _wait,
    "cp.async.wait_all": lambda _: _wait_all,
    "cp.async.mbarrier.arrive": _arrive,
}
