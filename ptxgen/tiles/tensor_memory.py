"""Tiles in tensor memory, where the tensor cores of the sm_100 and sm_110 families keep their accumulators."""

from functools import lru_cache
from typing import Any, Literal

import numpy as np
from attrs import evolve, frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.tensor_memory import TCGEN05
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.formats.elements import Element
from ptxgen.isa.descriptors import LANE_SHIFT, TENSOR_COLUMNS, TENSOR_LANES
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import b8, u32
from ptxgen.layout.nested import Index, ceil_div, is_static
from ptxgen.signatures import checked
from ptxgen.tiles.elements import bits_in_tile, element_of
from ptxgen.tiles.fragment import Fragment, load
from ptxgen.tiles.partition import Partition, Shape, spans, static_shape
from ptxgen.tiles.thread import WARPGROUP, Thread, require_pairs, uniform

Order = Literal["rows", "mma"]
"""How a warpgroup holds a tile of tensor memory: a whole row in each thread, or as the accumulator of `mma.sync`."""

COLUMN_UNIT = 32
"""Tiles start at a multiple of this many columns."""
_ALLOCATIONS = 32, 64, 128, 256, 512
_CELL_BITS = 32
_MOVES: dict[Order, tuple[str, int, int]] = {"rows": ("32x32b", 32, 1), "mma": ("16x256b", 16, 8)}
"""For each order: the shape of `tcgen05.ld`, and the lanes and the columns that it moves with `.x1`."""
_MOST_COLUMNS = 128


def _moves(order: Order, columns: int) -> list[tuple[int, int, int]]:
    """Return the lane, the column and the repeat count of each instruction that a warp moves its share with."""
    _, lanes, unit = _MOVES[order]
    moves, column = [], 0
    while column < columns:
        width = min(_MOST_COLUMNS, 1 << (columns - column).bit_length() - 1)
        moves += [(lane, column, width // unit) for lane in range(0, WARP_SIZE, lanes)]
        column += width
    return moves


def _suits(bits: int, width: int, order: Order) -> bool:
    return width * bits % (_CELL_BITS * _MOVES[order][2]) == 0


@lru_cache(maxsize=64)
def tensor_partition(bits: int, width: int, order: Order) -> Partition:
    """Return the partition of 128 rows by `width` elements, in the order of the registers."""
    per_cell, thread = _CELL_BITS // bits, np.arange(WARPGROUP)
    if not _suits(bits, width, order):
        raise BuildError(f'The order "mma" needs rows that are a multiple of 32 bytes, not of {width * bits // 8}.')
    if order == "rows":
        threads, cells = np.stack([thread, 0 * thread], axis=1), [(0, column) for column in range(width // per_cell)]
    else:
        threads = np.stack([thread // WARP_SIZE * WARP_SIZE + thread % WARP_SIZE // 4, thread % 4 * 2], axis=1)
        cells = [
            (lane + 8 * half, column + 8 * repeat + second)
            for lane, column, count in _moves(order, width // per_cell)
            for repeat, half, second in np.ndindex(count, 2, 2)
        ]
    values = np.array([(row, column * per_cell + field) for row, column in cells for field in range(per_cell)])
    return Partition((TENSOR_LANES, width), threads * (1, per_cell), values, name="a tile from tensor memory")


@checked(BuildError)
@frozen(eq=False, repr=False)
class TensorMemoryTile:
    """A tile of 128 rows in tensor memory, a row to each lane. Elements of under 32 bits are packed along the rows.

    A whole warpgroup reads it with `load`, and writes it with `Fragment.store`. Both wait for their own instructions.
    """

    _MADE_BY = "from TensorMemory.allocate or Accumulators.fill"

    _thread: Thread
    pointer: Ptr[b8]
    element: Element
    shape: Shape

    def __repr__(self) -> str:
        return f"a tile of {self.shape[0]}x{self.shape[1]} in {self.element} in tensor memory"

    @property
    def _per_cell(self) -> int:
        return _CELL_BITS // bits_in_tile(self.element)

    def __getitem__(self, key: Any) -> "TensorMemoryTile":
        (_, left), (rows, width) = spans(self.shape, key)
        if rows != TENSOR_LANES:
            raise BuildError(f"A slice of {self} keeps all its rows, as in tile[:, 0:64].")
        return self.columns(left, width)

    def columns(self, first: Index, count: int) -> "TensorMemoryTile":
        """Return the tile of `count` columns from the column `first`, which may be a u32 register."""
        per_cell, known = self._per_cell, first if is_static(first) else 0
        if known % per_cell or count % per_cell or not 0 <= known < known + count <= self.shape[1]:
            raise BuildError(f"{count} columns from {first} do not lie in {self}, in whole cells of 32 bits.")
        return evolve(self, pointer=self.pointer + first // per_cell, shape=(TENSOR_LANES, count))

    def partition(self, order: Order = "rows") -> Partition:
        """Return the partition in which a warpgroup moves this tile.

        With "rows", thread `t` holds row `t`. With "mma", each warp holds 32 rows as `mma.sync` holds an accumulator.
        """
        return tensor_partition(bits_in_tile(self.element), self.shape[1], order)

    def load(self, order: Order = "rows") -> Fragment:
        """From a whole warpgroup, read the tile into registers, in `partition(order)`."""
        return load(self._thread, self.partition(order), self)

    def _order_of(self, partition: Partition) -> Order:
        for order in _MOVES:
            if _suits(bits_in_tile(self.element), self.shape[1], order) and self.partition(order).find(partition):
                return order
        raise BuildError(f"Tensor memory cannot be moved as {partition}; use the tile's own `partition`.")

    def _places(self, thread: Thread, order: Order) -> list[tuple[Ptr[b8], int]]:
        """Return the address and the repeat count of each of this warp's instructions."""
        quarter = thread.once("quarter", lambda: uniform(thread.k, thread.index & 3 * WARP_SIZE) << LANE_SHIFT)
        start, moves = self.pointer + quarter, _moves(order, self.shape[1] // self._per_cell)
        return [(start + (lane << LANE_SHIFT) + column, count) for lane, column, count in moves]

    def _load(self, thread: Thread, partition: Partition) -> Fragment:
        k: Any = thread.k
        order = self._order_of(partition)
        words = [
            w for place, count in self._places(thread, order) for w in k.tcgen05_ld(_MOVES[order][0], place, count)
        ]
        k.tcgen05_wait_ld()
        own = self.partition(order)
        return Fragment.from_runs(thread, own, self.element, [(range(len(own)), words)]).retile(partition)

    def _store(self, fragment: Fragment) -> None:
        k: Any = fragment.k
        order = self._order_of(fragment.partition)
        (shape, lanes, unit), own = _MOVES[order], self.partition(order)
        words = iter(fragment.retile(own).words(range(len(own))))
        for place, count in self._places(fragment._thread, order):
            k.tcgen05_st(shape, place, [next(words) for _ in range(count * unit * lanes // WARP_SIZE)])
        k.tcgen05_wait_st()


@checked(BuildError)
class TensorMemory:
    """A block's allocation of tensor memory: 128 lanes by `columns` cells of 32 bits, a power of 2 from 32 to 512.

    Every thread of the block must make it, before the roles part, since that synchronises. With `pair`, the two blocks
    of a pair allocate together, as their MMAs need. The kernel must call `free` before it ends.
    """

    def __init__(self, k: Builder, columns: int = TENSOR_COLUMNS, *, pair: bool = False) -> None:
        k.require(TCGEN05)
        if columns not in _ALLOCATIONS:
            raise BuildError(f"An allocation of tensor memory has 32, 64, 128, 256 or 512 columns, not {columns}.")
        self._k, self.columns, self.pair, self._taken = k, columns, pair, 0
        self._group: Literal[1, 2] = 2 if pair else 1
        self._is_first_warp = uniform(k, k.tid.x // WARP_SIZE) == 0
        if pair:  # Both blocks must have started.
            require_pairs(k)
            k.barrier_cluster_arrive(sem="relaxed", aligned=True)
            k.barrier_cluster_wait(aligned=True)
        slot = k.shared(u32, 1, dynamic=True)
        with k.if_(self._is_first_warp):
            k.tcgen05_alloc(slot, columns, cta_group=self._group)
            k.tcgen05_relinquish_alloc_permit(cta_group=self._group)
        self.sync()
        self._address: Reg[u32] = uniform(k, k.ld(slot))
        self._thread = Thread(k, WARPGROUP, k.tid.x % WARPGROUP)

    @property
    def columns_left(self) -> int:
        """The number of columns that no tile has taken yet."""
        return self.columns - self._taken

    def allocate(self, element: Any, shape: Shape) -> TensorMemoryTile:
        """Return a new tile of 128 rows. It takes a column for every 4 bytes of a row, in multiples of 32 columns."""
        (rows, width), element = static_shape(shape), element_of(element)
        if rows != TENSOR_LANES or (bits := bits_in_tile(element)) > _CELL_BITS or width * bits % _CELL_BITS:
            raise BuildError(
                f"A tile in tensor memory has {TENSOR_LANES} rows of whole 32-bit cells, not {shape} in {element}."
            )
        if (needed := ceil_div(width * bits // _CELL_BITS, COLUMN_UNIT) * COLUMN_UNIT) > self.columns_left:
            raise BuildError(
                f"A tile of {rows}x{width} in {element} takes {needed} columns of tensor memory, and only "
                f"{self.columns_left} of the {self.columns} are left; allocate more, or use narrower tiles."
            )
        pointer = self._k.tmem(self._address, column=self._taken)
        self._taken += needed
        return TensorMemoryTile(self._thread, pointer, element, (rows, width))

    def sync(self) -> None:
        """From every thread still in the kernel, wait for the block or the pair, with the fences of `tcgen05`."""
        k = self._k
        k.tcgen05_fence_before_thread_sync()
        if self.pair:
            k.barrier_cluster_arrive(aligned=True)
            k.barrier_cluster_wait(aligned=True)
        else:
            k.bar_sync()
        k.tcgen05_fence_after_thread_sync()

    def free(self) -> None:
        """From every thread still in the kernel, the first warp among them, synchronise and free the columns."""
        self.sync()
        with self._k.if_(self._is_first_warp):
            self._k.tcgen05_dealloc(self._address, self.columns, cta_group=self._group)
