"""Which block computes what: whole tiles in an order that suits L2, then equal shares of the remaining ones' depth."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from attrs import frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import chunks
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import u32
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.last_arrival import is_last_to_arrive
from ptxgen.layout.nested import Index, ceil_div
from ptxgen.tiles.fragment import Fragment

BAND = 8
"""Tiles are numbered down bands of this many, so that those in flight together share rows of both operands."""


@frozen
class Work:
    """`trips` of the main loop from `first_trip` on, for the tile with that number, at a row and a column."""

    tile: Reg[u32]
    batch: Reg[u32]
    row: Reg[u32]
    column: Reg[u32]
    first_trip: Index
    trips: Reg[u32]


class Schedule:
    """It is right for a grid of any size. The last `split_tiles` tiles are shared along K, which is stream-K."""

    def __init__(self, k: Builder, plan: Plan, given: Mapping[str, Any]) -> None:
        self._k, self._plan, self._given = k, plan, given
        self._down, self._across = ceil_div(given["m"], plan.options.tile_m), ceil_div(given["n"], plan.options.tile_n)
        self._trips = k.max(ceil_div(given["depth"], plan.trip_k), 1)
        self._whole = self._down * self._across * given["batches"] - given.get("split_tiles", 0)
        if plan.options.split:
            self._shared_trips = given["split_tiles"] * self._trips
            self._share = k.max(ceil_div(self._shared_trips, k.nctaid.x), 1)

    def _work(self, tile: Reg[u32], first_trip: Index, trips: Reg[u32]) -> Work:
        options, per_band = self._plan.options, self._across * BAND
        batch = tile // (per_batch := self._down * self._across)
        band = (in_batch := tile - batch * per_batch) // per_band
        height, in_band = self._k.min(self._down - band * BAND, BAND), in_batch - band * per_band
        column = in_band // height
        row = band * BAND + in_band - column * height
        return Work(tile, batch, row * options.tile_m, column * options.tile_n, first_trip, trips)

    @contextmanager
    def items(self) -> Iterator[Work]:
        k, trips = self._k, self._trips
        if not self._plan.options.split:
            with k.for_(k.ctaid.x, self._whole, k.nctaid.x) as tile:
                yield self._work(tile, 0, trips)
            return
        following, position = k.var(k.ctaid.x, name="tile"), k.var(k.ctaid.x * self._share, name="trip")
        with k.loop():
            is_whole, end = following < self._whole, k.min((k.ctaid.x + 1) * self._share, self._shared_trips)
            k.break_(when=~is_whole & (position >= end))
            shared_tile = position // trips
            first = k.selp(0, position - shared_tile * trips, is_whole)
            count = k.selp(trips, k.min(trips - first, end - position), is_whole)
            work = self._work(k.selp(following, self._whole + shared_tile, is_whole), first, count)
            following += k.selp(k.nctaid.x, 0, is_whole)
            position += k.selp(0, count, is_whole)
            yield work

    def join(self, work: Work, sums: list[Fragment]) -> None:
        """Of the warps that hold parts of the same sums, the last to finish adds them up, and the others move on.

        It adds them in the order of K, so that the result does not depend on which that is.
        """
        k, threads, vectors = self._k, self._plan.threads, chunks([x for each in sums for x in each.variables()], 4)
        if not self._plan.options.split:
            return
        with k.if_(work.trips != self._trips):
            k.comment("Leave this block's part of the tile")
            tile, size = work.tile - self._whole, 4 * len(vectors) * threads
            first, last = tile * self._trips // self._share, ((tile + 1) * self._trips - 1) // self._share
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
