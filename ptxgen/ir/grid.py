"""How a kernel's grid follows from its arguments: a formula for each axis, which Python and C can both work out."""

import ast
import numbers
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from attrs import frozen

from ptxgen.errors import InputError, unknown

MAX_VALUE = 2**64 - 1
MAX_LENGTH = 500

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "cdiv": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
}

_OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "div"}
_GRAMMAR = "whole numbers, integer arguments, + - * //, cdiv(a, b), min(a, b) and max(a, b)"

Sizes = int | str | Sequence[int | str]
Term = int | str | tuple[str, "Term", "Term"]
"""A number, an argument's name, or one of `OPERATIONS` with its operands."""


@frozen
class Grid:
    texts: tuple[str, ...]
    terms: tuple[Term, ...]

    @classmethod
    def parse(cls, sizes: Sizes, arguments: Collection[str], constants: Mapping[str, object] = {}) -> "Grid":
        """Return the grid of up to three formulas. They may name `arguments`, and the integers among `constants`."""
        axes: list[Any] = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
        if not 1 <= len(axes) <= 3 or not all(isinstance(axis, str | numbers.Integral) for axis in axes):
            raise InputError(f'A grid is one to three numbers or formulas, such as "cdiv(n, 256)", not {sizes!r}.')
        known = {name: value for name, value in constants.items() if type(value) is int}
        parsed = [_parse(str(axis), arguments, known) for axis in [*axes, 1, 1][:3]]
        return cls(*zip(*parsed, strict=True))

    def evaluate(self, values: Mapping[str, Any]) -> list[int]:
        def value(term: Term) -> int:
            if isinstance(term, tuple):
                result = OPERATIONS[term[0]](value(term[1]), value(term[2]))
            else:
                result = operator.index(values[term]) if isinstance(term, str) else term
            if not 0 <= result <= MAX_VALUE:
                raise OverflowError(f"it comes to {result} on the way, outside 0 to 2**64 - 1")
            return result

        try:
            return [value(term) for term in self.terms]
        except (ArithmeticError, TypeError) as error:
            raise InputError(
                f"The grid ({', '.join(self.texts)}) cannot be worked out: {error}. Check the arguments, or give grid=."
            ) from None


def _parse(text: str, arguments: Collection[str], constants: Mapping[str, int]) -> tuple[str, Term]:
    refusal = f"The grid {text[:80]!r} is not a formula of up to {MAX_LENGTH} characters, made of {_GRAMMAR}."

    class Constants(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            node.args = list(map(self.visit, node.args))
            return node

        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(constants[node.id]) if node.id in constants else node

    def term(node: ast.expr) -> Term:
        match node:
            case ast.Constant(int(number)) if type(number) is int and 0 <= number <= MAX_VALUE:
                return number
            case ast.Name(name):
                if name not in arguments:
                    raise unknown("integer in the grid", name, [*arguments, *constants])
                return name
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)], term(left), term(right)
            case ast.Call(ast.Name("cdiv" | "min" | "max" as name), [left, right], []):
                return name, term(left), term(right)
        raise InputError(refusal)

    if len(text) > MAX_LENGTH:
        raise InputError(refusal)
    try:
        tree = Constants().visit(ast.parse(text.strip(), mode="eval").body)
        found = term(tree)
        return ast.unparse(tree), found
    except InputError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(refusal) from None
