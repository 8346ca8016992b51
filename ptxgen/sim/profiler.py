"""Counting what each line of PTX does. These are counts, not times."""

import numpy as np
from attrs import define

from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Access, Batch, Observer
from ptxgen.sim.storage import Array

_BANKS = 32
_BANK_BYTES = 4
_SECTOR_BYTES = 32


@define
class LineCounts:
    spelling: str
    warps: int = 0
    """How often a warp ran the line."""
    bank_conflicts: int = 0
    """Passes through shared memory beyond the fewest possible."""
    bytes_used: int = 0
    bytes_moved: int = 0
    """Global memory moves in whole 32-byte sectors."""


class Profiler(Observer):
    def __init__(self) -> None:
        self.lines: dict[int, LineCounts] = {}

    def _counts(self, batch: Batch) -> LineCounts:
        return self.lines.setdefault(batch.instruction.line, LineCounts(batch.instruction.spelling))

    def instruction(self, batch: Batch) -> None:
        if warps := int(batch.active_mask().reshape(-1, WARP_SIZE).any(axis=1).sum()):
            self._counts(batch).warps += warps

    def access(self, batch: Batch, access: Access) -> None:
        counts = self._counts(batch)
        if access.space == "global":
            warps = access.lanes // WARP_SIZE
            counts.bytes_used += access.size * len(_distinct(warps, access.addresses)[0])
            counts.bytes_moved += _SECTOR_BYTES * len(_distinct(warps, access.addresses // _SECTOR_BYTES)[0])
        elif access.space == "shared" and access.kind != "land":
            # One pass serves as many lanes as fill the banks; a wide access takes a run of banks as one.
            width = max(access.size, _BANK_BYTES)
            slots = _BANKS * _BANK_BYTES // width
            passes, units = _distinct(access.lanes // slots, access.addresses // width)
            depth = np.bincount(passes * slots + units % slots, minlength=batch.size).reshape(-1, slots).max(axis=1)
            counts.bank_conflicts += int(np.maximum(depth - 1, 0).sum())


def _distinct(groups: Array, values: Array) -> tuple[Array, Array]:
    """The distinct (group, value) pairs."""
    order = np.lexsort((values, groups))
    groups, values = groups[order], values[order]
    fresh = np.ones(len(order), np.bool_)
    fresh[1:] = (groups[1:] != groups[:-1]) | (values[1:] != values[:-1])
    return groups[fresh], values[fresh]
