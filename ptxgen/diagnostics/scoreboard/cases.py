"""What a case of the scoreboard is, and the inputs that it is made from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from attrs import field, frozen

from ptxgen import ops

Call = Callable[[], Any]
Side = Callable[[Any], Call]
"""One way to do a case's work. Given an input, it converts that as it needs to, and returns the call to time."""

ROUNDING = 2**-7
"""The relative error that is allowed where the only loss is a few roundings to bf16."""
_MOST_COPIES = 24


@frozen
class Contest:
    """A case's inputs and the sides that compete on them.

    Args:
        inputs: A timed run makes one call for each. There are enough of them to outgrow the L2 cache.
        reference: Returns what our first call should, computed by torch from the first input.
        nbytes: The bytes that one call must read and write.
        operations: Its multiplications and additions, where those may bound it.
        yardsticks: Sides that do like work, and are timed for comparison but do not count as peers.
        checked: Picks from our result what is compared with the reference.
        tolerance: The most that the norm of the error may be, as a fraction of the reference's norm.
        eager: Whether the host's time for a call is measured, and not the GPU's.
    """

    inputs: Sequence[Any]
    ours: Side
    peers: Mapping[str, Side]
    reference: Callable[[Any], Any]
    nbytes: float = 0
    operations: float = 0
    yardsticks: Mapping[str, Side] = field(factory=dict)
    checked: Callable[[Any], Any] = field(default=lambda result: restored(result))
    tolerance: float = ROUNDING
    eager: bool = False


@frozen
class Maker:
    """Makes inputs on torch's `device`. Together, the copies of an input take `cold_bytes` or more."""

    device: str
    cold_bytes: int

    def normal(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        """Return normally distributed bf16 values."""
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16).mul_(scale)

    def integers(self, values: Any) -> torch.Tensor:
        """Return numbers as a tensor of int32."""
        return torch.as_tensor(values).to(self.device, torch.int32)

    def copies(self, nbytes: float, make: Callable[[], Any]) -> list[Any]:
        """Return enough inputs from `make` to outgrow the cache, where a call reads `nbytes` of one."""
        return [make() for _ in range(min(_MOST_COPIES, int(self.cold_bytes // nbytes) + 1))]

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` as Inductor compiles it. On the CPU, where nothing is timed, it stays as it is."""
        if self.device == "cpu":
            return function
        torch.compiler.reset()  # Past a few shapes of one function, torch.compile would silently stop compiling it.
        return torch.compile(function, dynamic=False, fullgraph=True)


class Case(NamedTuple):
    """A line of the scoreboard. `contest(maker, *arguments)` makes its inputs."""

    name: str
    contest: Callable[..., Contest]
    arguments: tuple[Any, ...]


def restored(result: Any) -> torch.Tensor:
    """Return a tensor, or the values that a quantised one stands for, as f32."""
    values: torch.Tensor = ops.dequantize(result) if isinstance(result, ops.QuantizedTensor) else result.float()
    return values


def size_text(*sizes: int) -> str:
    return "x".join(map(str, sizes))
