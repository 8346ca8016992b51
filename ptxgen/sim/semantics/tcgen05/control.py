"""Allocating tensor memory, and waiting for the work on it."""

from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.semantics.base import Factory, nothing, space_of
from ptxgen.sim.semantics.bulk import per_lane
from ptxgen.sim.semantics.mbarriers import Mbarriers, multicast
from ptxgen.sim.semantics.tcgen05.operands import is_pair, same_in_warp
from ptxgen.sim.semantics.warps import require_whole_warps
from ptxgen.sim.spaces import in_block
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, bytes_of
from ptxgen.sim.tensor_memory import Access, TensorMemory


def _leaders(batch: Batch) -> Array:
    require_whole_warps(batch)
    return batch.active_lanes()[::WARP_SIZE]


def _alloc(variant: Variant) -> Compute:
    def run(batch: Batch, destination: Array, columns: Array) -> None:
        leaders, memory = _leaders(batch), batch.unit(TensorMemory)
        requests = zip(leaders.tolist(), same_in_warp(batch, columns, "number of columns").tolist(), strict=True)
        starts = np.array([memory.allocate(thread, count, is_pair(variant)) for thread, count in requests], np.uint32)
        batch.memory.store(space_of(variant, "dst"), leaders, destination[leaders], bytes_of(starts))

    return run


def _dealloc(batch: Batch, address: Array, columns: Array) -> None:
    leaders = _leaders(batch).tolist()
    starts, counts = same_in_warp(batch, address, "address"), same_in_warp(batch, columns, "number of columns")
    for thread, start, count in zip(leaders, starts.tolist(), counts.tolist(), strict=True):
        batch.unit(TensorMemory).free(thread, start, count)


def _relinquish(batch: Batch) -> None:
    for thread in _leaders(batch).tolist():
        batch.unit(TensorMemory).relinquish(thread)


def _wait(variant: Variant) -> Compute:
    def run(batch: Batch) -> None:
        require_whole_warps(batch)
        batch.unit(TensorMemory).order.wait(Access.LOAD if variant.name.endswith("ld") else Access.STORE)

    return run


def _commit(variant: Variant) -> Compute:
    space = space_of(variant, "mbarrier")

    def run(batch: Batch, thread: int, mbarrier: Any, blocks: Any = None) -> None:
        unit, threads, addresses = batch.unit(Mbarriers), np.array([thread]), np.array([mbarrier])
        if blocks is not None:
            which, ranks = multicast(batch, threads, np.array([blocks]))
            threads, addresses = threads[which], in_block(addresses[which], ranks)
        if len(threads):
            slots = unit.find(space, threads, addresses)
            unit.deliver(slots[unit.state["pending"][slots] == 0])
            batch.order.commit("arriving", slots, threads)
            unit.arrive(threads, slots, 1)

    return per_lane(variant, run)


SEMANTICS: dict[str, Factory] = {
    "tcgen05.alloc": _alloc,
    "tcgen05.dealloc": lambda _: _dealloc,
    "tcgen05.relinquish_alloc_permit": lambda _: _relinquish,
    "tcgen05.commit": _commit,
    **dict.fromkeys(["tcgen05.wait::ld", "tcgen05.wait::st"], _wait),
    # Triton and CUTLASS leave these fences out around most barriers, so nothing is made to depend on them.
    **dict.fromkeys(["tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync"], nothing),
}
