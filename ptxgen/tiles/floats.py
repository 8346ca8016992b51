"""Moving runs of f32, f16 or bf16 between memory and f32 registers, 16 bytes at a time where they are that long."""

from collections.abc import Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import b32, f16, f32, pred

_VECTOR_WORDS = 4


def load_floats(k: Builder, source: Ptr[Any], count: int) -> list[Reg[f32]]:
    """`count` read-only elements, which fill whole aligned vectors."""
    starts = range(0, count * source.element.bits // 32, _VECTOR_WORDS)
    words = [word for start in starts for word in k.ld(source.view(b32) + start, vec=_VECTOR_WORDS, nc=True)]
    if source.element is f32:
        return [word.view(f32) for word in words]
    return [k.cvt(f32, half) for word in words for half in k.unpack(word, source.element)]


def store_floats(k: Builder, destination: Ptr[Any], values: Sequence[Reg[f32]], when: Reg[pred] | None = None) -> None:
    """Round to the destination's type and store. The run must be aligned to its size, or to 16 bytes if longer."""
    if len(values) == 1:
        k.st(destination, k.cvt(destination.element, values[0]), when=when)
        return
    words: Sequence[Reg[Any]] = values
    if destination.element is not f32:
        pairs = zip(values[::2], values[1::2], strict=True)
        words = [k.cvt("f16x2", b, a) if destination.element is f16 else k.cvt("bf16x2", b, a) for a, b in pairs]
    for start in range(0, len(words), _VECTOR_WORDS):
        k.st(destination.view(b32) + start, words[start : start + _VECTOR_WORDS], when=when)
