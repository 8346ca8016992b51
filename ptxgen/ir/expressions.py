"""Constant expressions, which PTX reads as C does, on 64-bit integers and on doubles."""

import operator
import struct
from collections.abc import Callable
from typing import Any

from ptxgen.ir.lexer import Tokens
from ptxgen.ir.nodes import Float

_MAX_DEPTH = 64


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "~": operator.inv, "!": operator.not_}
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: (a % 2**64) % (b % 2**64)},
]
_ON_DOUBLES: dict[str, Callable[[float, float], float]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{mark: function for marks in _LEVELS[5:7] for mark, function in marks.items()},
}
_BINARY = {mark: (level, function) for level, marks in enumerate(_LEVELS) for mark, function in marks.items()}


def starts_constant(tokens: Tokens) -> bool:
    return tokens.next.kind in ("int", "float") or tokens.next.text in ("-", "+", "~", "(")


def constant(tokens: Tokens) -> int | Float:
    """Parse an expression and return its value. A lone float keeps its bits and its width."""
    if tokens.accept("-"):
        return after_minus(tokens)
    return _lone_float(tokens, False) if tokens.next.kind == "float" else _as_constant(_expression(tokens, 0))


def after_minus(tokens: Tokens) -> int | Float:
    """The same as `constant`, for an expression whose leading `-` has been taken."""
    if tokens.next.kind == "float":
        return _lone_float(tokens, True)
    return _as_constant(_expression(tokens, 0, -_operand(tokens, 0)))


def after_not(tokens: Tokens) -> int | Float:
    """The same as `constant`, for an expression whose leading `!` has been taken."""
    return _as_constant(_expression(tokens, 0, int(not _operand(tokens, 0))))


def integer(tokens: Tokens) -> int:
    """Parse an expression whose value must be an integer, and return that."""
    return _whole(tokens, _expression(tokens, 0))


def _whole(tokens: Tokens, value: float) -> int:
    if not isinstance(value, int):
        raise tokens.error(f"Expected an integer, found {value}.", tokens.last.line)
    return value


def _lone_float(tokens: Tokens, negative: bool) -> int | Float:
    first = tokens.float_(negative)
    return _as_constant(_expression(tokens, 0, first.value)) if tokens.next.text in _ON_DOUBLES else first


def _as_constant(value: float) -> int | Float:
    return value if isinstance(value, int) else Float(int.from_bytes(struct.pack("<d", value), "little"), 64)


def _expression(tokens: Tokens, depth: int, first: float | None = None) -> float:
    value = _binary(tokens, _operand(tokens, depth) if first is None else first, 0, depth)
    if not tokens.accept("?"):
        return value
    chosen = _expression(tokens, depth + 1)
    tokens.expect(":")
    other = _expression(tokens, depth + 1)
    return chosen if value else other


def _binary(tokens: Tokens, left: Any, least: int, depth: int) -> Any:
    while _BINARY.get(tokens.next.text, (-1,))[0] >= least:
        level, function = _BINARY[mark := tokens.take().text]
        right = _binary(tokens, _operand(tokens, depth), level + 1, depth + 1)
        try:
            if mark in _ON_DOUBLES and float in (type(left), type(right)):
                left = _ON_DOUBLES[mark](left, right) * 1  # A comparison gives an integer.
            else:
                left = int(function(_whole(tokens, left), _whole(tokens, right)))
                left = left if -(2**63) <= left < 2**64 else left % 2**64
        except ZeroDivisionError:
            raise tokens.error("This constant divides by zero.", tokens.last.line) from None
    return left


def _operand(tokens: Tokens, depth: int) -> float:
    if depth > _MAX_DEPTH:
        raise tokens.error(f"An expression is nested more than {_MAX_DEPTH} deep, which is the limit.")
    if tokens.next.text in _UNARY:
        mark, value = tokens.take().text, _operand(tokens, depth + 1)
        return -value if mark == "-" else value if mark == "+" else int(_UNARY[mark](_whole(tokens, value)))
    if tokens.accept("WARP_SZ"):
        return 32
    if not tokens.accept("("):
        return tokens.float_(False).value if tokens.next.kind == "float" else tokens.integer()
    if tokens.next.text in (".s64", ".u64"):
        half = 2**63 * (tokens.take().text == ".s64")
        tokens.expect(")")
        return (_whole(tokens, _operand(tokens, depth + 1)) + half) % 2**64 - half
    value = _expression(tokens, depth + 1)
    tokens.expect(")")
    return value
