"""Which thread holds which elements of a tile."""

from functools import cached_property
from typing import Any

import numpy as np
from attrs import evolve, field, frozen
from numpy.typing import NDArray

from ptxgen.errors import BuildError
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import is_static
from ptxgen.signatures import checked

Table = NDArray[Any]
Shape = tuple[int, int]


def static_shape(shape: Any, what: str = "A tile") -> Shape:
    if not (isinstance(shape, tuple | list) and len(shape) == 2 and all(is_static(n) and n > 0 for n in shape)):
        raise BuildError(f"{what} has two constant extents from 1 up, not {shape}; cut one out with local_tile.")
    return int(shape[0]), int(shape[1])


def spans(shape: Shape, key: Any) -> tuple[Shape, Shape]:
    """Return the origin and the shape of the part that `[rows, columns]` cuts out of a tile."""
    key = key if isinstance(key, tuple) else (key, slice(None))
    plain = len(key) == 2 and all(isinstance(part, slice) and part.step is None for part in key)
    if plain and all(bound is None or is_static(bound) for part in key for bound in (part.start, part.stop)):
        (top, bottom), (left, right) = (
            (p.start or 0, n if p.stop is None else p.stop) for p, n in zip(key, shape, strict=True)
        )
        if 0 <= top < bottom <= shape[0] and 0 <= left < right <= shape[1]:
            return (top, left), (bottom - top, right - left)
    raise BuildError(f"Slice a tile of {shape} with constant ranges within it, as [0:16, 32:64]; or use local_tile.")


@checked(BuildError)
@frozen(eq=False, slots=False, repr=False)
class Partition:
    """Which thread holds which elements of a tile of `shape`.

    Value `v` of thread `t` is the element whose row and column are `threads[t] + values[v]`. Several threads may hold
    the same element. `len` gives the number of values that each thread holds.
    """

    _MADE_BY = "such as tiled.a or copy.partition"

    shape: Shape
    threads: Table
    values: Table
    name: str = field(default="a tile", kw_only=True)

    @classmethod
    def of(cls, layout: Layout, shape: Shape, name: str = "a tile") -> "Partition":
        """Return the partition for a CuTe-style layout, which maps (thread, value) to `row + rows * column`."""
        shape = static_shape(shape)
        if layout.rank != 2 or layout.cosize > shape[0] * shape[1]:
            raise BuildError(f"{layout} does not map (thread, value) into a tile of {shape}.")
        offsets = (np.broadcast_to(mode(np.arange(mode.size)), mode.size) for mode in layout.modes)
        threads, values = (np.stack(np.divmod(each, shape[0])[::-1], axis=1) for each in offsets)
        if threads[:, 0].max() + values[:, 0].max() >= shape[0]:
            raise BuildError(f"In {layout}, a thread's row and a value's add up past the {shape[0]} rows of the tile.")
        return cls(shape, threads, values, name=name)

    @classmethod
    def of_coordinates(cls, shape: Shape, coordinates: Table, name: str) -> "Partition":
        """Return the partition for a table of each element's coordinates, indexed by [thread, value, axis]."""
        made = cls(shape, coordinates[:, 0] - coordinates[0, 0], coordinates[0], name=name)
        if not np.array_equal(made.coordinates, coordinates):
            raise BuildError(f"The threads would hold {name} in different patterns; choose an order that keeps one.")
        return made

    def __repr__(self) -> str:
        return f"{self.name} of {self.shape[0]}x{self.shape[1]}"

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def coordinates(self) -> Table:
        """The row and the column of every element, as an array indexed by [thread, value, axis]."""
        return self.threads[:, None] + self.values

    @cached_property
    def positions(self) -> dict[tuple[int, ...], int]:
        """The position among a thread's values of each (row, column) offset in `values`."""
        return {tuple(offset): position for position, offset in enumerate(self.values.tolist())}

    @cached_property
    def T(self) -> "Partition":
        """The partition of the transposed tile."""
        rows, columns = self.shape
        return Partition((columns, rows), self.threads[:, ::-1], self.values[:, ::-1], name=f"{self.name}, transposed,")

    @cached_property
    def by_rows(self) -> "Partition":
        """The same partition with each thread's values in row-major order, in which packed elements are loaded."""
        return evolve(self, values=self.values[np.lexsort(self.values.T[::-1])])

    def find(self, other: "Partition") -> list[int] | None:
        """Return the position here of each value of `other`, or None if some thread lacks an element that it needs."""
        if self.shape != other.shape or not np.array_equal(self.threads, other.threads):
            return None
        found = [self.positions.get(tuple(offset), -1) for offset in other.values.tolist()]
        return None if -1 in found else found

    def repeated(self, shape: Shape) -> "Partition":
        """Return the partition repeated over a larger tile, first down the rows and then across."""
        if (np.array(static_shape(shape)) % self.shape).any():
            raise BuildError(f"A tile of {shape} is no multiple of {self}.")
        corners = np.indices((shape[1] // self.shape[1], shape[0] // self.shape[0])).reshape(2, -1)[::-1].T * self.shape
        return evolve(self, shape=static_shape(shape), values=(corners[:, None] + self.values).reshape(-1, 2))

    def coarsened(self, shape: Shape) -> "Partition":
        """Return the partition of a smaller tile whose elements stand for blocks of this one, such as row scales."""
        if (np.array(static_shape(self.shape)) % shape).any():
            raise BuildError(f"A tile of {shape} does not divide {self} into blocks.")
        coarse = self.coordinates // (np.array(self.shape) // shape)
        _, firsts = np.unique(coarse[0], axis=0, return_index=True)
        made = Partition.of_coordinates(shape, coarse, self.name)
        return evolve(made, values=made.values[np.sort(firsts)])

    def cut(self, key: Any) -> tuple["Partition", list[int]]:
        """Return the partition of the slice `[rows, columns]`, and the positions here of the values that lie in it."""
        origin, shape = spans(self.shape, key)
        inside: Any = ((self.coordinates >= origin) & (self.coordinates < np.add(origin, shape))).all(axis=2)
        if (inside != inside[0]).any():
            raise BuildError(f"That slice of {self} is not the same values in every thread; cut at a wider unit.")
        return evolve(self, shape=shape, values=self.values[inside[0]] - origin), np.flatnonzero(inside[0]).tolist()


def runs(offsets: Table, bits: int, widest: int) -> list[list[int]]:
    """Return the values in groups that every thread can move in one aligned access.

    `offsets[thread, value]`, an element's `bits` and the `widest` access all count bits.
    """
    first = offsets[0].tolist()
    free = {offset: value for value, offset in enumerate(first)}
    found, done = [], set()
    for value in sorted(range(len(first)), key=first.__getitem__):
        if value in done:
            continue
        size = max(bits, widest)
        while size > bits:
            run = [value, *(free.get(first[value] + step, -1) for step in range(bits, size, bits))]
            aligned = -1 not in run and not (offsets[:, value] % size).any()
            if aligned and (offsets[:, run] == offsets[:, value, None] + np.arange(0, size, bits)).all():
                break
            size //= 2
        else:
            run = [value]
        if size < 8:
            raise BuildError(f"A thread's {bits}-bit elements must fill whole bytes here; give it longer runs of them.")
        done.update(run)
        for taken in run:
            free.pop(first[taken], None)
        found.append(run)
    return sorted(found, key=min)
