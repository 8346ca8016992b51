"""How the instruction table is written: families of forms, each a pattern of spellings with operands and needs."""

import itertools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property, reduce
from typing import NamedTuple

from attrs import evolve, field, frozen

from ptxgen.isa.needs import EVERYWHERE, HOPPER, Needs, since
from ptxgen.isa.operands import Slot, signatures, space_of
from ptxgen.isa.types import TYPES

COMMON_NEEDS = {
    "shared::cta": since("7.8"),
    "shared::cluster": HOPPER,
    "cluster": HOPPER,
    "param::entry": since("8.3"),
    "param::func": since("8.3"),
    "L2::cache_hint": since("7.4", 80),
}
"""The targets and versions that these qualifiers need, in any form that does not say otherwise."""

_FORMATS = frozenset("ue4m3 u4 s4 u2 s2 b1 b8x16 b6x16_p32 b4x16_p64".split())


@cache
def role(qualifier: str) -> str | None:
    """Return a qualifier's role, such as "type". Order matters only among qualifiers that share a role."""
    if qualifier in TYPES or qualifier in _FORMATS:
        return "type"
    if qualifier in ("and", "xor", "popc"):
        return "logic"
    return "space" if space_of(qualifier) else "layout" if qualifier in ("row", "col") else None


class Group(NamedTuple):
    """The alternatives for one qualifier of a spelling. An empty choice means that it may be left out."""

    choices: tuple[str, ...]

    @property
    def words(self) -> tuple[str, ...]:
        return self.choices[1:] if self.optional else self.choices

    @property
    def optional(self) -> bool:
        return not self.choices[0]


@cache
def _groups(text: str) -> tuple[Group, ...]:
    found = re.findall(r"(\[)?\.?([\w:|]+)\]?", text)
    return tuple(Group((*([""] if optional else []), *words.split("|"))) for optional, words in found)


def _spell(groups: Sequence[Group]) -> Iterator[tuple[str, ...]]:
    return (tuple(filter(None, parts)) for parts in itertools.product(*(group.choices for group in groups)))


@frozen(eq=False)
class Variant:
    """One spelling, its qualifiers in the table's order, with one list of operands."""

    form: "Form" = field(repr=False)
    name: str
    qualifiers: tuple[str, ...]
    """The words of the spelling that follow the instruction's name."""
    results: dict[str, Slot]
    sources: dict[str, Slot]
    extras: frozenset[str]
    needs: Needs

    @property
    def spelling(self) -> str:
        return ".".join((self.name, *self.qualifiers))

    @property
    def slots(self) -> dict[str, Slot]:
        return self.results | self.sources

    @property
    def is_video(self) -> bool:
        """Whether this is a video instruction, whose operands may carry selectors."""
        return "@" in self.form.operands

    @property
    def title(self) -> str:
        """The spelling as errors give it, with any optional operand that needs a later target or version."""
        return self.spelling + "".join(f" with {extra}" for extra in sorted(self.extras & self.form.also.keys()))


@frozen(eq=False, slots=False)
class Form:
    """A row. `pattern` is the instruction's name, a space, and its qualifiers.

    In both, `.a|b` is a choice and `[.a|b]` an optional one. `operands.py` explains `operands`. `also` holds what
    some of the qualifiers or optional operands need besides; a key of several words applies where all are present.
    `note` says where ptxas and the manual differ; the row follows ptxas.
    """

    pattern: str
    operands: str = ""
    needs: Needs = EVERYWHERE
    also: Mapping[str, Needs] = field(factory=dict)
    note: str = ""

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(map(".".join, _spell(_groups(self.pattern.partition(" ")[0]))))

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        return _groups(self.pattern.partition(" ")[2])

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(word for group in self.groups for word in group.words)

    @cached_property
    def conditions(self) -> list[tuple[frozenset[str], Needs]]:
        """The entries of `also` and `COMMON_NEEDS` that can apply to this form and ask for more."""
        known = self.words | set(self.names) | set(re.findall(r"(\w+):", self.operands))
        keyed = [(frozenset(key.split()), needs) for key, needs in {**COMMON_NEEDS, **self.also}.items()]
        return [(words, needs) for words, needs in keyed if words <= known and self.needs & needs is not self.needs]

    @property
    def text(self) -> str:
        return self.pattern.replace(" ", "")

    @property
    def reach(self) -> Needs:
        """The targets and versions on which any of the form's spellings exists, which are those of its plainest."""
        first = tuple(filter(None, (group.choices[0] for group in self.groups)))
        return reduce(operator.or_, (next(self.variants(name, first)).needs for name in self.names))

    def describe(self) -> list[str]:
        """Return lines for the reference: where the form exists, and which qualifiers need more than that."""
        more: dict[str, list[str]] = {}
        for words, needs in self.conditions:
            if (both := self.reach & needs) is not self.reach and both.floors:
                more.setdefault(both.describe(), []).append(" with ".join(sorted(words)))
        return [self.reach.describe(), *(f"{', '.join(words)}: {where}" for where, words in more.items())]

    def choices(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Yield every spelling of the form, as a name and its qualifiers."""
        return ((name, qualifiers) for name in self.names for qualifiers in _spell(self.groups))

    def arrange(self, qualifiers: Sequence[str]) -> tuple[str, ...] | None:
        """Return the qualifiers in this form's order, or None if they are no spelling of it."""
        if not self.words.issuperset(qualifiers) or "full" in qualifiers[1:]:  # ptxas reads div.full as one word.
            return None
        chosen = [""] * len(self.groups)
        starts: dict[str | None, int] = {}
        for qualifier in qualifiers:
            kind = role(qualifier)
            free = range(starts.get(kind, 0), len(chosen))
            place = next((i for i in free if not chosen[i] and qualifier in self.groups[i].choices), None)
            if place is None:
                return None
            chosen[place] = qualifier
            starts[kind] = place + 1 if kind else 0
        complete = all(word or group.optional for word, group in zip(chosen, self.groups, strict=True))
        return tuple(filter(None, chosen)) if complete else None

    def variants(self, name: str, qualifiers: tuple[str, ...]) -> Iterator[Variant]:
        for results, sources, extras in signatures(self.operands, qualifiers):
            needs, present = self.needs, {name, *qualifiers, *extras}
            for words, more in self.conditions:
                if words <= present:
                    needs &= more
            if needs.floors:
                yield Variant(self, name, qualifiers, results, sources, extras, needs)


@frozen(init=False, eq=False)
class Family:
    """Forms that do one thing, with a title and a summary for the reference. `also` is added to each form's own."""

    title: str
    summary: str
    forms: tuple[Form, ...]

    def __init__(self, title: str, summary: str, *forms: Form, also: Mapping[str, Needs] | None = None) -> None:
        self.__attrs_init__(title, summary, tuple(evolve(f, also={**also, **f.also}) for f in forms) if also else forms)
