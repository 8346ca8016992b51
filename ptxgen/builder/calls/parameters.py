"""A row of the table as the parameters of a Python call."""

import re
from collections import Counter
from functools import cache
from typing import Any, Literal, NamedTuple

from ptxgen.builder.calls import vocabulary
from ptxgen.isa.forms import Form, Group, Variant, role
from ptxgen.isa.operands import TYPE_VARIABLES, Slot, conditions

PAIR = "pair"
"""The option that asks for the second of `d|p`."""


class Place(NamedTuple):
    """How a call settles one group of qualifiers."""

    group: Group
    by: Literal["type", "space", "length", None]
    """What it is read from, if no option gives it."""
    options: dict[str, tuple[str, Any]]
    """The keyword and value of each word that has one."""
    turn: int
    """Where a keyword serves two groups, as `types` does, which of them this is."""
    operands: dict[str, str]
    """The operand that brings each word with it."""
    default: str | None
    """What stands here if nothing says otherwise; None if something must."""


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
    """The operands that the caller gives."""
    return variant.slots if vocabulary.accumulates(variant.name) else variant.sources


def positional_inputs(variant: Variant) -> list[str]:
    """Optional operands go by keyword, as does one with a default that others without one follow."""
    defaults = vocabulary.defaults(variant.name)
    names = [name for name in inputs(variant) if name not in variant.extras]
    last = max((i for i, name in enumerate(names) if name not in defaults), default=-1)
    return [name for i, name in enumerate(names) if name not in defaults or i > last]
