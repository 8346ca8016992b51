"""Rounding to narrow floats without `cvt`. The values come as f32, f16x2 or bf16x2, and the codes leave in words."""

import math
from collections.abc import Sequence
from typing import Any

from ptxgen.builder.constants import bits_of
from ptxgen.builder.convert.bits import Emits, Word, chunks, each_byte, each_half, gather, pairs, select
from ptxgen.builder.convert.formats import FORMATS, Format
from ptxgen.builder.values import Reg
from ptxgen.isa.types import Type, bf16x2, e2m1, e4m3x2, e5m2, f16x2, f32, u32


def round_to_odd(k: Emits, values: Sequence[Reg[f32]]) -> list[Reg[Any]]:
    """Return f32 values as pairs of bf16, with the last bit set if any was dropped, so that rounding again is right."""
    sticky = [k.lop3(bits, bits + 0xFFFF, 0x10000, 0xF8).view(f32) for bits in (value.view(u32) for value in values)]
    return [k.cvt(bf16x2, high, low, rounding="rz") for low, high in pairs(sticky)]


def to_bf16(k: Emits, values: Sequence[Reg[f32]]) -> list[Reg[Any]]:
    """Return the values as pairs of bf16, rounded to nearest even."""
    rounded = []
    for value in values:
        bits = value.view(u32)
        rounded.append(k.selp(bits + k.bfe(bits, 16, 1) + 0x7FFF, 0x7FFFFFFF, k.setp("num", value, value)))
    return [k.prmt(low, high, 0x7632).view(bf16x2) for low, high in pairs(rounded)]


def to_narrow(k: Emits, values: Sequence[Reg[Any]], to: Type, *, nans_are_positive: bool) -> list[Word]:
    """Return the values' codes in words, rounded to nearest even and saturated. NaN gets the largest positive code."""
    narrow, type_ = FORMATS[to], values[0].type
    stride = type_.element.bits // 8
    if not nans_are_positive:
        values = [_positive_nans(k, value, narrow) for value in values]
    words = []
    for chunk in chunks(values, stride):
        if (type_, to) == (f16x2, e5m2):
            codes = _upper_bytes(k, chunk)
        else:
            codes = gather(k, [_code(k, _magnitude(k, value, narrow), narrow) for value in chunk], 0, stride)
        signs = gather(k, [value.view(u32) for value in chunk], stride - 1, stride)
        if to is e2m1:
            words.append(select(k, each_byte(0x80), signs, codes << 4))
        elif narrow.magnitude_bits == 7:
            words.append(select(k, each_byte(0x80), signs, codes))
        else:
            words.append(select(k, each_byte(0x1F), codes, (signs >> 2) & each_byte(0x20)))
    if to is e2m1:  # Each code is the upper nibble of its byte.
        return [select(k, each_byte(0xF0), k.prmt(a, b, 0x7531), k.prmt(a, b, 0x6420) >> 4) for a, b in pairs(words)]
    return words


def to_e2m1_by_e4m3(k: Emits, values: Sequence[Reg[f32]]) -> list[Word]:
    """Round to e2m1 as `to_narrow` does, for a target that converts to e4m3. A NaN keeps its sign.

    In `anchor * 2^22` the last place is e2m1's step at that value, so subtracting the value rounds it. Adding the
    product back with half the anchor more gives a number that keeps its sign even for a zero, and whose e4m3 code lies
    in one of eight consecutive half-octaves, from 0.75 up. The half-octave's number is the e2m1 code.
    """

    def marked(value: Reg[f32]) -> Reg[f32]:
        value = k.min(value, FORMATS[e2m1].largest, xorsign=True, abs=True)
        anchor = k.max(value, 1.5, xorsign=True, abs=True)
        return k.fma(anchor, 2.0**22 + 0.5, -k.fma(anchor, 2.0**22, -value))

    def upper_nibbles(four: Sequence[Reg[f32]]) -> Word:
        word = k.pack([k.cvt(e4m3x2, marked(high), marked(low)) for low, high in pairs(four)]).view(u32)
        return select(k, each_byte(0x80), word, k.mad_lo(word, 4, each_byte(0x30)))

    return [select(k, each_byte(0xF0), upper_nibbles(x[1::2]), upper_nibbles(x[::2]) >> 4) for x in chunks(values, 8)]


def _positive_nans(k: Emits, value: Reg[Any], narrow: Format) -> Reg[Any]:
    if not narrow.has_nan:
        return k.min(value, narrow.largest)
    return k.min(value, narrow.largest, nan=True) if k.has("min.NaN.f32") else value + -0.0


def _magnitude(k: Emits, value: Reg[Any], narrow: Format) -> Reg[Any]:
    """Return a value's saturated magnitude. A NaN becomes the number that its code would have if that were finite."""
    if not narrow.has_nan:
        return k.min(abs(value), narrow.largest)
    stand_in = narrow.value(0x7F)
    if k.has("min.NaN.f32"):
        return k.min(k.min(abs(value), narrow.largest, nan=True), stand_in)
    return k.selp(k.min(abs(value), narrow.largest), stand_in, k.setp("num", value, value))


def _code(k: Emits, magnitude: Reg[Any], narrow: Format) -> Word:
    """Return the code of each magnitude, in the low bits of its element.

    Adding a power of two whose last place is the narrow format's step makes the adder round, and leaves the count of
    steps in the mantissa. The exponent is then added above it, and `offset` removes its bias in the same addition.
    """
    type_ = magnitude.type
    wide = FORMATS[type_.element]
    shift = wide.mantissa - narrow.mantissa
    offset = -((wide.bias + 1 - narrow.bias) << narrow.mantissa) % (1 << narrow.magnitude_bits)
    power = k.max((magnitude.view(u32) & bits_of(math.inf, type_)).view(type_), 2.0 ** (1 - narrow.bias))
    steps = k.fma(power, 2.0**shift * (1 + offset / (1 << wide.mantissa)), magnitude)
    return steps.view(u32) + (power.view(u32) >> shift)


def _upper_bytes(k: Emits, halves: Sequence[Reg[f16x2]]) -> Word:
    """Return the magnitudes as e5m2, which is an f16 rounded to its upper byte. A NaN's 0x80 is lowered to 0x7F."""
    rounded = []
    for pair in halves:
        bits = k.min(abs(pair), FORMATS[e5m2].largest, nan=True).view(u32)
        rounded.append(bits + ((bits >> 8) & each_half(1)) + each_half(0x7F))
    codes = gather(k, rounded, 1, 2)
    return codes - ((codes >> 7) & each_byte(1))


def to_ue8m0(k: Emits, values: Sequence[Reg[Any]], *, up: bool) -> list[Word]:
    """Return the saturated exponent of each magnitude.

    To round up, a magnitude is first made just under twice as large.
    """
    type_ = values[0].type
    stride, top = type_.element.bits // 8, 2.0**127
    doubled = []
    for value in values:
        magnitude = k.min(abs(value), top, nan=True) if k.has("min.NaN.f32") else k.selp(top, value, abs(value) > top)
        if up and type_ is f32:
            magnitude = k.mul(magnitude, 2 - 2.0**-23, rounding="rz")
        elif up:  # bf16 rounds only to nearest; the smallest subnormal keeps 2^-127 from rounding up.
            magnitude = k.fma(magnitude, 2 - 2.0**-7, -(2.0**-133))
        doubled.append(magnitude.view(u32) << 1)
    return [gather(k, chunk, stride - 1, stride) for chunk in chunks(doubled, stride)]
