"""Bulk copies and asynchronous stores, which are run for one lane at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.memory import Place
from ptxgen.sim.semantics import atomics, memory
from ptxgen.sim.semantics.async_copy import Queue
from ptxgen.sim.semantics.base import Factory, by_name, chosen, space_of, types_of
from ptxgen.sim.semantics.mbarriers import Mbarriers, multicast
from ptxgen.sim.semantics.memory import rows_of, run_of
from ptxgen.sim.spaces import in_block, rank_of
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array

CHUNK = 16


class Stores(Queue[Place]):
    """Copies out of shared memory. Global memory changes at once, but the source is held until they are waited for."""

    def read(self, lanes: Array, addresses: Array) -> Array:
        rows, place = self._batch.memory.hold(lanes, addresses, CHUNK)
        self.add(place)
        return rows


def per_lane(variant: Variant, function: Callable[..., None]) -> Compute:
    """Return semantics that call `function` for each lane, with the batch, the lane, and its sources by name."""

    def of(value: Any, lane: int) -> Any:
        return [of(item, lane) for item in value] if isinstance(value, list | tuple) else value[lane]

    def run(batch: Batch, **sources: Any) -> None:
        for lane in batch.active_lanes().tolist():
            function(batch, lane, **{name.removeprefix("more_"): of(value, lane) for name, value in sources.items()})

    return by_name(variant, run)


def deliver(
    batch: Batch,
    lane: int,
    space: str,
    addresses: Array,
    rows: Array,
    mbarrier: Any,
    blocks: Any = None,
    size: int = 0,
    *,
    pairs: bool = False,
) -> None:
    """Send rows to shared memory, and tell an mbarrier of `size` bytes, by default theirs, when they land.

    With `pairs`, which is `.cta_group::2`, the mbarrier may lie in the other block of the destination's pair.
    """
    if not len(rows):
        return
    unit, lanes, signal = batch.unit(Mbarriers), np.array([lane]), np.array([mbarrier])
    own = batch.block_of[lane] % batch.launch.cluster_size
    receiver, listener = (int(rank_of(address, own)[0]) for address in (addresses[:1], signal))
    if blocks is not None:
        ranks = multicast(batch, lanes, np.array([blocks]))[1].tolist()
        copies = [(in_block(addresses, r), in_block(signal, r & ~1 | listener & 1 if pairs else r)) for r in ranks]
    elif receiver >> pairs == listener >> pairs:
        copies = [(addresses, signal)]
    else:
        rule = "both must lie in one block, or with .cta_group::2 in one pair"
        raise LaneFault(lane, f"copies to the block of rank {receiver} but signals that of rank {listener}; {rule}.")
    for destination, signal in copies:
        transfer = batch.memory.send(space, np.full(len(rows), lane), destination, rows)
        if not batch.memory.is_rehearsal:
            (slot,) = unit.find("shared::cluster" if pairs else space, lanes, signal).tolist()
            unit.track(slot, transfer, size or rows.size)


def _complete(batch: Batch, space: str, lanes: Array, mbarriers: Array, size: int) -> None:
    """Signal the mbarriers of a reduction into shared memory, which takes effect at once."""
    unit = batch.unit(Mbarriers)
    slots = unit.find(space, lanes, mbarriers)
    batch.order.release("arriving", slots, lanes)
    unit.expect(slots, -size)
    unit.settle(slots)


def _copy(variant: Variant) -> Compute:
    to, source = space_of(variant, "dst"), space_of(variant, "src")
    operation = chosen(variant, atomics.OPERATIONS)

    def run(batch: Batch, lane: int, dst: Any, src: Any, size: Any, mbarrier: Any = None, **more: Any) -> None:
        (lanes, sources), (_, destinations) = (run_of(lane, address, size, CHUNK) for address in (src, dst))
        if not size:
            return
        if to == "global":
            rows = batch.unit(Stores).read(lanes, sources)
        elif "left" in more:  # The bytes at either end may lie out of bounds, and arrive as anything.
            rows, inside = np.zeros(int(size), np.uint8), slice(int(more["left"]), int(size) - int(more["right"]))
            each, addresses = run_of(lane, src, size, 1)
            rows[inside] = batch.memory.load(source, each[inside], addresses[inside], 1)[:, 0]
            rows = rows.reshape(-1, CHUNK)
        else:
            rows = batch.memory.load(source, lanes, sources, CHUNK)
        if operation:
            element, ftz = types_of(variant)[-1], "noftz" not in variant.qualifiers
            atomics.combine(batch, operation, element, to, lanes, destinations, [rows], ftz=ftz)
            if mbarrier is not None:
                _complete(batch, to, lanes[:1], np.array([mbarrier]), int(size))
        elif mbarrier is not None:
            deliver(batch, lane, to, destinations, rows, mbarrier, more.get("blocks"))
        elif "byte_mask" in more:
            kept = np.tile(int(more["byte_mask"]) >> np.arange(CHUNK) & 1 == 1, len(rows))
            each, addresses = run_of(lane, dst, size, 1)
            batch.memory.store(to, each[kept], addresses[kept], rows.reshape(-1, 1)[kept])
        else:
            batch.memory.store(to, lanes, destinations, rows)

    return per_lane(variant, run)


def _wait(batch: Batch, pending: Array) -> None:
    for place in batch.unit(Stores).finished(pending):
        batch.memory.let_go(place)


def _send_each(batch: Batch, space: str, addresses: Array, rows: Array, mbarriers: Array) -> None:
    unit, lanes = batch.unit(Mbarriers), batch.active_lanes()
    transfer = batch.memory.send(space, lanes, batch.pick(addresses), rows)
    if not batch.memory.is_rehearsal:
        slots = unit.find(space, lanes, batch.pick(mbarriers))
        for slot in np.unique(slots).tolist():
            part = transfer.only(slots == slot)
            unit.track(slot, part, part.rows.size)


def _store(variant: Variant) -> Compute:
    if "mbarrier" not in variant.sources:
        return memory.SEMANTICS["st"](variant)
    space = space_of(variant, "a")
    return lambda batch, a, b, mbarrier: _send_each(batch, space, a, rows_of(batch, b), mbarrier)


def _reduce(variant: Variant) -> Compute:
    space, type_, operation = space_of(variant, "a"), types_of(variant)[-1], chosen(variant, atomics.OPERATIONS)

    def run(batch: Batch, a: Array, b: Array, mbarrier: Array) -> None:
        lanes = batch.active_lanes()
        atomics.combine(batch, operation, type_, space, lanes, batch.pick(a), [rows_of(batch, b)], ftz=False)
        _complete(batch, space, lanes, batch.pick(mbarrier), b.itemsize)

    return run if "mbarrier" in variant.sources else atomics.atomic(variant)


SEMANTICS: dict[str, Factory] = {
    **dict.fromkeys(["cp.async.bulk", "cp.reduce.async.bulk"], _copy),
    "cp.async.bulk.commit_group": lambda _: lambda batch: batch.unit(Stores).commit(),
    "cp.async.bulk.wait_group": lambda _: _wait,
    "st.async": _store,
    "red.async": _reduce,
}
