"""Copying tiles between global memory, shared memory and registers."""

import math
from typing import Any

from attrs import frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.types import pred, u32
from ptxgen.layout.algebra import composition, raked_product, right_inverse
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import equals, is_static
from ptxgen.signatures import checked
from ptxgen.tiles.elements import bits_in_tile, element_of
from ptxgen.tiles.fragment import Fragment, Tile, load, require_tile
from ptxgen.tiles.mapped import MappedTensor
from ptxgen.tiles.partition import Partition, Shape, runs, static_shape
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.tensor import GlobalTensor
from ptxgen.tiles.thread import Thread
from ptxgen.tiles.words import VECTOR_BYTES, load_words, store_words

_CP_ASYNC = "cp.async.commit_group"


@checked(BuildError)
@frozen
class TiledCopy:
    """The plan by which `threads` threads share the copying of a tile. Any beyond the partition's stay idle."""

    partition: Partition
    threads: int

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.partition, Partition) or not is_static(self.threads):
            raise BuildError("Make a copy with TiledCopy.row_major(element, shape, threads), or with TiledCopy.of.")

    @classmethod
    def of(cls, threads: Layout, values: Layout, shape: Shape | None = None) -> "TiledCopy":
        """Return the copy in which a grid of threads each move a small block of values, as in CuTe.

        `threads` maps a place in the grid to a thread's number, and `values` a place in the block to a value's. The
        pattern is repeated to cover `shape`.
        """
        cells = raked_product(threads, values)
        if cells.rank != 2 or (inverse := right_inverse(cells)).size != cells.size:
            raise BuildError(f"{threads} and {values} must each have two modes, and give every number once.")
        layout = composition(inverse, Layout((threads.size, values.size)))
        partition = Partition.of(layout, (cells[0].size, cells[1].size), "a copy's tile")
        return cls(partition.repeated(shape or partition.shape), threads.size)

    @classmethod
    def row_major(
        cls, element: Any, shape: Shape, threads: int, vector: int | None = None, across: int = 0
    ) -> "TiledCopy":
        """Return the copy in which neighbouring threads move neighbouring runs of a row, which coalesces.

        A run is `vector` elements, by default 16 bytes. As many threads as possible share a row, or at most `across`.
        """
        (rows, columns), bits = static_shape(shape), bits_in_tile(element_of(element))
        if threads < 1:
            raise BuildError(f"A copy is shared by 1 or more threads, not by {threads}.")
        vector = math.gcd(columns, vector or 8 * VECTOR_BYTES // bits)
        across = math.gcd(columns // vector, threads, across)
        grid = Layout((math.gcd(rows, threads // across), across), (across, 1))
        return cls(cls.of(grid, Layout((1, vector)), shape).partition, threads)

    def get_slice(self, k: Builder, thread: Reg[u32] | None = None) -> "ThreadCopy":
        """Return the `ThreadCopy` through which a thread takes part. `thread` is its number, by default `k.tid.x`."""
        return ThreadCopy(Thread(k, self.threads, thread), self.partition)


@checked(BuildError)
@frozen
class ThreadCopy:
    """A thread's part of a `TiledCopy`, from `get_slice`."""

    _thread: Thread
    partition: Partition

    def load(self, tile: Tile) -> Fragment:
        """Load a tile from shared or global memory, and return it as a fragment in the copy's partition."""
        return load(self._thread, self.partition, tile)

    def full(self, element: Any, value: float) -> Fragment:
        """Return a fragment in the copy's partition with `value` in every element."""
        return Fragment.full(self._thread, self.partition, element_of(element), value)

    def copy(self, source: Tile | Fragment, destination: Tile, *, barrier: Ptr[Any] | None = None) -> None:
        """Copy a tile or a fragment into a tile, converting it if the element types differ.

        From global to shared memory in one type this uses `cp.async`, so commit, wait and synchronise before reading.
        With an mbarrier as `barrier` it uses TMA, through the source's tensor map, and only one thread may run it.
        """
        require_tile(destination, self.partition)
        if barrier is not None:
            tensor_copy(self._thread.k, require_tile(source, self.partition), destination, barrier)
        elif isinstance(source, Fragment):
            source.store(destination)
        elif (
            isinstance(source, GlobalTensor)
            and isinstance(destination, SharedTile)
            and source.element == destination.element
        ):
            self._fetch(require_tile(source, self.partition), destination)
        else:
            self.load(source).store(destination)

    def _fetch(self, source: GlobalTensor, destination: SharedTile) -> None:
        thread, partition, bits = self._thread, self.partition, source.bits
        k: Any = thread.k
        found = [
            [run[i] for i in part]
            for run in source._runs(partition)
            for part in runs(destination._offsets(partition)[:, run], bits, 8 * destination.alignment)
        ]
        ordered = all((part == sorted(part, key=lambda v: partition.values[v].sum())) for part in found)
        found = found if ordered else [[value] for run in found for value in run]
        active: Reg[pred] | None = None
        if (busy := len(partition.threads)) < thread.count:
            active = thread.index < busy
        places = zip(
            found, source._places(thread, partition, found), destination._places(thread, partition, found), strict=True
        )
        missing: dict[int, tuple[Reg[pred], Reg[pred]]] = {}
        for run, (origin, exists), place in places:
            if (size := len(run) * bits // 8) < 4 or not k.has(_CP_ASYNC):
                store_words(k, place, load_words(k, origin, size, exists, nc=False), size, active)
                continue
            if exists is not None and id(exists) not in missing:
                missing[id(exists)] = exists, ~exists
            options = {} if exists is None else {"ignore_src": missing[id(exists)][1]}
            k.cp_async(place, origin, size, cache="cg" if size == VECTOR_BYTES else "ca", when=active, **options)


def tensor_copy(k: Builder, source: Any, destination: Any, barrier: Ptr[Any]) -> None:
    """Fill a shared tile by TMA, from a tile of a global tensor that has a tensor map."""
    if not isinstance(source, GlobalTensor) or source.tensor_map is None or not equals(source._axes[-1].stride, 1):
        raise BuildError("TMA copies from the rows of a tensor that was made with GlobalTensor.of(..., tensor_map=).")
    whole = isinstance(destination, SharedTile) and destination.shape == destination.layout.shape
    if not whole or destination.layout.tma_swizzle is None or destination.element != source.element:
        raise BuildError(
            f"TMA cannot fill {destination} from {source}; it fills a whole SharedLayout.panels of the same element."
        )
    corner = [axis.start for axis in source._axes]
    MappedTensor(k, source.tensor_map, destination.layout, typed=False, fill="any").load(destination, corner, barrier)
