"""Python expressions, each with the value that it gives in a real builder.

Evaluating as we write lets the builder itself say what type a call returns, and which instruction it emits.
"""

import math
import operator
import struct
from collections.abc import Callable, Iterable
from typing import Any

from attrs import frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.ir import nodes
from ptxgen.isa.types import Type, b8, f32, f64, is_integer, pred, sized, u32, u64

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ATOM, _UNARY, _PRODUCT, _SUM, _BITWISE, _COMPARISON = range(6)
_RANKS: dict[int, dict[str, Callable[[Any, Any], Any]]] = {
    _PRODUCT: {"*": operator.mul, "/": operator.truediv, "//": operator.floordiv, "%": operator.mod},
    _SUM: {"+": operator.add, "-": operator.sub},
    _BITWISE: {"<<": operator.lshift, ">>": operator.rshift, "&": operator.and_, "|": operator.or_, "^": operator.xor},
    _COMPARISON: {symbol: getattr(operator, test) for test, symbol in COMPARISONS.items()},
}
_OPERATORS = {symbol: (rank, apply) for rank, row in _RANKS.items() for symbol, apply in row.items()}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


@frozen(eq=False)
class Expression:
    """`value` is a register, a pointer, a tuple of them or a Python constant."""

    text: str
    value: Any
    looseness: int = ATOM
    parts: "tuple[Expression, str, Expression] | None" = None
    """The operands and the symbol of its outermost operator."""
    scaled: "tuple[Expression, int] | None" = None
    """An index and a stride, if it is their product as a byte offset."""
    negates: "Expression | None" = None

    def within(self, looseness: int) -> str:
        return self.text if self.looseness <= looseness else f"({self.text})"

    @property
    def is_register(self) -> bool:
        return isinstance(self.value, Reg)


@frozen
class Bits:
    """A constant of no particular type."""

    bits: int


Operand = Expression | Bits


def constant(value: object) -> Expression:
    """Return the expression for a number, a type, a flag, a string or a tuple of those."""
    if isinstance(value, tuple):
        return listed(map(constant, value))
    text = repr(value)
    if isinstance(value, str):  # Python's own quoting keeps any text a string.
        text = f'"{text[1:-1]}"' if '"' not in value and "'" not in value else text
    elif isinstance(value, float) and math.isinf(value):
        text = text.replace("inf", "math.inf")
    elif isinstance(value, int) and value > 0xFFFF:
        text = f"0x{value:X}"
    return Expression(text, value, _UNARY if text.startswith("-") else ATOM)


def listed(items: Iterable[Expression]) -> Expression:
    """Return a tuple of the items, or a slice of the named tuple that holds them in this order."""
    items = list(items)
    texts = [item.text for item in items]
    values = tuple(item.value for item in items)
    group = items[0].parts
    if group and group[1] == "[]":
        whole, start = group[0], group[2].value
        if texts == [f"{whole.text}[{start + i}]" for i in range(len(items))]:
            is_all = len(items) == len(whole.value)
            return Expression(whole.text if is_all else f"{whole.text}[{start}:{start + len(items)}]", values)
    return Expression(f"({', '.join(texts)}{',' * (len(items) == 1)})", values)


def item(group: Expression, index: int) -> Expression:
    return Expression(f"{group.text}[{index}]", group.value[index], parts=(group, "[]", constant(index)))


def method(owner: Expression, name: str, /, *arguments: Expression, **options: Expression) -> Expression:
    texts = [*(x.text for x in arguments), *(f"{key}={x.text}" for key, x in options.items())]
    value = getattr(owner.value, name)(*(x.value for x in arguments), **{key: x.value for key, x in options.items()})
    return Expression(f"{owner.within(ATOM)}.{name}({', '.join(texts)})", value)


def binary(left: Expression, symbol: str, right: Expression) -> Expression:
    if symbol == "+" and type(right.value) is int and -(1 << 15) < right.value < 0:
        symbol, right = "-", constant(-right.value)
    looseness, apply = _OPERATORS[symbol]
    chained = left.parts and left.parts[1] == symbol and looseness == _BITWISE
    if looseness == _BITWISE:  # Few readers know how these rank among the others.
        texts = left.text if chained else left.within(_UNARY), right.within(_UNARY)
    else:
        texts = left.within(min(looseness, _SUM)), right.within(min(looseness - 1, _SUM))
    return Expression(f" {symbol} ".join(texts), apply(left.value, right.value), looseness, (left, symbol, right))


def minus(x: Expression) -> Expression:
    return Expression(f"-{x.within(ATOM)}", -x.value, _UNARY)


def inverse(x: Expression) -> Expression:
    """Return `~x`, written as the opposite comparison where that is exact."""
    if x.negates:
        return x.negates
    if x.parts and x.parts[1] in _OPPOSITES and is_integer(x.parts[0].value.type):
        return binary(x.parts[0], _OPPOSITES[x.parts[1]], x.parts[2])
    return Expression(f"~{x.within(ATOM)}", ~x.value, _UNARY, negates=x)


def bits_of(number: int | nodes.Float, type_: Type) -> Bits:
    """Return a constant of the PTX as an operand of that type holds it."""
    if isinstance(number, int):
        return Bits(int(bool(number)) if type_ is pred else number % (1 << type_.bits))
    if number.width == type_.bits:
        return Bits(number.bits)
    value = number.value
    if type_.bits == 32 and abs(value) >= 2.0**128 - 2.0**103:
        value = math.copysign(math.inf, value)
    return Bits(int.from_bytes(struct.pack("<f" if type_.bits == 32 else "<d", value), "little"))


def _number(bits: int, type_: Type) -> Expression | None:
    """Return the Python number that the builder turns into these bits, if there is one."""
    bits %= 1 << type_.bits
    if type_ is pred:
        return constant(bool(bits))
    if type_ in (f32, f64):
        layout, value = "<f" if type_ is f32 else "<d", nodes.Float(bits, type_.bits).value
        if math.isnan(value):
            return None
        shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10) if abs(value) < 3e38)
        return constant(next((x for x in shorter if struct.pack(layout, x) == struct.pack(layout, value)), value))
    if type_.kind in ("float", "packed") or type_.bits > 64:
        return None
    return constant(bits - (1 << type_.bits) if type_.kind == "signed" and bits >> (type_.bits - 1) else bits)


def unsigned(bits: int) -> Type:
    return pred if bits == 1 else sized("unsigned" if bits <= 64 else "bits", bits)


class Writer:
    """Writes the expressions that turn an operand into the register, number or pointer that a call wants."""

    def __init__(self, builder: Builder) -> None:
        self.k = Expression("k", builder)

    def call(self, name: str, /, *arguments: Expression, **options: Expression) -> Expression:
        return method(self.k, name, *arguments, **options)

    def special(self, name: str) -> Expression:
        register, _, axis = name[1:].partition(".")
        if axis in ("x", "y", "z"):
            return Expression(f"k.{register}.{axis}", getattr(getattr(self.k.value, register), axis))
        return (
            Expression("k.laneid", self.k.value.laneid) if name == "%laneid" else self.call("special", constant(name))
        )

    def number(self, x: Operand, type_: Type) -> Expression:
        """Return the operand as that type: a Python number if it is a constant, and else a register."""
        return (isinstance(x, Bits) and _number(x.bits, type_)) or self.register(x, type_)

    def register(self, x: Operand, type_: Type) -> Expression:
        """Return a register of that type. One of another width is cut, or extended with zeros."""
        if isinstance(x, Bits):
            if number := _number(x.bits, type_):
                return self.call("mov", constant(type_), number)
            if type_.bits > 64:
                return self.call("pack", listed(self.register(Bits(x.bits >> shift), u64) for shift in (0, 64)))
            x = self.register(x, unsigned(type_.bits))
        if isinstance(x.value, Ptr):
            x = Expression(f"{x.within(ATOM)}.address", x.value.address)
        if (bits := x.value.type.bits) != type_.bits:
            source = x if is_integer(x.value.type) and bits > type_.bits else self.register(x, unsigned(bits))
            x = self.call("cvt", constant(type_ if is_integer(type_) else unsigned(type_.bits)), source)
        return x if x.value.type is type_ else method(x, "view", constant(type_))

    def any_register(self, x: Operand, type_: Type) -> Expression:
        """Return a register as wide as that type, of the type that it has already where it can."""
        fits = isinstance(x, Expression) and x.is_register and x.value.type.bits == type_.bits
        return x if fits and isinstance(x, Expression) else self.register(x, type_)

    def widened(self, x: Expression, type_: Type, wider: Type) -> Expression:
        """Return a result of `type_` as a wider register holds it: extended by its sign if it has one."""
        if type_.kind == "signed" and wider.bits > type_.bits:
            return self.call("cvt", constant(sized("signed", wider.bits)), self.register(x, type_))
        return self.register(x, wider) if wider.bits != type_.bits else x

    def pointer(self, x: Operand, space: str, element: Type | None, offset: int, *, afresh: bool) -> Expression:
        """Return the pointer `offset` bytes past an address. With `afresh`, it knows nothing of where that points."""
        if space == "tmem":
            return self.moved(self.call("tmem", self.number(x, u32)), None, offset)
        known = x.value.space if isinstance(x, Expression) and isinstance(x.value, Ptr) and not afresh else None
        if isinstance(x, Expression) and (known, space) == ("global", "generic"):
            x = self.call("cvta", x)
        elif isinstance(x, Bits) or known != space:
            address = self.number(x, u32 if space.startswith("shared") else u64)
            x = self.call("pointer", constant(element or b8), address, *[constant(space)] * (space != "global"))
        return self.moved(x, element, offset)

    def moved(self, pointer: Expression, element: Type | None, offset: int) -> Expression:
        """Return a pointer to `element`, by default its own, `offset` bytes on."""
        element = element or pointer.value.element
        if element is pointer.value.element and not offset % (size := element.bits // 8):
            return binary(pointer, "+", constant(offset // size)) if offset else pointer
        return method(pointer, "view", constant(element), *[constant(offset)] * bool(offset))

    def indexed(self, pointer: Expression, offset: Operand) -> Expression:
        """Return a pointer that is a register's or a constant's number of bytes on."""
        bits, element = 32 if pointer.value.space.startswith("shared") else 64, pointer.value.element
        if isinstance(offset, Bits):
            signed = _number(offset.bits, sized("signed", bits))
            assert signed
            return self.moved(pointer, None, signed.value)
        if offset.scaled and offset.scaled[1] == element.bits // 8:
            return binary(pointer, "+", offset.scaled[0])
        count = (
            offset if offset.is_register and is_integer(offset.value.type) else self.register(offset, unsigned(bits))
        )
        return binary(pointer, "+", count) if element.bits == 8 else method(pointer, "view", constant(element), count)
