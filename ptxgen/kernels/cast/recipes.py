"""From a group's largest magnitude to its scale, and from its values to what is rounded. See `docs/formats.md`.

The order of the operations is part of each recipe, since it decides the last bit.
"""

import math
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.constants import bits_of
from ptxgen.builder.convert.bits import vector
from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.values import Reg
from ptxgen.formats.elements import ELEMENTS
from ptxgen.formats.schemes import Scheme
from ptxgen.isa.types import Type, bf16, bf16x2, e4m3, f16, f32, s32, u8, u32
from ptxgen.kernels.cast.codes import Registers, as_f32

_INFINITY, _MANTISSA = 0x7F800000, 23
_LEAST_FACTOR, _LARGEST = 2.0**-133, 2.0**127
"""The smallest bf16, and the largest power of two in f32."""
_LEAST_MAGNITUDE = {"e4m3": 1e-4, "e2m1": 6 * 2.0**-126}
"""TileKernels raises a group's largest magnitude to this."""


def least_tensor_scale(scheme: Scheme) -> float:
    """It keeps `1 / tensor scale / scale` finite in f32."""
    return 2.0**-127 / _smallest(ELEMENTS[scheme.scale].ptx)


def _smallest(type_: Type) -> float:
    return 2.0 ** (1 - FORMATS[type_].bias)


def at_least(k: Builder, value: Reg[f32], least: Reg[f32] | float) -> Reg[f32]:
    """NaN stays."""
    return k.max(value, least, nan=True) if k.has("max.NaN.f32") else k.selp(k.mov(f32, least), value, value < least)


def at_most(k: Builder, value: Reg[f32], most: Reg[f32] | float) -> Reg[f32]:
    return k.min(value, most, nan=True) if k.has("min.NaN.f32") else k.selp(k.mov(f32, most), value, value > most)


def times(k: Builder, values: Registers, factor: Reg[u32], *, in_pairs: bool) -> Registers:
    """With `in_pairs` the factor is a power of two, as two bf16, and the values are pairs of bf16."""
    if in_pairs:
        return [k.fma(pair, factor.view(bf16x2), -0.0) for pair in values]
    return [value * factor.view(f32) for value in as_f32(k, values)]


def as_pair(k: Builder, power: Reg[f32]) -> Reg[u32]:
    return k.prmt(power.view(u32), 0, 0x3232)


class Recipe:
    """`source` is the type that the values came in, and `paired` whether they come to `apply` in pairs of it."""

    words = 1
    """How many of them `scale` hands to `apply`."""

    def __init__(self, k: Builder, scheme: Scheme, source: Type, paired: bool, calibrated: bool) -> None:
        self._k, self._scheme, self._paired, self._calibrated = k, scheme, paired, calibrated
        self._top = scheme.values.top
        self._source: Any = source
        self._type: Any = ELEMENTS[scheme.scale].ptx

    def tensor_scales(self, largest: Reg[f32]) -> list[Reg[f32]]:
        """Of two levels, the outer scale from the tensor's largest magnitude; then what else is kept of it."""
        return [
            at_least(self._k, largest / (FORMATS[self._type].largest * self._top), least_tensor_scale(self._scheme))
        ]

    def scale(self, largest: Reg[f32], outer: list[Reg[f32]]) -> tuple[Reg[Any], list[Reg[u32]]]:
        """What is stored, and the words."""
        raise NotImplementedError

    def apply(self, values: Registers, words: list[Reg[u32]]) -> Registers:
        return times(self._k, values, words[0], in_pairs=False)

    def _keeping_signs(self, factor: Reg[f32]) -> Reg[f32]:
        """Return a group's factor, raised from 0 or NaN so that an infinity times it is still that infinity.

        Only a group that is not finite has such a factor, and its finite values still round to zero.
        """
        return self._k.max(factor, _LEAST_FACTOR) if self._lacks_nan else factor

    @property
    def _lacks_nan(self) -> bool:
        return self._scheme.value not in ("e4m3", "e5m2")

    def _stored(self, wanted: Reg[f32]) -> Reg[Any]:
        if self._type is f16:
            wanted = at_most(self._k, wanted, FORMATS[f16].largest)
        return self._k.convert(self._type, wanted)


class _TwoLevel(Recipe):
    def scale(self, largest: Reg[f32], outer: list[Reg[f32]]) -> tuple[Reg[Any], list[Reg[u32]]]:
        k = self._k
        wanted = at_least(k, largest / self._top / outer[0], _smallest(self._type))
        # An infinity times 0 is NaN.
        stored = self._stored(k.fma(largest, 0.0, wanted) if self._scheme.recipe == "finite" else wanted)
        factor = k.rcp(outer[0]) / k.convert(f32, stored)
        # Where the scale is NaN, fp4 and fp6 keep the codes that torchao gives.
        return stored, [(self._keeping_signs(factor) if self._scheme.values.is_integer else factor).view(u32)]


class _Reciprocal(Recipe):
    def scale(self, largest: Reg[f32], outer: list[Reg[f32]]) -> tuple[Reg[Any], list[Reg[u32]]]:
        largest = at_least(self._k, largest, _LEAST_MAGNITUDE[self._scheme.value])
        return largest / self._top, [self._keeping_signs(self._k.mov(f32, self._top) / largest).view(u32)]


class _PowerOfTwo(Recipe):
    """The exponent comes from the bits alone: a number is added that carries into it where the recipe rounds up."""

    @property
    def _in_pairs(self) -> bool:
        return self._paired and self._source is bf16 and self._k.has("fma.rn.bf16x2")

    def scale(self, largest: Reg[f32], outer: list[Reg[f32]]) -> tuple[Reg[Any], list[Reg[u32]]]:
        k, recipe, top = self._k, self._scheme.recipe, self._scheme.values.highest
        if recipe == "tilekernels-pow2":
            largest = at_least(k, largest, _LEAST_MAGNITUDE[self._scheme.value])
        bits, rounding_bit = largest.view(u32), 19 if self._scheme.values.element.bits == 6 else 21
        carry = {"floor": 0, "compressed-tensors": 1 << rounding_bit}.get(recipe, ~bits_of(top, f32) % 2**_MANTISSA)
        exponent = k.max(((bits + carry) >> _MANTISSA).view(s32) - math.floor(math.log2(top)), 0).view(u32)
        if recipe == "up":
            exponent = k.selp(exponent, 254, bits < _INFINITY)
        exponent = k.min(exponent, 254) if top < 2 else exponent
        factor = ((254 - (k.max(exponent, 1) if recipe == "floor" else exponent)) << _MANTISSA).view(f32)
        if recipe == "up" or top < 4:  # Only then is an exponent of 254 reached, whose inverse is subnormal.
            factor = k.max(factor, 2.0**-127)
        if recipe == "up":
            factor = k.selp(factor, 1.0, exponent > 0)
        has_scale = bits <= _INFINITY - (recipe not in ("floor", "up"))
        unscaled = _LEAST_FACTOR if self._scheme.values.is_integer else math.nan if recipe == "up" else 0.0
        exponent, factor = k.selp(exponent, 255, has_scale), k.selp(factor, unscaled, has_scale)
        if self._type is f32:
            stored = k.selp((exponent << _MANTISSA).view(f32), math.nan, has_scale)
        else:
            stored = k.cvt(u8, exponent).view(self._type)
        return stored, [as_pair(k, factor) if self._in_pairs else factor.view(u32)]

    def apply(self, values: Registers, words: list[Reg[u32]]) -> Registers:
        if (self._scheme.recipe, self._scheme.value) == ("compressed-tensors", "e2m1"):  # It drops the sign of -0.
            values = [self._k.fma(value, 1.0, 0.0) for value in (values if self._in_pairs else as_f32(self._k, values))]
        return times(self._k, values, words[0], in_pairs=self._in_pairs)


class _Quotient(Recipe):
    """A true division, for two fused operations more than a product: the remainder corrects the last bit.

    That holds while nothing overflows or underflows, so values and scale are first moved by one power of two, and
    where a scale can fall short, values are clamped.
    """

    words = 4

    @property
    def _follows_source(self) -> bool:
        return self._scheme.recipe == "compressed-tensors" and self._source is not f32

    def _rounded(self, value: Reg[f32]) -> Reg[f32]:
        """compressed-tensors computes in the weights' own type."""
        return self._k.convert(f32, self._k.convert(self._source, value)) if self._follows_source else value

    def tensor_scales(self, largest: Reg[f32]) -> list[Reg[f32]]:
        k = self._k
        inverse = self._rounded(k.rcp(at_least(k, largest, _smallest(self._source))))
        inverse = self._rounded(inverse * (FORMATS[self._type].largest * self._top))
        inverse = k.selp(inverse, 1.0, inverse < math.inf)
        return [k.rcp(inverse), inverse]

    def scale(self, largest: Reg[f32], outer: list[Reg[f32]]) -> tuple[Reg[Any], list[Reg[u32]]]:
        k, wanted = self._k, self._rounded(largest / self._top)
        scale = k.convert(f32, self._stored(wanted * outer[1] if outer else wanted))
        epsilon = 2.0 ** -FORMATS[self._source if self._follows_source and not outer else self._type].mantissa
        scale = k.selp(scale, epsilon, scale != 0.0)
        stored, divisor = k.convert(self._type, scale), scale / outer[1] if outer else scale
        shift = k.selp(k.selp(k.mov(f32, 1.0), 2.0**-64, divisor < 2.0**60), 2.0**64, divisor > 2.0**-60)
        divisor = divisor * shift if self._is_shifted else divisor
        inverse, finite = self._keeping_signs(k.rcp(divisor)), k.min(divisor, 2.0**100)
        return stored, [word.view(u32) for word in (inverse, finite, shift, k.min(divisor * 2.0**20, math.inf))]

    @property
    def _is_shifted(self) -> bool:
        return self._scheme.two_level or self._type in (f32, bf16)

    def apply(self, values: Registers, words: list[Reg[u32]]) -> Registers:
        k, (inverse, divisor, shift, bound), quotients = self._k, (word.view(f32) for word in words), []
        drops_sign = (self._scheme.recipe, self._scheme.value) == ("compressed-tensors", "e2m1")
        for value in as_f32(k, values):
            value = k.fma(value, shift, 0.0) if drops_sign else value * shift if self._is_shifted else value
            if self._calibrated or self._type in (f16, e4m3):
                value = at_least(k, at_most(k, value, bound), -bound)
            first = value * inverse
            excess = k.fma(first, divisor, -value)
            if self._lacks_nan:  # An infinity leaves an excess of NaN, which this min drops.
                excess = k.min(excess, _LARGEST)
            quotients.append(k.fma(-excess, inverse, first))
        if self._follows_source and not self._scheme.two_level:
            return k.convert(vector(self._source, 2 - len(quotients) % 2), quotients)
        return quotients


def recipe_of(k: Builder, scheme: Scheme, source: Type, *, paired: bool, calibrated: bool) -> Recipe:
    kind: type[Recipe] = _Quotient
    if scheme.scale == "ue8m0" or scheme.recipe == "tilekernels-pow2":
        kind = _PowerOfTwo
    elif scheme.recipe in ("finite", "torchao"):
        kind = _TwoLevel
    elif scheme.recipe == "tilekernels":
        kind = _Reciprocal
    return kind(k, scheme, source, paired, calibrated)
