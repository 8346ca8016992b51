"""Deciding which lanes run next.

Lanes at the same instruction form a group. The group with the lowest address runs, which brings diverged lanes back
together. At a barrier or a warp-wide instruction, lanes are parked until those that they wait for have arrived.
"""

import numpy as np

from ptxgen.errors import KernelFault
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch, LaneFault
from ptxgen.sim.decode import Code, Step
from ptxgen.sim.storage import Array, Mask

_FAIR_SHARE = 256
"""After this many backward branches every group gets a turn, so that a spinning lane cannot starve the others."""

_BARRIERS = 16
_LANE_BITS = np.uint32(1) << np.arange(WARP_SIZE, dtype=np.uint32)


class Scheduler:
    def __init__(self, code: Code, batch: Batch, max_steps: int) -> None:
        self._code = code
        self._batch = batch
        self._max_steps = max_steps
        self._steps = 0
        self._loops = 0
        self._runnable: dict[int, Mask] = {0: batch.live}
        self._parked: dict[int, Mask] = {}

    def run(self) -> None:
        batch = self._batch
        try:
            while self._runnable or self._parked:
                if not self._runnable:
                    self._release(or_fail=True)
                elif self._loops < _FAIR_SHARE:
                    self._advance(min(self._runnable))
                else:
                    self._loops = 0
                    self._release(or_fail=False)
                    for address in sorted(self._runnable, reverse=True):
                        self._advance(address)
        except LaneFault as fault:
            who = batch.describe(fault.lane)
            raise KernelFault(f"{who.capitalize()} {fault}", self._code.program.quote(batch.instruction)) from None

    def _advance(self, address: int) -> None:
        """Run one group until it branches, waits or meets another."""
        batch, steps, runnable = self._batch, self._code.steps, self._runnable
        lanes = runnable.pop(address)
        unguarded = None if lanes.all() else lanes
        converged = not runnable and not self._parked
        while address not in runnable:
            step = steps[address]
            active = lanes & step.guard(batch) if step.guard else lanes
            if step.flow == "next" or (step.flow == "warp" and converged and not step.guard):
                if not step.guard or active.any():
                    self._execute(step, active if step.guard else unguarded)
                address += 1
                continue
            if step.guard:
                _join(runnable, address + 1, lanes & ~active)
            if step.flow in ("warp", "barrier"):
                _join(self._parked, address, active)
                return
            self._execute(step, active)
            if step.flow == "exit":
                batch.live = batch.live & ~active
            else:
                self._loops += step.destination <= address
                _join(runnable, step.destination, active)
            return
        _join(runnable, address, lanes)

    def _execute(self, step: Step, active: Mask | None) -> None:
        batch = self._batch
        batch.instruction, batch.active = step.instruction, active
        self._steps += 1
        if self._steps > self._max_steps:
            raise LaneFault(
                batch.live.argmax(),
                f"is still running after {self._max_steps:,} instructions.\n"
                "If the loop is not endless, raise the limit: --max-steps, or max_steps of the simulator.",
            )
        for observer in batch.launch.observers:
            observer.instruction(batch)
        if step.run:
            step.run(batch)

    def _release(self, *, or_fail: bool) -> None:
        """Let go the parked lanes whose partners have all arrived, or exited."""
        batch, steps = self._batch, self._code.steps
        arrived = self._barrier_arrivals()
        ready = {
            address: lanes & (self._warp_is_here(address) if steps[address].flow == "warp" else arrived)
            for address, lanes in self._parked.items()
        }
        if or_fail and not any(lanes.any() for lanes in ready.values()):
            address, lanes = min(self._parked.items(), key=lambda item: item[0])
            batch.instruction = steps[address].instruction
            lines = ", ".join(str(steps[other].instruction.line) for other in sorted(self._parked))
            raise LaneFault(lanes.argmax(), f"waits for threads that never arrive: a deadlock at PTX lines {lines}.")
        for address, lanes in ready.items():
            if lanes.any():
                _join(self._parked, address, self._parked.pop(address) & ~lanes)
                self._execute(steps[address], None if lanes.all() else lanes)
                if steps[address].flow == "barrier":
                    for observer in batch.launch.observers:
                        observer.barrier(batch)
                _join(self._runnable, address + 1, lanes)

    def _warp_is_here(self, address: int) -> Mask:
        missing = (self._batch.live & ~self._parked[address]).reshape(-1, WARP_SIZE)
        awaited: Array = np.repeat(missing @ _LANE_BITS, WARP_SIZE)
        if members := self._code.steps[address].sources.get("members"):
            awaited &= members(self._batch)
        return np.equal(awaited, 0)

    def _barrier_arrivals(self) -> Mask:
        """The lanes whose barrier is complete. Warps may reach one barrier through different instructions."""
        batch = self._batch
        waiting = np.zeros(batch.size, np.bool_)
        barrier, expected = np.zeros(batch.size, np.int64), np.zeros(batch.size, np.int64)
        for address, lanes in self._parked.items():
            step = self._code.steps[address]
            if step.flow == "barrier":
                waiting |= lanes
                barrier[lanes] = step.sources["barrier"](batch)[lanes] % _BARRIERS
                if threads := step.sources.get("threads"):
                    expected[lanes] = threads(batch)[lanes]
        live = batch.live.reshape(-1, WARP_SIZE)
        running = np.repeat(live.any(axis=1), WARP_SIZE)
        # A barrier counts warps, each as 32 threads, once all their live lanes wait.
        here = running & np.repeat((waiting.reshape(live.shape) == live).all(axis=1), WARP_SIZE)
        warp_barrier = np.repeat(barrier.reshape(live.shape).max(axis=1), WARP_SIZE)
        slot = batch.block_of * _BARRIERS + warp_barrier
        counts = np.bincount(slot[here], minlength=len(batch.blocks) * _BARRIERS)
        everyone = np.bincount(batch.block_of[running], minlength=len(batch.blocks))
        complete: Mask = counts[slot] >= np.where(expected > 0, expected, everyone[batch.block_of])
        return here & complete


def _join(groups: dict[int, Mask], address: int, lanes: Mask) -> None:
    if lanes.any():
        groups[address] = groups[address] | lanes if address in groups else lanes
