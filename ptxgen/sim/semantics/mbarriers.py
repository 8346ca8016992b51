"""mbarriers. The copies that one tracks land only when a thread waits for it."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.memory import Kind, Transfer
from ptxgen.sim.order import channel_of
from ptxgen.sim.semantics.base import Factory, by_name, space_of
from ptxgen.sim.spaces import GENERIC, in_block
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, Mask

_SIZE = 8
_LIMIT = 1 << 20
_STATE = np.dtype([(name, np.int64) for name in ("phase", "pending", "expected", "bytes", "valid", "layout")])


def multicast(batch: Batch, lanes: Array, blocks: Array) -> tuple[Array, Array]:
    """Expand the lanes' masks of blocks: for each set bit, return which of the lanes has it, and the block's rank."""
    size = batch.launch.cluster_size
    if (wrong := blocks >> size != 0).any():
        raise LaneFault(lanes[wrong.argmax()], f"names the blocks {blocks[wrong][0]:#b} of a cluster of {size}.")
    which, ranks = np.nonzero(blocks[:, None] >> np.arange(size) & 1)
    return which, ranks


class Mbarriers:
    """The state of a batch's mbarriers, with a slot for each one that has been initialised."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._slots = np.zeros(len(batch.memory.shared.data) // _SIZE, np.int64)
        self.state = np.zeros(1, _STATE)  # Slot 0 is never valid.
        self._due: defaultdict[int, list[Callable[[int], None]]] = defaultdict(list)

    def init(self, space: str, lanes: Array, addresses: Array, counts: Array, layout: bool) -> None:
        if (wrong := (counts < 1) | (counts >= _LIMIT)).any():
            raise LaneFault(
                lanes[wrong.argmax()], f"gives an mbarrier the count {counts[wrong][0]}, not 1 to 2^20 - 1."
            )
        memory = self._batch.memory
        memory.store(space, lanes, addresses, counts.astype(np.uint64).view(np.uint8).reshape(-1, _SIZE))
        index = memory.locate_shared(space, lanes, addresses, _SIZE).units
        if len(new := np.unique(index[self._slots[index] == 0])):
            self._slots[new] = len(self.state) + np.arange(len(new))
            self.state = np.concatenate([self.state, np.zeros(len(new), _STATE)])
        fresh = np.zeros(len(lanes), _STATE)
        fresh["pending"], fresh["expected"], fresh["valid"], fresh["layout"] = counts, counts, True, layout
        self.state[self._slots[index]] = fresh

    def find(self, space: str, lanes: Array, addresses: Array) -> Array:
        memory = self._batch.memory
        slots = self._slots[memory.locate_shared(space, lanes, addresses, _SIZE).units]
        if not (valid := self.state["valid"][slots]).all():
            first = valid.argmin()
            raise LaneFault(
                lanes[first],
                f"uses an uninitialised mbarrier at shared address {int(addresses[first]) % GENERIC:#x}.\n"
                "Run mbarrier.init first, and then a barrier.",
            )
        memory.load(space, lanes, addresses, _SIZE, Kind.STRONG, vital=True)
        return slots

    def expect(self, slots: Array, sizes: Array | int) -> None:
        np.add.at(self.state["bytes"], slots, np.asarray(sizes, np.int64))

    def arrive(self, lanes: Array, slots: Array, counts: Array | int) -> None:
        state = self.state
        np.subtract.at(state["pending"], slots, np.asarray(counts, np.int64))
        self.settle(slots)
        if (over := state["pending"][slots] < 0).any():
            raise LaneFault(lanes[over.argmax()], "arrives at an mbarrier whose phase already has all its arrivals.")

    def settle(self, slots: Array) -> None:
        """End the phases that have all their arrivals and bytes."""
        state, slots = self.state, np.unique(slots)
        self._batch.changes += 1
        while len(slots := slots[(state["pending"][slots] <= 0) & (state["bytes"][slots] == 0)]):
            state["phase"][slots] += 1
            state["pending"][slots] += state["expected"][slots]
            self._batch.order.forward("arriving", "arrived", slots)
            slots = slots[state["expected"][slots] > 0]

    def defer(self, slot: int, action: Callable[[int], None]) -> None:
        """Run `action` once a thread waits for the mbarrier. It is given the channel through which its copies land."""
        self._due[slot].append(action)
        self._batch.changes += 1

    def track(self, slot: int, transfer: Transfer, size: int) -> None:
        def land(channel: int) -> None:
            self._batch.memory.land(transfer, channel)
            self.state["bytes"][slot] -= size

        self._batch.order.release("arriving", np.array([slot]), transfer.place.lanes[:1])
        self.defer(slot, land)

    def deliver(self, slots: Array) -> None:
        if self._due and len(due := self._due.keys() & set(np.unique(slots).tolist())):
            for slot in sorted(due):
                for action in self._due.pop(slot):
                    action(channel_of(slot))
                self._batch.order.signal("arriving", slot)
            self.settle(np.array(sorted(due)))


def _signal(variant: Variant) -> Compute:
    """The arrivals, `expect_tx` and `complete_tx`."""
    space, name = space_of(variant, "mbarrier"), variant.name

    def run(batch: Batch, mbarrier: Array, **given: Array) -> Array:
        unit, lanes, addresses = batch.unit(Mbarriers), batch.active_lanes(), batch.pick(mbarrier)
        if "blocks" in given:
            which, ranks = multicast(batch, lanes, batch.pick(given["blocks"]))
            lanes, addresses = lanes[which], in_block(addresses[which], ranks)
        token = np.zeros(batch.size, np.uint64)
        if not len(lanes):
            return token
        slots, state = unit.find(space, lanes, addresses), unit.state
        if "arrive" in name:
            unit.deliver(slots[state["pending"][slots] == 0])
        if "bytes" in given:
            unit.expect(slots, given["bytes"][lanes].astype(np.int64) * (-1 if "complete" in name else 1))
        if "arrive" not in name:
            unit.settle(slots)
            return token
        counts, phases = given["count"][lanes].astype(np.int64) if "count" in given else 1, state["phase"][slots]
        token[lanes] = phases | state["pending"][slots] << 32
        if "drop" in name:
            np.subtract.at(state["expected"], slots, counts)
        batch.order.release("arriving", slots, lanes)
        unit.arrive(lanes, slots, counts)
        if "noComplete" in name and (ended := state["phase"][slots] != phases).any():
            raise LaneFault(lanes[ended.argmax()], "ends the phase of an mbarrier with a .noComplete arrival.")
        return token

    return by_name(variant, run)


def _wait(variant: Variant) -> Compute:
    space = space_of(variant, "mbarrier")

    def run(batch: Batch, mbarrier: Array, awaited: Array, *_: Array) -> Array:
        unit, lanes, awaited = batch.unit(Mbarriers), batch.active_lanes(), batch.pick(awaited)
        slots = unit.find(space, lanes, batch.pick(mbarrier))

        def has_ended() -> Mask:
            return (unit.state["phase"][slots] ^ awaited.astype(np.int64)) & 1 == 1

        unit.deliver(slots[~has_ended()])
        ended = has_ended()
        batch.polled |= not ended.all()
        batch.order.acquire("arrived", slots[ended], lanes[ended])
        return batch.spread(ended)

    return run


def _set_up(variant: Variant) -> Compute:
    """`init`, `inval` and `check_layout`."""
    space, layout = space_of(variant, "mbarrier"), "layout::v1" in variant.qualifiers

    def run(batch: Batch, mbarrier: Array, count: Array | None = None) -> Array | None:
        unit, lanes = batch.unit(Mbarriers), batch.active_lanes()
        if count is not None:
            unit.init(space, lanes, batch.pick(mbarrier), batch.pick(count), layout)
            return None
        slots = unit.find(space, lanes, batch.pick(mbarrier))
        unit.state["valid"][slots] = variant.name != "mbarrier.inval"
        return batch.spread(unit.state["layout"][slots] == layout)

    return run


_ARRIVALS = [f"{name}{tail}" for name in ("arrive", "arrive_drop") for tail in ("", ".expect_tx", ".noComplete")]

SEMANTICS: dict[str, Factory] = {
    **{f"mbarrier.{name}": _set_up for name in ("init", "inval", "check_layout")},
    "mbarrier.pending_count": lambda _: lambda batch, token: (token >> 32).astype(np.uint32),
    **{f"mbarrier.{name}": _signal for name in (*_ARRIVALS, "expect_tx", "complete_tx")},
    **{f"mbarrier.{name}_wait{parity}": _wait for name in ("test", "try") for parity in ("", ".parity")},
}
