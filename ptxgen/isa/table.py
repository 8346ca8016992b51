"""Looking a spelling up in the instruction table. Rows are matched, not expanded: `ld` alone has 100,000s of forms."""

from collections.abc import Iterator
from functools import cache, lru_cache

from ptxgen.errors import SpellingError, UnsupportedError, nearest
from ptxgen.isa.forms import Family, Form, Variant, role
from ptxgen.isa.needs import Needs
from ptxgen.isa.rows import FAMILIES
from ptxgen.isa.rows.foreign import FOREIGN_FORMS
from ptxgen.isa.rows.uncovered import is_uncovered
from ptxgen.isa.targets import Target

_LONGEST_NAME = 6
_MOST_QUALIFIERS = 24
_ADRIFT = ("sp", "sp::ordered_metadata", "noComplete", "sync")
"""Words that end an instruction's name in the table, but that ptxas takes anywhere among its qualifiers."""


@cache
def instructions() -> dict[str, list[tuple[Family, Form]]]:
    """Return the rows of each instruction, by its name."""
    rows: dict[str, list[tuple[Family, Form]]] = {}
    for family in FAMILIES:
        for form in family.forms:
            for name in form.names:
                rows.setdefault(name, []).append((family, form))
    return rows


def _readings(spelling: str) -> Iterator[tuple[str, Form, list[str]]]:
    """Yield each row whose name starts the spelling, the longest names first, with the words that follow the name."""
    words = spelling.split(".")[:_MOST_QUALIFIERS]
    for length in range(min(len(words), _LONGEST_NAME), 0, -1):
        start, rest = ".".join(words[:length]), words[length:]
        moved = [(f"{start}.{word}", rest[:i] + rest[i + 1 :]) for i, word in enumerate(rest) if i and word in _ADRIFT]
        for name, qualifiers in [*moved, (start, rest)]:
            for _, form in instructions().get(name, ()):
                yield name, form, qualifiers


@lru_cache(maxsize=1 << 14)
def find(spelling: str) -> tuple[Variant, ...]:
    """Return a variant for each list of operands that a spelling takes, or none if the table lacks the spelling."""
    found: list[Variant] = []
    opcode, *rest = spelling.split(".")[:_MOST_QUALIFIERS]
    foreign = [(opcode, form, rest) for form in FOREIGN_FORMS if opcode in form.names]
    for name, form, words in [*_readings(spelling), *foreign]:
        if (qualifiers := form.arrange(words)) is not None:
            found += form.variants(name, qualifiers)
    return tuple(found)


def lookup(spelling: str) -> tuple[Variant, ...]:
    if variants := find(spelling):
        return variants
    if is_uncovered(spelling):
        raise UnsupportedError(f"{spelling} is not in ptxgen's instruction table, which leaves out its kind.")
    guess = nearest_spelling(spelling)
    raise SpellingError(f"There is no instruction {spelling}." + (f" The nearest is {guess}." if guess else ""))


@lru_cache(maxsize=256)
def nearest_spelling(spelling: str) -> str | None:
    opcode, dot, rest = spelling.partition(".")
    if close := nearest(spelling, [name for name in instructions() if find(name)], 0.85):
        return close
    if not any(_readings(spelling)):
        names = [name for name in instructions() if name.partition(".")[0] == opcode]
        if names:
            length = max(name.count(".") for name in names) + 1
            name = nearest(".".join(spelling.split(".")[:length]), names, 0) or names[0]
            spelling = ".".join([name, *spelling.split(".")[name.count(".") + 1 :]])
        else:
            spelling = f"{nearest(opcode, instructions(), 0.6)}{dot}{rest}"
    repairs = [(*_repair(form, words), name) for name, form, words in _readings(spelling)]
    ranked = sorted(repairs, key=lambda repair: repair[0] - 1.5 * repair[2].count("."))
    return next((guess for _, words, name in ranked if find(guess := ".".join((name, *words)))), None)


def _repair(form: Form, words: list[str]) -> tuple[float, list[str]]:
    """Return the cost and the qualifiers of the form's spelling that keeps most of `words`. Types change last."""
    chosen, strays = [""] * len(form.groups), []
    for word in words:
        place = next((i for i, group in enumerate(form.groups) if not chosen[i] and word in group.words), None)
        if place is None:
            strays.append(word)
        else:
            chosen[place] = word
    cost = sum(3.0 if role(word) else 2.0 for word in strays)
    for word in strays:
        free = {w: i for i, group in reversed(list(enumerate(form.groups))) if not chosen[i] for w in group.words}
        if similar := nearest(word, free, 0.6):
            chosen[free[similar]] = similar
            cost -= 1
    cost += sum(not word and not group.optional for word, group in zip(chosen, form.groups, strict=True))
    filled = (word or group.choices[0] for word, group in zip(chosen, form.groups, strict=True))
    return cost, list(filter(None, filled))


def needs_of(spelling: str) -> Needs:
    return lookup(spelling)[0].needs


def exists_on(spelling: str, target: Target) -> bool:
    return needs_of(spelling).met_by(target)


def require_on(spelling: str, target: Target) -> None:
    needs_of(spelling).require(spelling, target)
