"""Storing runs of f32 registers as f32, f16 or bf16, 16 bytes at a time where they are that long."""

from collections.abc import Sequence
from typing import Any, Final

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import word_of
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32, pred

_VECTOR_WORDS: Final = 4


def store_floats(k: Builder, destination: Ptr[Any], values: Sequence[Reg[f32]], when: Reg[pred] | None = None) -> None:
    """Round to the destination's type and store. The run must be aligned to its size, or to 16 bytes if longer."""
    if len(values) > 1:
        destination = destination.view(word_of(destination.element))
    words = k.convert(destination.element, values)
    for start in range(0, len(words), _VECTOR_WORDS):
        k.st(destination + start, words[start : start + _VECTOR_WORDS], when=when)
