"""A function under construction: its registers, its statements and which values can still be used."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from ptxgen.builder.origin import caller
from ptxgen.builder.unit import Unit
from ptxgen.errors import BuildError, Location
from ptxgen.ir import nodes
from ptxgen.isa.table import needs_of
from ptxgen.isa.types import Type, f32, f64, pred, raw

_PREFIXES = {pred: "p", f32: "f", f64: "fd"}
_PREFIXES_BY_BITS = {8: "rb", 16: "rs", 32: "r", 64: "rd", 128: "rq"}

Guard = str | nodes.Not | None


def require_identifier(name: object, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*|_\w+", name, re.ASCII):
        raise BuildError(f"{name!r} cannot name {what} in PTX; use ASCII letters, digits and _, a letter first.")
    return name


class Region:
    """A function's body, or that of a `with` block. A value can be used while the region that made it is open."""

    __slots__ = ("emitter", "open_in", "opened_at")

    def __init__(self, emitter: "Emitter", opened_at: Location | None = None) -> None:
        self.emitter, self.opened_at = emitter, opened_at
        self.open_in: Emitter | None = emitter

    def refuse(self, user: "Emitter") -> NoReturn:
        """Raise the error that explains why the function of `user` cannot read a value of this region."""
        if self.emitter is not user or not self.opened_at:
            _elsewhere()
        raise BuildError(
            f"This value was made inside the `with` block at {self.opened_at}, which has ended.\n"
            "Python's `=` only rebinds a name. To carry a value out of a block or round a loop, "
            "make a variable before it, v = k.var(...), and assign with v.set(...)."
        )


def _elsewhere(_: object = None) -> NoReturn:
    raise BuildError("This belongs to another kernel or function; pass it as an argument, or compute it here.")


class Bookmark:
    """A place among the statements, where more can be inserted later."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.statements: list[nodes.Statement] = []


class Emitter:
    """Collects one function's instructions, and checks that the target has each. Its callers check the operands."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.statements: list[nodes.Statement | Bookmark] = []
        self.append: Callable[[nodes.Statement], None] = self.statements.append
        self.region = self.root = Region(self)
        self.admitted: set[object] = set()
        self.multiples: dict[str, int] = {}
        """By register name, a power of two that is known to divide the register's value."""
        self._pools: dict[str, tuple[Type, Iterator[str]]] = {}
        self._names: dict[Type, Iterator[str]] = {}

    def new_name(self, type_: Type, hint: str | None = None) -> str:
        if hint is not None:
            return next(self._pool(f"%{require_identifier(hint, 'a variable')}_", type_))
        if type_ not in self._names:
            self._names[type_] = self._pool("%" + (_PREFIXES.get(type_) or _PREFIXES_BY_BITS[type_.bits]), type_)
        return next(self._names[type_])

    def _pool(self, prefix: str, type_: Type) -> Iterator[str]:
        """Return the supply of register names for a prefix. They are declared as bits, so any type can view them."""
        while prefix in self._pools and self._pools[prefix][0] is not raw(type_):
            prefix += f"{raw(type_)}_"
        return self._pools.setdefault(prefix, (raw(type_), (f"{prefix}{n}" for n in itertools.count())))[1]

    def emit(self, spelling: str, *operands: nodes.Operand, guard: Guard = None) -> None:
        if spelling not in self.admitted:
            self.admit(spelling)
        self.append(nodes.Instruction(spelling, operands, guard, 0, caller(3)))

    def admit(self, spelling: str) -> None:
        self.unit.need(spelling, needs_of(spelling))
        self.admitted.add(spelling)

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer = self.region
        self.region = Region(self, caller())
        try:
            yield
        finally:
            self.region.open_in = None
            self.region = outer

    def bookmark(self) -> Bookmark:
        self.statements.append(mark := Bookmark(self.region))
        return mark

    @contextmanager
    def back_at(self, mark: Bookmark) -> Iterator[None]:
        """Emit straight-line code at a bookmark, such as one ahead of the loop that turns out to need it."""
        if mark.region.open_in is not self:
            mark.region.refuse(self)
        outer, self.append, self.region = (self.append, self.region), mark.statements.append, mark.region
        try:
            yield
        finally:
            self.append, self.region = outer

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Refuse new instructions here while a function that this one calls is being built."""
        append, self.append = self.append, _elsewhere
        try:
            yield
        finally:
            self.append = append

    def close(self) -> nodes.Block:
        self.root.open_in, self.append = None, _elsewhere
        registers = [
            nodes.Variable("reg", str(type_), prefix, int(next(names)[len(prefix) :]))
            for prefix, (type_, names) in self._pools.items()
        ]
        statements: list[nodes.Statement] = [*registers]
        for entry in self.statements:
            if isinstance(entry, Bookmark):
                statements += entry.statements
            else:
                statements.append(entry)
        body, self.statements = nodes.Block(tuple(statements)), []
        return body
