"""Rearranging the elements of packed registers."""

from collections.abc import Sequence
from typing import Any

from ptxgen.builder.calls.instructions import Instructions
from ptxgen.builder.scalar import Scalars
from ptxgen.builder.values import Reg
from ptxgen.isa.types import Type, e2m1, e2m1x2, packed, sized, u8, u32

Word = Reg[u32]


class Emits(Scalars, Instructions):
    """The parts of the builder that the conversions use."""


def each_byte(byte: int) -> int:
    return byte * 0x01010101


def each_half(half: int) -> int:
    return half * 0x00010001


def select(k: Emits, mask: int, ones: Word, zeros: Word) -> Word:
    """Return the bits of `ones` where `mask` has a one, and those of `zeros` elsewhere."""
    return k.lop3(ones, zeros, mask, 0xE4)


def gather(k: Emits, words: Sequence[Word], byte: int, stride: int) -> Word:
    """Return one word made of byte number `byte` of four elements of `words`, which are `stride` bytes wide."""
    if stride == 4 and len(words) > 1:
        words = [k.prmt(a, b, 0x0101 * byte + 0x0400) for a, b in pairs(words)]
        return k.prmt(words[0], words[-1], 0x6420)
    return k.prmt(words[0], words[-1], 0x6420 + 0x1111 * byte if stride == 2 else byte)


def pairs(items: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return the items two by two. An odd last one is paired with itself."""
    return [(chunk[0], chunk[-1]) for chunk in chunks(items, 2)]


def chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def as_word(k: Emits, register: Reg[Any]) -> Word:
    bits = register.type.bits
    narrow: Reg[Any] = register.view(sized("unsigned", bits))
    return narrow if bits == 32 else k.cvt(u32, narrow)


def regroup(k: Emits, registers: Sequence[Reg[Any]], to: Type, count: int) -> list[Reg[Any]]:
    """Return the first `count` elements in registers of the type `to`. Spare lanes of the last one are undefined."""
    type_ = registers[0].type
    registers = registers[: -(-count // type_.lanes)]
    if type_ is to:
        return list(registers)
    if type_ is e2m1 and count == 1:
        regrouped: list[Reg[Any]] = [registers[0].view(e2m1x2)]
    elif type_ is e2m1:
        nibbles = [(as_word(k, low), as_word(k, high)) for low, high in pairs(registers)]
        regrouped = [k.cvt(u8, select(k, 0xF, low, high << 4)).view(e2m1x2) for low, high in nibbles]
    elif type_ is e2m1x2 and to is e2m1:
        words = [as_word(k, register) for register in registers]
        return [k.cvt(u8, words[i // 2] >> 4 if i % 2 else words[i // 2] & 0xF).view(to) for i in range(count)]
    elif type_.lanes > to.lanes:
        part = e2m1x2 if to is e2m1 else to
        regrouped = [piece for register in registers for piece in k.unpack(register, part)]
    else:
        regrouped = [_join(k, chunk, to) for chunk in chunks(registers, to.lanes // type_.lanes)]
    return regroup(k, regrouped, to, count)


def _join(k: Emits, parts: Sequence[Reg[Any]], to: Type) -> Reg[Any]:
    if len(parts) == 1:
        narrow: Reg[Any] = parts[0].view(sized("unsigned", parts[0].type.bits))
        wide: Any = sized("unsigned", to.bits)
        return k.cvt(wide, narrow).view(to)
    return k.pack([*parts, *[parts[-1]] * (to.lanes // parts[0].type.lanes - len(parts))]).view(to)


def vector(element: Type, lanes: int) -> Any:
    found = packed(element, lanes)
    assert found
    return found


def word_of(element: Type) -> Any:
    """Return the packed type of an element that fills 32 bits."""
    return vector(element, 8 if element is e2m1 else 32 // element.bits)
