"""Finding the bugs that a GPU, and running in lock-step, would hide.

Compilers load values that they then discard, so a read that is undefined or that races is a finding only once its value
matters. A race with a later write is seen too late for that: the launch is then run again, with that read in doubt.
"""

from ptxgen.sim.batch import Batch, Launch
from ptxgen.sim.code import Code
from ptxgen.sim.sanitizer.checked_memory import CheckedMemory, History
from ptxgen.sim.sanitizer.clocks import Clocks, Timeline
from ptxgen.sim.sanitizer.divergence import Divergence
from ptxgen.sim.sanitizer.races import Races, Suspects
from ptxgen.sim.sanitizer.twins import Twins
from ptxgen.sim.step import WAITING, Step


class Sanitizer:
    """Watches one run of a launch. `doubted` is what the run before it suspected."""

    def __init__(self, code: Code, launch: Launch, doubted: Suspects | None = None) -> None:
        self.code, self.timeline, self.history = code, Timeline(launch), History()
        self.suspects: Suspects = {}
        self.doubted = doubted or {}
        self._launch = launch

    def rewind(self) -> "Sanitizer":
        self.history.restore()
        return Sanitizer(self.code, self._launch, self.suspects)

    def watch(self, batch: Batch) -> "BatchSanitizer":
        return BatchSanitizer(self, batch)


class BatchSanitizer:
    def __init__(self, sanitizer: Sanitizer, batch: Batch) -> None:
        program = sanitizer.code.program
        self._clocks = batch.order = clocks = Clocks(batch, sanitizer.timeline)
        races = Races(batch, clocks, program, sanitizer.suspects, sanitizer.doubted)
        batch.memory = memory = CheckedMemory(batch, races, sanitizer.history)
        self.twins = Twins(batch, memory, program)
        self.divergence = Divergence(batch, sanitizer.code, sanitizer.timeline, races.wrote_at)

    def run(self, step: Step) -> None:
        if step.flow in WAITING:
            self._clocks.converge()
        self.twins.run(step)
        if step.flow in WAITING:
            self._clocks.converge()
