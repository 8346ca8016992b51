"""The base class of the builder's parts: the target, variables, special registers and comments."""

from typing import TYPE_CHECKING, Any, Literal, overload

from ptxgen.builder.emitter import Emitter
from ptxgen.builder.pointers import Ptr, PtrVar
from ptxgen.builder.values import Reg, Registers, T, Var, assign, compute, fresh, require_type
from ptxgen.errors import BuildError, unknown
from ptxgen.ir.nodes import Comment
from ptxgen.isa.special import SPECIAL_REGISTERS
from ptxgen.isa.table import needs_of
from ptxgen.isa.targets import Target
from ptxgen.isa.types import u32

if TYPE_CHECKING:
    from ptxgen.builder.values import Vars, Vars2, Vars4


def _special(emitter: Emitter, name: str) -> Reg[Any]:
    type_, needs = SPECIAL_REGISTERS[name]
    emitter.unit.need(name, needs)
    return compute(emitter, type_, f"mov.{type_}", name)


class Axes:
    """A special register with the components `x`, `y` and `z`, such as `k.tid`. Each read emits a `mov`."""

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
        self.clusterid, self.nclusterid = Axes(emitter, "%clusterid"), Axes(emitter, "%nclusterid")
        self.cluster_ctaid, self.cluster_nctaid = Axes(emitter, "%cluster_ctaid"), Axes(emitter, "%cluster_nctaid")

    @property
    def target(self) -> Target:
        """The target that the kernel is being built for."""
        return self._emitter.unit.target

    @property
    def laneid(self) -> Reg[u32]:
        """The thread's lane within its warp, from 0 to 31."""
        return _special(self._emitter, "%laneid")

    def special(self, name: str) -> Reg[Any]:
        """Return the value of any special register, such as "%clock64" or "%cluster_ctarank"."""
        if name not in SPECIAL_REGISTERS:
            raise BuildError(unknown("special register", name, SPECIAL_REGISTERS).message)
        return _special(self._emitter, name)

    def has(self, spelling: str) -> bool:
        """Return whether the target has the instruction with this spelling, so that a kernel can choose its path."""
        return self._emitter.unit.has(needs_of(spelling))

    def require(self, spelling: str) -> None:
        """Raise `TargetError` if the target lacks the instruction with this spelling.

        Call it early with a kernel's key instruction, so that the error names that one and not an incidental one.
        """
        self._emitter.unit.need(spelling, needs_of(spelling))

    def comment(self, text: str) -> None:
        """Add a comment to the PTX, after a blank line."""
        self._emitter.append(Comment(str(text)))

    def mov(self, type_: type[T], value: Reg[T] | float) -> Reg[T]:
        """Return a new register of `type_` that holds `value`, which is a number or a register."""
        assign(self._emitter, result := fresh(self._emitter, require_type(type_)), value)
        return result

    @overload
    def var(self, type_: type[T], initial: Reg[T] | float, /, *, name: str | None = None) -> Var[T]: ...
    @overload
    def var(self, initial: Reg[T], /, *, name: str | None = None) -> Var[T]: ...
    @overload
    def var(self, initial: Ptr[T], /, *, name: str | None = None) -> PtrVar[T]: ...
    def var(self, first: Any, initial: Any = None, /, *, name: str | None = None) -> Var[Any] | PtrVar[Any]:
        """Return a new variable, as `k.var(type, value)`, `k.var(register)` or `k.var(pointer)`.

        Unlike a register, it can be assigned to, and so can carry a value round a loop. `name` names it in the PTX.
        """
        if isinstance(first, Ptr):
            return PtrVar(first.element, first.space, self.var(first.address, name=name), demands=first._demands)
        type_, initial = (first.type, first) if isinstance(first, Reg) else (first, initial)
        if initial is None:
            raise BuildError("A variable needs a type and a first value, as in k.var(f32, 0.0), or a register.")
        emitter = self._emitter
        variable: Var[Any] = Var(require_type(type_), emitter.new_name(type_, name), emitter.region)
        variable.set(initial)
        return variable

    @overload
    def vars(  # type: ignore[overload-overlap]
        self, type_: type[T], count: Literal[2], initial: Reg[T] | float, *, name: str | None = None
    ) -> "Vars2[T]": ...
    @overload
    def vars(  # type: ignore[overload-overlap]
        self, type_: type[T], count: Literal[4], initial: Reg[T] | float, *, name: str | None = None
    ) -> "Vars4[T]": ...
    @overload
    def vars(self, type_: type[T], count: int, initial: Reg[T] | float, *, name: str | None = None) -> "Vars[T]": ...
    def vars(self, type_: type[T], count: int, initial: Any = None, *, name: str | None = None) -> Any:
        """Return a tuple of `count` variables, such as an MMA's accumulators. `d[0] += x` updates one of them."""
        if not isinstance(count, int) or count < 1:
            raise BuildError(f"The count of variables is a constant of 1 or more, not {count!r}.")
        return Registers(self.var(type_, initial, name=name) for _ in range(count))
