"""The difference between two programs, as a patch and as counts."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import frozen

from ptxgen.ir.diff.align import Step, edit, same
from ptxgen.ir.diff.outline import Line, Name, outline
from ptxgen.ir.program import Program

CONTEXT = 2
SHOWN_LINES = 200

_SHOWN_SPELLINGS = 12


@frozen
class Difference:
    """How two programs differ. `instructions` counts each spelling and `registers` each type in use, as (old, new)."""

    patch: tuple[str, ...]
    instructions: Mapping[str, tuple[int, int]]
    registers: Mapping[str, tuple[int, int]]

    def count(self, sign: str) -> int:
        return sum(line.startswith(sign) for line in self.patch[2:])

    def render(self, most: int | None = SHOWN_LINES) -> str:
        shown = self.patch[:most]
        cut = [f"... and {len(self.patch) - len(shown)} more lines"] * (len(shown) < len(self.patch))
        sums = [
            f"Lines: {self.count('+')} added, {self.count('-')} removed",
            _sum("Instructions", self.instructions),
            _sum("PTX registers", self.registers),
        ]
        return "\n".join([*shown, *cut, *sums])

    def as_json(self) -> dict[str, Any]:
        counts = {"added": self.count("+"), "removed": self.count("-")}
        return counts | {"instructions": self.instructions, "registers": self.registers, "patch": self.patch}


def compare(old: Program, new: Program) -> Difference | None:
    """Return the difference, or None if only names of registers and labels, comments, spacing or line info differ."""
    before, after = outline(old), outline(new)
    if same(before, after):
        return None
    patch = f"--- {old.source}", f"+++ {new.source}", *_hunks(before, after)
    spellings = (Counter(line.spelling for line in lines if line.spelling) for lines in (before, after))
    used = ({name for line in lines for name in line.names if name.is_register} for lines in (before, after))
    return Difference(patch, _both(*spellings), _both(*(Counter(name.kind for name in names) for names in used)))


def _both(old: Counter[str], new: Counter[str]) -> dict[str, tuple[int, int]]:
    return {key: (old[key], new[key]) for key in sorted(old | new)}


def _sum(title: str, counts: Mapping[str, tuple[int, int]]) -> str:
    before, after = (sum(pair[side] for pair in counts.values()) for side in (0, 1))
    changes = sorted(((new - old, key) for key, (old, new) in counts.items() if old != new), key=lambda c: -abs(c[0]))
    shown = [f"{change:+} {key}" for change, key in changes[:_SHOWN_SPELLINGS]]
    shown += [f"{len(changes) - len(shown)} others"] * (len(shown) < len(changes))
    return f"{title}: {before} -> {after}" + f" ({', '.join(shown)})" * bool(shown)


def _hunks(old: Sequence[Line], new: Sequence[Line]) -> Iterator[str]:
    """Yield the patch's lines. Old lines are shown with the new names, and ' marks a register that has no new name."""
    steps, renamed = edit(old, new)
    taken = {name.text for line in new for name in line.names if name.is_register}
    retyped = {name for a, b in renamed.items() if a.kind != b.kind for name in (a, b)}

    def old_text(name: Name) -> str:
        return renamed[name].text if name in renamed else name.text + "'" * (name.text in taken)

    def show(step: Step) -> str:
        i, j = step
        line = new[j] if j is not None else old[i or 0]
        texts = [name.text if j is not None else old_text(name) for name in line.names]
        if None not in step:
            return f" {line.text(texts)}"
        notes = {
            f"{text} is {name.kind}": None for text, name in zip(texts, line.names, strict=True) if name in retyped
        }
        return f"{'-' if j is None else '+'}{line.text(texts)}" + f"  // {', '.join(notes)}" * bool(notes)

    changed = [n for n, step in enumerate(steps) if None in step]
    shown = sorted({near for n in changed for near in range(max(0, n - CONTEXT), min(len(steps), n + CONTEXT + 1))})
    starts = [k for k, n in enumerate(shown) if k == 0 or shown[k - 1] != n - 1]
    for start, end in zip(starts, [*starts[1:], len(shown)], strict=True):
        hunk = [steps[n] for n in shown[start:end]]
        sides = {"-": [old[i] for i, _ in hunk if i is not None], "+": [new[j] for _, j in hunk if j is not None]}
        places = [f"{sign}{n}" for sign, lines in sides.items() for n in [x.number for x in lines if x.number][:1]]
        yield " ".join(["@@", *places, "@@", (sides["+"] or sides["-"])[-1].function]).rstrip()
        yield from map(show, hunk)
