"""Where a feature of PTX exists: its targets, and the lowest `.version` on each."""

from collections.abc import Mapping
from functools import cache

from attrs import frozen

from ptxgen.errors import TargetError
from ptxgen.isa.targets import TARGETS, Target, Version, get_target, target_for_gpu


@frozen(eq=False)
class Needs:
    """The targets that have a feature, each with its lowest version. `a & b` needs both, and `a | b` either.

    Equal values are one instance, so `is` compares them.
    """

    floors: Mapping[Target, Version]
    """For each target that has the feature, its lowest version there, which may lie below the target's own."""

    @property
    def ptx(self) -> Version:
        return min(self.floors.values())

    def met_by(self, target: Target) -> bool:
        return target in self.floors

    def __and__(self, other: "Needs") -> "Needs":
        return _both(self, other)

    def __or__(self, other: "Needs") -> "Needs":
        ours, theirs = self.floors, other.floors
        return _needs({t: min(f[t] for f in (ours, theirs) if t in f) for t in TARGETS if t in ours or t in theirs})

    def target_for(self, gpu: Target) -> Target | None:
        """Return a target that has the feature and runs on `gpu`, preferably that chip's own; None if there is none."""
        richest = target_for_gpu(gpu.sm) or gpu
        return min((t for t in self.floors if t.runs_on(richest)), key=lambda t: gpu.sm - t.sm, default=None)

    def require(self, what: str, target: Target, gpu: Target | None = None) -> Version:
        """Return the lowest version that has the feature on `target`, or raise `TargetError`.

        The error advises a target that runs on `gpu`, by default the chip of `target`, or says that none does.
        """
        if target not in self.floors:
            advised = self.target_for(gpu or target)
            way_out = f'; for this GPU use target="{advised}"' if advised else ""
            if not advised and "family" in self.where():
                way_out = f", which takes another GPU, for example {next(iter(self.floors))}"
            raise TargetError(f"{what} does not exist on {target}.\nIt needs {self.where()}{way_out}.")
        return self.floors[target]

    def describe(self) -> str:
        later = [
            f" ({floor} on {target})" for target, floor in self.floors.items() if floor > max(self.ptx, target.ptx)
        ]
        return f"{self.where()}, PTX {self.ptx}{''.join(later)}"

    def where(self) -> str:
        """Return the targets in words, for a message."""
        left = list(self.floors)
        if left == [target for target in TARGETS if target.sm >= left[0].sm]:
            return f"{left[0]} or later"
        families = []
        for first in [target for target in left if target.suffix == "f"]:
            members = _members(first)
            if all(member in left for member in members):
                families.append(f"sm_{first.sm}")
                left = [target for target in left if target not in members]
        specific = [f'an "a" or "f" target of the {_either(families)} family'] if families else []
        return ", or ".join(([_either([target.name for target in left])] if left else []) + specific)


def _either(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}" if len(names) > 1 else names[0]


def _members(first: Target) -> list[Target]:
    if first.suffix != "f":
        return [first]
    return [target for target in TARGETS if target.suffix and target.family == first.family and target.sm >= first.sm]


_INSTANCES: dict[tuple[tuple[Target, Version], ...], Needs] = {}


def _needs(floors: dict[Target, Version]) -> Needs:
    return _INSTANCES.setdefault(tuple(floors.items()), Needs(floors))


@cache
def _both(a: Needs, b: Needs) -> Needs:
    return _needs({target: max(floor, b.floors[target]) for target, floor in a.floors.items() if target in b.floors})


@cache
def since(ptx: str, sm: int = 75) -> Needs:
    """Return the needs of a feature that every target from `sm` on has."""
    return _needs({target: Version.parse(ptx) for target in TARGETS if target.sm >= sm})


@cache
def only(ptx: str, names: str) -> Needs:
    """Return the needs of a feature that only the named targets have.

    As in the manual, "103f" includes the "a" and "f" targets of its family from sm_103 on.
    """
    chosen = {member for name in names.split() for member in _members(get_target(f"sm_{name}"))}
    return _needs({target: Version.parse(ptx) for target in TARGETS if target in chosen})


EVERYWHERE = since("6.3")
"""The needs of a feature that every target has. sm_75 needs PTX 6.3, so older features count as 6.3 too."""
AMPERE = since("7.0", 80)
HOPPER = since("7.8", 90)
BLACKWELL = only("8.6", "100f 110f 120f")
RUBIN = only("9.4", "107f")
