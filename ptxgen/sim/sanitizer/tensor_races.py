"""Accesses to tensor memory that nothing orders.

The tensor core runs its MMAs, copies and shifts in the order in which they are known to be issued. For everything else,
one of them has finished only once an mbarrier that it was committed to has been waited for. A store has finished at
its warp's `tcgen05.wait::st`. CUTLASS's Python kernels have no `tcgen05.wait::ld`, so a load counts as finished at once
unless the sanitiser is strict.
"""

from typing import NamedTuple

import numpy as np

from ptxgen.ir.nodes import Instruction
from ptxgen.ir.program import Program
from ptxgen.isa.descriptors import TENSOR_COLUMNS, TENSOR_LANES
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.sanitizer.clocks import BY_TENSOR_CORE, THREAD, TIME_SHIFT, Clocks, time_of
from ptxgen.sim.storage import Array
from ptxgen.sim.tensor_memory import Access, TensorOrder, describe_cell

_GROUP = 16
"""Every load and store covers this many lanes at least, so a mark stands for a column of as many."""
_CORE = (Access.CORE_READ, Access.CORE_WRITE)
_WRITES = (Access.STORE, Access.CORE_WRITE, Access.FREE)
_VERBS = {
    Access.LOAD: "reads",
    Access.CORE_READ: "reads",
    Access.STORE: "overwrites",
    Access.CORE_WRITE: "overwrites",
    Access.FREE: "frees",
}


class _Table:
    """The latest access of one sort to each group of cells, and whether its thread has yet to wait for it."""

    def __init__(self, batch: Batch) -> None:
        size = len(batch.blocks) * TENSOR_LANES // _GROUP * TENSOR_COLUMNS
        self.marks, self.unwaited = np.zeros(size, np.int64), np.zeros(size, np.bool_)


class _InFlight(NamedTuple):
    table: _Table
    groups: Array
    threads: Array
    instruction: Instruction


class TensorRaces(TensorOrder):
    def __init__(self, batch: Batch, clocks: Clocks, program: Program, *, strict: bool) -> None:
        self._batch, self._clocks, self._program = batch, clocks, program
        self._writes = _Table(batch)
        self._reads: dict[int, _Table] = {}
        """Those of the tensor core, under -1, and those of each warpgroup."""
        self._in_flight: dict[Access, list[_InFlight]] = {Access.STORE: []} | ({Access.LOAD: []} if strict else {})

    def _marks(self, threads: Array, instruction: Instruction) -> Array:
        return threads + (self._batch.first_lane + (self._clocks.timeline.tick(instruction) << TIME_SHIFT))

    def access(self, how: Access, threads: Array, cells: Array) -> None:
        lanes = cells // TENSOR_COLUMNS
        chosen = np.flatnonzero((lanes - lanes[0]) % _GROUP == 0)
        threads, cells = threads[chosen], cells[chosen]
        groups = lanes[chosen] // _GROUP * TENSOR_COLUMNS + cells % TENSOR_COLUMNS
        for table in (self._writes, *self._reads.values()) if how in _WRITES else (self._writes,):
            self._check(how, table, threads, cells, groups)
        instruction = self._batch.step.instruction
        marks = self._marks(threads, instruction) | (BY_TENSOR_CORE if how in _CORE else 0)
        if how in _WRITES:
            parts: list[tuple[_Table, Array | slice]] = [(self._writes, slice(None))]
        else:
            readers = (
                self._batch.thread_of[threads] // TENSOR_LANES if how is Access.LOAD else np.full(len(threads), -1)
            )
            parts = [(self._reads_of(reader), readers == reader) for reader in np.unique(readers).tolist()]
        for table, part in parts:
            table.marks[groups[part]], table.unwaited[groups[part]] = marks[part], how in self._in_flight
            if how in self._in_flight:
                self._in_flight[how].append(_InFlight(table, groups[part], threads[part], instruction))
        if how is Access.FREE:  # Whoever allocates the columns next has waited for this.
            for table in (self._writes, *self._reads.values()):
                table.marks[groups] = 0

    def _reads_of(self, reader: int) -> _Table:
        if reader not in self._reads:
            self._reads[reader] = _Table(self._batch)
        return self._reads[reader]

    def wait(self, how: Access) -> None:
        if how not in self._in_flight:
            return
        accesses, self._in_flight[how] = self._in_flight[how], []
        for table, groups, threads, instruction in accesses:
            if (done := self._batch.active_mask()[threads]).any():
                table.marks[groups[done]], table.unwaited[groups[done]] = self._marks(threads[done], instruction), False
            if not done.all():
                self._in_flight[how].append(_InFlight(table, groups[~done], threads[~done], instruction))

    def _check(self, how: Access, table: _Table, threads: Array, cells: Array, groups: Array) -> None:
        marks, unwaited = table.marks[groups], table.unwaited[groups]
        if how is Access.STORE and table is self._writes:  # One warp's stores stay in order.
            unwaited = unwaited & ((marks & THREAD) - self._batch.first_lane >> 5 != threads >> 5)
        earlier = marks & ~BY_TENSOR_CORE if how in _CORE else marks
        racing = (
            np.flatnonzero(unwaited) if unwaited.any() else self._clocks.unordered(earlier, threads, in_shared=True)
        )
        if not len(racing):
            return
        at = racing[0]
        other, instruction = self._batch.launch.describe(marks[at] & THREAD), self._instruction_of(marks[at])
        name = ".".join(instruction.spelling.split(".")[:2])
        if unwaited[at]:
            way_out = f"Run tcgen05.wait::{name.removeprefix('tcgen05.')} after it, ahead of any barrier."
        elif earlier[at] & BY_TENSOR_CORE:
            way_out = "Run tcgen05.commit after it, and wait on that mbarrier first."
        else:
            way_out = "That is a race: put a barrier or an mbarrier between the two."
        what = (
            f"{_VERBS[how]} {describe_cell(cells[at])} before the {name} of {other} is known to have finished.\n"
            f"{way_out}\nThe earlier instruction:\n{self._program.quote(instruction)}"
        )
        raise LaneFault(threads[at], what)

    def _instruction_of(self, mark: Array) -> Instruction:
        instruction: Instruction = self._clocks.timeline.instructions[time_of(mark)]
        return instruction
