"""Tiles in shared memory, and moving fragments in and out of them with the widest instruction that fits."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from attrs import evolve, frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.formats.elements import Element
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import u8
from ptxgen.layout.layout import Layout, fit
from ptxgen.layout.nested import Index, is_static
from ptxgen.layout.swizzle import SwizzledLayout
from ptxgen.signatures import checked
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.partition import Partition, Shape, Table, runs, spans, static_shape
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.thread import Thread
from ptxgen.tiles.words import VECTOR_BYTES, load_words, store_words

_STMATRIX = "stmatrix.sync.aligned.m8n8.x4.shared.b16"


@checked(BuildError)
@frozen(eq=False, repr=False)
class SharedTile:
    """A tile in shared memory: the `shape` elements from `origin` on of a `layout` at `pointer`.

    `pointer` is known to be a multiple of `alignment` bytes. Slices, as in `tile[:16, 32:]`, are tiles too.
    """

    _MADE_BY = "from SharedTile.allocate or a pipeline"

    pointer: Ptr[u8]
    layout: SharedLayout
    shape: Shape
    origin: Shape = (0, 0)
    alignment: int = VECTOR_BYTES

    @classmethod
    def allocate(cls, k: Builder, layout: SharedLayout) -> "SharedTile":
        """Return a new tile of that layout, in dynamic shared memory."""
        return cls(k.shared(u8, layout.nbytes, align=layout.alignment, dynamic=True), layout, layout.shape)

    def __repr__(self) -> str:
        return f"a shared tile of {self.shape[0]}x{self.shape[1]} in {self.element}"

    @property
    def element(self) -> Element:
        """The type of the tile's elements."""
        return self.layout.element

    @property
    def T(self) -> "SharedTile":
        """The transposed tile, in the same memory."""
        whole, flipped = self.layout.layout, Layout.of(*self.layout.plain.modes[::-1])
        layout = evolve(
            self.layout, layout=evolve(whole, layout=flipped) if isinstance(whole, SwizzledLayout) else flipped
        )
        return evolve(self, layout=layout, shape=self.shape[::-1], origin=self.origin[::-1])

    def view(self, layout: SharedLayout) -> "SharedTile":
        """Return a whole tile's memory in another layout, which must be no larger."""
        if self.shape != self.layout.shape or layout.nbytes > self.layout.nbytes:
            raise BuildError(f"Only a whole tile can be viewed anew, within its {self.layout.nbytes} bytes.")
        return evolve(self, layout=layout, shape=layout.shape)

    def __getitem__(self, key: Any) -> "SharedTile":
        (top, left), shape = spans(self.shape, key)
        return evolve(self, shape=shape, origin=(self.origin[0] + top, self.origin[1] + left))

    def local_tile(self, shape: Shape, index: tuple[Index | None, Index | None]) -> "SharedTile":
        """Divide the tile into tiles of `shape`, and return the one at `index`.

        An index may be a u32 register, and None leaves its axis whole.
        """
        (rows, columns), tile = static_shape(shape), self
        if self.shape[0] % rows or self.shape[1] % columns:
            raise BuildError(f"{self} does not divide into tiles of {shape}.")
        for size, at in zip((rows, columns), index, strict=True):
            if at is not None:
                if is_static(at) and not 0 <= at < tile.shape[0] // size:
                    raise BuildError(f"{self} has no tile of {shape} at {index}; an index counts tiles, from 0.")
                tile = tile[at * size : (at + 1) * size] if is_static(at) else tile._rows_at(size, at)
            tile = tile.T
        return tile

    def _rows_at(self, size: int, at: Reg[Any]) -> "SharedTile":
        rows = self.layout.plain[0](self.origin[0] + np.arange(self.shape[0])) + np.zeros(self.shape[0], int)
        moves = (rows.reshape(-1, size) - rows[:size]) * self.layout.bits
        steps = fit((moves[:, 0] // 8).tolist())
        if not steps or (moves != moves[:, :1]).any() or (moves % (8 * self.layout.byte_swizzle.period)).any():
            raise BuildError(
                f"In {self.layout}, tiles {size} apart are not laid out alike, so a register cannot choose one; "
                "use a constant index or larger tiles."
            )
        alignment = math.gcd(self.alignment, *(moves[:, 0] // 8).tolist())
        return evolve(self[:size], pointer=self.pointer + steps(at), alignment=alignment)

    def _locator(self, thread: Thread) -> Callable[[Table], Ptr[u8] | None]:
        """Return a function from each thread's coordinates to its pointer, which gives None if no layout fits them."""
        anchors: dict[int, Ptr[u8]] = {}

        def locate(coordinates: Table) -> Ptr[u8] | None:
            plain = self.layout.bit_offsets(coordinates + self.origin, swizzled=False) // 8
            if (found := thread.offset(plain, self.layout.byte_swizzle)) is None:
                return None
            if id(found[0]) not in anchors:
                anchors[id(found[0])] = self.pointer + found[0]
            return anchors[id(found[0])] + found[1]

        return locate

    def _offsets(self, partition: Partition) -> Table:
        return self.layout.bit_offsets(partition.coordinates + self.origin)

    def _runs(self, partition: Partition) -> list[list[int]]:
        return runs(self._offsets(partition), self.layout.bits, 8 * self.alignment)

    def _places(self, thread: Thread, partition: Partition, found: list[list[int]]) -> Iterator[Ptr[u8]]:
        locate = self._locator(thread)
        for run in found:
            if (place := locate(partition.coordinates[:, run[0]])) is None:
                raise BuildError(f"In {self.layout}, no layout gives the threads' places for {partition}.")
            yield place

    def _matrices(self, thread: Thread, partition: Partition) -> tuple[list[tuple[Ptr[u8], int]], bool] | None:
        """Return the pointer and count of each `ldmatrix` or `stmatrix`, and whether they transpose; None if unfit."""
        bits, count = self.layout.bits, len(partition.threads)
        if bits > 32 or count % WARP_SIZE or len(partition) * bits % 32 or self.alignment < VECTOR_BYTES:
            return None
        # [warp, group, member, word, field]
        offsets = self._offsets(partition).reshape(-1, 8, 4, len(partition) * bits // 32, 32 // bits)
        coordinates = partition.coordinates.reshape(*offsets.shape, 2)
        group, member, field = np.arange(8).reshape(8, 1, 1, 1), np.arange(4).reshape(4, 1, 1), np.arange(32 // bits)
        if not (transposed := bool((offsets != offsets[:, :, :1, :, :1] + 32 * member + bits * field).any())):
            rows = coordinates[:, :, 0, :, 0]
        elif bits == 16 and (offsets == offsets[:, :1] + 16 * group).all():
            rows = coordinates[:, 0].swapaxes(2, 3).reshape(len(offsets), 8, -1, 2)
        else:
            return None
        if (self.layout.bit_offsets(rows + self.origin) % (8 * VECTOR_BYTES)).any():
            return None
        locate, moves, done = self._locator(thread), [], 0
        while done < rows.shape[2]:
            for words in (n for n in (4, 2, 1) if done + n <= rows.shape[2]):
                lanes = np.tile(rows[:, :, done : done + words].swapaxes(1, 2), (1, 4 // words, 1, 1))
                if place := locate(lanes.reshape(-1, 2)):
                    break
            else:
                return None
            moves.append((place, words))
            done += words
        return moves, transposed

    def _load(self, thread: Thread, partition: Partition) -> Fragment:
        k: Any = thread.k
        if found := self._matrices(thread, partition):
            words = [word for place, count in found[0] for word in k.ldmatrix(place, count, trans=found[1])]
            return Fragment.from_runs(thread, partition, self.element, [(range(len(partition)), words)])
        places = zip(each := self._runs(partition), self._places(thread, partition, each), strict=True)
        loaded = [(run, load_words(k, place, len(run) * self.layout.bits // 8)) for run, place in places]
        return Fragment.from_runs(thread, partition, self.element, loaded)

    def _store(self, fragment: Fragment) -> None:
        k: Any = fragment.k
        thread, partition = fragment._thread, fragment.partition
        if k.has(_STMATRIX) and (found := self._matrices(thread, partition)):
            words = iter(fragment.words(range(len(partition))))
            for place, count in found[0]:
                k.stmatrix(place, [next(words) for _ in range(count)], trans=found[1])
            return
        for run, place in zip(each := self._runs(partition), self._places(thread, partition, each), strict=True):
            store_words(k, place, fragment.words(run), len(run) * fragment.bits // 8)
