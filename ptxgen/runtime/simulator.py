"""The simulator as a device."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ptxgen.errors import InputError
from ptxgen.ir import nodes
from ptxgen.ir.program import Program
from ptxgen.isa.targets import DEFAULT_TARGET, Dim3, Target, get_target
from ptxgen.runtime.device import Device, Launcher
from ptxgen.sim.batch import Observer
from ptxgen.sim.decode import Code
from ptxgen.sim.launch import DEFAULT_MAX_STEPS, run_grid
from ptxgen.sim.profiler import LineCounts, Profiler
from ptxgen.sim.sanitizer import Sanitizer
from ptxgen.sim.storage import GlobalMemory


class Simulator(Device):
    """Runs PTX on the CPU, as a GPU of `target` would. A launch has finished when it returns."""

    def __init__(
        self,
        target: Target | str = DEFAULT_TARGET,
        *,
        sanitize: bool = False,
        profile: bool = False,
        max_steps: int = DEFAULT_MAX_STEPS,
    ) -> None:
        self.target = get_target(target)
        self.name = f"sim:{self.target}"
        self.max_steps = max_steps
        self.last_profile: dict[int, LineCounts] = {}
        """With `profile`, the counts of the latest launch by PTX line."""
        self._sanitize = sanitize
        self._profile = profile
        self._memory = GlobalMemory()

    def __str__(self) -> str:
        return f"{self.name} (the CPU simulator)"

    def synchronize(self) -> None:
        """There is never anything to wait for."""

    def _allocate(self, size: int) -> int:
        try:
            return self._memory.allocate(size)
        except MemoryError:
            raise InputError(f"The simulator cannot allocate {size:,} bytes; work on smaller pieces.") from None

    def _free(self, address: int) -> None:
        self._memory.free(address)

    def _clear(self, address: int, size: int) -> None:
        self._memory.bytes_at(address)[:size] = 0

    def _upload(self, address: int, data: NDArray[np.uint8]) -> None:
        self._memory.bytes_at(address)[:] = data

    def _download(self, address: int, data: NDArray[np.uint8]) -> None:
        data[:] = self._memory.bytes_at(address)

    def _load(self, program: Program, entry: nodes.Function) -> tuple[Launcher, str]:
        code = Code(program, entry)

        def launch(grid: Dim3, block: Dim3, shared: int, arguments: Sequence[bytes]) -> None:
            observers: list[Observer] = [Sanitizer()] if self._sanitize else []
            if self._profile:
                observers.append(profiler := Profiler())
                self.last_profile = profiler.lines
            run_grid(code, self._memory, grid, block, shared, arguments, observers, self.max_steps)

        return launch, ""
