"""Between values and the words that hold their codes. Values are in f32, or in pairs of f16 or bf16."""

from collections.abc import Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.constants import bits_of
from ptxgen.builder.convert.bits import as_word, chunks, vector, word_of
from ptxgen.builder.convert.narrowing import to_e2m1_by_e4m3
from ptxgen.builder.values import Reg
from ptxgen.formats.schemes import Values
from ptxgen.isa.types import Type, e2m1, f32, s32, u32
from ptxgen.tiles.words import Words

Registers = list[Reg[Any]]

_UNITS = 2.0**23
"""An f32 from here up holds whole numbers in its low bits."""


def count_of(values: Sequence[Reg[Any]]) -> int:
    return len(values) * values[0].type.lanes


def as_f32(k: Builder, values: Sequence[Reg[Any]]) -> Registers:
    return k.convert(f32, values)


def _signs(bits: int) -> int:
    return sum(1 << place for place in range(bits - 1, 32, bits))


def to_words(k: Builder, element: Type, values: Sequence[Reg[Any]]) -> Words:
    """Rounded to a float type."""
    packed = vector(element, min(count_of(values), word_of(element).lanes))
    return [as_word(k, word) for word in k.convert(packed, values)]


def from_words(k: Builder, element: Type, words: Words, count: int, to: Type) -> Registers:
    """`count` floats as `to`. A single one comes as f32."""
    packed = vector(element, min(count, word_of(element).lanes))
    registers = [word.view(packed) if packed.bits == 32 else k.unpack(word, packed)[0] for word in words]
    return k.convert(to if count > 1 else f32, registers)


def _has_only_fp8(k: Builder) -> bool:
    return k.has("cvt.rn.satfinite.e4m3x2.f32") and not k.has("cvt.rn.satfinite.e2m1x2.f32")


def encode(k: Builder, kind: Values, values: Sequence[Reg[Any]]) -> Words:
    """Return the words that hold the values' codes, rounded to nearest even and saturated.

    A type that has no NaN gets its highest code for one; the values come from arithmetic, whose NaNs are positive.
    Integers are rounded by a float addition, counted from their lowest, and summed into place.
    """
    if kind.element.ptx is e2m1 and values[0].type is f32 and len(values) % 8 == 0 and _has_only_fp8(k):
        k._emitter.unit.fallbacks["f32 to e2m1"] = None
        return to_e2m1_by_e4m3(k, values)
    if not kind.is_integer:
        return to_words(k, kind.element.ptx, values)
    bits, magic, words = kind.bits, _UNITS + 2.0 ** (kind.bits - 1), []
    for chunk in chunks(as_f32(k, values), 32 // bits):
        word: Any = -sum(bits_of(_UNITS, f32) << (bits * place) for place in range(len(chunk))) % 2**32
        for place, value in enumerate(chunk):
            code = (k.max(k.min(value, kind.highest), kind.lowest) + magic).view(u32)
            word = k.mad_lo(code, 1 << (bits * place), word)
        words.append(word ^ _signs(bits))
    return words


def decode(k: Builder, kind: Values, words: Words, count: int, to: Type = f32) -> Registers:
    """Integers come as f32. A narrow one is masked in place, under an exponent that makes its last bit count 1."""
    if not kind.is_integer:
        return from_words(k, kind.element.ptx, words, count, to)
    if kind.bits == 8:
        return [k.cvt(f32, k.bfe(word.view(s32), shift, 8)) for word in words for shift in (0, 8, 16, 24)][:count]
    bits, values = kind.bits, []
    for word in words:
        counted = word ^ _signs(bits)
        for half in (counted, counted >> 16):
            for shift in range(0, 16, bits):
                power = _UNITS / (1 << shift)
                field = k.lop3(half, ((1 << bits) - 1) << shift, bits_of(power, f32), 0xEA)
                values.append(field.view(f32) - (power + 2.0 ** (bits - 1)))
    return values[:count]
