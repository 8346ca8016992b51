"""Deciding which lanes run next.

Lanes at the same step form a group. The group with the lowest address runs, which brings diverged lanes back together.
Lanes are parked at a step that makes them wait for others, and put to sleep where they spin.
"""

import numpy as np

from ptxgen.errors import KernelFault
from ptxgen.sim.batch import Batch
from ptxgen.sim.calls import Link
from ptxgen.sim.code import Code
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.sanitizer import BatchSanitizer
from ptxgen.sim.step import WAITING, Step
from ptxgen.sim.storage import Array, Mask
from ptxgen.sim.waiting import Groups, Waiting, join

_FAIR_SHARE, _POLLING_SHARE = 1024, 16
"""The number of backward branches after which a group yields to others, even if it has changed memory."""


class Scheduler:
    def __init__(self, code: Code, batch: Batch, max_steps: int, sanitizer: BatchSanitizer | None) -> None:
        self.batch, self._code, self._max_steps, self._sanitizer = batch, code, max_steps, sanitizer
        self._runnable: Groups = {code.start: batch.live}
        self._sleeping: Groups = {}
        self._waiting = Waiting(code, batch)
        self._callers: dict[int, dict[Link, Mask]] = {}
        self._loops = self._changes = 0
        self._before: tuple[int, Groups, list[Array]] | None = None

    def run(self) -> bool:
        """Run the batch.

        Return True at its end, or False once every thread waits for what only another batch could do.
        """
        self._before = None
        try:
            while self._runnable or self._release() or self._wake():
                self._advance(min(self._runnable))
            if self._waiting.parked and not self._sleeping:
                self._waiting.fail()
            for check in () if self._sleeping else self.batch.at_end:
                check()
        except LaneFault as fault:
            raise self._located(fault) from None
        return not self._sleeping

    def _located(self, fault: LaneFault) -> KernelFault:
        where = self._code.program.quote(fault.instruction or self.batch.step.instruction)
        return KernelFault(f"{self.batch.describe(fault.lane).capitalize()} {fault}", where)

    def endless(self) -> KernelFault:
        """Return the fault for a batch that is stuck, once `run` has returned False and no other batch can help."""
        address, lanes = min(self._sleeping.items(), key=lambda group: group[0])
        others = {self._code.steps[at].instruction.line for at in (*self._sleeping, *self._waiting.parked)}
        what = (
            "is in a loop that can never end: a deadlock, since nothing that it waits for changes.\n"
            f"The threads that have not finished are at PTX lines {', '.join(map(str, sorted(others)))}."
        )
        return self._located(LaneFault(lanes.argmax(), what, self._code.steps[address].instruction))

    def _advance(self, address: int) -> None:
        """Run one group until it branches, waits or meets another."""
        batch, steps, runnable = self.batch, self._code.steps, self._runnable
        lanes = runnable.pop(address)
        alone = not (runnable or self._sleeping or self._waiting.parked)
        group = None if alone and lanes.all() else lanes
        together = dict.fromkeys(WAITING, True) if alone else {}
        while address not in runnable:
            batch.step = step = steps[address]
            active, everyone = group, True
            if step.guard:
                if self._sanitizer:
                    self._sanitizer.twins.check_guard(step, lanes)
                chosen = lanes & step.guard(batch)
                if not (count := np.count_nonzero(chosen)):
                    address += 1
                    continue
                if not (everyone := bool(count == np.count_nonzero(lanes))):
                    active = chosen
            if step.flow in WAITING:
                if everyone and step.flow not in together:
                    together[step.flow] = self._waiting.is_whole(step.flow, lanes)
                passes = everyone and together[step.flow] and self._waiting.pass_at_once(step)
            else:
                passes = step.flow == "next"
            if passes:
                self._execute(step, active, None if alone and everyone else active)
                address += 1
                continue
            if not everyone:
                join(runnable, address + 1, lanes & ~chosen)
            self._leave(address, step, lanes if active is None else active)
            return
        join(runnable, address, lanes)

    def _leave(self, address: int, step: Step, lanes: Mask) -> None:
        """Run a step after which the lanes do not simply go on to the next."""
        batch = self.batch
        if step.flow in WAITING:
            if self._sanitizer:
                self._sanitizer.divergence.parks(address, lanes)
            join(self._waiting.parked, address, lanes)
            return
        self._execute(step, lanes, lanes)
        if step.flow == "exit":
            if self._sanitizer:
                self._sanitizer.divergence.exits(self._waiting.parked, lanes)
                self._sanitizer.exits(lanes)
            batch.live = batch.live & ~lanes
            batch.changes += 1
        elif step.flow == "call":
            self._call(address, lanes)
        elif step.flow == "return":
            self._return(self._code.frame_start(address), lanes)
        elif not step.sources:
            self._jump(address, step.targets[0], lanes)
        else:
            index = step.sources["index"](batch)
            for number in np.unique(index[lanes]).tolist():
                chosen = lanes & (index == number)
                if number >= len(step.targets):
                    raise LaneFault(chosen.argmax(), f"jumps to entry {number} of a list of {len(step.targets)}.")
                self._jump(address, step.targets[number], chosen)

    def _jump(self, address: int, target: int, lanes: Mask) -> None:
        batch, sleeps = self.batch, False
        if target <= address:
            self._loops += 1
            idle = batch.polled and batch.changes == self._changes
            sleeps = idle or self._loops % (_POLLING_SHARE if batch.polled else _FAIR_SHARE) == 0
            batch.polled, self._changes = False, batch.changes
        join(self._sleeping if sleeps else self._runnable, target, lanes)

    def _call(self, address: int, lanes: Mask) -> None:
        for link, callers in self._code.calls[address].split(self.batch, lanes):
            self.batch.add_registers(self._code.register_types)
            self._apply(link.enter, callers, callers)
            if link.start is not None:
                links = self._callers.setdefault(link.start, {})
                links[link] = links[link] | callers if link in links else callers
            join(self._runnable, link.resume if link.start is None else link.start, callers)

    def _return(self, start: int, lanes: Mask) -> None:
        links = self._callers[start]
        for link, callers in links.items():
            if (returning := callers & lanes).any():
                assert link.leave
                self._apply(link.leave, returning, returning)
                links[link] = callers & ~lanes
                join(self._runnable, link.resume, returning)

    def _apply(self, step: Step, active: Mask | None, writes: Mask | None) -> None:
        batch = self.batch
        batch.step, batch.active, batch.writes = step, active, writes
        if self._sanitizer:
            self._sanitizer.run(step)
        else:
            step.run(batch)

    def _execute(self, step: Step, active: Mask | None, writes: Mask | None) -> None:
        batch = self.batch
        batch.steps += 1
        if batch.steps > self._max_steps:
            raise LaneFault(
                0 if active is None else active.argmax(),
                f"is still running after {self._max_steps:,} instructions.\n"
                "If the loop is not endless, raise the step limit: --max-steps, or max_steps of the simulator.",
            )
        self._apply(step, active, writes)
        for observer in batch.launch.observers:
            observer.step(batch)

    def _release(self) -> bool:
        """Resume the parked lanes whose partners have all arrived or exited, and return whether there were any."""
        for step, groups, lanes in self._waiting.take_ready():
            if self._sanitizer:
                self._sanitizer.divergence.meets(groups)
            self._execute(step, None if lanes.all() else lanes, lanes)
            for address, part in groups.items():
                join(self._runnable, address + 1, part)
        return bool(self._runnable)

    def _wake(self) -> bool:
        """Wake the sleeping lanes and return True, unless none sleeps or their last whole turn changed nothing."""
        batch, before = self.batch, self._before
        groups = self._sleeping | {-address: lanes for address, lanes in self._waiting.parked.items()}
        self._before = batch.changes, groups, list(batch.registers)
        if before and before[0] == batch.changes and before[1].keys() == groups.keys():
            pairs = [
                *((before[1][at], lanes) for at, lanes in groups.items()),
                *zip(before[2], batch.registers, strict=False),
            ]
            if all(old is new or np.array_equal(old, new) for old, new in pairs):
                return False
        self._runnable, self._sleeping = self._sleeping, {}
        return bool(self._runnable)
