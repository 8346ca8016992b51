"""The kernel under construction: its registers and statements. Each instruction is checked as it is added."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from attrs import define

from ptxgen.builder.origin import caller
from ptxgen.errors import BuildError, Location
from ptxgen.ir import nodes
from ptxgen.ir.match import match
from ptxgen.ir.scope import Symbol
from ptxgen.isa.targets import Target
from ptxgen.isa.types import Type, f32, f64, pred, raw

_PREFIXES = {pred: "p", f32: "f", f64: "fd"}
_PREFIXES_BY_BITS = {8: "rb", 16: "rs", 32: "r", 64: "rd"}


def require_identifier(name: object, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*|_\w+", name, re.ASCII):
        raise BuildError(f"{name!r} cannot name {what} in PTX; use ASCII letters, digits and _, a letter first.")
    return name


@define(eq=False)
class Region:
    """The kernel's body, or that of a `with` block. A value can be used while the region that made it is open."""

    opened_at: Location | None = None
    is_open: bool = True


class Register:
    """What the emitter needs to know of a value."""

    __slots__ = ("_emitter", "_name", "_region", "type")

    def __init__(self, emitter: "Emitter", type_: Type, name: str, region: Region) -> None:
        self._emitter, self.type, self._name, self._region = emitter, type_, name, region

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.type}]({self._name})"


@define
class At:
    """A memory operand."""

    base: Register | Symbol
    offset: int = 0


Operand = Register | Symbol | At | int | nodes.Float | Sequence["Operand"]


class Emitter:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.version = target.ptx
        self.statements: list[nodes.Statement] = []
        self.shared: list[nodes.Variable] = []
        self.dynamic_shared = 0
        self.region = Region()
        self._storage: dict[str, Type] = {}
        self._counts: Counter[str] = Counter()

    def new_name(self, type_: Type, hint: str | None = None) -> str:
        """Registers are declared as plain bits, so that one can be viewed as any type of its width."""
        storage = raw(type_)
        if hint is None:
            prefix = "%" + (_PREFIXES.get(type_) or _PREFIXES_BY_BITS[type_.bits])
        else:
            prefix = f"%{require_identifier(hint, 'a variable')}_"
        while self._storage.setdefault(prefix, storage) is not storage:
            prefix += f"{storage}_"
        return self.numbered(prefix)

    def numbered(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def registers(self) -> list[nodes.Variable]:
        return [nodes.Variable("reg", str(type_), name, self._counts[name]) for name, type_ in self._storage.items()]

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer = self.region
        self.region = Region(caller())
        try:
            yield
        finally:
            self.region.is_open = False
            self.region = outer

    def emit(self, spelling: str, *operands: Operand, when: Register | None = None, negate: bool = False) -> None:
        if not self.region.is_open:
            raise BuildError("This value belongs to a kernel that has been built; make it again in this one.")
        symbols: dict[str, Symbol] = {}
        lowered = tuple(self._lower(operand, symbols) for operand in operands)
        guard: str | nodes.Not | None = None
        if when is not None:
            if not isinstance(when, Register):
                raise BuildError(f"A condition must be a pred register, not {when!r}; Python's `if` tests constants.")
            name = self._declare(when, symbols)
            guard = nodes.Not(name) if negate else name
        instruction = nodes.Instruction(spelling, lowered, guard, origin=caller())
        self.version = max(self.version, match(instruction, self.target, symbols.get).needs.ptx)
        self.statements.append(instruction)

    def _lower(self, operand: Operand, symbols: dict[str, Symbol]) -> nodes.Operand:
        if isinstance(operand, Register | Symbol):
            return self._declare(operand, symbols)
        if isinstance(operand, int | nodes.Float):
            return operand
        if isinstance(operand, At):
            return nodes.Address(self._declare(operand.base, symbols), operand.offset)
        if isinstance(operand, list | tuple):
            return nodes.Vector(tuple(self._lower(item, symbols) for item in operand))
        raise BuildError(f"Expected a register, not a {type(operand).__name__}.")

    def _declare(self, named: Register | Symbol, symbols: dict[str, Symbol]) -> str:
        if isinstance(named, Register):
            self.require_usable(named)
            named = Symbol(named._name, "reg", named.type)
        # One register under two types is, as declared, plain bits.
        seen = symbols.setdefault(named.name, named)
        if seen.type is not named.type and named.type:
            symbols[named.name] = Symbol(named.name, "reg", raw(named.type))
        return named.name

    def require_usable(self, register: Register) -> None:
        if register._emitter is not self:
            raise BuildError("This value belongs to another kernel; pass it as an argument, or compute it here.")
        if not register._region.is_open:
            raise BuildError(
                f"This value was made inside the `with` block at {register._region.opened_at}, which has ended.\n"
                "Python's `=` only rebinds a name. To carry a value out of a block or round a loop, "
                "make a variable before it, v = k.var(...), and assign with v.set(...)."
            )
