"""Dependent launch: until its `griddepcontrol.wait`, a kernel races with the one ahead of it in the stream."""

from collections.abc import Iterator, Sequence

import numpy as np

from ptxgen.ir.program import Program
from ptxgen.sim.batch import Batch, Launch
from ptxgen.sim.memory import Kind, Place
from ptxgen.sim.sanitizer.clocks import THREAD, Clocks, Timeline, kind_of, time_of
from ptxgen.sim.sanitizer.doubt import Doubt
from ptxgen.sim.sanitizer.races import IS_STRONG
from ptxgen.sim.sanitizer.shadow import READS, History, Shadow
from ptxgen.sim.semantics.barriers import active_leaders
from ptxgen.sim.step import Step
from ptxgen.sim.storage import Array, Mask

_LONGEST_CHAIN = 8
"""How many kernels in a row are remembered that each let the next start before their own wait."""


class Footprint:
    """A launch's accesses to global memory, kept for the launch after it."""

    def __init__(self, program: Program, launch: Launch, timeline: Timeline) -> None:
        self.program, self.launch, self.timeline = program, launch, timeline
        self.shadows: list[tuple[int, int, Shadow]] = []
        """With the host's address and size of each region, since a host array gets a new region at each launch."""
        self.published = np.full(len(timeline.released), -1, np.int32)
        """When each cluster last fenced before its `launch_dependents`; -1 until it has run that."""
        self.has_waited = False
        self.hasty = np.zeros(len(timeline.released), np.bool_)
        """The clusters that ran `launch_dependents` before their wait."""

    def close(self, history: History, ahead: Sequence["Footprint"]) -> list["Footprint"]:
        """Return the launches that may be running when a dependent one after this starts."""
        self.shadows = [(region.data.ctypes.data, region.size, shadow) for region, shadow in history.shadows.items()]
        return [self] if self.has_waited and not self.hasty.all() else [*ahead, self][-_LONGEST_CHAIN:]


class Predecessors:
    def __init__(self, batch: Batch, clocks: Clocks, own: Footprint, ahead: Sequence[Footprint]) -> None:
        self._batch, self._clocks, self._own, self._ahead = batch, clocks, own, ahead

    def control(self, step: Step) -> None:
        """Run a `griddepcontrol`."""
        batch, own = self._batch, self._own
        if "wait" in step.variant.qualifiers:
            self._clocks.wait_for_grid()
            own.has_waited = True
            if self._clocks.have_waited(np.flatnonzero(batch.live)).all():
                self._ahead = ()
            return
        lanes = active_leaders(batch)
        clusters = (batch.first_lane + lanes) // (batch.launch.cluster_size * batch.launch.lanes_per_block)
        first = own.published[clusters] < 0
        own.published[clusters[first]] = own.timeline.released[clusters[first]]
        own.hasty[clusters[first & ~self._clocks.have_waited(lanes)]] = True

    def read(self, place: Place, kind: Kind) -> list[tuple[Array, Doubt]]:
        """Return the rows that a kernel ahead writes, with the reasons."""
        return list(self._overlaps(place, kind, np.ones(1, np.bool_), "reads", ["write"])) if self._ahead else []

    def write(self, place: Place, kind: Kind, changes: Mask) -> None:
        for _, doubt in self._overlaps(place, kind, changes, "overwrites", ["write", *READS]) if self._ahead else ():
            raise doubt.fault()

    def _overlaps(
        self, place: Place, kind: Kind, matters: Mask, verb: str, tables: Sequence[str]
    ) -> Iterator[tuple[Array, Doubt]]:
        early = np.flatnonzero(matters & ~self._clocks.have_waited(place.lanes))
        own_start, rows = place.region.data.ctypes.data, np.repeat(early, place.size)
        hosts = (own_start + place.units[early, None] * place.size + np.arange(place.size)).ravel()
        for footprint in self._ahead if len(early) else ():
            for start, size, shadow in footprint.shadows:
                if start >= own_start + place.region.size or own_start >= start + size:
                    continue
                inside = (hosts >= start) & (hosts < start + size)
                for table in filter(shadow.tables.__contains__, tables):
                    marks = shadow.peek(table, hosts[inside] - start)
                    racing = self._races(footprint, marks, place.lanes[rows[inside]], kind)
                    if racing.any():
                        found, first = np.unique(rows[inside][racing], return_index=True)
                        side = "write" if table == "write" else "read"
                        yield found, self._doubt(place, found, footprint, marks[racing][first], verb, side)

    def _races(self, footprint: Footprint, marks: Array, lanes: Array, kind: Kind) -> Mask:
        """Return which marks race with the lanes.

        A fence orders the earlier accesses if `launch_dependents` follows it, or a flag that has been read.
        """
        clusters = (marks & THREAD) // (footprint.launch.cluster_size * footprint.launch.lanes_per_block)
        polled = self._clocks.have_polled(lanes)
        known = np.where(polled, footprint.timeline.released[clusters], footprint.published[clusters])
        return (marks != 0) & (time_of(marks) >= known) & ~(IS_STRONG[kind] & IS_STRONG[kind_of(marks)])

    def _doubt(self, place: Place, rows: Array, footprint: Footprint, marks: Array, verb: str, side: str) -> Doubt:
        addresses = place.addresses[rows]

        def explain(position: int) -> str:
            other = footprint.launch.describe(marks[position] & THREAD)
            return (
                f"{verb} global address {int(addresses[position]):#x} before its griddepcontrol.wait, but the kernel "
                f"ahead may still be running, and its {other} {side}s there.\n"
                f"That is a race of a dependent launch: run griddepcontrol.wait first.\nThe {side}:\n"
                + footprint.program.quote(footprint.timeline.instructions[time_of(marks[position])])
            )

        return Doubt(self._batch.step.instruction, place.lanes[rows], explain)
