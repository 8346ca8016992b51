"""Exact products of 16-bit floats."""

from typing import Any

from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32
from ptxgen.tiles.fragment import Fragment


def _factors(x: Fragment) -> Fragment:
    """Where `fma` takes 16-bit factors with an f32 sum, they need no widening."""
    return x if x.k.has(f"fma.rn.f32.{x.element.name}") else x.to(f32)


def product(a: Fragment, b: Fragment) -> Fragment:
    return _factors(a).map(a.k.fma, _factors(b), a.k.mov(f32, -0.0))


def sum_of_squares(x: Fragment) -> Reg[f32]:
    """Of a thread's own values."""
    total: Any = x.k.mov(f32, 0.0)
    for value in _factors(x).values:
        total = x.k.fma(value, value, total)
    return total
