"""Counting what each line of PTX does. These are counts, not times."""

from collections.abc import Mapping

import numpy as np
from attrs import define

from ptxgen.errors import Location
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch, Observer
from ptxgen.sim.memory import Place
from ptxgen.sim.storage import Array

_BANKS = 32
_BANK_BYTES = 4
_SECTOR_BYTES = 32
_OWN_PATH = ("cp.async.bulk", "cp.reduce", "cp.async.mbarrier", "mbarrier", "wgmma", "wmma", "st.bulk", "cluster")
"""The instructions that do not reach shared memory lane by lane, and so have no bank conflicts."""


@define
class LineCounts:
    spelling: str
    origin: Location | None
    warps: int = 0
    """How often a warp ran the line."""
    threads: int = 0
    bank_conflicts: int = 0
    """Passes through shared memory beyond the fewest possible."""
    sectors_used: float = 0
    """The bytes of global memory that were asked for, in sectors of 32."""
    sectors_moved: int = 0


class Profiler(Observer):
    def __init__(self, origins: Mapping[int, Location]) -> None:
        self.lines: dict[int, LineCounts] = {}
        self._origins = origins

    def _counts(self, batch: Batch) -> LineCounts:
        line, spelling = batch.step.instruction.line, batch.step.instruction.spelling
        if line not in self.lines:
            self.lines[line] = LineCounts(spelling, self._origins.get(line))
        return self.lines[line]

    def step(self, batch: Batch) -> None:
        if batch.step.instruction.line:
            counts, active = self._counts(batch), batch.active_mask()
            counts.warps += int(np.count_nonzero(np.packbits(active).view(np.uint32)))
            counts.threads += int(np.count_nonzero(active))

    def access(self, batch: Batch, place: Place) -> None:
        counts, starts = self._counts(batch), place.units * place.size
        if place.region.space == "global":
            warps = place.lanes // WARP_SIZE
            counts.sectors_used += len(_distinct(warps, starts)[0]) * place.size / _SECTOR_BYTES
            counts.sectors_moved += len(_distinct(warps, starts // _SECTOR_BYTES)[0])
        elif place.region.space == "shared" and not batch.step.variant.name.startswith(_OWN_PATH):
            # One pass serves as many lanes as fill the banks; a wide access takes a run of banks as one.
            width = max(place.size, _BANK_BYTES)
            slots = _BANKS * _BANK_BYTES // width
            passes, units = _distinct(place.lanes // slots, starts // width)
            depth = np.bincount(passes * slots + units % slots, minlength=batch.size).reshape(-1, slots).max(axis=1)
            counts.bank_conflicts += int(np.maximum(depth - 1, 0).sum())


def _distinct(groups: Array, values: Array) -> tuple[Array, Array]:
    """Return the distinct (group, value) pairs, as two arrays."""
    order = np.lexsort((values, groups))
    groups, values = groups[order], values[order]
    fresh = np.ones(len(order), np.bool_)
    fresh[1:] = (groups[1:] != groups[:-1]) | (values[1:] != values[:-1])
    return groups[fresh], values[fresh]
