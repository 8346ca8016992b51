"""The values that a variable's initialiser gives its elements."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ptxgen.errors import ParseError
from ptxgen.ir import expressions, nodes
from ptxgen.ir.lexer import Tokens
from ptxgen.isa.types import TYPES


class Reference(NamedTuple):
    """The address of a variable or a function or, with `mask`, one byte of that address."""

    name: str
    generic: bool = False
    offset: int = 0
    mask: int = 0

    def select(self, address: int) -> int:
        return _masked(address + self.offset, self.mask)


Element = tuple[int, int | nodes.Float | Reference]
"""A position among the variable's scalars, and its value."""


def read_initializer(variable: nodes.Variable, source: str) -> tuple[int, list[Element]]:
    """Return how many scalars a variable has, and those that its initialiser gives. The others are zero."""
    dims = [*variable.dims, *[variable.vector] * (variable.vector > 1)]
    elements: list[Element] = []
    if variable.initializer:
        try:
            tokens = Tokens(variable.initializer, source)
            elements = list(_elements(tokens, dims, 0))
            if tokens.next.kind != "end":
                raise tokens.expected("the end of it")
        except ParseError as error:
            raise ParseError(f"In the initialiser of {variable.name}: {error.message}", f"{source}:") from None
    if TYPES[variable.type].kind == "float" and any(isinstance(value, int) for _, value in elements):
        raise ParseError(f"The initialiser of {variable.name} must hold floats, such as 1.0.", f"{source}:")
    row = math.prod(dim or 0 for dim in dims[1:])
    if dims and dims[0] is None:
        return (elements[-1][0] // row + 1) * row if elements and row else 0, elements
    return math.prod(dim or 0 for dim in dims), elements


def _elements(tokens: Tokens, dims: list[int | None], start: int) -> Iterator[Element]:
    if not dims:
        yield start, _scalar(tokens)
        return
    tokens.expect("{")
    row, count = math.prod(dim or 0 for dim in dims[1:]), 0
    while tokens.next.text != "}" and (not count or tokens.accept(",")):
        if count == dims[0] or not row:
            raise tokens.error("There are more values than elements.")
        yield from _elements(tokens, dims[1:], start + count * row)
        count += 1
    tokens.expect("}")


def _scalar(tokens: Tokens) -> int | nodes.Float | Reference:
    if not expressions.starts_constant(tokens):
        return _reference(tokens)
    value = expressions.constant(tokens)
    if not isinstance(value, int) or not tokens.accept("("):
        return value
    inner = expressions.integer(tokens) if expressions.starts_constant(tokens) else _reference(tokens)
    tokens.expect(")")
    return _masked(inner, value) if isinstance(inner, int) else inner._replace(mask=value)


def _reference(tokens: Tokens) -> Reference:
    name = tokens.name()
    if generic := name == "generic" and tokens.accept("("):
        name = tokens.name()
        tokens.expect(")")
    return Reference(name, generic, expressions.integer(tokens) if tokens.next.text in ("+", "-") else 0)


def _masked(value: int, mask: int) -> int:
    return (value & mask) // (mask & -mask) if mask else value
