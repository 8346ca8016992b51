"""From words of stored weights to pairs of 16-bit floats for the MMA, without changing a value.

A sum does not depend on the order of K, so 4-bit weights come out in the order that is cheapest: nibbles i and i + 4
of a word make pair i. `in_order_of_weights` gives the activations the same order.
"""

from collections.abc import Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.constants import bits_of
from ptxgen.builder.convert.bits import chunks, each_half, select, vector
from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.values import Reg
from ptxgen.formats.elements import ELEMENTS
from ptxgen.isa.types import TYPES, bf16, e2m1, u32
from ptxgen.kernels.gemv.plan import Plan
from ptxgen.tiles.elements import converted

_MASK_THEN_FLIP = 0x6A
"""The table of `lop3` for (a & b) ^ c."""


def times(k: Builder, pair: Reg[Any], factor: Any) -> Reg[Any]:
    """Multiply a pair of 16-bit floats, by `fma` on sm_80, which has no other arithmetic on bf16."""
    return pair * factor if k.has(f"mul.rn.{pair.type}") else k.fma(pair, factor, -0.0)


def in_order_of_weights(k: Builder, plan: Plan, words: Sequence[Reg[u32]]) -> list[Reg[u32]]:
    """Return neighbouring pairs of activations, paired up as `Unpacker` pairs the weights."""
    if plan.kind.bits != 4:
        return list(words)
    return [
        k.prmt(eight[i], eight[i + 2], halves)
        for eight in chunks(words, 4)
        for i in (0, 1)
        for halves in (0x5410, 0x7632)
    ]


class Unpacker:
    """Widens the weights' codes to the type of the activations."""

    def __init__(self, k: Builder, plan: Plan) -> None:
        self._k, self._kind, self._name = k, plan.kind, plan.options.a
        self._half = TYPES[plan.options.a]
        self._format, self.pair = FORMATS[self._half], vector(self._half, 2)
        self._unit = 2.0**self._format.mantissa
        """The float whose last bit counts 1."""
        self.fp4_factor = 2.0 ** (self._format.bias - FORMATS[e2m1].bias)
        """What `fp4_bits` must be multiplied by."""

    def fp4_bits(self, word: Reg[u32]) -> list[Reg[Any]]:
        """Return e2m1 codes with their magnitudes at the low end of the wide exponent, where subnormals agree.

        One bit selection moves four signs away from their magnitudes at once, so a word takes 11 instructions.
        """
        k, place = self._k, self._format.mantissa - FORMATS[e2m1].mantissa
        mask, gap = each_half(0x8000 | 7 << place), 12 - place
        if self._half is bf16:
            upper, lower = (select(k, each_half(0x8800), w, w >> gap) for w in (word, word << 8))
            fields = [lower << 4, lower, upper << 4, upper]
        else:
            odd, even = (select(k, each_half(0x8080), w, w >> gap) for w in (word, word << 4))
            fields = [even << 8, odd << 8, even, odd]
        return [(field & mask).view(self.pair) for field in fields]

    def addend(self, zero: Reg[Any] | None) -> Any:
        """Return what `values` adds to the bits of integer codes, given their zero point as an f32 or None."""
        offset = -(self._unit + 8) if self._kind.bits == 4 else 0.0
        if zero is None:
            return offset
        value = offset - zero
        return self._k.convert(self.pair, [value, value])[0]

    def values(self, word: Reg[u32], addend: Any) -> list[Reg[Any]]:
        """Return the codes in a word as pairs of floats, less their zero point."""
        k, element = self._k, self._kind.element
        if element.name == "e2m1":
            return [times(k, pair, self.fp4_factor) for pair in self.fp4_bits(word)]
        if element.name == "s4":
            magic = each_half(bits_of(self._unit + 8, self._half))
            fields = (k.lop3(word >> shift, each_half(15), magic, _MASK_THEN_FLIP) for shift in range(0, 16, 4))
            return [k.fma(field.view(self.pair), 1.0, addend) for field in fields]
        if element.name == "s8":
            pairs = [self._int8(k.prmt(word, 0, selector)) for selector in (0x4140, 0x4342)]
            return [k.fma(pair, 1.0, addend) for pair in pairs] if isinstance(addend, Reg) else pairs
        words = converted(k, [word], 32 // self._kind.bits, element, ELEMENTS[self._name])
        return [each.view(self.pair) for each in words]

    def _int8(self, halves: Reg[u32]) -> Reg[Any]:
        """A code is its low seven bits less its top bit. Both go into the last bits of a float, as bf16 has seven."""
        magic = each_half(bits_of(self._unit, self._half))
        low, top = (self._k.lop3(halves, each_half(mask), magic, _MASK_THEN_FLIP) for mask in (0x7F, 0x80))
        return self._k.fma(top.view(self.pair), -1.0, low.view(self.pair))
