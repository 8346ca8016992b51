"""Catching `total = total + x` in a device loop.

Python runs the loop's body once, so every iteration on the device would see the first `total`. The author's variables
are compared before and after the body. The work for one loop is bounded however many registers those variables hold.
"""

import bisect
import dis
import inspect
import operator
import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ptxgen.builder.base import Base
from ptxgen.builder.origin import authors_frame
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError, Location
from ptxgen.ir import nodes

_DEPTH = 4
_MOST_ITEMS = 4096
"""A longer container is not looked at."""
_MOST_CONTAINERS = 128
"""How many containers are looked into for one variable."""
_ENDS = 16
"""Containers within a long container are looked for among this many items at each end."""

_VALUES = (Reg, Ptr)
_Value = Reg[Any] | Ptr[Any]


class RebindingError(BuildError):
    """A loop rebinds a name that it reads. This is found as the loop ends, and `line` is that of the assignment."""

    def __init__(self, message: str, line: Location) -> None:
        super().__init__(message)
        self.line = line


class _Contents(NamedTuple):
    """A shallow copy of a list, a tuple, a dict or an object's attributes."""

    keys: Sequence[Any]
    items: tuple[Any, ...]
    are_attributes: bool = False

    def path(self, start: str, key: object) -> str:
        return f"{start}.{key}" if self.are_attributes else f"{start}[{key!r}]"


def _contents(value: Any) -> _Contents | None:
    if isinstance(value, _VALUES):
        return None
    if isinstance(value, list | tuple):
        return _Contents(range(len(value)), tuple(value)) if len(value) <= _MOST_ITEMS else None
    if isinstance(value, dict):
        return _Contents(tuple(value), tuple(value.values())) if len(value) <= _MOST_ITEMS else None
    if callable(value) or isinstance(value, Base) or inspect.ismodule(value) or not hasattr(value, "__dict__"):
        return None
    return _Contents(tuple(vars(value)), tuple(vars(value).values()), are_attributes=True)


class _Snapshot:
    """The local variables of one frame, and a copy of each container that they lead to."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._offset, self._roots = frame, frame.f_lasti, dict(frame.f_locals)
        self._copies: dict[int, tuple[str, str, object, _Contents]] = {}
        for name, root in self._roots.items():
            pending = [] if isinstance(root, _VALUES) else [(name, root, 1)]
            for path, value, depth in pending:
                if id(value) in self._copies or (contents := _contents(value)) is None:
                    continue
                self._copies[id(value)] = name, path, value, contents
                keys, items, _ = contents
                if depth + 1 < _DEPTH and len(pending) < _MOST_CONTAINERS:
                    places = (*range(_ENDS), *range(-_ENDS, 0)) if len(items) > 4 * _ENDS else range(len(items))
                    inner = [i for i in places if not isinstance(items[i], (*_VALUES, int, str))]
                    pending += [(contents.path(path, keys[i]), items[i], depth + 1) for i in inner]

    def rebound(self) -> Iterator[tuple[str, _Value, int, bool]]:
        """Yield the path, old value and line of each register or pointer replaced since, and if it was in place."""
        frame, now = self._frame, self._frame.f_locals
        for name, old in self._roots.items():
            if now.get(name, old) is not old and (line := _line_of_update(frame.f_code, self._offset, name)):
                yield from ((path, value, line, False) for path, value in self._differences(name, old, now[name], 1))
        for name, start, container, _ in self._copies.values():
            if now.get(name) is self._roots[name] and not isinstance(container, tuple):
                for path, value in self._differences(start, container, container, 1):
                    yield path, value, frame.f_lineno, True

    def _differences(self, path: str, old: Any, new: Any, depth: int) -> Iterator[tuple[str, _Value]]:
        if isinstance(old, _VALUES):
            if isinstance(new, _VALUES) and _place(old) != _place(new):
                yield path, old
        elif depth < _DEPTH and id(old) in self._copies and (after := _contents(new)):
            before = self._copies[id(old)][3]
            if any(map(operator.is_not, before.items, after.items)):
                current = dict(zip(after.keys, after.items, strict=True))
                for key, item in zip(before.keys, before.items, strict=True):
                    if current.get(key, item) is not item:
                        yield from self._differences(before.path(path, key), item, current[key], depth + 1)

    def still_holds(self, value: _Value) -> bool:
        """Whether a variable or a container that held `value` at the start holds it now."""
        now = self._frame.f_locals
        pairs = [(old, now.get(name, old)) for name, old in self._roots.items()]
        for key, (*_, after) in _Snapshot(self._frame)._copies.items():
            pairs += zip(self._copies[key][3].items, after.items, strict=False) if key in self._copies else ()
        return any(old is new and isinstance(old, _VALUES) and _place(old) == _place(value) for old, new in pairs)


class Bindings:
    """The registers and pointers that the author's variables hold as a loop begins."""

    def __init__(self) -> None:
        frame = authors_frame(sys._getframe())
        self._snapshots = {frame: _Snapshot(frame)}
        while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back:  # The author's own context manager.
            frame = authors_frame(frame.f_back)
            self._snapshots[frame] = _Snapshot(frame)

    def check(self, body: Sequence[object], start: int) -> None:
        """Raise `RebindingError` if the loop, which is `body[start:]`, read a value whose name it then rebound."""
        read: set[str] | None = None
        for frame, snapshot in self._snapshots.items():
            for path, old, line, in_place in snapshot.rebound():
                read = _names(body[start:]) if read is None else read
                if (isinstance(old, Ptr) or old._name in read) and not (in_place and snapshot.still_holds(old)):
                    raise RebindingError(
                        f"This loop reads {path} and then rebinds it, so every trip would see its first value.\n"
                        "Make it a variable before the loop with k.var, and assign with .set(...) or +=.",
                        Location(frame.f_code.co_filename, line),
                    )


def _place(value: _Value) -> tuple[str, int]:
    return (value._name, 0) if isinstance(value, Reg) else (value._base._name, value._offset)


def _names(statements: Sequence[object]) -> set[str]:
    found = set()
    for statement in statements:
        if isinstance(statement, nodes.Block):
            found |= _names(statement.statements)
        elif isinstance(statement, nodes.Instruction):
            found.update(nodes.names_in(statement))
    return found


def _line_of_update(code: CodeType, start: int, name: str) -> int | None:
    """Return the line where the code from offset `start` on assigns to `name`, if it reads that name first."""
    uses = _accesses(_Code(code)).get(name, [])
    first = bisect.bisect(uses, start, key=lambda use: use[0])
    if first < len(uses) and uses[first][1] == "LOAD":
        return next((uses[i][2] for i in range(first, len(uses)) if uses[i][1] == "STORE"), None)
    return None


class _Code:
    """A code object as a key by its identity; its own hash would read all of it for each loop."""

    def __init__(self, code: CodeType) -> None:
        self.code = code

    def __hash__(self) -> int:
        return id(self.code)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and other.code is self.code


@lru_cache(maxsize=64)
def _accesses(key: _Code) -> dict[str, list[tuple[int, str, int | None]]]:
    """Return for each variable the offset, the kind ("LOAD" or "STORE") and the line of each access to it."""
    found: dict[str, list[tuple[int, str, int | None]]] = {}
    for op in dis.get_instructions(key.code):
        actions = re.findall(r"(LOAD|STORE)_(?:FAST|DEREF|CLOSURE|NAME)(?!_AND_CLEAR)", op.opname)
        names = op.argval if isinstance(op.argval, tuple) else (op.argval,)  # Python 3.13 joins two in one.
        for action, name in zip(actions, names, strict=False):
            found.setdefault(name, []).append((op.offset, action, op.positions and op.positions.lineno))
    return found
