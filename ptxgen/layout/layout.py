"""A layout is a function from coordinates to offsets, given by a nested shape and a stride of the same form."""

import math
from collections.abc import Iterator
from typing import Any

from attrs import frozen

from ptxgen.errors import InputError

Nested = int | tuple["Nested", ...]

Index = Any
"""Anything with integer arithmetic: an int, a NumPy array or a builder's register."""


def _flatten(nested: Nested) -> Iterator[int]:
    if isinstance(nested, tuple):
        for item in nested:
            yield from _flatten(item)
    else:
        yield nested


def _congruent(a: Nested, b: Nested) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_congruent, a, b))
    return isinstance(a, int) and isinstance(b, int)


@frozen
class Layout:
    """One index into a nested mode counts with the leftmost extent fastest, and the rightmost never wraps."""

    shape: Nested
    stride: Nested

    def __attrs_post_init__(self) -> None:
        if not _congruent(self.shape, self.stride) or min(_flatten(self.shape), default=0) < 1:
            raise InputError(f"A layout needs positive extents and a stride for each: {self.shape}:{self.stride}.")

    @property
    def size(self) -> int:
        return math.prod(_flatten(self.shape))

    @property
    def modes(self) -> tuple["Layout", ...]:
        if isinstance(self.shape, tuple) and isinstance(self.stride, tuple):
            return tuple(map(Layout, self.shape, self.stride))
        return (self,)

    def __call__(self, *coordinate: Index) -> Index:
        """The offset at an index for each mode, or at one index into them all."""
        if len(coordinate) == 1:
            leaves = list(zip(_flatten(self.shape), _flatten(self.stride), strict=True))
            terms = [self._digit(coordinate[0], i) * stride for i, (_, stride) in enumerate(leaves) if stride]
            return sum(terms[1:], terms[0]) if terms else 0
        if len(coordinate) != len(self.modes):
            raise InputError(f"{self} has {len(self.modes)} modes, but was given {len(coordinate)} indices.")
        return sum(mode(index) for mode, index in zip(self.modes, coordinate, strict=True))

    def _digit(self, index: Index, position: int) -> Index:
        extents = list(_flatten(self.shape))
        quotient = index // math.prod(extents[:position])
        return quotient if position == len(extents) - 1 else quotient % extents[position]

    def coordinate(self, offset: Index) -> tuple[Index, ...]:
        """The inverse, as an index for each mode, of a layout that hits each of its first `size` offsets once."""
        span = 1
        for stride, extent in sorted(zip(_flatten(self.stride), _flatten(self.shape), strict=True)):
            if extent > 1 and stride != span:
                raise InputError(f"{self} has gaps or repeats, so it has no inverse.")
            span *= extent
        indices = []
        for mode in self.modes:
            index, weight = 0, 1
            for extent, stride in zip(_flatten(mode.shape), _flatten(mode.stride), strict=True):
                if extent > 1:
                    index += offset // stride % extent * weight
                weight *= extent
            indices.append(index)
        return tuple(indices)

    def __str__(self) -> str:
        return f"{self.shape}:{self.stride}".replace(" ", "")
