"""Typed registers, and the operators that are sugar for one instruction or a few."""

import numbers
from collections.abc import Callable
from typing import Any, Generic, NoReturn, Self, TypeVar

from ptxgen.builder.constants import constant
from ptxgen.builder.emitter import Emitter, Operand, Register
from ptxgen.errors import BuildError
from ptxgen.isa.types import Scalar, Type, integer_range, is_integer, plain, pred, raw, u32

T = TypeVar("T", bound=Scalar)
U = TypeVar("U", bound=Scalar)


def fresh(emitter: Emitter, type_: type[T]) -> "Reg[T]":
    return Reg(emitter, type_, emitter.new_name(type_), emitter.region)


def compute(emitter: Emitter, type_: type[T], spelling: str, *sources: Operand) -> "Reg[T]":
    """Emit an instruction that has one result."""
    result = fresh(emitter, type_)
    emitter.emit(spelling, result, *sources)
    return result


def as_operand(value: object, type_: Type) -> Operand:
    """A register of exactly this type, or a number that it holds."""
    if not isinstance(value, Reg):
        return constant(value, type_)
    if value.type is not type_:
        relabel = f", or keep its bits with x.view({type_})" if value.type.bits == type_.bits else ""
        raise BuildError(f'Expected {type_}, not {value.type}. Convert it with k.cvt("{type_}", x){relabel}.')
    return value


def type_of(*values: object) -> Type:
    """The type of the first register among the operands of one instruction."""
    for value in values:
        if isinstance(value, Reg):
            return value.type
    given = ", ".join(type(value).__name__ for value in values) or "nothing"
    raise BuildError(f"Expected a register, but got {given}; k.mov(type, number) makes one.")


def _arithmetic(type_: Type, opcode: str) -> str:
    if type_.bits < 16 or type_.kind == "bits":
        way_out = 'convert it with k.cvt("u32", x)' if is_integer(type_) else "say what it is with x.view or k.selp"
        raise BuildError(f"There is no arithmetic on {type_}; {way_out}.")
    # Without .rn, ptxas would fuse a mul and an add, which changes the bits.
    return f"{opcode}{'.rn' if type_.kind == 'float' else '.lo' if opcode == 'mul' else ''}.{type_}"


def _whole(value: object) -> int | None:
    return int(value) if isinstance(value, numbers.Integral) else None


def _log2(value: object) -> int | None:
    number = _whole(value) or 0
    return number.bit_length() - 1 if number > 0 and number.bit_count() == 1 else None


def _comparison(name: str) -> "Callable[[Reg[Any], object], Reg[pred]]":
    def compare(self: "Reg[Any]", other: object) -> "Reg[pred]":
        test = "neu" if name == "ne" and self.type.kind == "float" else name  # As in Python, NaN != NaN.
        return self._apply(f"setp.{test}.{self.type}", self, other, result=pred)

    return compare


def _bitwise(opcode: str) -> "Callable[[Reg[T], Reg[T] | int], Reg[T]]":
    def apply(self: "Reg[T]", other: "Reg[T] | int") -> "Reg[T]":
        self._require_integer(opcode)
        operand = as_operand(other, self.type if isinstance(other, Reg) else raw(self.type))  # ~3 masks any type.
        return compute(self._emitter, self._type, f"{opcode}.{raw(self.type)}", self, operand)

    return apply


class Reg(Register, Generic[T]):
    """An immutable value of each thread. Operators follow Python's meaning, but integers wrap at their width."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes NumPy's scalars leave `number * register` to us.

    @property
    def _type(self) -> type[T]:
        return self.type  # type: ignore[return-value]

    def get(self) -> "Reg[T]":
        """The value as of now."""
        return self

    def view(self, type_: type[U]) -> "Reg[U]":
        """The same bits as another type of the same width."""
        if type_.bits != self.type.bits:
            raise BuildError(f"{self.type} cannot be viewed as {type_}; use k.cvt, k.pack or k.unpack to change width.")
        value = self.get()
        return Reg(value._emitter, type_, value._name, value._region)

    def _apply(self, spelling: str, *sources: object, result: Type | None = None) -> "Reg[Any]":
        return compute(self._emitter, result or self.type, spelling, *(as_operand(x, self.type) for x in sources))

    def _binary(self, opcode: str, a: object, b: object) -> "Reg[T]":
        return self._apply(_arithmetic(self.type, opcode), a, b)

    def _require_integer(self, what: str) -> None:
        if self.type.kind == "float":
            raise BuildError(f"There is no {what} on {self.type}; for its bits use x.view({raw(self.type)}).")

    def _sum(self, opcode: str, opposite: str, other: object) -> "Reg[T]":
        number = _whole(other) if is_integer(self.type) else None
        if number == 0:
            return self.get()
        if number is not None and number < 0 and self.type.kind == "unsigned":
            return self._binary(opposite, self, -number)
        return self._binary(opcode, self, other)

    def __add__(self, other: "Reg[T] | float") -> "Reg[T]":
        if hasattr(other, "element"):
            return NotImplemented  # A pointer adds the index to itself.
        return self._sum("add", "sub", other)

    __radd__ = __add__

    def __sub__(self, other: "Reg[T] | float") -> "Reg[T]":
        return self._sum("sub", "add", other)

    def __rsub__(self, other: float) -> "Reg[T]":
        return self._binary("sub", other, self)

    def __mul__(self, other: "Reg[T] | float") -> "Reg[T]":
        if is_integer(self.type) and _whole(other) == 1:
            return self.get()
        return self._binary("mul", self, other)

    __rmul__ = __mul__

    def _true_divide(self, a: object, b: object) -> "Reg[T]":
        if self.type.kind != "float":
            raise BuildError(f'/ is for floats; on {self.type} use //, or convert with k.cvt("f32", x).')
        return self._binary("div", a, b)

    def __truediv__(self, other: "Reg[T] | float") -> "Reg[T]":
        return self._true_divide(self, other)

    def __rtruediv__(self, other: float) -> "Reg[T]":
        return self._true_divide(other, self)

    def _floor_divide(self, opcode: str, a: Any, b: Any) -> "Reg[T]":
        """`div` or `rem`. PTX rounds toward zero; Python, and so this, toward minus infinity."""
        if self.type.kind == "float":
            raise BuildError(f'// and % are for integers; on {self.type} use /, or convert with k.cvt("s32", x).')
        if _whole(b) == 0:
            raise BuildError("This divides by the constant 0.")
        if is_integer(self.type) and (shift := _log2(b)) is not None and b in integer_range(self.type):
            return self >> shift if opcode == "div" else self & (b - 1)
        result = self._binary(opcode, a, b)
        if self.type.kind == "unsigned":
            return result
        remainder = result if opcode == "rem" else self._binary("rem", a, b)
        crossed = (remainder != 0) & ((remainder ^ b) < 0)
        corrected = result - 1 if opcode == "div" else result + b
        return compute(self._emitter, self._type, f"selp.{self.type}", corrected, result, crossed)

    def __floordiv__(self, other: "Reg[T] | int") -> "Reg[T]":
        return self._floor_divide("div", self, other)

    def __rfloordiv__(self, other: int) -> "Reg[T]":
        return self._floor_divide("div", other, self)

    def __mod__(self, other: "Reg[T] | int") -> "Reg[T]":
        return self._floor_divide("rem", self, other)

    def __rmod__(self, other: int) -> "Reg[T]":
        return self._floor_divide("rem", other, self)

    def __neg__(self) -> "Reg[T]":
        return 0 - self if self.type.kind == "unsigned" else self._apply(f"neg.{self.type}", self)

    def __abs__(self) -> "Reg[T]":
        return self.get() if self.type.kind == "unsigned" else self._apply(f"abs.{self.type}", self)

    def __invert__(self) -> "Reg[T]":
        self._require_integer("~")
        return self._apply(f"not.{raw(self.type)}", self)

    def _shift(self, spelling: str, value: object, amount: object) -> "Reg[T]":
        self._require_integer("shift")
        if _whole(amount) == 0:
            return self.get()
        return compute(self._emitter, self._type, spelling, as_operand(value, self.type), as_operand(amount, u32))

    def __lshift__(self, amount: "Reg[u32] | int") -> "Reg[T]":
        return self._shift(f"shl.{raw(self.type)}", self, amount)

    def __rlshift__(self, value: int) -> "Reg[T]":
        return self._shift(f"shl.{raw(self.type)}", value, self)

    def __rshift__(self, amount: "Reg[u32] | int") -> "Reg[T]":
        return self._shift(f"shr.{self.type}", self, amount)

    def __rrshift__(self, value: int) -> "Reg[T]":
        return self._shift(f"shr.{self.type}", value, self)

    __and__ = __rand__ = _bitwise("and")
    __or__ = __ror__ = _bitwise("or")
    __xor__ = __rxor__ = _bitwise("xor")

    __eq__ = _comparison("eq")  # type: ignore[assignment]
    __ne__ = _comparison("ne")  # type: ignore[assignment]
    __lt__ = _comparison("lt")
    __le__ = _comparison("le")
    __gt__ = _comparison("gt")
    __ge__ = _comparison("ge")

    def __bool__(self) -> NoReturn:
        raise BuildError(
            "A register has no value while the kernel is being built, so Python cannot branch on it.\n"
            "Use `with k.if_(...)` or k.selp; &, | and ~ for and, or and not; k.min and k.max for min and max."
        )

    def __index__(self) -> NoReturn:
        raise BuildError(
            "A register has no value while the kernel is being built, so Python cannot count or index with it.\n"
            "For a run-time loop use `with k.for_(...) as i`."
        )


class Var(Reg[T]):
    """A register that can be assigned to, with `set` or an operator such as `+=`. Reading it gives its latest value."""

    __slots__ = ()

    def get(self) -> Reg[T]:
        return self._apply(f"mov.{plain(self.type)}", self)

    def set(self, value: Reg[T] | float) -> None:
        self._emitter.emit(f"mov.{plain(self.type)}", self, as_operand(value, self.type))

    def _assign(self, value: Reg[T]) -> Self:
        self.set(value)
        return self

    def __iadd__(self, other: Reg[T] | float) -> Self:
        return self._assign(self + other)

    def __isub__(self, other: Reg[T] | float) -> Self:
        return self._assign(self - other)

    def __imul__(self, other: Reg[T] | float) -> Self:
        return self._assign(self * other)

    def __itruediv__(self, other: Reg[T] | float) -> Self:
        return self._assign(self / other)

    def __ifloordiv__(self, other: Reg[T] | int) -> Self:
        return self._assign(self // other)

    def __imod__(self, other: Reg[T] | int) -> Self:
        return self._assign(self % other)

    def __ilshift__(self, other: Reg[u32] | int) -> Self:
        return self._assign(self << other)

    def __irshift__(self, other: Reg[u32] | int) -> Self:
        return self._assign(self >> other)

    def __iand__(self, other: Reg[T] | int) -> Self:
        return self._assign(self & other)

    def __ior__(self, other: Reg[T] | int) -> Self:
        return self._assign(self | other)

    def __ixor__(self, other: Reg[T] | int) -> Self:
        return self._assign(self ^ other)
