"""Moving runs of f32, f16 or bf16 between memory and f32 registers, 16 bytes at a time where they are that long."""

from collections.abc import Sequence
from typing import Any, Final

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import word_of
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32, pred

_VECTOR_WORDS: Final = 4


def load_floats(k: Builder, source: Ptr[Any], count: int) -> list[Reg[f32]]:
    """`count` read-only elements, which fill whole aligned vectors."""
    words = source.view(word_of(source.element))
    starts = range(0, count // words.element.lanes, _VECTOR_WORDS)
    return k.convert(f32, [word for start in starts for word in k.ld(words + start, vec=_VECTOR_WORDS, nc=True)])


def store_floats(k: Builder, destination: Ptr[Any], values: Sequence[Reg[f32]], when: Reg[pred] | None = None) -> None:
    """Round to the destination's type and store. The run must be aligned to its size, or to 16 bytes if longer."""
    if len(values) > 1:
        destination = destination.view(word_of(destination.element))
    words = k.convert(destination.element, values)
    for start in range(0, len(words), _VECTOR_WORDS):
        k.st(destination + start, words[start : start + _VECTOR_WORDS], when=when)
