"""Runs of bytes as 32-bit words: moving them to and from memory, and regrouping the fields in them."""

from collections.abc import Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import chunks
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import sized, u32

Words = list[Reg[u32]]
Field = tuple[Reg[u32], int]
"""A word, and the index of one of its fields, counted from the lowest."""

VECTOR_BYTES = 16


def load_words(k: Builder, source: Ptr[Any], size: int, when: Any = None, *, nc: bool = True) -> Words:
    """Load `size` bytes as words, or zeros where `when` fails. `nc` promises that the kernel does not write them."""
    options: dict[str, Any] = {"nc": True} if nc and source.space == "global" else {}
    if size > VECTOR_BYTES:
        starts = range(0, size, VECTOR_BYTES)
        return [word for i in starts for word in load_words(k, source.view(u32, i), VECTOR_BYTES, when, nc=nc)]
    type_: Any = sized("unsigned", min(32, 8 * size))
    if size > 4:
        options["vec"] = size // 4
    if when is not None:
        options |= {"when": when, "out": k.vars(type_, size // 4, 0) if size > 4 else k.var(type_, 0)}
    loaded = k.ld(source.view(type_), **options)
    return list(loaded) if size > 4 else [loaded if size == 4 else k.cvt(u32, loaded)]


def store_words(k: Builder, destination: Ptr[Any], words: Sequence[Reg[u32]], size: int, when: Any = None) -> None:
    if size < 4:
        narrow: Any = sized("unsigned", 8 * size)
        k.st(destination.view(narrow), k.cvt(narrow, words[0]), when=when)
        return
    for number, chunk in enumerate(chunks(words[: size // 4], 4)):
        k.st(destination.view(u32) + 4 * number, list(chunk) if len(chunk) > 1 else chunk[0], when=when)


def fields_of(words: Sequence[Reg[u32]], bits: int) -> list[Field]:
    return [(word, place) for word in words for place in range(32 // bits)]


def gather(k: Builder, fields: Sequence[Field], bits: int) -> Words:
    """Return words that hold the fields side by side. Spare bits of the last are undefined.

    A word that already holds the right fields is reused, with no instruction.
    """
    made: dict[tuple[tuple[int, int], ...], Reg[u32]] = {}
    words = []
    for chunk in chunks(fields, 32 // bits):
        key = tuple((id(word), place) for word, place in chunk)
        if key not in made:
            made[key] = _word(k, chunk, bits)
        words.append(made[key])
    return words


def _word(k: Builder, fields: Sequence[Field], bits: int) -> Reg[u32]:
    first = fields[0][0]
    if all(word is first and place == position for position, (word, place) in enumerate(fields)):
        return first
    if bits > 8:
        return _word(k, [(word, 2 * place + half) for word, place in fields for half in (0, 1)], bits // 2)
    if bits < 8:
        pairs = chunks(fields, 2)
        if all(p[0][1] % 2 == 0 and p[-1][0] is p[0][0] and p[-1][1] == p[0][1] + len(p) - 1 for p in pairs):
            return _word(k, [(pair[0][0], pair[0][1] // 2) for pair in pairs], 2 * bits)
        result = first >> (fields[0][1] * bits)
        for position, (word, place) in enumerate(fields[1:], 1):
            result = k.bfi(word >> (place * bits), result, position * bits, bits)
        return result
    sources = list({id(word): word for word, _ in fields}.values())
    if len(sources) > 2:
        return k.prmt(_word(k, fields[:2], 8), _word(k, fields[2:], 8), 0x5410)
    selectors = (place + 4 * (word is not first) << 4 * position for position, (word, place) in enumerate(fields))
    return k.prmt(first, sources[-1], sum(selectors))
