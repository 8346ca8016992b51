"""The simulator as a device."""

import numbers
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ptxgen.errors import InputError
from ptxgen.ir import nodes
from ptxgen.ir.program import Program
from ptxgen.isa.targets import DEFAULT_TARGET, Target, get_target
from ptxgen.runtime.device import Device, Launcher
from ptxgen.runtime.signature import Shape
from ptxgen.sim import launch
from ptxgen.sim.batch import Observer
from ptxgen.sim.code import Code
from ptxgen.sim.profiler import LineCounts, Profiler
from ptxgen.sim.spaces import Heap
from ptxgen.sim.tracer import Assignment, Trace, Tracer


def _require_steps(count: object) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise InputError(f"max_steps must be a whole number from 1 up, not {count!r}.")


class Simulator(Device):
    """Runs PTX on the CPU, as a GPU of `target` would. A launch has finished when it returns."""

    def __init__(
        self,
        target: Target | str = DEFAULT_TARGET,
        *,
        sanitize: bool = False,
        profile: bool = False,
        trace: Trace | None = None,
        max_steps: int = launch.DEFAULT_MAX_STEPS,
    ) -> None:
        _require_steps(max_steps)
        if not isinstance(trace, Trace | None):
            raise InputError(f'trace takes a Trace, such as Trace(["%r1"], thread=5), not {trace!r}.')
        self.target = get_target(target)
        self.name = f"sim:{self.target}"
        self.max_steps = max_steps
        self.last_profile: dict[int, LineCounts] = {}
        """With `profile`, the counts of the latest launch by PTX line."""
        self.last_trace: list[Assignment] = []
        self._sanitize, self._profile, self._trace = sanitize, profile, trace
        self._heap = Heap(tracked=sanitize)

    def __str__(self) -> str:
        return f"{self.name} (the CPU simulator)"

    def synchronize(self) -> None:
        """There is never anything to wait for."""

    def _allocate(self, size: int) -> int:
        return self._heap.allocate(size)

    def _free(self, address: int) -> None:
        self._heap.free(address)

    def _clear(self, address: int, size: int) -> None:
        self._heap.at(address).define(0)

    def _upload(self, address: int, data: NDArray[np.uint8]) -> None:
        self._heap.at(address).define(data)

    def _download(self, address: int, data: NDArray[np.uint8]) -> None:
        data[:] = self._heap.at(address).data[: len(data)]

    def _load(self, program: Program, entry: nodes.Function) -> tuple[Launcher, str]:
        code = Code(program, entry, self._heap)

        def run(shape: Shape, arguments: Sequence[bytes]) -> None:
            observers: list[Observer] = []
            planned = launch.plan(code, *shape, arguments, observers)
            if self._profile:
                observers.append(profiler := Profiler(program.origins))
                self.last_profile = profiler.lines
            if self._trace:
                observers.append(tracer := Tracer(self._trace, code, planned))
                self.last_trace = tracer.assignments
            launch.run(code, planned, self.max_steps, sanitize=self._sanitize)

        return run, ""
