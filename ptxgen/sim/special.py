"""The values of the special registers."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.spaces import SHARED_BASE
from ptxgen.sim.storage import Array

_PROCESSORS = 128
_WARPS = 64

_Value = Callable[[Batch], Any]


def _lane_bit(batch: Batch) -> Any:
    return 1 << (batch.thread_of & (WARP_SIZE - 1))


def _shared_size(batch: Batch) -> int:
    return batch.launch.image.static_shared + batch.launch.dynamic_shared


_FIXED: dict[str, _Value] = {
    "WARP_SZ": lambda batch: WARP_SIZE,
    "%laneid": lambda batch: batch.thread_of & (WARP_SIZE - 1),
    "%warpid": lambda batch: batch.thread_of // WARP_SIZE,
    "%nwarpid": lambda batch: _WARPS,
    "%smid": lambda batch: (batch.blocks.start + batch.block_of) % _PROCESSORS,
    "%nsmid": lambda batch: _PROCESSORS,
    "%lanemask_eq": _lane_bit,
    "%lanemask_lt": lambda batch: _lane_bit(batch) - 1,
    "%lanemask_le": lambda batch: 2 * _lane_bit(batch) - 1,
    "%lanemask_ge": lambda batch: -_lane_bit(batch),
    "%lanemask_gt": lambda batch: -2 * _lane_bit(batch),
    "%dynamic_smem_size": lambda batch: batch.launch.dynamic_shared,
    "%total_smem_size": _shared_size,
    "%aggr_smem_size": lambda batch: SHARED_BASE + _shared_size(batch),
    "%cluster_ctarank": lambda batch: batch.block_of % batch.launch.cluster_size,
    "%cluster_nctarank": lambda batch: batch.launch.cluster_size,
    "%is_explicit_cluster": lambda batch: batch.launch.cluster_size > 1,
}
_SIZES = {"%ntid": "block", "%nctaid": "grid", "%cluster_nctaid": "cluster", "%nclusterid": "clusters"}
_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


def _component(register: str, axis: int) -> _Value:
    def value(batch: Batch) -> Any:
        launch = batch.launch
        if register in _SIZES:
            return getattr(launch, _SIZES[register])[axis]
        if register == "%tid":
            return np.tile(launch.coordinates(register, np.arange(launch.lanes_per_block))[axis], len(batch.blocks))
        firsts = batch.first_lane + batch.lanes[:: launch.lanes_per_block]
        return np.repeat(launch.coordinates(register, firsts)[axis], launch.lanes_per_block)

    return value


@cache
def special(name: str, dtype: np.dtype[Any]) -> Callable[[Batch], Array]:
    """Return the reader of a special register. Clocks count instructions; counters and the driver's registers are 0."""
    register, _, component = name.partition(".")
    if name in _CLOCKS:
        return lambda batch: np.full(batch.size, batch.steps).astype(dtype)
    value = _component(register, "xyz".index(component)) if component in ("x", "y", "z") else _FIXED.get(name)

    def make(batch: Batch) -> Array:
        return np.broadcast_to(np.asarray(value(batch) if value else 0).astype(dtype), batch.size)

    return lambda batch: batch.unit(make)
