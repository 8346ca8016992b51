"""One launch of the self-test, with what the host expects of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

from ptxgen.ir.program import Program
from ptxgen.isa.targets import Dims
from ptxgen.kernels.gemm.launch import Boxes
from ptxgen.ops.product import encode_map
from ptxgen.runtime.compare import Expectation
from ptxgen.runtime.device import Device

Results = Mapping[int, NDArray[Any]]
"""By the position of their arguments."""


class MapOf(NamedTuple):
    """As an argument, a tensor map of the one at `position`."""

    position: int
    boxes: Boxes


def on_device(device: Device, arguments: Sequence[object]) -> list[Any]:
    values = [device.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
    return [encode_map(device, values[x.position], x.boxes) if isinstance(x, MapOf) else x for x in values]


@frozen(eq=False)
class Trial:
    """`plain` removes from a result what the host's reference leaves open, such as the bits of a NaN."""

    program: Program
    arguments: Sequence[object]
    expected: Results
    grid: Dims = 1
    tolerance: float = 0
    """As a part of the largest expected magnitude."""
    plain: Callable[[NDArray[Any]], NDArray[Any]] = field(default=lambda values: values)

    def run(self, device: Device) -> Results:
        values = on_device(device, self.arguments)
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


Trials = dict[str, Callable[[], Trial]]
"""By name. Each is made when its turn comes."""
