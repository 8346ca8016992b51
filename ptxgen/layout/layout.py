"""A layout is a function from coordinates to offsets, given by a nested shape and a stride of the same form."""

from collections.abc import Iterator, Sequence
from typing import Any

from attrs import field, frozen

from ptxgen.errors import InputError
from ptxgen.layout.nested import (
    Index,
    Nested,
    congruent,
    equals,
    flatten,
    is_index,
    is_static,
    product,
    text,
    unflatten,
)
from ptxgen.signatures import checked


def _as_nested(given: Any) -> Nested:
    if isinstance(given, tuple | list):
        return tuple(map(_as_nested, given))
    if is_static(given):
        return int(given)
    if not is_index(given):
        raise InputError(f"A layout is made of whole numbers or integer registers, not of {given!r}.")
    return given


@frozen(repr=False)
class Layout:
    """A function from coordinates to offsets, as in CuTe: a nested `shape`, and a `stride` of the same form.

    A mode is one entry of the shape, and a leaf is one extent with its stride. A single index into a nested mode counts
    with the leftmost extent fastest, and the rightmost never wraps. The stride defaults to the compact one in that
    order. An extent or a stride may be a register.
    """

    _MADE_BY = "Layout(shape, stride)"

    shape: Nested = field(converter=_as_nested)
    stride: Nested = field(converter=_as_nested)

    @stride.default
    def _compact(self) -> Nested:
        extents = tuple(flatten(self.shape))
        return unflatten((product(extents[:count]) for count in range(len(extents))), self.shape)

    def __attrs_post_init__(self) -> None:
        extents = flatten(self.shape)
        if not congruent(self.shape, self.stride) or any(is_static(extent) and extent < 1 for extent in extents):
            raise InputError(f"A layout needs positive extents and a stride for each: {self}.")

    @classmethod
    def of(cls, *modes: "Layout") -> "Layout":
        """Return the layout whose modes are these layouts."""
        if not all(isinstance(mode, Layout) for mode in modes):
            raise InputError(f"Layout.of takes a Layout for each mode, as Layout.of(a, b); not {modes}.")
        return cls(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))

    @classmethod
    def of_leaves(cls, leaves: Sequence[tuple[Index, Index]]) -> "Layout":
        """Return the flat layout of these pairs of an extent and a stride."""
        return cls(*leaves[0]) if len(leaves) == 1 else cls(*zip(*leaves, strict=True)) if leaves else cls(1, 0)

    @property
    def leaves(self) -> list[tuple[Index, Index]]:
        """Every extent with its stride, in order and without nesting."""
        return list(zip(flatten(self.shape), flatten(self.stride), strict=True))

    @property
    def size(self) -> Index:
        """The number of coordinates, which is the product of the extents."""
        return product(self.shape)

    @property
    def cosize(self) -> Index:
        """The offset of the last coordinate, plus one."""
        return sum((extent - 1) * stride for extent, stride in self.leaves) + 1

    @property
    def modes(self) -> tuple["Layout", ...]:
        """The layout of each top-level mode."""
        return tuple(map(Layout, self.shape, self.stride)) if isinstance(self.shape, tuple) else (self,)

    @property
    def rank(self) -> int:
        """The number of top-level modes."""
        return len(self.modes)

    def __getitem__(self, mode: int) -> "Layout":
        if not is_static(mode) or not -self.rank <= mode < self.rank:
            raise InputError(f"{self} has {self.rank} modes, and [{mode!r}] is none of them; call it for an offset.")
        return self.modes[mode]

    def __iter__(self) -> Iterator["Layout"]:
        return iter(self.modes)

    def __call__(self, *coordinate: Nested) -> Index:
        """Return the offset at a coordinate, given as an index for each mode or as one index into them all."""
        if len(coordinate) != 1:
            return sum(mode(index) for mode, index in self._paired(coordinate))
        (index,) = coordinate
        if isinstance(index, tuple):
            return self(*index)
        if index is None:
            raise InputError("None leaves a mode open; for that use layout.slice(...).")
        if not is_index(index):
            raise InputError(f"A coordinate is whole numbers or integer registers, or tuples of them; not {index!r}.")
        leaves, weight, total = self.leaves, 1, 0
        for position, (extent, stride) in enumerate(leaves, 1):
            if not equals(stride, 0):
                digit = index // weight
                total = total + (digit if position == len(leaves) else digit % extent) * stride
            if position < len(leaves):
                weight = weight * extent
        return total

    def _paired(self, coordinate: tuple[Nested, ...]) -> list[tuple["Layout", Nested]]:
        if len(coordinate) != self.rank:
            raise InputError(f"{self} has {self.rank} modes, but was given {len(coordinate)} indices.")
        return list(zip(self.modes, coordinate, strict=True))

    def slice(self, *coordinate: Nested) -> tuple["Layout", Index]:
        """Return the layout of the modes whose coordinate is None, and the offset that the others add up to."""
        kept, offset = self._open(coordinate[0] if len(coordinate) == 1 else coordinate)
        return Layout.of(*kept), offset

    def _open(self, coordinate: Nested) -> tuple[list["Layout"], Index]:
        if not isinstance(coordinate, tuple):
            return ([self], 0) if coordinate is None else ([], self(coordinate))
        parts = [mode._open(index) for mode, index in self._paired(coordinate)]
        return [mode for kept, _ in parts for mode in kept], sum(offset for _, offset in parts)

    @checked(InputError)
    def coordinate(self, offset: Index) -> tuple[Index, ...]:
        """Return the coordinate of an offset, as an index for each mode.

        The layout must give each offset below its `size` exactly once.
        """
        span = 1
        for stride, extent in sorted((stride, extent) for extent, stride in self.leaves):
            if extent > 1 and stride != span:
                raise InputError(f"{self} has gaps or repeats, so it has no inverse.")
            span *= extent
        indices = []
        for mode in self.modes:
            index, weight = 0, 1
            for extent, stride in mode.leaves:
                if extent > 1:
                    index += offset // stride % extent * weight
                weight *= extent
            indices.append(index)
        return tuple(indices)

    def __repr__(self) -> str:
        return f"{text(self.shape)}:{text(self.stride)}"


def fit(offsets: Sequence[int]) -> Layout | None:
    """Return the flat layout that gives these offsets in order, or None if there is none."""
    leaves, rest = [], list(offsets)
    while len(rest) > 1:
        run = next((i for i, offset in enumerate(rest) if offset != i * rest[1]), len(rest))
        if not run or len(rest) % run or any(o != rest[i - i % run] + i % run * rest[1] for i, o in enumerate(rest)):
            return None
        leaves.append((run, rest[1]))
        rest = rest[::run]
    return Layout.of_leaves(leaves) if rest == [0] else None
