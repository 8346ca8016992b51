"""The lanes that are parked at a warp-wide instruction or a barrier, and when they may go on."""

import operator
from collections.abc import Hashable, Iterator
from functools import reduce
from typing import NoReturn

import numpy as np

from ptxgen.sim.batch import Batch
from ptxgen.sim.code import Code
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.semantics.barriers import Barriers, ClusterBarrier
from ptxgen.sim.semantics.warps import PART_OF_A_WARP, ballot, warpgroups
from ptxgen.sim.step import Flow, Step, merge
from ptxgen.sim.storage import Array, Mask

Groups = dict[int, Mask]
"""Lanes by the address of their step."""


def join(groups: Groups, address: int, lanes: Mask) -> None:
    groups[address] = groups[address] | lanes if address in groups else lanes


def _union(groups: Groups) -> Mask:
    return reduce(operator.or_, groups.values())


class Waiting:
    def __init__(self, code: Code, batch: Batch) -> None:
        self.parked: Groups = {}
        self._steps, self._batch = code.steps, batch

    def _missing(self, flow: Flow, lanes: Mask) -> Array:
        """Return, for each lane, non-zero if a lane that it must wait for is elsewhere; within a warp, those lanes'
        bits.
        """
        batch = self._batch
        absent = batch.live & ~lanes
        if flow == "warp":
            return ballot(absent)
        teams = batch.unit(warpgroups) if flow == "warpgroup" else batch.block_of
        return np.bincount(teams[absent], minlength=teams[-1] + 1)[teams]

    def is_whole(self, flow: Flow, lanes: Mask) -> bool:
        """Whether a group has all the live lanes of each of its warps, warpgroups or blocks."""
        return flow != "cluster" and not self._missing(flow, lanes)[lanes].any()

    def pass_at_once(self, step: Step) -> bool:
        """Return whether a group that has all its lanes can run this step without being parked."""
        return step.flow != "cluster" and "threads" not in step.sources and "barrier" not in step.reads

    def take_ready(self) -> Iterator[tuple[Step, Groups, Mask]]:
        """Yield the parked lanes that may go on, grouped by the step that they run together."""
        batch, steps = self._batch, self._steps
        at_barriers = [(steps[at], lanes) for at, lanes in self.parked.items() if steps[at].flow == "barrier"]
        passing = batch.unit(Barriers).complete(at_barriers) if at_barriers else batch.live
        meetings: dict[Hashable, Groups] = {}
        for address, lanes in sorted(self.parked.items(), key=lambda group: group[0]):
            step = steps[address]
            alone = step.is_aligned and step.flow != "barrier"
            meetings.setdefault(address if alone else (step.variant.spelling, *step.variant.extras), {})[address] = (
                lanes
            )
        for groups in meetings.values():
            step, present = merge([(steps[at], lanes) for at, lanes in groups.items()]), _union(groups)
            ready = present & (passing if step.flow == "barrier" else self._may_go(step, present))
            if ready.any():
                for address, lanes in groups.items():
                    self.parked[address] = lanes & ~ready
                    if not self.parked[address].any():
                        del self.parked[address]
                going = {address: part for address, lanes in groups.items() if (part := lanes & ready).any()}
                yield merge([(steps[at], lanes) for at, lanes in going.items()]), going, ready

    def _may_go(self, step: Step, present: Mask) -> Mask:
        if step.flow == "cluster":
            return self._batch.unit(ClusterBarrier).has_completed()
        missing = self._missing(step.flow, present)
        if members := step.sources.get("members"):
            missing &= members(self._batch)
        return np.equal(missing, 0)

    def fail(self) -> NoReturn:
        steps = self._steps
        for address, lanes in self.parked.items():
            split = lanes & (self._missing("warp", lanes) != 0)
            if steps[address].is_aligned and steps[address].flow != "barrier" and split.any():
                raise LaneFault(split.argmax(), PART_OF_A_WARP, steps[address].instruction)
        address, lanes = min(self.parked.items(), key=lambda group: group[0])
        lane, others = int(lanes.argmax()), []
        block = self._batch.block_of == self._batch.block_of[lane]
        for at, waiters in sorted(self.parked.items(), key=lambda group: group[0]):
            if count := np.count_nonzero(waiters & block):
                others.append(f"{count} at PTX line {steps[at].instruction.line}")
        what = f"waits for threads that never arrive: a deadlock.\nOf its block's threads, {', '.join(others)} wait."
        raise LaneFault(lane, what, steps[address].instruction)
