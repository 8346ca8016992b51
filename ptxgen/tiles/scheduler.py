"""Which tile of a result a persistent block computes next."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.types import u32
from ptxgen.layout.nested import Index, ceil_div
from ptxgen.signatures import checked
from ptxgen.tiles.partition import Shape, static_shape
from ptxgen.tiles.thread import declared_cluster

BAND = 8


class ScheduledTile(NamedTuple):
    """A block's tile: its batch, and its first row and column."""

    batch: Index
    row: Reg[u32]
    column: Reg[u32]


def banded(k: Builder, number: Reg[u32], down: Index, across: Index, band: int) -> tuple[Reg[u32], Reg[u32]]:
    """The place of a tile among `down` by `across`, when they are numbered down bands of `band` rows of tiles."""
    top = number // (across * band) * band
    height, in_band = k.min(down - top, band), number - top * across
    column = in_band // height
    return top + in_band - column * height, column


@checked(BuildError)
class Scheduler:
    """Deals the tiles of `batches` results of `shape` to a grid of any size along x.

    Tiles are numbered down bands of `band` rows of tiles, so that those in flight together share both operands in L2.
    The blocks of a cluster take neighbouring tiles, `cluster` of them down and across; by default one above another,
    which lets them share B. A cluster at the edge may give a block a tile outside the result, where TMA loads zeros
    and stores nothing.
    """

    def __init__(
        self,
        k: Builder,
        shape: tuple[Index, Index],
        tile: Shape,
        *,
        batches: Index | None = None,
        cluster: Shape | None = None,
        band: int = BAND,
    ) -> None:
        declared = declared_cluster(k)
        self._k, self._tile, self._cluster = k, static_shape(tile), static_shape(cluster or (declared[0], 1))
        if declared != (math.prod(self._cluster), 1, 1) or band < 1:
            raise BuildError(
                f"A scheduler needs a band of 1 or more, and the kernel's cluster along x with a block for each of "
                f"{self._cluster} tiles; not a band of {band} and cluster={declared}."
            )
        sides = zip(shape, self._tile, self._cluster, strict=True)
        self._down, self._across = (ceil_div(size, side * blocks) for size, side, blocks in sides)
        self._band, self._is_batched = ceil_div(band, self._cluster[0]), batches is not None
        self.count: Index = self._down * self._across * (1 if batches is None else batches)
        """The number of tiles, where those of a cluster count as one."""

    def at(self, number: Reg[u32]) -> ScheduledTile:
        """This block's tile for a number below `count`."""
        k, batch = self._k, 0
        if self._is_batched:
            batch = number // (per_batch := self._down * self._across)
            number = number - batch * per_batch
        row, column = banded(k, number, self._down, self._across, self._band)
        if self._cluster != (1, 1):
            rank, (down, across) = k.special("%cluster_ctarank"), self._cluster
            row, column = row * down + rank % down, column * across + rank // down
        return ScheduledTile(batch, row * self._tile[0], column * self._tile[1])

    @contextmanager
    def tiles(self) -> Iterator[ScheduledTile]:
        """A device loop over this block's tiles. Every role that opens it sees the same ones, in the same order."""
        k, blocks = self._k, math.prod(self._cluster)
        with k.for_(k.ctaid.x // blocks, self.count, k.nctaid.x // blocks) as number:
            yield self.at(number)
