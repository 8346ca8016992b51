"""A row of the table as the parameters of a Python call."""

import re
from collections import Counter
from functools import cache
from typing import Any, Literal, NamedTuple

from ptxgen.builder.calls import vocabulary
from ptxgen.isa.forms import Form, Group, Variant, role
from ptxgen.isa.operands import TYPE_VARIABLES, Slot, conditions

PAIR = "pair"
"""The keyword that asks for both results of `d|p`."""


class Place(NamedTuple):
    """One group of alternative qualifiers, and how a call chooses among them."""

    group: Group
    by: Literal["type", "space", "length", None]
    """The property of the operands that chooses the qualifier, if no keyword does."""
    options: dict[str, tuple[str, Any]]
    """For each qualifier that a keyword can ask for, that keyword and its value."""
    turn: int
    """Where one keyword serves two groups, as `types` does, the position of this group among them."""
    operands: dict[str, str]
    """For each qualifier that giving an operand implies, the name of that operand."""
    default: str | None
    """The qualifier that is used if the call chooses none. None if the call must choose."""


@cache
def places(name: str, form: Form) -> list[Place]:
    types = [i for i, group in enumerate(form.groups) if role(group.words[0]) == "type"]
    sources = form.operands.rpartition("=")[2]
    brought = conditions(form.operands)
    seen: Counter[str] = Counter()
    found = []
    for i, group in enumerate(form.groups):
        by: Literal["type", "space", "length", None] = None
        spoken = [word for word in group.words if word not in brought and word not in vocabulary.UNSPOKEN]
        required = () if group.optional and not vocabulary.always(name) else ("aligned",)
        options = {word: vocabulary.option(word) for word in spoken if word not in required}
        if i in types:
            letter = (*TYPE_VARIABLES, "none", "none")[len(types) - 1 - types.index(i)]
            by = "type" if re.search(rf"[-:/%]{letter}\b", sources) else None
            keyword = dict(enumerate(vocabulary.type_keywords(name))).get(types.index(i))
            keyword = keyword or ("to" if not by and len(group.words) > 1 else None)
            options = (
                {word: (keyword, word) for word in group.words} if keyword and not (by and keyword == "to") else {}
            )
        elif role(group.words[0]) == "space" and re.search(r"\[S|<", sources):
            by, options = "space", {}
        elif any(keyword in vocabulary.INFERRED for keyword, _ in options.values()):
            by = "length" if re.search(r"\*\d*[VR]|<", sources) else None
        keywords = {keyword for keyword, _ in options.values()}
        operands = {word: brought[word] for word in group.words if word in brought}
        turn = max((seen[keyword] for keyword in keywords), default=0)
        found.append(Place(group, by, options, turn, operands, _default(name, group)))
        seen.update(keywords)
    return found


def _default(name: str, group: Group) -> str | None:
    if group.optional:
        return next((word for word in vocabulary.always(name) if word in group.words), "")
    if len(group.words) == 1:
        asked_for = group.words[0] in vocabulary.OPT_IN or vocabulary.option(group.words[0])[0] == "vec"
        return None if asked_for else group.words[0]
    return next((word for word in vocabulary.PREFERRED if word in group.words), None)


def inputs(variant: Variant) -> dict[str, Slot]:
    """Return the operands that the caller gives: the sources, and for `wgmma` its accumulator too."""
    return variant.slots if vocabulary.accumulates(variant.name) else variant.sources


def positional_inputs(variant: Variant) -> list[str]:
    """Return the operands that are passed by position.

    Optional operands are passed by keyword, as is one with a default that stands before one without.
    """
    defaults = vocabulary.defaults(variant.name)
    names = [name for name in inputs(variant) if name not in variant.extras]
    last = max((i for i, name in enumerate(names) if name not in defaults), default=-1)
    return [name for i, name in enumerate(names) if name not in defaults or i > last]
