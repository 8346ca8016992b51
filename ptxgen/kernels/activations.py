"""Activation functions on f32, each within a few units in the last place of its input's magnitude."""

import math
from collections.abc import Callable
from typing import Literal

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32

Activation = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]

LOG2_E = math.log2(math.e)

_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592
"""Of formula 7.1.26 in Abramowitz and Stegun, the highest power first. Its error is under 1.5e-7."""


def _inverse(k: Builder, x: Reg[f32]) -> Reg[f32]:
    return k.rcp(x, rounding="approx", ftz=True)


def _gated(k: Builder, x: Reg[f32], power: Reg[f32]) -> Reg[f32]:
    """x / (1 + 2^power)"""
    return x * _inverse(k, k.ex2(power, ftz=True) + 1.0)


def silu(k: Builder, x: Reg[f32]) -> Reg[f32]:
    return _gated(k, x, x * -LOG2_E)


def _gelu_tanh(k: Builder, x: Reg[f32]) -> Reg[f32]:
    slope = -2 * LOG2_E * math.sqrt(2 / math.pi)
    return _gated(k, x, x * k.fma(x * x, 0.044715 * slope, slope))


def _gelu(k: Builder, x: Reg[f32]) -> Reg[f32]:
    t, tail = _inverse(k, k.fma(abs(x), _ERFC_SLOPE / math.sqrt(2), 1.0)), k.mov(f32, _ERFC_TERMS[0] / 2)
    for term in _ERFC_TERMS[1:]:
        tail = k.fma(tail, t, term / 2)
    tail = tail * t * k.ex2(x * x * (-LOG2_E / 2), ftz=True)
    return x * k.selp(tail, 1.0 - tail, x < 0.0)


ACTIVATIONS: dict[str, Callable[[Builder, Reg[f32]], Reg[f32]]] = {
    "none": lambda k, x: x,
    "relu": lambda k, x: k.max(x, 0.0, nan=True),
    "silu": silu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}
