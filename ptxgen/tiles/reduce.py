"""Reductions across threads."""

from collections.abc import Callable

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg, T
from ptxgen.isa.types import b32


def warp_reduce(k: Builder, value: Reg[T], combine: Callable[[Reg[T], Reg[T]], Reg[T]]) -> Reg[T]:
    """Every lane gets the combination of all 32 values."""
    for distance in (16, 8, 4, 2, 1):
        value = combine(value, k.shfl("bfly", value.view(b32), distance).view(value.type))
    return value
