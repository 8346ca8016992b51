"""How the instruction table is written: families of forms, each a pattern of spellings with operands and needs."""

import itertools
import re
from collections.abc import Iterator

from attrs import field, frozen

from ptxgen.errors import TargetError
from ptxgen.isa.operands import Slot, parse_slots
from ptxgen.isa.targets import TARGETS, Target, Version


def _version(version: Version | str) -> Version:
    return Version.parse(str(version))


@frozen
class Needs:
    """Where a form exists: from `sm` on or, if `families` is given, on their `a` and `f` targets alone."""

    ptx: Version = field(default=Version(6, 3), converter=_version)
    sm: int = 75
    families: tuple[int, ...] = ()

    def met_by(self, target: Target) -> bool:
        if self.families:
            return target.suffix != "" and target.family in self.families
        return target.sm >= self.sm

    def advice(self, target: Target) -> str:
        """What would work in place of `target`."""
        if not self.families:
            return f"It needs sm_{self.sm} or later."
        *others, last = (f"sm_{family}" for family in self.families)
        names = f"{', '.join(others)} or {last}" if others else last
        twin = next((t for t in TARGETS if t.sm == target.sm and self.met_by(t)), None)
        way_out = f'for this GPU use target="{twin}"' if twin else f"for example sm_{self.families[-1]}a"
        return f'It needs an "a" or "f" target of the {names} family; {way_out}.'


EVERYWHERE = Needs()
AMPERE = Needs("7.0", sm=80)


@frozen
class Variant:
    """One spelling with one list of operands."""

    spelling: str
    opcode: str
    qualifiers: tuple[str, ...]
    results: dict[str, Slot]
    sources: dict[str, Slot]
    needs: Needs

    @property
    def slots(self) -> dict[str, Slot]:
        return self.results | self.sources

    def require(self, target: Target) -> None:
        if not self.needs.met_by(target):
            raise TargetError(f"{self.spelling} does not exist on {target}.\n{self.needs.advice(target)}")


@frozen
class Form:
    """A row. In `pattern`, `.a|b` is a choice and `[.a|b]` an optional one; `operands.py` explains `operands`."""

    pattern: str
    operands: str = ""
    needs: Needs = EVERYWHERE

    def spellings(self) -> list[str]:
        choices = []
        for optional, names in re.findall(r"(\[)?\.?([\w:|]+)\]?", self.pattern):
            choices.append([*([""] if optional else []), *names.split("|")])
        return [".".join(filter(None, parts)) for parts in itertools.product(*choices)]

    def variants(self) -> Iterator[Variant]:
        results, _, sources = self.operands.rpartition("=")
        for spelling in self.spellings():
            opcode, *qualifiers = spelling.split(".")
            slots = parse_slots(results, qualifiers), parse_slots(sources, qualifiers)
            yield Variant(spelling, opcode, tuple(qualifiers), *slots, self.needs)


@frozen(init=False)
class Family:
    name: str
    summary: str
    forms: tuple[Form, ...]

    def __init__(self, name: str, summary: str, *forms: Form) -> None:
        self.__attrs_init__(name, summary, forms)
