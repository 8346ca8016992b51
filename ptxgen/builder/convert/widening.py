"""Narrow floats to pairs of f16 or bf16, without `cvt`. Each function widens a word's first `count` elements."""

from typing import Any

from ptxgen.builder.constants import bits_of
from ptxgen.builder.convert.bits import Emits, Word, as_word, each_byte, each_half, select, vector
from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.values import Reg
from ptxgen.isa.types import Type, bf16x2, e2m1, f16x2, f32, u32


def _halves(count: int) -> range:
    return range(-(-count // 2))


def by_table(k: Emits, word: Word, count: int, to: Type) -> list[Reg[Any]]:
    """Widen e2m1 by using its three bits of magnitude as `prmt`'s selectors into a table of eight bytes."""
    codes = [bits_of(FORMATS[e2m1].value(code), to) for code in range(8)]

    def look_up(shift: int, selectors: Word) -> Word:
        table = int.from_bytes(bytes((code >> shift) & 0xFF for code in codes), "little")
        return k.prmt(k.mov(u32, table & 0xFFFFFFFF), table >> 32, selectors)

    magnitudes, evens = word & 0x77777777, word << 4
    results = []
    for half in range(-(-count // 4)):
        selectors = magnitudes >> (16 * half)
        signs = k.prmt(evens, word, 0x5140 + 0x2222 * half)
        high = select(k, each_byte(0x80), signs, look_up(8, selectors))
        low = look_up(0, selectors) if any(code & 0xFF for code in codes) else 0
        results += [k.prmt(high, low, 0x1504 + 0x2222 * pair) for pair in _halves(min(4, count - 4 * half))]
    return [result.view(vector(to, 2)) for result in results]


def by_shifting(k: Emits, word: Word, count: int) -> list[Reg[Any]]:
    """Widen e2m1 to bf16 as `by_scaling` does: a code goes to the top of a byte, and its sign fills the next byte."""
    evens, mask = word << 4, each_half(0x81C0)
    extended = (k.prmt(evens, word, 0xC480 + 0x1111 * byte) for byte in _halves(count))
    return [_times(k, ((pair << 2) & mask).view(bf16x2), 2.0**126) for pair in extended]


def by_scaling(k: Emits, word: Word, count: int, source: Type, to: Type) -> list[Reg[Any]]:
    """Widen e4m3 or fp6: move the fields to the low end of the wide exponent, where subnormals agree, and multiply."""
    narrow, wide, pair = FORMATS[source], FORMATS[to], vector(to, 2)
    padding, shift = 7 - narrow.magnitude_bits, wide.mantissa - narrow.mantissa
    mask = each_half(0x8000 | ((1 << narrow.magnitude_bits) - 1) << shift)
    word <<= padding
    results = []
    for half in _halves(count):
        extended = k.prmt(word, 0, 0x9180 + 0x2222 * half)
        values = _times(k, ((extended << (shift - padding)) & mask).view(pair), 2.0 ** (wide.bias - narrow.bias))
        if narrow.has_nan:  # Its code reads as 480. That alone overflows here, and infinity times zero is NaN.
            values = k.fma(_times(k, values, 1.09375 * 2.0 ** (wide.bias - 8)), 0.0, values)
        results.append(values)
    return results


def _times(k: Emits, pair: Reg[Any], factor: float) -> Reg[Any]:
    return k.fma(pair, factor, -0.0)  # sm_80 has no other arithmetic on bf16.


def e5m2_to_f16(k: Emits, word: Word, count: int, *, canonical: bool) -> list[Reg[Any]]:
    """Widen e5m2, which is the upper byte of an f16. With `canonical`, adding zero makes every NaN canonical."""
    halves = [k.prmt(word, 0, 0x1404 + 0x2020 * half).view(f16x2) for half in _halves(count)]
    return [pair + -0.0 if canonical else pair for pair in halves]


def ue8m0_to_bf16(k: Emits, word: Word, count: int) -> list[Reg[Any]]:
    """Widen ue8m0, which is the exponent of a bf16, except that 0 is 2^-127 and 255 is NaN."""
    results: list[Reg[Any]] = []
    for half in _halves(count):
        codes = k.prmt(word, 0, 0x4140 + 0x0202 * half)
        bits = codes << 7
        if k.has("max.bf16x2"):
            powers = k.max(bits.view(bf16x2), 2.0**-127)
            results.append(k.fma(powers, 0.0, powers))
        else:
            for code, mantissa in ((0, 0x40), (255, 0x7F)):  # As an f16, a code is that many times 2^-24.
                matches = k.set("eq", codes.view(f16x2), code * 2.0**-24, to=u32)
                bits = k.lop3(bits, matches, each_half(mantissa), 0xF8)
            results.append(bits.view(bf16x2))
    return results


def ue8m0_to_f32(k: Emits, code: Reg[Any]) -> Reg[f32]:
    """Widen a single ue8m0, which needs no unpacking."""
    power = k.max((as_word(k, code) << 23).view(f32), 2.0**-127)
    return k.fma(power, 0.0, power)
