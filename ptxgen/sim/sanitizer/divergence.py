"""Barriers that only some of the threads reach.

A barrier does not wait for threads that have ended, so an early return is no mistake. It is one to go round a barrier
and carry on, and for the lanes of a warp to be at different aligned barriers.
"""

import numpy as np

from ptxgen.sim.batch import Batch
from ptxgen.sim.code import Code
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.sanitizer.clocks import Timeline
from ptxgen.sim.semantics.warps import ballot
from ptxgen.sim.storage import Array, Mask
from ptxgen.sim.waiting import Groups

_WAY_OUT = "That is a divergent barrier: move it to where every thread reaches it."


class Divergence:
    def __init__(self, batch: Batch, code: Code, timeline: Timeline, wrote_at: Array) -> None:
        self._batch, self._code, self._timeline, self._wrote_at = batch, code, timeline, wrote_at
        self._parked_at = np.zeros(len(batch.blocks), np.int64)

    def _is_barrier(self, address: int) -> bool:
        return self._code.steps[address].flow == "barrier" and self._code.steps[address].is_aligned

    def _blocks_of(self, lanes: Mask) -> Array:
        return np.logical_or.reduce(lanes.reshape(len(self._batch.blocks), -1), axis=1)

    def parks(self, address: int, lanes: Mask) -> None:
        if self._is_barrier(address):
            self._parked_at[self._blocks_of(lanes)] = self._timeline.next

    def exits(self, parked: Groups, lanes: Mask) -> None:
        batch, steps = self._batch, self._code.steps
        for address in filter(self._is_barrier, parked):
            step, waiting = steps[address], parked[address]
            awaited = ballot(waiting) != 0 if "threads" in step.sources else self._blocks_of(waiting)[batch.block_of]
            skippers = np.flatnonzero(lanes & awaited)
            if len(skippers) and not step.guard and (steps[address + 1].flow != "exit" or steps[address + 1].guard):
                times = self._wrote_at[skippers]
                beyond = {id(later.instruction) for later in self._code.following(address)}
                past = [time for time in np.unique(times) if id(self._timeline.instructions[time]) in beyond]
                skippers = skippers[np.isin(times, past) & (times >= self._parked_at[batch.block_of[skippers]])]
            if len(skippers):
                waiter = (waiting & (batch.block_of == batch.block_of[skippers[0]])).argmax()
                what = f"waits here, but {batch.describe(skippers[0])} goes round this barrier.\n{_WAY_OUT}"
                raise LaneFault(waiter, what, step.instruction)

    def meets(self, groups: Groups) -> None:
        barriers = list(filter(self._is_barrier, groups))
        for position, address in enumerate(barriers[1:], 1):
            for other in barriers[:position]:
                if (split := groups[address] & (ballot(groups[other]) != 0)).any():
                    quoted = self._code.program.quote(self._code.steps[other].instruction)
                    what = f"waits here, but other lanes of its warp wait elsewhere.\n{_WAY_OUT}\nThe others:\n{quoted}"
                    raise LaneFault(split.argmax(), what, self._code.steps[address].instruction)
