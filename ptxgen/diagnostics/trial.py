"""One launch of the self-test, with what the host expects of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

from ptxgen.ir.program import Program
from ptxgen.isa.targets import Dims
from ptxgen.kernels.launch import Launch
from ptxgen.ops import launching
from ptxgen.runtime.compare import Expectation
from ptxgen.runtime.device import Device

Results = Mapping[Any, NDArray[Any]]
"""Arrays by the position of their argument, or for a library kernel by its name."""


def on_device(device: Device, value: object) -> Any:
    return device.array(value) if isinstance(value, np.ndarray) else value


@frozen(eq=False)
class Trial:
    """A launch and its expected results. `plain` removes what the reference leaves open, such as the bits of a NaN."""

    program: Program
    arguments: Sequence[object]
    expected: Results
    grid: Dims = 1
    tolerance: float = 0
    """The allowed error, as a fraction of the largest expected magnitude."""
    plain: Callable[[NDArray[Any]], NDArray[Any]] = field(default=lambda values: values)

    def run(self, device: Device) -> Results:
        values = [on_device(device, value) for value in self.arguments]
        device.load(self.program).launch(*values, grid=self.grid)
        return {position: values[position].numpy() for position in self.expected}

    def against_host(self, results: Results) -> str | None:
        plain = {position: self.plain(values) for position, values in results.items()}
        return self.against(plain, self.expected, "the host's")

    def against(self, results: Results, reference: Results, name: str) -> str | None:
        for position, values in reference.items():
            slack = self.tolerance and self.tolerance * float(np.abs(values.astype(np.float64)).max())
            if difference := Expectation(name, values, 0, slack).difference(results[position]):
                return f"Argument {position}: {difference}"
        return None


@frozen(eq=False, kw_only=True)
class LibraryTrial(Trial):
    """A trial of a library kernel, which runs its launch record on the arrays `given`."""

    launch: Launch
    given: Mapping[str, Any]

    def run(self, device: Device) -> Results:
        values = {name: on_device(device, value) for name, value in self.given.items()}
        launching.run(device, self.launch, values)
        return {name: values[name].numpy() for name in self.expected}


Trials = dict[str, Callable[[], Trial]]
"""Functions that make trials, by the trials' names, so that each is built only when its turn comes."""
