"""The parameters of each chip's tensor-core adder, which `tensor_cores` models.

They are from Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores", and from Microsoft's MMA-Sim.
docs/tensor-core-sums.md says which rows have been held against results recorded on a card.
"""

from functools import cache
from typing import Literal, NamedTuple

Instruction = Literal["mma", "wmma", "wgmma", "tcgen05"]


class Adder(NamedTuple):
    """How a chip sums the products of one kind of input."""

    products: int
    """How many products are summed in one step. An instruction with a longer K takes several steps."""
    fraction_bits: int
    """How many bits each term keeps below the largest exponent of its step."""
    least_exponents: tuple[int, int]
    """The lowest exponent that terms are aligned to, for an f32 result and for an f16 one."""
    widens: bool = False
    """Whether the chip lacks the instruction, so that ptxas converts its fp8 inputs and emits two MMAs on f16."""


_EARLY, _LATE = (-132, -20), (-133, -21)
_AMPERE = {"f16": Adder(8, 24, _EARLY), "tf32": Adder(4, 24, _EARLY)}
_HOPPER = {"f16": Adder(16, 25, _LATE), "tf32": Adder(8, 25, _LATE)}
_BLACKWELL = _HOPPER | {"fp8": Adder(32, 25, _LATE), "fp4": Adder(96, 35, _LATE)}
_WIDENED = {"fp8 mma": Adder(16, 25, _LATE, widens=True)}

# By the first compute capability of each generation. "f16" stands for bf16 too, and "fp8" for all types in a byte.
_CHIPS = {
    75: _AMPERE,  # Turing has its f16 row alone.
    89: _AMPERE | {"fp8": Adder(16, 13, _EARLY)},
    90: _HOPPER | {"fp8": Adder(32, 13, _LATE)} | _WIDENED,
    100: _BLACKWELL | _WIDENED,
    120: _BLACKWELL,
}


@cache
def adder_of(sm: int, instruction: Instruction, inputs: str) -> Adder:
    """Return the adder that a chip uses for an instruction. `inputs` is "f16", "tf32", "fp8" or "fp4"."""
    rows = _CHIPS[max(first for first in _CHIPS if first <= sm)]
    if (instruction, inputs) == ("wmma", "tf32"):  # ptxas emits MMAs with a K of 4 on every chip.
        return rows[inputs]._replace(products=4)
    return rows.get(f"{inputs} {instruction}") or rows[inputs]
