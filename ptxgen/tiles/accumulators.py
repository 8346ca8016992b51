"""Accumulators in tensor memory, which the thread that issues MMAs and an epilogue warpgroup take turns with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.descriptors import TENSOR_LANES
from ptxgen.isa.types import f32, u32
from ptxgen.layout.nested import ceil_div
from ptxgen.signatures import checked
from ptxgen.tiles.elements import element_of
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.partition import Partition, Shape, static_shape
from ptxgen.tiles.ring import Ring, commit
from ptxgen.tiles.tensor_memory import COLUMN_UNIT, Order, TensorMemory, TensorMemoryTile
from ptxgen.tiles.thread import WARPGROUP


@checked(BuildError)
class Accumulators:
    """Two accumulators of `shape`, so that the tensor core fills one while a warpgroup drains the other.

    Where two do not fit in the columns that `memory` has left, they overlap by as many as are missing. `drain` reads
    the shared columns first and then lets the next product start. Allocate every other tile before making this.

    Every thread of the block must make it, before the roles part. `drain` reads `width` columns at a time, in `order`.
    """

    def __init__(
        self, memory: TensorMemory, element: Any, shape: Shape, *, width: int = 64, order: Order = "rows"
    ) -> None:
        k, (rows, columns) = memory._k, static_shape(shape)
        if element_of(element).bits != 32 or rows != TENSOR_LANES or width < 1 or columns % width:
            raise BuildError(
                f"Accumulators have {TENSOR_LANES} rows of 32-bit elements, and a multiple of width={width} columns; "
                f"not {shape} in {element_of(element)}."
            )
        each = ceil_div(columns, COLUMN_UNIT) * COLUMN_UNIT
        self._distance = max(0, min(each, memory.columns_left - each))
        self._both = memory.allocate(element, (rows, self._distance + columns))
        self._k, self._columns, self._width, self._order = k, columns, width, order
        self._overlaps = self._distance < columns
        self._held = columns - max(0, self._distance // width * width) if self._overlaps else columns
        """The number of columns that are read before the next product may start."""
        self._ring = Ring(k, [], 1 if self._overlaps else 2, WARPGROUP, pair=memory.pair)
        self._filling, self._draining = (k.var(u32, 0, name="accumulator") for _ in range(2))

    @property
    def partition(self) -> Partition:
        """The partition of the fragments that `drain` gives."""
        return self._both.columns(0, self._width).partition(self._order)

    def zeros(self, columns: int) -> Fragment:
        """Return f32 variables for a tile of that many columns, to add accumulators to in the epilogue's registers."""
        tile = self._both.columns(0, columns)
        return Fragment.full(tile._thread, tile.partition(self._order), element_of(f32), 0).var("total")

    @contextmanager
    def fill(self) -> Iterator[TensorMemoryTile]:
        """From the issuing thread, wait for a free accumulator and give it to the block.

        It is handed to `drain` once the MMAs that the block has started are done.
        """
        cursor = self._ring.producer
        cursor.wait()
        self._k.tcgen05_fence_after_thread_sync()
        yield self._both.columns(self._filling.get(), self._columns)
        commit(self._k, cursor.full, pair=self._ring._pair)
        cursor.advance()
        self._filling.set(self._filling ^ self._distance)

    @contextmanager
    def take(self) -> Iterator[TensorMemoryTile]:
        """From the epilogue warpgroup, wait for a whole accumulator, give it to the block, and then release it."""
        with self._turn() as tile:
            yield tile
            self._release(None)

    @contextmanager
    def drain(self) -> Iterator[tuple[Reg[u32], Fragment]]:
        """From the epilogue warpgroup, wait for an accumulator and loop over its parts, in no fixed order.

        The block gets a part's first column and its values. The accumulator is released as early as possible.
        """
        with self.drain_each(1) as (column, (part,)):
            yield column, part

    @contextmanager
    def drain_each(self, count: int) -> Iterator[tuple[Reg[u32], list[Fragment]]]:
        """As `drain`, for `count` products side by side in one accumulator. The block gets the same part of each."""
        k, width = self._k, self._width
        if count < 1 or self._columns % (count * width):
            raise BuildError(f"{self._columns} columns do not divide into {count} products in parts of {width}.")
        columns = self._columns // count
        held = min(columns, self._held)
        with self._turn() as tile:
            # The first accumulator shares its last columns, and the second its first.
            first = k.selp(k.mov(u32, columns - held), 0, self._draining == 0)
            with k.for_(0, columns, width) as read:
                column = (read + first) % columns if held < columns else read
                parts = [tile.columns(column + n * columns, width).load(self._order) for n in range(count)]
                self._release(read == held - width)
                yield column, parts

    @contextmanager
    def _turn(self) -> Iterator[TensorMemoryTile]:
        cursor = self._ring.consumer
        cursor.wait()
        self._k.tcgen05_fence_after_thread_sync()
        yield self._both.columns(self._draining.get(), self._columns)
        cursor.advance()
        self._draining.set(self._draining ^ self._distance)

    def _release(self, when: Reg[Any] | None) -> None:
        self._k.tcgen05_fence_before_thread_sync()
        self._ring.consumer.release(when=when)
