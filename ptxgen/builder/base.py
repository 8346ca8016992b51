"""What every part of the builder stands on: the target, variables, special registers and comments."""

from collections.abc import Sequence
from typing import Any, overload

from ptxgen.builder.emitter import Emitter
from ptxgen.builder.pointers import Ptr, PtrVar
from ptxgen.builder.values import Reg, T, Var, as_operand, compute, fresh
from ptxgen.errors import BuildError
from ptxgen.ir.nodes import Comment
from ptxgen.ir.scope import Symbol
from ptxgen.isa.table import lookup
from ptxgen.isa.targets import Target
from ptxgen.isa.types import Scalar, Type, plain, u32


def _special(emitter: Emitter, name: str) -> Reg[u32]:
    return compute(emitter, u32, "mov.u32", Symbol(name, "special", u32))


class Axes:
    """A special register with three components."""

    def __init__(self, emitter: Emitter, name: str) -> None:
        self._emitter, self._name = emitter, name

    @property
    def x(self) -> Reg[u32]:
        return _special(self._emitter, f"{self._name}.x")

    @property
    def y(self) -> Reg[u32]:
        return _special(self._emitter, f"{self._name}.y")

    @property
    def z(self) -> Reg[u32]:
        return _special(self._emitter, f"{self._name}.z")


class Base:
    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self.tid, self.ntid = Axes(emitter, "%tid"), Axes(emitter, "%ntid")
        self.ctaid, self.nctaid = Axes(emitter, "%ctaid"), Axes(emitter, "%nctaid")

    @property
    def target(self) -> Target:
        return self._emitter.target

    @property
    def laneid(self) -> Reg[u32]:
        return _special(self._emitter, "%laneid")

    def require(self, spelling: str) -> None:
        """Fail here if the target lacks an instruction, before some lesser one is blamed."""
        lookup(spelling)[0].require(self.target)

    def comment(self, text: str) -> None:
        """Start a paragraph of the PTX."""
        self._emitter.statements.append(Comment(str(text)))

    def mov(self, type_: type[T], value: Reg[T] | float) -> Reg[T]:
        """A register that holds `value`."""
        return compute(self._emitter, require_type(type_), f"mov.{plain(type_)}", as_operand(value, type_))

    @overload
    def var(self, type_: type[T], initial: Reg[T] | float, /, *, name: str | None = None) -> Var[T]: ...
    @overload
    def var(self, initial: Reg[T], /, *, name: str | None = None) -> Var[T]: ...
    @overload
    def var(self, initial: Ptr[T], /, *, name: str | None = None) -> PtrVar[T]: ...
    def var(self, first: Any, initial: Any = None, /, *, name: str | None = None) -> Var[Any] | PtrVar[Any]:
        """A variable, which always starts with a value. `name` shows in the PTX."""
        if isinstance(first, Ptr):
            return PtrVar(first.element, first.space, self.var(first._register(), name=name))
        type_, initial = (first.type, first) if isinstance(first, Reg) else (first, initial)
        if initial is None:
            raise BuildError("A variable needs a type and a first value, as in k.var(f32, 0.0), or a register.")
        emitter = self._emitter
        variable: Var[Any] = Var(emitter, require_type(type_), emitter.new_name(type_, name), emitter.region)
        variable.set(initial)
        return variable

    def _results(self, type_: Type, count: int, out: Sequence[Reg[Any]] | None) -> tuple[Reg[Any], ...]:
        """New registers, or the variables that the caller wants assigned."""
        if out is None:
            return tuple(fresh(self._emitter, type_) for _ in range(count))
        if not isinstance(out, Sequence) or len(out) != count or not all(isinstance(item, Var) for item in out):
            raise BuildError(f"out takes a list of {count} variables, made with k.var; other values are immutable.")
        for variable in out:
            as_operand(variable, type_)
        return tuple(out)


def require_type(type_: type[T]) -> type[T]:
    if not (isinstance(type_, type) and issubclass(type_, Scalar)):
        raise BuildError(f"Expected a PTX type such as ptxgen.f32 or ptxgen.u32, not {type_!r}.")
    return type_
