"""Nested tuples of extents, strides or coordinates."""

import numbers
from collections.abc import Iterator
from typing import Annotated, Any

from ptxgen.signatures import Kind


def is_index(value: object) -> bool:
    return hasattr(value, "__rshift__")


Index = Annotated[Any, Kind(is_index, "a whole number or an integer register")]
"""Anything with integer arithmetic: an int, a NumPy array or a builder's register."""

Nested = Any
"""An `Index`, or a tuple of these."""


def is_static(value: Index) -> bool:
    return type(value) is int or isinstance(value, numbers.Integral)


def equals(value: Index, number: int) -> bool:
    """Return whether a value is known while building to equal a number. Comparing a register would emit code."""
    return is_static(value) and value == number


def flatten(nested: Nested) -> list[Index]:
    return [leaf for item in nested for leaf in flatten(item)] if isinstance(nested, tuple) else [nested]


def unflatten(leaves: Iterator[Index], like: Nested) -> Nested:
    return tuple(unflatten(leaves, item) for item in like) if isinstance(like, tuple) else next(leaves)


def congruent(a: Nested, b: Nested) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(congruent, a, b))
    return not isinstance(a, tuple) and not isinstance(b, tuple)


def product(nested: Nested) -> Index:
    total: Index = 1
    for leaf in flatten(nested):
        total = total * leaf
    return total


def ceil_div(size: Index, part: Index) -> Index:
    return (size + (part - 1)) // part


def text(nested: Nested) -> str:
    """Return a nested tuple as CuTe prints it, with ? for a value that is known only at run time."""
    if isinstance(nested, tuple):
        return f"({','.join(map(text, nested))})"
    return str(nested) if is_static(nested) else "?"
