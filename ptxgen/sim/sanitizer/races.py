"""Races on shared and global memory, from the marks that accesses leave."""

from typing import NamedTuple

import numpy as np

from ptxgen.ir.nodes import Instruction
from ptxgen.ir.program import Program
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.memory import Kind, Place
from ptxgen.sim.sanitizer.clocks import (
    BY_TENSOR_CORE,
    CHANNEL_SHIFT,
    KIND_SHIFT,
    ON_TENSOR_CORE,
    THREAD,
    TIME_SHIFT,
    Clocks,
    kind_of,
    time_of,
)
from ptxgen.sim.sanitizer.doubt import Doubt
from ptxgen.sim.sanitizer.shadow import READS, Shadow
from ptxgen.sim.storage import Array, Mask

# Beside those of `Kind`: a read in the background, and one value written by lanes of one warp or of several.
_HELD, _BY_A_WARP, _BY_MANY = 4, 5, 6
IS_STRONG = np.array([Kind.WEAK < kind <= Kind.EXCHANGE for kind in range(8)])

_UNDELIVERED = (
    "reads {address}, which {other} is still copying to.\n"
    "Wait for the copy first: commit a cp.async and wait for its group, or wait on its mbarrier.\nThe copy:"
)
_UNWRITTEN = (
    "reads {address}, which {other} is still copying to.\n"
    "Wait for that group first with cp.async.bulk.wait_group, and without .read, which waits for the source alone.\n"
    "The copy:"
)
_OVERTAKEN = "writes {address}, which {other} is still copying to.\nWait for that copy first.\nThe copy:"
_STILL_READ = (
    "overwrites {address} while {other} is still reading it in the background.\n"
    "Wait for that group first, and pass a barrier.\nThe read:"
)


def _race(verb: str, other_verb: str, side: str) -> str:
    return f"{verb} {{address}}, which {{other}} {other_verb}.\nThat is a race: {{way_out}}.\nThe {side}:"


def _unfenced(verb: str, other_verb: str, side: str) -> str:
    return (
        f"{verb} {{address}} through the async proxy, with no proxy fence since {{other}} {other_verb} it.\n"
        f"Run fence.proxy.async after the {side}, ahead of the barrier that orders the two.\nThe {side}:"
    )


_CLASH = _race("writes", "also wrote", "other write")


class Suspect(NamedTuple):
    """Threads whose read was not ordered before a later write, and the marks of those writes."""

    threads: Array
    writes: Array
    instruction: Instruction


Suspects = dict[int, list[Suspect]]
"""The suspects, by the time of their read."""


class Races:
    """The race detector.

    Each cell remembers its last write and three reads: the last, one by another warp and one by another lane.
    """

    def __init__(
        self, batch: Batch, clocks: Clocks, program: Program, suspects: Suspects, doubted: Suspects, *, strict: bool
    ) -> None:
        self._batch, self._clocks, self._program, self._strict = batch, clocks, program, strict
        self._suspects, self._doubted = suspects, doubted
        self.wrote_at = np.zeros(batch.size, np.int64)

    def _marks(self, lanes: Array, kind: int, instruction: Instruction | None = None) -> Array:
        time = self._clocks.timeline.tick(instruction or self._batch.step.instruction)
        return lanes + (self._batch.first_lane + (time << TIME_SHIFT | kind << KIND_SHIFT))

    def _rivals(self, place: Place, marks: Array, lanes: Array, kind: int) -> Array:
        """Return the positions of the marks that an access races with."""
        found = self._clocks.unordered(marks, lanes, in_shared=place.region.space == "shared")
        return found[~IS_STRONG[kind_of(marks[found])]] if IS_STRONG[kind] else found

    def _doubt(self, place: Place, rows: Array, others: Array, text: str, at: Instruction | None = None) -> Doubt:
        launch, first_lane, instructions = (
            self._batch.launch,
            self._batch.first_lane,
            self._clocks.timeline.instructions,
        )
        lanes, addresses, program = place.lanes[rows], place.addresses[rows], self._program

        def explain(position: int) -> str:
            own, other = first_lane + lanes[position], others[position] & THREAD
            if others[position] >= BY_TENSOR_CORE:
                way_out = "run tcgen05.commit after the read, and wait on that mbarrier first"
            elif own // WARP_SIZE == other // WARP_SIZE:
                way_out = "put bar.warp.sync between the two"
            elif own // launch.lanes_per_block == other // launch.lanes_per_block:
                way_out = "put a barrier between the two"
            else:
                way_out = "order the two blocks with a fence and an atomic, or a cluster's barrier"
            address = f"{place.region.space} address {int(addresses[position]):#x}"
            quoted = program.quote(at or instructions[time_of(others[position])])
            return f"{text.format(address=address, other=launch.describe(other), way_out=way_out)}\n{quoted}"

        return Doubt(self._batch.step.instruction, lanes, explain)

    def _unfenced(self, place: Place, marks: Array, lanes: Array) -> Array:
        """Return the positions of the marks that an asynchronous access lacks a proxy fence after.

        CUTLASS has none after a `cp.async` that signals an mbarrier, so only the strict setting asks for it there.
        """
        found = self._clocks.unfenced(marks, lanes, place.region.space)
        return found if self._strict else found[marks[found] >> CHANNEL_SHIFT == 0]

    def read(self, shadow: Shadow, place: Place, kind: int, *, is_async: bool) -> list[tuple[Array, Doubt]]:
        """Return the rows whose values are in doubt, with the reasons."""
        cells, lanes, each = shadow.cells(place)
        marks = self._marks(lanes, kind)
        found: list[tuple[Array, Array, str, Instruction | None]] = []
        if "write" in shadow.tables:
            writes = shadow["write"].take(cells)
            if "landing" in shadow.tables and len(early := np.flatnonzero(shadow["landing"].take(cells))):
                text = _UNWRITTEN if place.region.space == "global" else _UNDELIVERED
                found.append((early // each, writes[early], text, None))
            if len(racing := self._rivals(place, writes, lanes, kind)):
                kinds, in_warp = kind_of(writes[racing]), (writes[racing] ^ marks[racing]) & THREAD < WARP_SIZE
                # A loop of compare-and-swap starts from a plain read, and does not rely on it.
                racing = racing[(kinds != Kind.CAS) & (kinds != _BY_MANY) & ~((kinds == _BY_A_WARP) & in_warp)]
                found.append((racing // each, writes[racing], _race("reads", "wrote", "write"), None))
            if is_async and len(stale := self._unfenced(place, writes, lanes)):
                found.append((stale // each, writes[stale], _unfenced("reads", "wrote", "write"), None))
        for threads, later, instruction in self._doubted.get(self._clocks.timeline.next - 1, ()):
            own = place.lanes + self._batch.first_lane
            rows = np.flatnonzero(np.isin(own, threads))
            text = _race("reads", "overwrites without waiting for that", "write")
            found.append((rows, later[np.searchsorted(threads, own[rows])], text, instruction))
        if is_async and self._batch.step.instruction.spelling.startswith(ON_TENSOR_CORE):
            marks |= BY_TENSOR_CORE | _HELD << KIND_SHIFT
        self._witness(shadow, cells, marks)
        return [(reason[0], self._doubt(place, *reason)) for reason in found if len(reason[0])]

    @staticmethod
    def _witness(shadow: Shadow, cells: Array, marks: Array) -> None:
        latest = shadow[READS[0]]
        before = latest.take(cells)
        latest[cells] = marks
        kept = latest.take(cells)
        for others in (before, marks):
            apart = (others ^ kept) & THREAD
            if len(displaced := np.flatnonzero((apart != 0) & (others != 0))[::-1]):
                far = apart[displaced] >= WARP_SIZE
                for name, chosen in zip(READS[1:], (displaced[far], displaced[~far]), strict=True):
                    if len(chosen):
                        shadow[name][cells[chosen]] = others[chosen]

    def write(self, shadow: Shadow, place: Place, kind: int, changes: Mask, *, is_async: bool) -> None:
        """Check and mark a write, before memory changes. A row that `changes` nothing cannot race."""
        cells, lanes, each = shadow.cells(place)
        marks, changes = self._marks(lanes, kind), np.repeat(changes, each) if each > 1 else changes
        self.wrote_at[place.lanes] = self._clocks.timeline.next - 1

        def refuse(positions: Array, others: Array, text: str) -> None:
            if len(positions := positions[changes[positions]]):
                raise self._doubt(place, positions // each, others[positions], text).fault()

        writes = shadow["write"].take(cells)
        for counts, marked, text in (("landing", "write", _OVERTAKEN), ("holding", "holder", _STILL_READ)):
            if counts in shadow.tables and len(busy := np.flatnonzero(shadow[counts].take(cells))):
                others = shadow[marked].take(cells)
                refuse(busy[~IS_STRONG[kind_of(others[busy])]] if IS_STRONG[kind] else busy, others, text)
        alike = self._rivals(place, writes, lanes, kind)
        refuse(alike, writes, _CLASH)
        if is_async:
            refuse(self._unfenced(place, writes, lanes), writes, _unfenced("writes", "wrote", "write"))
        for name in (*READS, "repeat") if kind != Kind.CAS else ():
            if name in shadow.tables:
                reads = shadow[name].take(cells)
                racing = self._rivals(place, reads, lanes, kind)
                racing = racing[changes[racing]]
                for earlier, text in ((_HELD, _race("overwrites", "was still reading", "read")), (_BY_MANY, _CLASH)):
                    refuse(racing[kind_of(reads[racing]) == earlier], reads, text)
                self._suspect(reads[racing], marks[racing])
                if is_async and self._strict:  # Triton and CUTLASS refill a stage with no fence after its reads.
                    refuse(self._unfenced(place, reads, lanes), reads, _unfenced("overwrites", "read", "read"))
        shadow["write"][cells] = marks
        if kind == Kind.WEAK:
            self._mark_repeats(shadow, cells, marks, alike, writes)

    @staticmethod
    def _mark_repeats(shadow: Shadow, cells: Array, marks: Array, alike: Array, before: Array) -> None:
        """Mark writes that repeat the stored value.

        Each such writer may read the value back, and one is kept as a witness.
        """
        table = shadow["write"]
        kept = table.take(cells)
        repeats = np.concatenate([np.flatnonzero(kept != marks), alike])
        if len(repeats):
            others = np.concatenate([marks[repeats[: len(repeats) - len(alike)]], before[alike]])
            far = ((others ^ kept[repeats]) & THREAD >= WARP_SIZE) | (kind_of(others) == _BY_MANY)
            for kind, chosen in ((_BY_A_WARP, repeats), (_BY_MANY, repeats[far])):
                table[cells[chosen]] = kept[chosen] | kind << KIND_SHIFT
            if far.any():
                shadow["repeat"][cells[repeats[far]]] = others[far] & ~(7 << KIND_SHIFT) | _BY_MANY << KIND_SHIFT

    def _suspect(self, reads: Array, writes: Array) -> None:
        times = time_of(reads)
        for time in np.unique(times).tolist():
            threads, first = np.unique(reads[times == time] & THREAD, return_index=True)
            suspect = Suspect(threads, writes[times == time][first], self._batch.step.instruction)
            self._suspects.setdefault(time, []).append(suspect)

    def clash(self, shadow: Shadow, place: Place, lost: Array) -> LaneFault:
        """Return the fault for lanes of one instruction that wrote different values to one address; the `lost` rows are
        gone.
        """
        cells, _, each = shadow.cells(place)
        winners = shadow["write"][cells[lost * each]]
        return self._doubt(
            place, lost, winners, _race("writes", "also writes, with another value", "other write")
        ).fault()

    def start(self, shadow: Shadow, place: Place, counts: str) -> None:
        cells, lanes, _ = shadow.cells(place)
        np.add.at(shadow[counts], cells, 1)
        if counts == "holding":
            shadow["holder"][cells] = self._marks(lanes, _HELD)

    def land(self, shadow: Shadow, place: Place, channel: int) -> None:
        cells, lanes, _ = shadow.cells(place)
        np.subtract.at(shadow["landing"], cells, 1)
        sent, timeline = shadow["write"].take(cells), self._clocks.timeline
        marks = self._marks(lanes, 0, timeline.instructions[time_of(sent[0])])
        shadow["write"][cells] = marks | sent & 7 << KIND_SHIFT | channel << CHANNEL_SHIFT

    def let_go(self, shadow: Shadow, place: Place) -> None:
        cells, lanes, _ = shadow.cells(place)
        np.subtract.at(shadow["holding"], cells, 1)
        instruction = self._clocks.timeline.instructions[time_of(shadow["holder"][cells[0]])]
        self._witness(shadow, cells, self._marks(lanes, _HELD, instruction))
