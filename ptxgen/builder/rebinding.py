"""Catching `total = total + x` in a device loop.

Python runs the loop's body once, so every trip on the device would see the first `total`. The author's variables are
compared before and after the body.
"""

import dis
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from ptxgen.builder.base import Base
from ptxgen.builder.origin import authors_frame
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError, Location
from ptxgen.ir import nodes

_DEPTH = 4
_BUDGET = 4096
"""How many objects are looked at for one variable."""

_Value = Reg[Any] | Ptr[Any]
_Path = tuple[Any, ...]


class RebindingError(BuildError):
    """It is found as the loop ends, but blames the line of the assignment."""

    def __init__(self, message: str, line: Location) -> None:
        super().__init__(message)
        self.line = line


class Bindings:
    """The registers and pointers that the author's variables hold as a loop begins."""

    def __init__(self) -> None:
        frame = authors_frame(sys._getframe())
        frames = [frame]
        while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back:  # The author's own context manager.
            frames.append(frame := authors_frame(frame.f_back))
        self._before = [(frame, frame.f_lasti, dict(frame.f_locals), _held(frame)) for frame in frames]

    def check(self, body: Sequence[object], start: int) -> None:
        """`body[start:]` is the loop."""
        for frame, offset, roots, before in self._before:
            after = _held(frame)
            changed = {path: old for path, old in before.items() if _place(after.get(path, old)) != _place(old)}
            if not changed:
                continue
            read, now = _names(body[start:]), frame.f_locals
            kept = {_place(old) for path, old in before.items() if path not in changed}
            for path, old in changed.items():
                if now[path[0]] is roots[path[0]]:
                    line = frame.f_lineno if _place(old) not in kept else None
                else:
                    line = _line_of_update(frame.f_code, offset, path[0])
                if line and (isinstance(old, Ptr) or old._name in read):
                    name = path[0] + "".join(step if isinstance(step, str) else f"[{step[0]!r}]" for step in path[1:])
                    raise RebindingError(
                        f"This loop reads {name} and then rebinds it, so every trip would see its first value.\n"
                        "Make it a variable before the loop with k.var, and assign with .set(...) or +=.",
                        Location(frame.f_code.co_filename, line),
                    )


def _place(value: _Value) -> tuple[str, int]:
    return (value._name, 0) if isinstance(value, Reg) else (value._base._name, value._offset)


def _held(frame: FrameType) -> dict[_Path, _Value]:
    found: dict[_Path, _Value] = {}
    for name, root in frame.f_locals.items():
        pending: list[tuple[_Path, object]] = [((name,), root)]
        for path, value in pending:
            if isinstance(value, Reg | Ptr):
                found[path] = value
            elif len(path) < _DEPTH and len(pending) + len(parts := _parts(value)) <= _BUDGET:
                pending += [((*path, step), part) for step, part in parts]
    return found


def _parts(value: object) -> list[tuple[Any, object]]:
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [((key,), item) for key, item in items] if len(value) <= _BUDGET else []
    if callable(value) or isinstance(value, Base) or inspect.ismodule(value):
        return []
    return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]


def _names(statements: Sequence[object]) -> set[str]:
    found = set()
    for statement in statements:
        if isinstance(statement, nodes.Block):
            found |= _names(statement.statements)
        elif isinstance(statement, nodes.Instruction):
            found.update(nodes.names_in(statement))
    return found


def _line_of_update(code: CodeType, start: int, name: str) -> int | None:
    """Where the code from `start` on assigns to `name`, if it reads it first."""
    uses = [(action, line) for offset, action, used, line in _accesses(code) if offset > start and used == name]
    if uses and uses[0][0] == "LOAD":
        return next((line for action, line in uses if action == "STORE"), None)
    return None


@lru_cache(maxsize=64)
def _accesses(code: CodeType) -> list[tuple[int, str, str, int | None]]:
    def each() -> Iterator[tuple[int, str, str, int | None]]:
        for op in dis.get_instructions(code):
            actions = re.findall(r"(LOAD|STORE)_(?:FAST|DEREF|CLOSURE|NAME)(?!_AND_CLEAR)", op.opname)
            names = op.argval if isinstance(op.argval, tuple) else (op.argval,)  # Python 3.13 joins two in one.
            for action, name in zip(actions, names, strict=False):
                yield op.offset, action, name, op.positions and op.positions.lineno

    return list(each())
