"""Storing fragments to global memory through shared memory and TMA, in the background."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import TensorMap
from ptxgen.errors import BuildError
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.layout.layout import Layout, fit
from ptxgen.layout.nested import Index
from ptxgen.signatures import checked
from ptxgen.tiles.elements import bits_in_tile, element_of
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.mapped import MappedTensor, Reduction
from ptxgen.tiles.partition import Partition, Table
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SWIZZLE_ROWS, SWIZZLE_SPANS, SharedLayout
from ptxgen.tiles.thread import uniform

_TALLEST = 64
"""The most rows in a piece, so that a buffer stays small."""


class Pieces(NamedTuple):
    """How the warps' shares of a partition divide into equal rectangles that TMA can store."""

    layout: SharedLayout
    """One piece in shared memory."""
    origins: list[tuple[int, int]]
    """The first row and column of each of the first warp's pieces."""
    warp_offsets: list[Layout]
    """From a warp's number to how far its pieces are from the first warp's, down and across."""
    warps: int

    @property
    def buffer_bytes(self) -> int:
        """The shared memory for one piece of every warp."""
        return self.warps * self.layout.nbytes


def _run(lines: Table, choices: Sequence[int]) -> int:
    """The first of `choices` such that these rows or columns come in aligned runs of that many; else 0."""
    present = np.unique(lines)
    return next((size for size in choices if len(np.unique(present // size)) * size == len(present)), 0)


def pieces_of(element: Any, partition: Partition) -> Pieces:
    bits, threads = bits_in_tile(element_of(element)), partition.threads
    held = partition.coordinates[:WARP_SIZE].reshape(-1, 2)
    height = _run(held[:, 0], range(_TALLEST, 0, -SWIZZLE_ROWS))
    width = _run(held[:, 1], [8 * span // bits for span in SWIZZLE_SPANS])
    offsets = [fit(threads[::WARP_SIZE, axis].tolist()) for axis in (0, 1)]
    if height and width and len(threads) % WARP_SIZE == 0 and offsets[0] and offsets[1]:
        by_warp = threads.reshape(-1, WARP_SIZE, 2)
        places = partition.coordinates[:WARP_SIZE] // (height, width)
        origins = list(dict.fromkeys((row * height, column * width) for row, column in places[0].tolist()))
        is_regular = (places == places[0]).all() and (by_warp - by_warp[:, :1] == by_warp[0]).all()
        if is_regular and len(np.unique(held, axis=0)) == len(origins) * height * width:
            return Pieces(
                SharedLayout.panels(element, (height, width)), origins, [offsets[0], offsets[1]], len(by_warp)
            )
    raise BuildError(
        f"For TMA to store {partition}, each warp must hold whole rectangles of {SWIZZLE_ROWS} rows by 32 bytes; "
        "store it to a GlobalTensor instead."
    )


@checked(BuildError)
class TmaStore:
    """Stores fragments of one `partition` to a tensor of `element`, while the threads go on to other work.

    Each warp writes its share into swizzled shared memory piece by piece, with `stmatrix` where the element has 16
    bits, and hands each piece to TMA. No warp waits for another. A warp has room for `buffers` pieces of up to 128
    bytes in a row; by default for its whole share, so that it never waits for TMA within a fragment.

    `rank` and `row_axis` are as for `MappedTensor`. The threads must call `finish` before they leave the kernel.
    """

    def __init__(
        self,
        k: Builder,
        tensor_map: TensorMap,
        element: Any,
        partition: Partition,
        *,
        rank: int = 2,
        row_axis: int = -2,
        buffers: int | None = None,
    ) -> None:
        if rank < 2 or (buffers is not None and buffers < 1):
            raise BuildError(f"A TmaStore has a rank of 2 to 5 and 1 or more buffers, not {rank} and {buffers}.")
        self._k, self._partition, self._row_axis = k, partition, row_axis
        self._pieces = pieces = pieces_of(element, partition)
        self._tensor = MappedTensor(k, tensor_map, pieces.layout, rank=rank, row_axis=row_axis)
        height, width = pieces.layout.shape
        stacked = SharedLayout.panels(element, (pieces.warps * height, width))
        count = min(buffers or math.inf, len(pieces.origins))
        self._buffers = [SharedTile.allocate(k, stacked) for _ in range(int(count))]

    def prefetch(self) -> None:
        """Fetch the tensor map into its cache, ahead of the first store. One thread is enough."""
        self._tensor.prefetch()

    def store(self, fragment: Fragment, at: Sequence[Index]) -> None:
        """From whole warps, convert a fragment and start storing it from the element `at`, up to the tensor's edges."""
        self._send(fragment, at, self._tensor.store)

    def reduce(self, op: Reduction, fragment: Fragment, at: Sequence[Index]) -> None:
        """As `store`, but combine each element atomically with the one in the tensor."""
        self._send(fragment, at, lambda tile, corner: self._tensor.reduce(op, tile, corner))

    def finish(self) -> None:
        """Wait until TMA has read the buffers, which go away with the block."""
        self._wait(0)

    def _wait(self, pending: int) -> None:
        self._k.cp_async_bulk_wait_group(pending, read=True)
        self._k.bar_warp_sync()

    def _piece(self, fragment: Fragment, origin: tuple[int, int]) -> Fragment:
        """The piece at `origin` of every warp, as one tile in which the warps' pieces are stacked."""
        (height, width), partition = self._pieces.layout.shape, self._partition
        values = partition.values - origin
        inside = np.flatnonzero(((values >= 0) & (values < (height, width))).all(axis=1))
        warp, lane = np.divmod(np.arange(len(partition.threads)), WARP_SIZE)
        threads = partition.threads[lane] + warp[:, None] * np.array([height, 0])
        return fragment._with(Partition(self._buffers[0].shape, threads, values[inside]), inside.tolist())

    def _send(self, fragment: Fragment, at: Sequence[Index], send: Callable[[SharedTile, list[Index]], None]) -> None:
        k, pieces, count = self._k, self._pieces, len(self._buffers)
        if len(at) != self._tensor._rank:
            raise BuildError(f"Give the fragment's first element as {self._tensor._rank} numbers, not as {at}.")
        fragment, thread = fragment.retile(self._partition), fragment._thread
        warp = thread.once("warp", lambda: uniform(k, thread.index // WARP_SIZE))
        down, across = (
            _as_type_of(offset(warp), at[axis])
            for offset, axis in zip(pieces.warp_offsets, (self._row_axis, -1), strict=True)
        )
        numbered = list(enumerate(pieces.origins))
        # With room for all the pieces they go together, after one wait. Otherwise each waits for its buffer's last use.
        for batch in [numbered] if count == len(numbered) else [[each] for each in numbered]:
            first = batch[0][0]
            since_last_use = count if first >= count else (len(numbered) - first - 1) % count + first + 1
            self._wait(since_last_use - len(batch))
            for number, origin in batch:
                self._piece(fragment, origin).store(self._buffers[number % count])
            k.fence_proxy("async", space="shared::cta")
            k.bar_warp_sync()
            with k.if_(k.elect()[1]):
                for number, (row, column) in batch:
                    buffer, corner = self._buffers[number % count], list(at)
                    corner[self._row_axis] += down + row
                    corner[-1] += across + column
                    own = buffer.pointer + warp * pieces.layout.nbytes
                    send(evolve(buffer, pointer=own, layout=pieces.layout, shape=pieces.layout.shape), corner)


def _as_type_of(offset: Index, coordinate: Index) -> Index:
    """A coordinate may be signed, so that a tile can start ahead of the tensor."""
    return offset.view(coordinate.type) if hasattr(offset, "view") and hasattr(coordinate, "view") else offset
