"""Which block computes what: tiles of a dense result with stream-K for the last ones, or tiles of groups of rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from attrs import frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import chunks
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import pred, s32, u32
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.last_arrival import is_last_to_arrive
from ptxgen.layout.nested import Index, ceil_div
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.scheduler import banded


@frozen
class Work:
    """A block's next piece of work: `iterations` of the main loop from `first_iteration` on, for one tile."""

    tile: Reg[u32]
    """The tile's number. The blocks of a cluster have the same one."""
    batch: Reg[u32]
    """Which matrix of B it takes."""
    row: Reg[u32]
    """Its first row of A and of the result, counted through all the batches."""
    column: Reg[u32]
    begin: Reg[u32]
    end: Reg[u32]
    """With `begin`, the rows of its batch or group. Only results in those are stored."""
    first_iteration: Index
    iterations: Reg[u32]
    is_spare: Reg[pred] | None
    """Whether the block only keeps its cluster company, on a copy of the last tile. None without clusters."""


class Schedule(ABC):
    """Deals the tiles to a grid of any number of clusters, down bands of tiles that share both operands in L2."""

    def __init__(self, k: Builder, plan: Plan, given: Mapping[str, Any]) -> None:
        self._k, self._plan, self._given = k, plan, given

    def _count(self) -> None:
        """Work out the sizes anew for each role. Those that roles share cannot stay in uniform registers."""
        k, plan, given, config = self._k, self._plan, self._given, self._plan.config
        self._across = ceil_div(given["n"], config.tile_n * config.cluster_n)
        self._iterations = k.max(ceil_div(given["depth"], plan.iteration_k), 1)

    @abstractmethod
    def items(self) -> AbstractContextManager[Work]:
        """A device loop over this block's work. Every role that opens it sees the same, in the same order."""

    @contextmanager
    def first(self) -> Iterator[Work]:
        """Run the block for the first of `items`, if there is one."""
        with self.items() as work:
            yield work
            self._k.break_()

    def join(self, work: Work, totals: list[Fragment]) -> None:
        """Go on to the next item, unless this thread is to store the tile. `totals` then hold all of K."""
        if work.is_spare is not None:
            self._k.continue_(when=work.is_spare)

    def _down(self, rows: Reg[u32]) -> Reg[u32]:
        return ceil_div(rows, self._plan.config.tile_m * self._plan.config.cluster_m)

    def _place(self, number: Reg[u32], rows: Reg[u32]) -> tuple[Reg[u32], Reg[u32], Reg[pred] | None]:
        """This block's first row and column for a tile's number in a matrix of `rows`, and whether it is spare."""
        k, config = self._k, self._plan.config
        place = list(banded(k, number, self._down(rows), self._across, self._plan.band // config.cluster_m))
        is_spare = None
        if self._plan.cluster > 1:
            axis = int(config.cluster_n > 1)
            count = ceil_div(self._given["n"], config.tile_n) if axis else ceil_div(rows, config.tile_m)
            own = place[axis] * self._plan.cluster + k.special("%cluster_ctarank")
            place[axis], is_spare = k.min(own, count - 1), own >= count
        return place[0] * config.tile_m, place[1] * config.tile_n, is_spare


class DenseSchedule(Schedule):
    """Whole tiles first. The last `split_tiles` are shared along K among all the blocks, which is stream-K."""

    def _count(self) -> None:
        super()._count()
        k, plan, given = self._k, self._plan, self._given
        self._per_batch = self._down(given["m"]) * self._across
        self._whole = self._per_batch * given["batches"] - given.get("split_tiles", 0)
        if plan.config.split:
            self._shared_iterations = given["split_tiles"] * self._iterations
            self._share = k.max(ceil_div(self._shared_iterations, k.nctaid.x), 1)

    def _work(self, tile: Reg[u32], first_iteration: Index, iterations: Reg[u32]) -> Work:
        m, batch = self._given["m"], tile // self._per_batch
        (row, column, is_spare), top = self._place(tile - batch * self._per_batch, m), batch * m
        return Work(tile, batch, top + row, column, top, top + m, first_iteration, iterations, is_spare)

    @contextmanager
    def items(self) -> Iterator[Work]:
        self._count()
        k, iterations, cluster = self._k, self._iterations, self._plan.cluster
        if not self._plan.config.split:
            with k.for_(k.ctaid.x // cluster, self._whole, k.nctaid.x // cluster) as tile:
                yield self._work(tile, 0, iterations)
            return
        following, position = k.var(k.ctaid.x, name="tile"), k.var(k.ctaid.x * self._share, name="iteration")
        with k.loop():
            is_whole, end = following < self._whole, k.min((k.ctaid.x + 1) * self._share, self._shared_iterations)
            k.break_(when=~is_whole & (position >= end))
            shared_tile = position // iterations
            first = k.selp(0, position - shared_tile * iterations, is_whole)
            count = k.selp(iterations, k.min(iterations - first, end - position), is_whole)
            work = self._work(k.selp(following, self._whole + shared_tile, is_whole), first, count)
            following += k.selp(k.nctaid.x, 0, is_whole)
            position += k.selp(0, count, is_whole)
            yield work

    def join(self, work: Work, totals: list[Fragment]) -> None:
        """Of the warps that hold parts of a split tile's totals, the last to finish adds them up.

        It adds them in the order of K, so that the result does not depend on which warp that is.
        """
        super().join(work, totals)
        if not self._plan.config.split:
            return
        k, threads, vectors = self._k, self._plan.threads, chunks([x for each in totals for x in each.variables()], 4)
        with k.if_(work.iterations != self._iterations):
            k.comment("Leave this block's part of the tile")
            tile, size = work.tile - self._whole, 4 * len(vectors) * threads
            first, last = tile * self._iterations // self._share, ((tile + 1) * self._iterations - 1) // self._share
            parts = self._given["partials"].view(vectors[0][0].type) + k.mul_wide(tile, size) + 4 * k.tid.x
            own = parts + k.mul_wide(k.ctaid.x, size)
            for number, vector in enumerate(vectors):
                k.st(own + 4 * number * threads, list(vector))
            counter = self._given["counters"] + (tile * (threads // WARP_SIZE) + k.tid.x // WARP_SIZE)
            k.continue_(when=~is_last_to_arrive(k, counter, last - first + 1))
            for value in (value for vector in vectors for value in vector):
                value.set(0)
            with k.for_(first, last + 1) as block:
                part = parts + k.mul_wide(block, size)
                for number, vector in enumerate(vectors):
                    for value, addend in zip(vector, k.ld(part + 4 * number * threads, vec=4, cache="cg"), strict=True):
                        value.set(value + addend)


class GroupedSchedule(Schedule):
    """Group `i` is the rows from `offsets[i - 1]` up to `offsets[i]`, and takes matrix `i` of B.

    Each role walks the offsets once, as its tile numbers grow. An offset is clamped to lie between the one before it
    and `m`, so no value of it reaches outside an array.
    """

    @contextmanager
    def items(self) -> Iterator[Work]:
        self._count()
        k, given, cluster = self._k, self._given, self._plan.cluster
        groups, top, begin, end = (k.var(u32, 0, name=name) for name in ("groups", "top", "begin", "end"))
        first_tile, end_tile = k.var(u32, 0, name="first_tile"), k.var(u32, 0, name="end_tile")
        following = k.var(k.ctaid.x // cluster, name="tile")
        with k.loop():
            with k.loop():
                k.break_(when=(following < end_tile) | (groups == given["batches"]))
                begin.set(end)
                offset = k.ld(given["offsets"] + groups, nc=True).view(s32)
                end.set(k.min(k.max(offset, begin.view(s32)).view(u32), given["m"]))
                top.set(begin - begin % self._plan.config.tile_m if self._plan.starts_early else begin)
                first_tile.set(end_tile)
                end_tile += k.selp(self._down(end - top) * self._across, 0, end > begin)
                groups += 1
            k.break_(when=following >= end_tile)
            tile = following.get()
            row, column, is_spare = self._place(tile - first_tile, end - top)
            following += k.nctaid.x // cluster
            yield Work(tile, groups - 1, top + row, column, begin.get(), end.get(), 0, self._iterations, is_spare)


def schedule_for(k: Builder, plan: Plan, given: Mapping[str, Any]) -> Schedule:
    return (GroupedSchedule if plan.operation.grouped else DenseSchedule)(k, plan, given)
