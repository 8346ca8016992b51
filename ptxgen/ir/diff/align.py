"""Pairing the lines of two outlines, and then their names."""

from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from ptxgen.ir.diff.outline import Line, Name

_THOROUGH = 250_000
"""Above this many pairs of lines, the commonest lines cannot start a match, or the search would take minutes."""

Pair = tuple[int, int]
Level = tuple[Sequence[Hashable], Sequence[Hashable]]
Step = tuple[int | None, int | None]
"""One line of the alignment: a line that both outlines have, or that only one has."""


def same(old: Sequence[Line], new: Sequence[Line]) -> bool:
    """Return whether a one-to-one renaming turns one outline into the other. This alone decides if they differ."""

    def numbered(lines: Sequence[Line]) -> list[object]:
        numbers: dict[Name, int] = {}
        return [(line.shape, [numbers.setdefault(name, len(numbers)) for name in line.names]) for line in lines]

    return numbered(old) == numbered(new)


def edit(old: Sequence[Line], new: Sequence[Line]) -> tuple[list[Step], dict[Name, Name]]:
    """Return the steps from one outline to the other, and the new name for each old name that has a counterpart."""
    table: dict[Hashable, int] = {}
    both, ancestry, descent, shape = zip(_keys(old, table), _keys(new, table), strict=True)
    orders = [both, ancestry, descent, shape], [both, descent, ancestry, shape]
    return min((_edit(old, new, levels) for levels in orders), key=lambda found: len(found[0]))


def _edit(old: Sequence[Line], new: Sequence[Line], levels: Sequence[Level]) -> tuple[list[Step], dict[Name, Name]]:
    pairs = [*_pairs(levels, range(len(old)), range(len(new))), (len(old), len(new))]
    renaming, steps, i, j = _Renaming(old, new), list[Step](), 0, 0
    removed, added = list[int](), list[int]()
    for next_i, next_j in pairs:
        renaming.pass_over(range(i, next_i), range(j, next_j))
        removed += range(i, next_i)
        added += range(j, next_j)
        if next_i < len(old) and not renaming.agrees(old[next_i], new[next_j]):
            renaming.pass_over(range(next_i, next_i + 1), range(next_j, next_j + 1))
            removed.append(next_i)
            added.append(next_j)
        else:
            steps += [*((n, None) for n in removed), *((None, n) for n in added), (next_i, next_j)]
            removed, added = [], []
        i, j = next_i + 1, next_j + 1
    return steps[:-1], renaming.first


def _keys(lines: Sequence[Line], table: dict[Hashable, int]) -> list[Sequence[Hashable]]:
    """Return keys for the lines, strictest first: by their inputs and their readers, by either, and by shape alone.

    An edit changes the inputs only of the lines after it, and the readers only of those before it. So a line keeps one
    of the two keys, even among hundreds of lines of its shape.
    """

    def number(*key: Hashable) -> int:
        return table.setdefault(key, len(table))

    shapes = [number(line.shape) for line in lines]
    ancestry, made = [], dict[Name, int]()
    for line, shape in zip(lines, shapes, strict=True):
        ancestry.append(number(shape, *(made.get(name) for name in _read(line))))
        made |= {line.names[n]: number(ancestry[-1], n) for n in line.written if line.names[n].is_register}
    descent, used = [], dict[Name, int]()
    for line, shape in zip(reversed(lines), reversed(shapes), strict=True):
        descent.append(number(shape, *(used.pop(line.names[n], None) for n in line.written)))
        used |= {name: number(used.get(name), descent[-1], n) for n, name in enumerate(_read(line))}
    descent.reverse()
    return [list(zip(ancestry, descent, strict=True)), ancestry, descent, shapes]


def _read(line: Line) -> list[Name]:
    return [name for n, name in enumerate(line.names) if n not in line.written and name.is_register]


def _pairs(levels: Sequence[Level], old: range, new: range) -> Iterator[Pair]:
    if not (levels and old and new):
        return
    (old_keys, new_keys), i, j = levels[0], old.start, new.start
    matcher = SequenceMatcher(None, old_keys[i : old.stop], new_keys[j : new.stop], len(old) * len(new) > _THOROUGH)
    for a, b, size in matcher.get_matching_blocks():
        a, b = a + old.start, b + new.start
        yield from _pairs(levels[1:], range(i, a), range(j, b))
        i, j = a + size, b + size
        yield from zip(range(a, i), range(b, j), strict=True)


class _Side:
    def __init__(self, lines: Sequence[Line]) -> None:
        self.lines = lines
        self.partner: dict[Name, Name] = {}
        self._last = {name: position for position, line in enumerate(lines) for name in line.names}
        self._forebears: dict[Name, list[Name]] = {}

    def pass_over(self, position: int) -> None:
        """Skip a line that only this side has. Its result may stand in for an operand that no later line names."""
        line = self.lines[position]
        spent = [name for name in _read(line) if self._last[name] == position]
        spent += [older for name in spent for older in self._forebears.get(name, ())]
        for n in line.written:
            if line.names[n] not in self.partner:
                self._forebears[line.names[n]] = [name for name in dict.fromkeys(spent) if name in self.partner]

    def inherits(self, name: Name, other: Name) -> bool:
        return name not in self.partner and any(self.partner.get(n) is other for n in self._forebears.get(name, ()))


class _Renaming:
    """Pairs old names with new ones, from the top down: at the first pair of lines that has both in one place."""

    def __init__(self, old: Sequence[Line], new: Sequence[Line]) -> None:
        self._old, self._new = _Side(old), _Side(new)
        self.first: dict[Name, Name] = {}

    def pass_over(self, removed: range, added: range) -> None:
        """Skip lines that differ. Where one replaces another, their results are still paired."""
        for i, j in zip(removed, added, strict=True) if len(removed) == len(added) else ():
            old, new = self._old.lines[i], self._new.lines[j]
            if old.spelling.partition(".")[0] == new.spelling.partition(".")[0] or len(removed) == 1:
                for a, b in zip(old.written, new.written, strict=False):
                    if self._are_free(old.names[a], new.names[b]):
                        self._bind(old.names[a], new.names[b])
        for side, positions in [(self._old, removed), (self._new, added)]:
            for position in positions:
                side.pass_over(position)

    def agrees(self, old: Line, new: Line) -> bool:
        agreed = True
        for a, b in zip(old.names, new.names, strict=True):
            if self._are_free(a, b) or self._old.inherits(a, b) or self._new.inherits(b, a):
                self._bind(a, b)
            agreed &= self._old.partner.get(a) is b and self._new.partner.get(b) is a
        return agreed

    def _are_free(self, a: Name, b: Name) -> bool:
        return a not in self._old.partner and b not in self._new.partner

    def _bind(self, a: Name, b: Name) -> None:
        if self._are_free(a, b):
            self.first[a] = b
        self._old.partner[a], self._new.partner[b] = b, a
