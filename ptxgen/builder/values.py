"""Typed registers, and the operators that are sugar for one instruction or a few."""

import numbers
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

from ptxgen.builder.constants import constant
from ptxgen.builder.emitter import Emitter, Guard, Region
from ptxgen.builder.origin import caller
from ptxgen.errors import BuildError
from ptxgen.ir.nodes import Instruction, Not, Operand
from ptxgen.isa.table import find
from ptxgen.isa.types import Scalar, Type, integer_range, is_integer, plain, pred, raw, u32

T = TypeVar("T", bound=Scalar)
U = TypeVar("U", bound=Scalar)


def fresh(emitter: Emitter, type_: type[T]) -> "Reg[T]":
    return Reg(type_, emitter.new_name(type_), emitter.region)


def compute(emitter: Emitter, type_: type[T], spelling: str, *sources: Operand) -> "Reg[T]":
    """Emit an instruction that has one result."""
    if spelling not in emitter.admitted:
        emitter.admit(spelling)
    name = emitter.new_name(type_)
    emitter.append(Instruction(spelling, (name, *sources), None, 0, caller(3)))
    return Reg(type_, name, emitter.region)


def use(emitter: Emitter, value: "Reg[Any]") -> str:
    """Return a register's name, or raise `BuildError` if it cannot be read here."""
    if value._region.open_in is not emitter:
        value._region.refuse(emitter)
    return value._name


def as_operand(emitter: Emitter, value: object, type_: Type) -> Operand:
    """Return the operand for a register of exactly this type, or for a number that the type holds."""
    if isinstance(value, Reg):
        if value.type is not type_:
            raise BuildError(f"Expected {type_}, not {value.type}. {how_to_get(type_, value.type)}")
        return value._name if value._region.open_in is emitter else value._region.refuse(emitter)
    number = constant(value, type_)
    return number if plain(type_) is type_ else compute(emitter, type_, f"mov.{raw(type_)}", number)._name


def as_guard(emitter: Emitter, when: object, *, negate: bool = False) -> Guard:
    if when is None:
        return None
    if not isinstance(when, Reg) or when.type is not pred:
        raise BuildError(
            f"A condition must be a comparison such as x != 0, not {when!r}; Python's `if` tests constants."
        )
    return Not(use(emitter, when)) if negate else use(emitter, when)


def how_to_get(wanted: Type, given: Type) -> str:
    if pred in (wanted, given):
        return "A comparison such as x != 0 makes a pred, and k.selp makes a number of one."
    relabel = f"x.view({wanted})" if wanted.bits == given.bits else "k.pack or k.unpack"
    if "bits" in (wanted.kind, given.kind) or wanted.lanes != given.lanes:
        return f"Get at its bits with {relabel}."
    keep_bits = f", or keep its bits with {relabel}" * (wanted.bits == given.bits)
    return f"Convert it with k.{'convert' if wanted.kind == given.kind == 'float' else 'cvt'}({wanted}, x){keep_bits}."


def assign(emitter: Emitter, register: "Reg[Any]", value: object) -> None:
    type_ = register.type
    source = as_operand(emitter, value, type_) if isinstance(value, Reg) else constant(value, type_)
    if type_.bits == 8:  # There is no mov of a byte.
        emitter.emit("cvt.u8.u8", use(emitter, register), source)
    else:
        emitter.emit(f"mov.{plain(type_)}", use(emitter, register), source)


def require_type(type_: type[T]) -> type[T]:
    if type(type_) is not type(Scalar):
        raise BuildError(f"Expected a PTX type such as ptxgen.f32 or ptxgen.u32, not {type_!r}.")
    return type_


def type_of(*values: object) -> Type:
    """Return the type of the first register among the operands of one instruction."""
    for value in values:
        if isinstance(value, Reg):
            return value.type
    given = ", ".join(type(value).__name__ for value in values) or "nothing"
    raise BuildError(f"Expected a register, but got {given}; k.mov(type, number) makes one.")


@cache
def _arithmetic(type_: Type, opcode: str) -> str:
    # Without .rn, ptxas would fuse a mul and an add, which changes the bits.
    rounded = type_.kind == "float" and opcode in ("add", "sub", "mul", "div")
    spelling = f"{opcode}{'.rn' if rounded else '.lo' if opcode == 'mul' else ''}.{type_}"
    if not find(spelling) or (opcode.startswith("setp") and type_.lanes > 1):
        if type_.kind == "bits" or type_ is pred:
            way_out = "say what it is with x.view or k.selp"
        else:
            way_out = f"widen it with {'k.convert(f32, x)' if type_.kind == 'float' else 'k.cvt(s32, x)'}"
        raise BuildError(f"PTX has no {opcode} on {type_}; {way_out}.")
    return spelling


def _is_fragment(operand: object) -> bool:
    """Return whether an operand is a tile's fragment, which applies the operator to each of its values itself."""
    return hasattr(operand, "partition")


def _whole(value: object) -> int | None:
    if isinstance(value, Reg):  # Asking `numbers` is slow.
        return None
    return value if type(value) is int else int(value) if isinstance(value, numbers.Integral) else None


def _log2(value: object) -> int | None:
    number = _whole(value) or 0
    return number.bit_length() - 1 if number > 0 and number.bit_count() == 1 else None


def _comparison(name: str) -> "Callable[[Reg[Any], object], Reg[pred]]":
    def compare(self: "Reg[Any]", other: object) -> "Reg[pred]":
        test = "neu" if name == "ne" and self.type.kind == "float" else name  # As in Python, NaN != NaN.
        return self._binary(f"setp.{test}", self, other, pred)

    return compare


def _bitwise(opcode: str) -> "Callable[[Reg[T], Reg[T] | int], Reg[T]]":
    def apply(self: "Reg[T]", other: "Reg[T] | int") -> "Reg[T]":
        self._require_integer(opcode)
        emitter, bits = self._region.emitter, raw(self.type)
        operand = as_operand(emitter, other, self.type if isinstance(other, Reg) else bits)  # ~3 masks any type.
        return compute(emitter, self.type, _arithmetic(bits, opcode), use(emitter, self), operand)

    return apply


class Reg(Generic[T]):
    """A register of type `T`: an immutable value in each thread.

    Its operators have Python's meaning, except that integers wrap at their width. Both operands must have one type.
    """

    __slots__ = ("_name", "_region", "type")
    __array_ufunc__ = None  # Makes NumPy's scalars leave `number * register` to us.

    def __init__(self, type_: type[T], name: str, region: Region) -> None:
        self.type, self._name, self._region = type_, name, region

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.type}]({self._name})"

    def get(self) -> "Reg[T]":
        """Return the current value as an immutable register, which later assignments to a `Var` do not change."""
        return self

    def view(self, type_: type[U]) -> "Reg[U]":
        """Return the same bits as another type of the same width, without converting the value."""
        if require_type(type_).bits != self.type.bits:
            raise BuildError(f"{self.type} cannot be viewed as {type_}; use k.cvt, k.pack or k.unpack to change width.")
        value = self.get()
        return Reg(type_, value._name, value._region)

    def _unary(self, spelling: str) -> "Reg[T]":
        emitter = self._region.emitter
        return compute(emitter, self.type, spelling, use(emitter, self))

    def _binary(self, opcode: str, a: object, b: object, result: Type | None = None) -> "Reg[Any]":
        emitter, type_ = self._region.emitter, self.type
        spelling = _arithmetic(type_, opcode)
        return compute(emitter, result or type_, spelling, as_operand(emitter, a, type_), as_operand(emitter, b, type_))

    def _scaled(self, result: "Reg[T]", factor: int | None) -> "Reg[T]":
        """Note that `result` is this times `factor`, so that a misaligned address can be told from it."""
        if factor:
            multiples = self._region.emitter.multiples
            multiples[result._name] = multiples.get(self._name, 1) * (factor & -factor)
        return result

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
        if hasattr(other, "space") or _is_fragment(other):  # A pointer adds the index to itself.
            return NotImplemented
        return self._sum("add", "sub", other)

    __radd__ = __add__

    def __sub__(self, other: "Reg[T] | float") -> "Reg[T]":
        return NotImplemented if _is_fragment(other) else self._sum("sub", "add", other)

    def __rsub__(self, other: float) -> "Reg[T]":
        return self._binary("sub", other, self)

    def __mul__(self, other: "Reg[T] | float") -> "Reg[T]":
        if _is_fragment(other):
            return NotImplemented
        factor = _whole(other) if is_integer(self.type) else None
        return self.get() if factor == 1 else self._scaled(self._binary("mul", self, other), factor)

    __rmul__ = __mul__

    def _true_divide(self, a: object, b: object) -> "Reg[T]":
        if self.type.kind != "float":
            raise BuildError(f"/ is for floats; on {self.type} use //, or convert with k.cvt(f32, x).")
        return self._binary("div", a, b)

    def __truediv__(self, other: "Reg[T] | float") -> "Reg[T]":
        return NotImplemented if _is_fragment(other) else self._true_divide(self, other)

    def __rtruediv__(self, other: float) -> "Reg[T]":
        return self._true_divide(other, self)

    def _floor_divide(self, opcode: str, a: Any, b: Any) -> "Reg[T]":
        """Return `a // b` or `a % b`, rounding toward minus infinity where PTX rounds toward zero."""
        if self.type.kind == "float":
            raise BuildError(f"// and % are for integers; on {self.type} use /, or convert with k.cvt(s32, x).")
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
        sources = corrected._name, result._name, crossed._name
        return compute(self._region.emitter, self.type, f"selp.{self.type}", *sources)

    def __floordiv__(self, other: "Reg[T] | int") -> "Reg[T]":
        return self._floor_divide("div", self, other)

    def __rfloordiv__(self, other: int) -> "Reg[T]":
        return self._floor_divide("div", other, self)

    def __mod__(self, other: "Reg[T] | int") -> "Reg[T]":
        return self._floor_divide("rem", self, other)

    def __rmod__(self, other: int) -> "Reg[T]":
        return self._floor_divide("rem", other, self)

    def __neg__(self) -> "Reg[T]":
        return 0 - self if self.type.kind == "unsigned" else self._unary(_arithmetic(self.type, "neg"))

    def __abs__(self) -> "Reg[T]":
        return self.get() if self.type.kind == "unsigned" else self._unary(_arithmetic(self.type, "abs"))

    def __invert__(self) -> "Reg[T]":
        self._require_integer("~")
        return self._unary(_arithmetic(raw(self.type), "not"))

    def _shift(self, opcode: str, value: object, amount: object) -> "Reg[T]":
        self._require_integer("shift")
        places = _whole(amount)
        if places == 0:
            return self.get()
        emitter, spelling = self._region.emitter, _arithmetic(raw(self.type) if opcode == "shl" else self.type, opcode)
        sources = as_operand(emitter, value, self.type), as_operand(emitter, amount, u32)
        result = compute(emitter, self.type, spelling, *sources)
        return self._scaled(result, 1 << min(places, 64)) if places and opcode == "shl" else result

    def __lshift__(self, amount: "Reg[u32] | int") -> "Reg[T]":
        return self._shift("shl", self, amount)

    def __rlshift__(self, value: int) -> "Reg[T]":
        return self._shift("shl", value, self)

    def __rshift__(self, amount: "Reg[u32] | int") -> "Reg[T]":
        return self._shift("shr", self, amount)

    def __rrshift__(self, value: int) -> "Reg[T]":
        return self._shift("shr", value, self)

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
    """A variable from `k.var`: a register that is assigned to with `set` or an operator such as `+=`."""

    __slots__ = ()

    def get(self) -> Reg[T]:
        emitter = self._region.emitter
        assign(emitter, snapshot := fresh(emitter, self.type), self)
        return snapshot

    def set(self, value: Reg[T] | float) -> None:
        """Assign a register of the same type, or a number."""
        assign(self._region.emitter, self, value)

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


class RegisterIndexError(BuildError, IndexError):
    pass


class Registers(tuple[Any, ...]):
    """A tuple of registers that explains an index past its end, and allows `d[0] += x` where `d[0]` is a variable."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        try:
            found = super().__getitem__(index)
        except IndexError:
            size = len(self)
            raise RegisterIndexError(f"These are {size} registers: index them 0 to {size - 1}, not {index}.") from None
        return Registers(found) if isinstance(index, slice) else found

    def __setitem__(self, index: int, value: object) -> None:
        """Python ends `d[0] += x` by storing the variable, which is already updated, back in its place."""
        if value is not self[index]:
            way_out = "assign with d[i].set(x) or d[i] += x" if isinstance(self[0], Var) else "copy them with list(d)"
            raise BuildError(f"An item of these registers cannot be replaced; {way_out}.")


if TYPE_CHECKING:  # What `k.vars` returns: tuples whose length is known, and whose items take `+=`.

    class Vars(tuple[Var[T], ...]):
        def __setitem__(self, index: int, value: Var[T]) -> None: ...

    class Vars2(tuple[Var[T], Var[T]]):
        def __setitem__(self, index: int, value: Var[T]) -> None: ...

    class Vars4(tuple[Var[T], Var[T], Var[T], Var[T]]):
        def __setitem__(self, index: int, value: Var[T]) -> None: ...
