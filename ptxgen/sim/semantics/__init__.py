"""What each instruction computes. The scheduler runs branches and barriers itself."""

from ptxgen.isa.forms import Variant
from ptxgen.sim.semantics import async_copy, bits, compare, convert, floats, integers, matrix, memory, shuffle
from ptxgen.sim.semantics.base import Compute, refuse, types_of

_CHAPTERS = (integers, bits, compare, convert, memory, async_copy, shuffle, matrix)
_SEMANTICS = {name: factory for chapter in _CHAPTERS for name, factory in chapter.SEMANTICS.items()}


def meaning(variant: Variant) -> Compute:
    on_floats = variant.name in floats.SEMANTICS and types_of(variant)[-1].kind == "float"
    return (floats.SEMANTICS if on_floats else _SEMANTICS).get(variant.name, refuse)(variant)
