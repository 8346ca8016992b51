"""Stochastic rounding in software, so that a seed gives the same bits on every target and for every tiling."""

from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.constants import bits_of
from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.values import Reg
from ptxgen.formats.schemes import Values
from ptxgen.isa.types import f32, u32, u64
from ptxgen.kernels.cast.codes import Registers, as_f32

_ODD = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
_FLOOR = 1.5 * 2.0**23
"""Added to a number of steps while rounding down, it leaves a whole one."""


def dithered(k: Builder, kind: Values, values: Registers, first: Reg[u64], key: Reg[u64]) -> Registers:
    """Each value moves to a neighbouring code, with odds by nearness. `first` is their index in the tensor."""
    (low, high), (offset, mask) = k.unpack(first, u32), k.unpack(key, u32)
    start, mask, results = (low + offset) * _ODD[0], k.mad_lo(high, _ODD[1], mask), []
    for number, value in enumerate(as_f32(k, values)):
        bits = start + number * _ODD[0] % 2**32
        bits = (bits ^ bits >> 16 ^ mask) * _ODD[1]
        bits = (bits ^ bits >> 15) * _ODD[2]
        chance = (bits >> 9 | bits_of(1.0, f32)).view(f32) - 1.0
        if kind.is_integer:
            results.append(k.add(k.add(value, chance, rounding="rm"), _FLOOR, rounding="rm") - _FLOOR)
            continue
        narrow = FORMATS[kind.element.ptx]
        power = (value.view(u32) & 0x7F800000).view(f32)
        step: Any = k.min(k.max(power, 2.0 ** (1 - narrow.bias)), 2.0**20) * 2.0**-narrow.mantissa
        floored = k.fma(step, _FLOOR, k.fma(chance, step, value, rounding="rm"), rounding="rm")
        results.append(k.fma(step, -_FLOOR, floored))
    return results
