"""The operands of an instruction form, and the notation that the table writes them in.

Results stand left of `=` and sources right of it, each as `name:what`:

| `what`           | Takes                                                                                    |
|------------------|------------------------------------------------------------------------------------------|
| `f32`            | A register of that type or, as a source, a constant                                      |
| `T`, `D`, `W`    | The same, with the spelling's last type, the one before it, or `T` at twice the width    |
| `T+`             | A register that may be wider than the type                                               |
| `b32*4`, `T*V`   | A vector of four, or of as many as the spelling's `.v2` or `.x4` says                    |
| `u32(0..15)`     | A register, or a constant in that range; `(4/8/16)` lists the constants instead          |
| `#(16)`          | A constant alone                                                                         |
| `{u16(0);u16}`   | A vector of unlike values                                                                |
| `b32|pred`       | Two results joined by a bar                                                              |
| `[global]`       | An address in that state space; `[S]` is the spelling's                                  |
| `&`, `label`     | The name of a variable, for its address; a label                                         |
"""

import re
from collections.abc import Sequence

from attrs import frozen

from ptxgen.isa.types import TYPES, Type, sized

SPACES = ("global", "shared", "param")


@frozen
class Value:
    type: Type
    or_wider: bool = False
    allowed: Sequence[int] | None = None
    constant_only: bool = False


@frozen
class Values:
    items: tuple[Value, ...]


@frozen
class Either:
    """The `d|p` of `setp` and `shfl`."""

    items: tuple[Value, ...]


@frozen
class Memory:
    space: str


@frozen
class VariableName:
    pass


@frozen
class LabelName:
    pass


Slot = Value | Values | Either | Memory | VariableName | LabelName

_VALUE = re.compile(r"(?P<type>#|\w+)(?P<wider>\+)?(?:\((?P<allowed>.+)\))?(?:\*(?P<count>\w+))?")
_COUNTS = {"v2": 2, "v4": 4, "x1": 1, "x2": 2, "x4": 4}


def parse_slots(notation: str, qualifiers: Sequence[str]) -> dict[str, Slot]:
    """One side of the `=`, for one spelling."""
    fields = (field.strip().split(":") for field in notation.split(",") if field.strip())
    return {name: _slot(what, qualifiers) for name, what in fields}


def _slot(what: str, qualifiers: Sequence[str]) -> Slot:
    if what == "label":
        return LabelName()
    if what == "&":
        return VariableName()
    if what == "[S]":
        return Memory(next(space for q in qualifiers if (space := q.partition("::")[0]) in SPACES))
    if what.startswith("["):
        return Memory(what[1:-1])
    if what.startswith("{"):
        return Values(tuple(_value(item, qualifiers)[0] for item in what[1:-1].split(";")))
    if "|" in what:
        return Either(tuple(_value(item, qualifiers)[0] for item in what.split("|")))
    value, count = _value(what, qualifiers)
    return Values((value,) * count) if count else value


def _value(what: str, qualifiers: Sequence[str]) -> tuple[Value, int | None]:
    match = _VALUE.fullmatch(what)
    assert match, what
    allowed: Sequence[int] | None = None
    if match["allowed"]:
        low, dots, high = match["allowed"].partition("..")
        allowed = range(int(low), int(high) + 1) if dots else tuple(map(int, low.split("/")))
    if match["count"] == "V":
        count = next((_COUNTS[q] for q in qualifiers if q in _COUNTS), None)
    else:
        count = int(match["count"]) if match["count"] else None
    return Value(_type(match["type"], qualifiers), bool(match["wider"]), allowed, match["type"] == "#"), count


def _type(name: str, qualifiers: Sequence[str]) -> Type:
    if name == "W":
        narrow = TYPES[qualifiers[-1]]
        return sized(narrow.kind, 2 * narrow.bits)
    if name in ("T", "D"):
        return TYPES[qualifiers[-1 if name == "T" else -2]]
    return TYPES["u32" if name == "#" else name]
