"""Constant expressions, which PTX reads as C does, on 64-bit integers."""

import operator
from collections.abc import Callable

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
_BINARY = {mark: (level, function) for level, marks in enumerate(_LEVELS) for mark, function in marks.items()}


def starts_constant(tokens: Tokens) -> bool:
    return tokens.next.kind in ("int", "float") or tokens.next.text in ("-", "+", "~", "(")


def constant(tokens: Tokens) -> int | Float:
    """An integer expression, or a float with its sign."""
    negative = tokens.accept("-")
    if tokens.next.kind == "float":
        return tokens.float_(negative)
    return integer(tokens, first=-_operand(tokens, 0) if negative else None)


def after_not(tokens: Tokens) -> int:
    """An integer expression whose leading `!` has been taken."""
    return integer(tokens, first=int(not _operand(tokens, 0)))


def integer(tokens: Tokens, depth: int = 0, first: int | None = None) -> int:
    value = _binary(tokens, _operand(tokens, depth) if first is None else first, 0, depth)
    if not tokens.accept("?"):
        return value
    chosen = integer(tokens, depth + 1)
    tokens.expect(":")
    other = integer(tokens, depth + 1)
    return chosen if value else other


def _binary(tokens: Tokens, left: int, least: int, depth: int) -> int:
    while _BINARY.get(tokens.next.text, (-1,))[0] >= least:
        level, function = _BINARY[tokens.take().text]
        right = _binary(tokens, _operand(tokens, depth), level + 1, depth + 1)
        try:
            left = int(function(left, right))
        except ZeroDivisionError:
            raise tokens.error("This constant divides by zero.", tokens.last.line) from None
        left = left if -(2**63) <= left < 2**64 else left % 2**64
    return left


def _operand(tokens: Tokens, depth: int) -> int:
    if depth > _MAX_DEPTH:
        raise tokens.error(f"An expression is nested more than {_MAX_DEPTH} deep, which is the limit.")
    if tokens.next.text in _UNARY:
        return int(_UNARY[tokens.take().text](_operand(tokens, depth + 1)))
    if tokens.accept("WARP_SZ"):
        return 32
    if not tokens.accept("("):
        return tokens.integer()
    if tokens.next.text in (".s64", ".u64"):
        signed = tokens.take().text == ".s64"
        tokens.expect(")")
        return (_operand(tokens, depth + 1) + 2**63 * signed) % 2**64 - 2**63 * signed
    value = integer(tokens, depth + 1)
    tokens.expect(")")
    return value
