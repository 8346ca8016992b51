"""Products of tiles on `mma.sync`."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from attrs import evolve, field, frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import chunks, each_byte, vector
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import f16, u32
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import is_static
from ptxgen.layout.scales import ATOM_COLUMNS, band_order
from ptxgen.signatures import checked
from ptxgen.tiles.atoms import MmaAtom
from ptxgen.tiles.elements import element_of
from ptxgen.tiles.fragment import Fragment, Tile, load
from ptxgen.tiles.partition import Partition, Table
from ptxgen.tiles.thread import Thread

_TITLES = {"a": "operand A", "b": "operand B", "c": "an accumulator", "metadata": "the metadata"}


def _atom(atom: MmaAtom | str) -> MmaAtom:
    return atom if isinstance(atom, MmaAtom) else MmaAtom(atom)


def _tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, tuple | list) else (items,)


@checked(BuildError)
@frozen(slots=False)
class TiledMma:
    """The plan of C[M, N] += A[M, K] @ B[N, K].T on `mma.sync`, for a `shape` of (M, N, K).

    `warps` gives the number of warps along M and along N, and each computes a block of C with instructions of the kind
    `atom`. `order` may permute each of M, N and K: it is a layout from an element's usual index to its actual one. With
    block scaling, M and N default to the order that suits interleaved scales.
    """

    atom: MmaAtom = field(converter=_atom)
    shape: tuple[int, ...] = field(converter=_tuple)
    warps: tuple[int, ...] = field(default=(1, 1), converter=_tuple)
    order: tuple[Layout | None, ...] = field(default=(None, None, None), converter=_tuple)

    def __attrs_post_init__(self) -> None:
        sizes = (*self.shape, *self.warps)
        if (len(self.shape), len(self.warps), len(self.order)) != (3, 2, 3) or not all(
            is_static(n) and n > 0 for n in sizes
        ):
            raise BuildError(
                "A TiledMma takes a constant shape (M, N, K) and warps along (M, N), all from 1 up, and an order for "
                f"each axis; not {self.shape}, {self.warps} and {self.order}."
            )
        if not all(isinstance(order, Layout | None) for order in self.order):
            raise BuildError(f"The order of an axis is a Layout or None; not {self.order}.")
        least = tuple(size * count for size, count in zip(self.atom.shape, (*self.warps, 1), strict=True))
        if any(size % unit for size, unit in zip(self.shape, least, strict=True)):
            raise BuildError(
                f"With {self.warps} warps of this atom, the shape must be a multiple of {least}, not {self.shape}."
            )
        for order, places in zip(self.order, self._places, strict=True):
            if sorted(places) != list(range(len(places))):
                raise BuildError(f"{order} is no order of {len(places)} elements: it must give each place once.")
        if self.order[2] is not None and self.atom.is_sparse:
            raise BuildError("A sparse product cannot reorder K, since its metadata goes by position.")
        if self.atom.groups and (self._places[2] // self.group != np.arange(self.shape[2]) // self.group).any():
            raise BuildError(f"An order of K must keep each element within its group of {self.group}.")

    @property
    def threads(self) -> int:
        """The number of threads that share the product."""
        return WARP_SIZE * self.warps[0] * self.warps[1]

    @property
    def group(self) -> int:
        """The number of elements along K that share a scale."""
        if not self.atom.groups:
            raise BuildError(f"{self.atom} has no block scaling.")
        return self.atom.shape[2] // self.atom.groups

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """The number of atoms that one warp computes along M, N and K."""
        return tuple(
            size // (unit * n) for size, unit, n in zip(self.shape, self.atom.shape, (*self.warps, 1), strict=True)
        )

    @cached_property
    def _places(self) -> list[Table]:
        places = []
        for axis, (size, order) in enumerate(zip(self.shape, self.order, strict=True)):
            if order is None and self.atom.groups and axis < 2 and size.bit_count() == 1:
                order = band_order(size, size // self.warps[axis], (8, 16)[axis], paired=axis == 0)
            places.append(np.arange(size) if order is None else order(np.arange(size)) + np.zeros(size, int))
        return places

    def _warp(self, axis: int) -> Table:
        """Return each warp's index along an axis."""
        numbers = np.arange(self.warps[0] * self.warps[1])
        return (numbers % self.warps[0], numbers // self.warps[0], 0 * numbers)[axis]

    def _partition(self, name: str, axes: tuple[int, int]) -> Partition:
        """Return an operand's partition. Its values are ordered by atom, and the atoms down the rows first."""
        atom = Partition.of(*self.atom.operand(name))
        counts, found, shape = [self.counts[axis] for axis in axes], [], []
        steps = np.indices(counts[::-1]).reshape(2, -1)[::-1]
        for side, axis in enumerate(axes):
            tiles = self._warp(axis)[:, None, None, None] * counts[side] + steps[side][:, None]
            plain = (tiles * atom.shape[side] + atom.coordinates[:, None, :, side]).reshape(self.threads, -1)
            whole = atom.shape[side] == self.atom.shape[axis]
            found.append(self._places[axis][plain] if whole else plain)
            shape.append(self.shape[axis] * atom.shape[side] // self.atom.shape[axis])
        return Partition.of_coordinates((shape[0], shape[1]), np.stack(found, axis=2), _TITLES[name])

    @cached_property
    def a(self) -> Partition:
        """The partition of operand A, of [M, K]. For a sparse atom it has only the kept half of K."""
        return self._partition("a", (0, 2))

    @cached_property
    def b(self) -> Partition:
        """The partition of operand B, of [N, K]."""
        return self._partition("b", (1, 2))

    @cached_property
    def c(self) -> Partition:
        """The partition of the accumulator, of [M, N]."""
        return self._partition("c", (0, 1))

    @cached_property
    def metadata(self) -> Partition:
        """The partition of a sparse A's metadata, which gives the places of its kept elements."""
        if not self.atom.is_sparse:
            raise BuildError(f"{self.atom} is dense, and has no metadata.")
        return self._partition("metadata", (0, 2))

    def _scales(self, axis: int) -> Partition:
        size = self.atom.shape[axis]
        words, lane = -(-self.shape[2] // self.group // ATOM_COLUMNS), np.arange(WARP_SIZE)
        first = self._warp(axis)[:, None, None] * self.counts[axis] + np.arange(self.counts[axis])
        rows = self._places[axis][first * size + (lane // 4 + lane % 4 * 8 % size)[:, None]]
        rows = rows.reshape(self.threads, 1, -1, 1)
        columns = np.arange(words * ATOM_COLUMNS).reshape(words, 1, ATOM_COLUMNS)
        coordinates = np.stack(np.broadcast_arrays(rows, columns), axis=-1).reshape(self.threads, -1, 2)
        return Partition.of_coordinates(
            (self.shape[axis], words * ATOM_COLUMNS), coordinates, f"the scales of {'AB'[axis]}"
        )

    @cached_property
    def scale_a(self) -> Partition:
        """The partition of A's scales, of [M, groups], with the groups rounded up to a multiple of four."""
        return self._scales(0)

    @cached_property
    def scale_b(self) -> Partition:
        """The partition of B's scales, of [N, groups], with the groups rounded up to a multiple of four."""
        return self._scales(1)

    def get_slice(self, k: Builder, thread: Reg[u32] | None = None) -> "ThreadMma":
        """Return the `ThreadMma` through which a thread takes part. `thread` is its number, by default `k.tid.x`."""
        mma = ThreadMma(Thread(k, self.threads, thread), self)
        k.require(self.atom.spelling)
        return mma


@checked(BuildError)
@frozen
class ThreadMma:
    """A thread's part of a `TiledMma`, from `get_slice`. All threads of a warp must make each call together."""

    _thread: Thread
    tiled: TiledMma

    def load(self, partition: Partition, tile: Tile) -> Fragment:
        """Load a tile from shared or global memory, and return it as a fragment in a partition such as `tiled.a`."""
        return load(self._thread, partition, tile)

    def full(self, partition: Partition, element: Any, value: float) -> Fragment:
        """Return a fragment in that partition with `value` in every element."""
        return Fragment.full(self._thread, partition, element_of(element), value)

    def zeros(self) -> Fragment:
        """Return an accumulator of zeros, which can be assigned to."""
        return self.full(self.tiled.c, self.tiled.atom.elements["c"], 0).var("sum")

    def _checked(self, given: Fragment, partition: Partition, element: Any) -> Fragment:
        theirs = given.partition
        if theirs is not partition and (theirs.name != partition.name or not theirs.find(partition)):
            way_out = "retile it" if theirs.find(partition) else "load it in this product's own partition"
            found = "that of another product" if repr(theirs) == repr(partition) else theirs
            raise BuildError(f"Expected {partition}, but this is {found}; {way_out}.")
        if given.element.ptx is not element.ptx or given.element.bits != element.bits:
            raise BuildError(f"{partition} must be in {element}, not in {given.element}; convert it with to.")
        return given

    def _operand(self, name: str, given: Fragment) -> list[Sequence[Reg[Any]]]:
        """Check an operand, and return its registers grouped by atom."""
        atom, partition = self.tiled.atom, getattr(self.tiled, name)
        fragment = self._checked(given, partition, atom.elements.get(name) or element_of("u4"))
        if atom.in_bytes and name in ("a", "b") and fragment.bits == 4:
            fragment = evolve(fragment, element=element_of("u8"), registers=_in_bytes(fragment.k, fragment.registers))
        registers: Sequence[Reg[Any]] = fragment.retile(partition).registers
        if name == "c" and fragment.element.ptx is f16:
            registers = [word.view(vector(f16, 2)) for word in registers]
        return chunks(registers, len(registers) * atom.operand(name)[0][1].size // len(partition))

    def product(
        self,
        a: Fragment,
        b: Fragment,
        c: Fragment | None = None,
        *,
        scales: tuple[Fragment, Fragment] | None = None,
        first_group: int = 0,
        metadata: Fragment | None = None,
    ) -> Fragment:
        """Return `a @ b.T + c` as a new fragment.

        A block-scaled atom takes the `scales` of A and of B, and a sparse one A's `metadata`. Scales come four groups
        to a word, so where K has fewer, `first_group` says at which of the four this product's begin.
        """
        tiled, atom, k = self.tiled, self.tiled.atom, self._thread.k
        if (scales is None) == bool(atom.groups) or (metadata is None) == atom.is_sparse:
            wanted = ["scales=(of A, of B)"] * bool(atom.groups) + ["metadata="] * atom.is_sparse
            raise BuildError(f"{atom} takes {' and '.join(wanted) or 'no scales and no metadata'}.")
        c = self.full(tiled.c, atom.elements["c"], 0) if c is None else c
        lefts, rights, sums = self._operand("a", a), self._operand("b", b), self._operand("c", c)
        places = self._operand("metadata", metadata) if metadata else []
        words = [
            self._checked(given, partition, atom.elements["scale"]).retile(partition).registers
            for given, partition in zip(scales or (), (tiled.scale_a, tiled.scale_b) if scales else (), strict=True)
        ]
        (down, across, deep), (method, shape, options) = tiled.counts, atom.call
        if words and (first_group % atom.groups or not 0 <= first_group <= -deep * atom.groups % ATOM_COLUMNS):
            raise BuildError(f"{deep * atom.groups} groups from group {first_group} do not lie within these scales.")
        for step, j, turn in itertools.product(range(deep), range(across), range(down)):
            i = down - 1 - turn if j % 2 else turn  # Back and forth, so that each MMA shares an operand with the last.
            more: dict[str, Any] = {"metadata": places[step * down + i][0]} if places else {}
            word, byte = divmod(first_group + step * atom.groups, ATOM_COLUMNS)
            for side, registers, tile, count in zip("ab", words, (i, j), (down, across), strict=False):
                more |= {f"scale_{side}": registers[word * count + tile], f"select_{side}": (byte, 0)}
            operands = lefts[step * down + i], rights[step * across + j], sums[j * down + i]
            sums[j * down + i] = getattr(k, method)(shape, *operands, **options, **more)
        results = (register.view(u32) if c.bits < 32 else register for part in sums for register in part)
        return evolve(c, registers=tuple(results))

    def accumulate(self, c: Fragment, a: Fragment, b: Fragment, **options: Any) -> None:
        """Add `a @ b.T` to the accumulator `c`. The options are those of `product`."""
        self._checked(c, self.tiled.c, self.tiled.atom.elements["c"]).set(self.product(a, b, c, **options))


def _in_bytes(k: Builder, words: Sequence[Reg[u32]]) -> tuple[Reg[u32], ...]:
    """Return packed e2m1 codes spread out to one in each byte, in its bits 2 to 5."""
    halves = [((word << 2) & each_byte(0x3C), (word >> 2) & each_byte(0x3C)) for word in words]
    return tuple(k.prmt(evens, odds, selectors) for evens, odds in halves for selectors in (0x5140, 0x7362))
