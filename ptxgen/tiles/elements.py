"""The elements of tiles, and converting registers full of them."""

from collections.abc import Iterator, Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.constants import bits_of
from ptxgen.builder.convert.bits import each_byte, each_half, vector, word_of
from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.formats.convert import element_type
from ptxgen.formats.elements import Element
from ptxgen.isa.types import TYPES, Type, bf16, f16, f32, s32, tf32, u8, u32

_ONLY_IN_MMA = {name: Element(name, bits, "u8", u8) for name, bits in [("u4", 4), ("b1", 1)]}
_INTEGER_CODES = "s8", "s4", "s2"


def element_of(what: Any) -> Element:
    """Return the element type for anything that `formats.element_type` takes, or for "u4" or "b1"."""
    if any(what is type_ and type_.kind == "bits" for type_ in TYPES.values()):
        raise BuildError(f"Say what this {what} memory holds: element=bf16, or ptr.view(bf16).")
    return _ONLY_IN_MMA.get(str(what)) or element_type(what)


def bits_in_tile(element: Element) -> int:
    """Return the bits that an element takes in a tile. fp6 takes a byte, and narrower elements are packed."""
    return 8 if element.bits == 6 else element.bits


def converted(k: Builder, registers: Sequence[Reg[Any]], count: int, source: Element, to: Element) -> list[Reg[Any]]:
    """Return `count` elements converted to the type `to`. Elements under 32 bits are packed in words, in and out."""
    if source == to:
        return list(registers)
    if to.ptx.kind != "float" or source.name in _ONLY_IN_MMA:
        raise BuildError(f"A fragment of {source} does not convert to {to}; use map with k.cvt.")
    if source.name in _INTEGER_CODES[1:] and to.ptx in (f16, bf16):
        return [pair for word in registers for pair in _small_integers(k, word, source.bits, to.ptx)][: -(-count // 2)]
    values: list[Reg[Any]] = list(registers)
    if source.ptx.kind != "float":
        if source.bits < 32:
            signed: Any = s32 if source.ptx.kind == "signed" else u32
            shifts = range(0, 32, source.bits)
            values = [k.bfe(word.view(signed), shift, source.bits) for word in registers for shift in shifts][:count]
        values = [k.cvt(f32, value) for value in values]
    elif source.bits < 32:
        values = [word.view(word_of(source.ptx)) for word in registers]
    elif source.ptx is tf32:
        values = [value.view(f32) for value in values]
    if to.ptx is tf32:
        return [k.cvt(tf32, value, rounding="rna") for value in k.convert(f32, values)[:count]]
    whole = word_of(to.ptx)
    values += values[-1:] * (-len(values) % max(1, whole.lanes // values[0].type.lanes))
    results = k.convert(whole, values)[: -(-count // whole.lanes)]
    return results if to.bits == 32 else [word.view(u32) for word in results]


def integer_bias(bits: int, half: Type) -> float:
    """Return how much `biased_integers` adds to each integer."""
    return 2.0 ** FORMATS[half].mantissa + (1 << (bits - 1))


def _small_integers(k: Builder, word: Reg[u32], bits: int, half: Type) -> list[Reg[u32]]:
    """Convert integers to floats: mask each into the mantissa of a float whose last bit counts 1, and subtract it."""
    pairs = biased_integers(k, word, bits, half)
    return [k.fma(pair.view(vector(half, 2)), 1.0, -integer_bias(bits, half)).view(u32) for pair in pairs]


def biased_integers(k: Builder, word: Reg[u32], bits: int, half: Type) -> Iterator[Reg[u32]]:
    """Yield a word's signed integers as pairs of floats, by masking each into a float whose last bit counts 1."""
    unit, lowest = 2.0 ** FORMATS[half].mantissa, 1 << (bits - 1)
    mask, magic = each_half(2 * lowest - 1), each_half(bits_of(unit, half))
    counted = word ^ each_byte(sum(lowest << shift for shift in range(0, 8, bits)))
    shifted = [counted >> shift for shift in range(0, 8, bits)]
    for byte in range(4):
        for low, high in zip(shifted[::2], shifted[1::2], strict=True):
            yield k.lop3(k.prmt(low, high, 0x4400 + 0x1111 * byte), mask, magic, 0xEA)
