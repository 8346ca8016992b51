"""Looking a spelling up in the instruction table."""

from functools import cache

from ptxgen.errors import UnsupportedError, nearest
from ptxgen.isa.forms import Variant
from ptxgen.isa.rows import FAMILIES


@cache
def table() -> dict[str, list[Variant]]:
    """Every spelling, with the operand lists that it takes."""
    variants: dict[str, list[Variant]] = {}
    for family in FAMILIES:
        for form in family.forms:
            for variant in form.variants():
                variants.setdefault(variant.spelling, []).append(variant)
    return variants


def lookup(spelling: str) -> list[Variant]:
    if variants := table().get(spelling):
        return variants
    raise UnsupportedError(_not_found(spelling))


@cache
def _not_found(spelling: str) -> str:
    opcode = spelling.partition(".")[0]
    guess = nearest(spelling, [known for known, (first, *_) in table().items() if first.opcode == opcode])
    return f"{spelling} is not in ptxgen's instruction table." + (f" The nearest that is: {guess}." if guess else "")
