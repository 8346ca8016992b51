"""The operands of an instruction form, and the notation that the table writes them in.

Results stand left of `=` and sources right of it, each as `name:what`:

| `what`           | Takes                                                                                             |
|------------------|---------------------------------------------------------------------------------------------------|
| `f32`            | A register of that type or, as a source, a constant                                               |
| `T`, `D`, `C`    | The same, with the spelling's last type or one of the two before it; `W` is `T` twice as wide     |
| `T+`             | A register that may be wider than the type                                                        |
| `%b64`, `#u32`   | A register alone; a constant alone                                                                |
| `u32(0..15)`     | A register, or a constant in that range; `(8..64..8)` has a step, and `(4/8/16)` is a list        |
| `b32*4`, `T*V`   | A vector of four, or of as many as the spelling's `.v2` or `.x4` says                             |
| `s32*R`, `D*N/2` | A vector as long as the spelling's rank (`.3d`), or half the n of its shape; also `R-2` and `2V`  |
| `{u16(0);u16}`   | A vector of unlike values                                                                         |
| `b32|pred`       | Two results joined by a bar; in `b32|pred?` the second may be left out                            |
| `[S]`, `[S2]`    | An address in the spelling's first state space, or its second; generic if it names none           |
| `[global]`       | An address in that space                                                                          |
| `[S]/16`         | The same, aligned to 16 bytes; `/T` moves one `T*V`, and `/size` as many bytes as that operand    |
| `<s32*R>`        | A tensor map's address with coordinates                                                           |
| `&`, `label`     | The name of a variable, for its address; a label                                                  |
| `_`              | The sink                                                                                          |
| `T@part`         | A register that may carry a selector: `.b0` to `.b3`, `.h0` or `.h1`; in `-T` it may be negated   |
| `T@bytes`        | The same with four of the bytes of `a` and `b`, as in `.b7654`; `@halves` takes two, as in `.h32` |
| `T@mask4`        | The same with the lanes to write, the highest first, as in `.b310`; `@mask2` as in `.h10`         |

`what?` may be left out, and `what?word` is there exactly if the spelling has the qualifier `.word`.
"""

import itertools
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from attrs import frozen

from ptxgen.isa.types import TYPES, Type, plain, sized

SPACES = ("global", "shared", "param", "const", "local")
TYPE_VARIABLES = ("T", "D", "C")
SELECTORS = {
    "part": (r"b[0-3]|h[01]", "b0 to b3, h0 or h1"),
    "halves": (r"h[0-3]{2}", "h and two digits up to 3, such as h32"),
    "bytes": (r"b[0-7]{4}", "b and four digits up to 7, such as b7654"),
    "mask2": (r"h(?=.)1?0?", "h0, h1 or h10"),
    "mask4": (r"b(?=.)3?2?1?0?", "b and falling digits up to 3, such as b310"),
}
"""Each kind of selector on a video instruction's operand: its regular expression, and the same in words."""


@frozen
class Value:
    type: Type
    or_wider: bool = False
    allowed: Sequence[int] | None = None
    constant_only: bool = False
    takes_constant: bool = True
    variable: str | None = None
    """The letter of its type variable, such as "T", if the spelling gives the type."""
    selector: str | None = None
    """The key in `SELECTORS` of what may follow the register's name."""
    negatable: bool = False

    def refusal(self, constant: object) -> str | None:
        """Return why a constant cannot stand here, to complete the sentence "operand x ...", or None if it can."""
        allowed = self.allowed
        if allowed is None or constant in allowed:
            return None
        if isinstance(allowed, range):
            step = f" in steps of {allowed.step}" if allowed.step > 1 else ""
            return f"must be {allowed[0]} to {allowed[-1]}{step}, not {constant}"
        return f"must be {' or '.join(map(str, allowed))}, not {constant}"


@frozen
class Values:
    items: tuple[Value, ...]


@frozen
class Either:
    """Two results joined by a bar: the `d|p` of `setp` and `shfl`."""

    items: tuple[Value, ...]


@frozen
class Memory:
    space: str
    """A state space, "shared::cluster", "generic" or "tmem"."""
    alignment: int | str = 1
    """The alignment in bytes, or the name of the operand that gives it."""
    holds: Value | None = None
    """The element that a load, a store or an atomic moves."""


@frozen
class Tensor:
    coordinates: Values


@frozen
class Name:
    kind: str
    """What is named: a "variable", a "label" or the "sink"."""


Slot = Value | Values | Either | Memory | Tensor | Name


class Signature(NamedTuple):
    results: dict[str, Slot]
    sources: dict[str, Slot]
    extras: frozenset[str]
    """The operands that other signatures of the form do without; "|" is the second of a pair."""


class Facts(NamedTuple):
    """The properties of a spelling that its operands can depend on."""

    types: tuple[str, ...]
    spaces: tuple[str, ...]
    counts: tuple[tuple[str, int], ...]
    conditions: frozenset[str]


_VALUE = re.compile(
    r"(?P<only>[-#%])?(?P<type>\w+)(?:@(?P<selector>\w+))?(?P<wider>\+)?(?:\((?P<allowed>.+)\))?(?:\*(?P<count>.+))?"
)
_COUNT = re.compile(r"(?P<times>\d*)(?P<letter>[VRN])?(?:/(?P<over>\d+))?(?:-(?P<less>\d+))?")
_COUNTED = re.compile(r"[vx](?P<V>\d+)|(?P<R>\d)d|m\d+n(?P<N>\d+)k\d+")
_NAMES = {"&": "variable", "label": "label", "_": "sink"}


def space_of(qualifier: str) -> str | None:
    """Return the state space that a qualifier names. Of the sub-spaces, only the cluster's has its own addresses."""
    space = qualifier.partition("::")[0]
    return None if space not in SPACES else qualifier if qualifier == "shared::cluster" else space


@cache
def count_of(qualifier: str) -> tuple[str, int] | None:
    match = _COUNTED.fullmatch(qualifier)
    return (str(match.lastgroup), int(match[str(match.lastgroup)])) if match else None


@cache
def conditions(notation: str) -> dict[str, str]:
    """Return each qualifier that brings an operand with it, with the name of that operand."""
    return {word: name for name, word in re.findall(r"(\w+):[^,?=]*\?([\w:]+)", notation)}


def signatures(notation: str, qualifiers: Sequence[str]) -> list[Signature]:
    """Return the operand lists that one spelling takes, the shortest first."""
    facts = Facts(
        tuple(q for q in qualifiers if q in TYPES),
        tuple(filter(None, map(space_of, qualifiers))),
        tuple(filter(None, map(count_of, qualifiers))),
        frozenset(conditions(notation).keys() & qualifiers),
    )
    return _signatures(notation, facts)


@cache
def _signatures(notation: str, facts: Facts) -> list[Signature]:
    results, _, sources = notation.rpartition("=")
    fields = [
        (side, field.strip()) for side, text in enumerate((results, sources)) for field in text.split(",") if text
    ]
    found = []
    for choice in itertools.product(*(_readings(side, field, facts) for side, field in fields)):
        sides = [{name: slot for at, name, slot, _ in choice if slot and at == side} for side in (0, 1)]
        found.append(Signature(sides[0], sides[1], frozenset(extra for *_, extra in choice if extra)))
    return found


def _readings(side: int, field: str, facts: Facts) -> list[tuple[int, str, Slot | None, str | None]]:
    name, _, rest = field.partition(":")
    what, optional, condition = rest.partition("?")
    if condition and condition not in facts.conditions:
        return [(side, name, None, None)]
    slot = _slot(what, facts)
    if not optional:
        return [(side, name, slot, None)]
    if isinstance(slot, Either):
        return [(side, name, slot.items[0], None), (side, name, slot, "|")]
    return [(side, name, slot, name)] if condition else [(side, name, None, None), (side, name, slot, name)]


def _slot(what: str, facts: Facts) -> Slot:
    if what in _NAMES:
        return Name(_NAMES[what])
    if what.startswith("["):
        return _memory(what, facts)
    if what.startswith("<"):
        coordinates = _slot(what[1:-1], facts)
        assert isinstance(coordinates, Values)
        return Tensor(coordinates)
    if what.startswith("{"):
        return Values(tuple(_value(item, facts)[0] for item in what[1:-1].split(";")))
    if "|" in what:
        return Either(tuple(_value(item, facts)[0] for item in what.split("|")))
    value, count = _value(what, facts)
    return Values((value,) * count) if count else value


def _memory(what: str, facts: Facts) -> Memory:
    space, _, size = what[1:].replace("]", "").partition("/")
    space = {"S": (*facts.spaces, "generic")[0], "S2": (*facts.spaces, "", "")[1]}.get(space, space)
    if size == "T":
        value, count = _value("T*V", facts)
        return Memory(space, value.type.bits // 8 * (count or 1), value)
    return Memory(space, int(size) if size.isdigit() else size or 1)


def _value(what: str, facts: Facts) -> tuple[Value, int | None]:
    match = _VALUE.fullmatch(what)
    assert match, what
    allowed: Sequence[int] | None = None
    if match["allowed"] and ".." in match["allowed"]:
        low, high, *step = map(int, match["allowed"].split(".."))
        allowed = range(low, high + 1, *step)
    elif match["allowed"]:
        allowed = tuple(map(int, match["allowed"].split("/")))
    name = match["type"]
    variable = name if name in TYPE_VARIABLES else None
    if name == "W":
        type_ = sized(TYPES[facts.types[-1]].kind, 2 * TYPES[facts.types[-1]].bits)
    else:
        type_ = TYPES[facts.types[-1 - TYPE_VARIABLES.index(name)] if variable else name]
    takes_constant = match["only"] != "%" and plain(type_) is type_
    constant_only, negatable = match["only"] == "#", match["only"] == "-"
    value = Value(
        type_, bool(match["wider"]), allowed, constant_only, takes_constant, variable, match["selector"], negatable
    )
    return value, _count(match["count"], facts) if match["count"] else None


def _count(text: str, facts: Facts) -> int | None:
    match = _COUNT.fullmatch(text)
    assert match, text
    unit = dict(facts.counts).get(match["letter"]) if match["letter"] else 1
    return unit and int(match["times"] or 1) * unit // int(match["over"] or 1) - int(match["less"] or 0)
