"""Finding the rows that a part of a spelling belongs to."""

from collections.abc import Iterator, Sequence

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.rows import FAMILIES


def search(parts: Sequence[str]) -> Iterator[tuple[Family, Form]]:
    """Yield the rows that have every one of `parts` in some spelling, ignoring case."""
    wanted = [part.lower().strip(".").split(".") for part in parts]
    for family in FAMILIES:
        for form in family.forms:
            groups = [[choice.lower() for choice in group.choices] for group in form.groups]
            chains = [[*([word] for word in name.lower().split(".")), *groups] for name in form.names]
            if any(all(_contains(chain, words) for words in wanted) for chain in chains):
                yield family, form


def _contains(chain: list[list[str]], words: list[str]) -> bool:
    """Return whether the words occur. One may stand anywhere in a qualifier; several must be consecutive qualifiers.

    The last of several may be cut short.
    """
    if len(words) == 1:
        return bool(words[0]) and any(words[0] in choice for choices in chain for choice in choices)
    matched = {0}
    for choices in chain:
        if len(words) - 1 in matched and any(choice and choice.startswith(words[-1]) for choice in choices):
            return True
        advanced = {count + 1 for count in matched if count < len(words) - 1 and words[count] in choices}
        matched = {0} | advanced | (matched if "" in choices else set())
    return False
