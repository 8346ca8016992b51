"""The simulator as a device."""

import numbers
from collections.abc import Sequence

from ptxgen.errors import InputError
from ptxgen.isa.targets import DEFAULT_TARGET, Target, get_target
from ptxgen.runtime.backend import Shape
from ptxgen.runtime.device import Device
from ptxgen.runtime.sim_backend import SimBackend
from ptxgen.sim import launch
from ptxgen.sim.batch import Observer
from ptxgen.sim.code import Code
from ptxgen.sim.profiler import LineCounts, Profiler
from ptxgen.sim.sanitizer.predecessors import Footprint
from ptxgen.sim.spaces import Heap
from ptxgen.sim.tracer import Assignment, Trace, Tracer


def _require_steps(count: object) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise InputError(f"max_steps must be a whole number from 1 up, not {count!r}.")


class Simulator(Device):
    """A device that runs PTX on the CPU, as a GPU of `target` would. A launch has finished when it returns.

    `sanitize=True` looks for races, uninitialised values and divergent barriers, and `"strict"` also for the fences
    that compilers leave out. `sums="fast"` adds the tensor cores' products in f64, which is quicker than the default
    and more accurate than any GPU. `profile` fills `last_profile`, and `trace` fills `last_trace`. A batch of blocks
    that runs more than `max_steps` instructions is taken for an endless loop.
    """

    def __init__(
        self,
        target: Target | str = DEFAULT_TARGET,
        *,
        sanitize: launch.Sanitize = False,
        sums: launch.Sums = "exact",
        profile: bool = False,
        trace: Trace | None = None,
        max_steps: int = launch.DEFAULT_MAX_STEPS,
    ) -> None:
        _require_steps(max_steps)
        if isinstance(sanitize, str) and sanitize != "strict":
            raise InputError(f'sanitize takes True, False or "strict", not {sanitize!r}.')
        if sums not in ("exact", "fast"):
            raise InputError(f'sums takes "exact" or "fast", not {sums!r}.')
        if not isinstance(trace, Trace | None):
            raise InputError(f'trace takes a Trace, such as Trace(["%r1"], thread=5), not {trace!r}.')
        target = get_target(target)
        super().__init__(f"sim:{target}", target, SimBackend(target, Heap(tracked=bool(sanitize)), self._execute))
        self.max_steps = max_steps
        self.last_profile: dict[int, LineCounts] = {}
        """With `profile`, the counts of the latest launch by PTX line."""
        self.last_trace: list[Assignment] = []
        self._sanitize, self._profile, self._trace, self._sums = sanitize, profile, trace, sums

    def __str__(self) -> str:
        return f"{self.name} (the CPU simulator)"

    def _execute(self, code: Code, shape: Shape, arguments: Sequence[bytes], ahead: list[Footprint]) -> list[Footprint]:
        observers: list[Observer] = []
        cluster = shape.cluster or (1, 1, 1)
        sizes = shape.grid, shape.block, cluster, shape.shared
        planned = launch.plan(code, *sizes, arguments, observers, self.target, self._sums)
        if self._profile:
            observers.append(profiler := Profiler(code.program.origins))
            self.last_profile = profiler.lines
        if self._trace:
            observers.append(tracer := Tracer(self._trace, code, planned))
            self.last_trace = tracer.assignments
        return launch.run(code, planned, self.max_steps, sanitize=self._sanitize, ahead=ahead)
