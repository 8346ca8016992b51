"""Finding the bugs that a GPU, and running in lock-step, would hide.

Compilers load values that they then discard, so a read that is undefined or that races is a finding only once its value
matters. A race with a later write is seen too late for that: the launch is then run again, with that read in doubt.
"""

from collections.abc import Callable, Sequence

from ptxgen.sim.batch import Batch, Launch
from ptxgen.sim.code import Code
from ptxgen.sim.sanitizer.checked_memory import CheckedMemory
from ptxgen.sim.sanitizer.clocks import Clocks, Timeline, is_async
from ptxgen.sim.sanitizer.divergence import Divergence
from ptxgen.sim.sanitizer.peers import Peers
from ptxgen.sim.sanitizer.predecessors import Footprint, Predecessors
from ptxgen.sim.sanitizer.races import Races, Suspects
from ptxgen.sim.sanitizer.shadow import History
from ptxgen.sim.sanitizer.tensor_races import TensorRaces
from ptxgen.sim.sanitizer.twins import Twins
from ptxgen.sim.sanitizer.warpgroups import Warpgroups, is_product
from ptxgen.sim.step import WAITING, Step
from ptxgen.sim.storage import Mask
from ptxgen.sim.tensor_memory import TensorMemory


class Sanitizer:
    """Watches one run of a launch.

    `ahead` are the launches that may still be running when it starts, and `doubted` is what the run before suspected.
    """

    def __init__(
        self, code: Code, launch: Launch, ahead: Sequence[Footprint], doubted: Suspects | None = None, *, strict: bool
    ) -> None:
        self.code, self.timeline, self.history = code, Timeline(launch), History()
        self.footprint = Footprint(code.program, launch, self.timeline)
        self.suspects: Suspects = {}
        self.doubted, self.ahead, self.strict = doubted or {}, ahead, strict
        self._launch = launch
        self.products = list(filter(is_product, code.steps.values()))
        spellings = {step.instruction.spelling for step in code.steps.values()}
        self.proxied = (("shared", "global") if strict else ("shared",)) if any(map(is_async, spellings)) else ()
        """The spaces in which proxy fences are asked for."""
        self.has_tcgen05 = any(spelling.startswith("tcgen05") for spelling in spellings)

    def rewind(self) -> "Sanitizer":
        self.history.restore()
        return Sanitizer(self.code, self._launch, self.ahead, self.suspects, strict=self.strict)

    def watch(self, batch: Batch) -> "BatchSanitizer":
        return BatchSanitizer(self, batch)

    def still_running(self) -> list[Footprint]:
        """Return the launches that a dependent launch after this one could overlap."""
        return self.footprint.close(self.history, self.ahead)


class BatchSanitizer:
    def __init__(self, sanitizer: Sanitizer, batch: Batch) -> None:
        self._batch, code, strict = batch, sanitizer.code, sanitizer.strict
        self._clocks = batch.order = clocks = Clocks(
            batch, sanitizer.timeline, sanitizer.proxied, tcgen05=sanitizer.has_tcgen05
        )
        races = Races(batch, clocks, code.program, sanitizer.suspects, sanitizer.doubted, strict=strict)
        self._peers = Peers(batch, clocks, code.program)
        ahead = Predecessors(batch, clocks, sanitizer.footprint, sanitizer.ahead)
        self._memory = batch.memory = CheckedMemory(batch, races, sanitizer.history, self._peers, ahead)
        if sanitizer.has_tcgen05:
            batch.unit(TensorMemory).order = TensorRaces(batch, clocks, code.program, strict=strict)
        self._warpgroups = Warpgroups(batch, code, sanitizer.products, strict=strict) if sanitizer.products else None
        self.twins = Twins(batch, self._memory, code.program)
        self.divergence = Divergence(batch, code, sanitizer.timeline, races.wrote_at)
        self._orderings: dict[str, Callable[[Step], None]] = {
            "fence.proxy": self._fence_proxy,
            "griddepcontrol": ahead.control,
            "cp.async.bulk.commit_group": lambda _: self._memory.outgoing.commit(),
            "cp.async.bulk.wait_group": self._wait_for_bulk_copies,
        }
        """The handlers of instructions that change no value, and whose absence only the sanitiser can see."""

    def run(self, step: Step) -> None:
        if step.flow in WAITING:
            self._clocks.converge()
        if self._warpgroups:
            self._warpgroups.check(step)
        self.twins.run(step)
        if ordering := self._orderings.get(step.variant.name):
            ordering(step)
        if step.flow in WAITING:
            self._clocks.converge()

    def exits(self, lanes: Mask) -> None:
        """Check the lanes that are about to end."""
        self._peers.exits(lanes)

    def _fence_proxy(self, step: Step) -> None:
        words = " ".join(step.variant.qualifiers)
        if words.startswith("async"):
            self._clocks.fence_proxy(
                [space for space in ("shared", "global") if space in words] or ["shared", "global"]
            )

    def _wait_for_bulk_copies(self, step: Step) -> None:
        if "read" not in step.variant.qualifiers:
            self._memory.complete_outgoing(next(iter(step.sources.values()))(self._batch))
