"""The barriers of a block and of a cluster, and fences."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.semantics.base import Factory, by_name, nothing
from ptxgen.sim.step import Compute, Step
from ptxgen.sim.storage import Array, Mask, uniform

_NAMES = ("bar", "bar.cta", "barrier", "barrier.cta")
WAITS = [f"{name}.{action}" for name in _NAMES for action in ("sync", "red")]
ARRIVALS = [f"{name}.arrive" for name in _NAMES]

_BARRIERS = 16


def _slots(batch: Batch, lanes: Array, barrier: Array, threads: Array | None = None) -> Array:
    """Return a number for the barrier that each of the lanes names."""
    if uniform(barrier).max() >= _BARRIERS and (wrong := barrier[lanes] >= _BARRIERS).any():
        lane = lanes[wrong.argmax()]
        raise LaneFault(lane, f"names barrier {barrier[lane]}; a block has barriers 0 to 15.")
    if threads is not None and (wrong := threads[lanes] % WARP_SIZE != 0).any():
        lane = lanes[wrong.argmax()]
        raise LaneFault(lane, f"gives a barrier {threads[lane]} threads, which is not a multiple of 32.")
    return batch.block_of[lanes] * _BARRIERS + barrier[lanes]


def leaders(lanes: Array) -> Array:
    """Return the first of these lanes in each warp."""
    warps = lanes // WARP_SIZE
    return lanes[np.concatenate([[True], warps[1:] != warps[:-1]])] if len(lanes) else lanes


def active_leaders(batch: Batch) -> Array:
    return batch.lanes[::WARP_SIZE] if batch.active is None else leaders(batch.active_lanes())


class Barriers:
    """The barriers of a batch's blocks. A warp arrives, and counts as 32 threads, once all its live lanes have come."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._arrived = np.zeros(len(batch.blocks) * _BARRIERS, np.int64)

    def arrive(self, barrier: Array, threads: Array) -> None:
        batch, lanes = self._batch, active_leaders(self._batch)
        slots = _slots(batch, lanes, barrier, threads)
        np.add.at(self._arrived, slots, WARP_SIZE)
        self._arrived[slots] %= np.maximum(threads[lanes], 1)
        batch.order.release("barrier", slots, lanes)
        batch.changes += 1

    def complete(self, waiting: Sequence[tuple[Step, Mask]]) -> Mask:
        """Return the lanes whose barrier is complete. Warps may reach one barrier through different instructions."""
        batch = self._batch
        slots, expected = np.full(batch.size, -1), np.zeros(batch.size, np.int64)
        for batch.step, mask in waiting:
            lanes, sources = np.flatnonzero(mask), batch.step.sources
            threads = sources["threads"](batch) if "threads" in sources else None
            slots[lanes] = _slots(batch, lanes, sources["barrier"](batch), threads)
            expected[lanes] = 0 if threads is None else threads[lanes]
        live, named = batch.live.reshape(-1, WARP_SIZE), slots.reshape(-1, WARP_SIZE)
        slot, running, blocks = named.max(axis=1), live.any(axis=1), batch.block_of[::WARP_SIZE]
        here = (slot >= 0) & ((named == slot[:, None]) == live).all(axis=1)
        counts = self._arrived + WARP_SIZE * np.bincount(slot[here], minlength=len(self._arrived))
        everyone = WARP_SIZE * np.bincount(blocks[running], minlength=len(batch.blocks))
        wanted = expected.reshape(live.shape).max(axis=1)
        done = here & (counts[slot] >= np.where(wanted > 0, wanted, everyone[blocks]))
        self._arrived[slot[done]] = 0
        batch.order.release("barrier", slot[done], batch.lanes[::WARP_SIZE][done])
        return np.repeat(done, WARP_SIZE)


def _wait(variant: Variant) -> Compute:
    def run(batch: Batch, barrier: Array, threads: Array | None = None, c: Array | None = None) -> Any:
        lanes = active_leaders(batch)
        batch.order.join("barrier", _slots(batch, lanes, barrier), lanes)
        if c is None:
            return None
        slots, length = _slots(batch, batch.active_lanes(), barrier), len(batch.blocks) * _BARRIERS
        ayes = np.bincount(slots[batch.pick(c)], minlength=length)[slots]
        if "popc" in variant.qualifiers:
            return batch.spread(ayes.astype(np.uint32))
        return batch.spread(ayes > 0 if "or" in variant.qualifiers else ayes == np.bincount(slots)[slots])

    return by_name(variant, run)


class ClusterBarrier:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._arrivals = np.zeros(batch.size, np.int64)
        self._pending = np.zeros(batch.size, np.bool_)

    def _key(self, lanes: Array) -> Array:
        """Return a key for each lane's cluster and phase, since two phases can be open at once."""
        return self._batch.block_of[lanes] // self._batch.launch.cluster_size * 2 + self._arrivals[lanes] % 2

    def _turn(self, arriving: bool, mistake: str) -> Array:
        lanes = self._batch.active_lanes()
        if (wrong := self._pending[lanes] == arriving).any():
            raise LaneFault(lanes[wrong.argmax()], mistake)
        self._pending[lanes] = arriving
        self._arrivals[lanes] += arriving
        self._batch.changes += 1
        return leaders(lanes)

    def arrive(self) -> None:
        lanes = self._turn(True, "arrives at the cluster's barrier a second time, without having waited.")
        self._batch.order.release("cluster", self._key(lanes), lanes)

    def wait(self) -> None:
        lanes = self._turn(False, "waits at the cluster's barrier without having arrived.")
        self._batch.order.acquire("cluster", self._key(lanes), lanes)

    def has_completed(self) -> Mask:
        launch = self._batch.launch
        size = launch.cluster_size * launch.lanes_per_block
        least = np.where(self._batch.live, self._arrivals, 1 << 62).reshape(-1, size).min(axis=1)
        return np.repeat(least, size) >= self._arrivals


def _fence(variant: Variant) -> Compute:
    beyond_cluster = not {"cta", "cluster"} & set(variant.qualifiers)
    return lambda batch: batch.order.fence(active_leaders(batch), beyond_cluster)


SEMANTICS: dict[str, Factory] = {
    **dict.fromkeys(WAITS, _wait),
    **dict.fromkeys(ARRIVALS, lambda _: lambda batch, *sources: batch.unit(Barriers).arrive(*sources)),
    "barrier.cluster.arrive": lambda _: lambda batch: batch.unit(ClusterBarrier).arrive(),
    "barrier.cluster.wait": lambda _: lambda batch: batch.unit(ClusterBarrier).wait(),
    **dict.fromkeys(["fence", "membar"], _fence),
    **dict.fromkeys(["fence.proxy", "membar.proxy"], nothing),
}
