"""The producer warpgroup of Hopper's prefill kernel. Some of its warps copy the keys, and others the rest."""

from collections.abc import Iterator
from contextlib import contextmanager

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import pred, u32
from ptxgen.kernels.attention.cache import CacheReader
from ptxgen.kernels.attention.hopper_plan import Rings, Walk
from ptxgen.kernels.attention.schedule import Schedule
from ptxgen.tiles import MappedTensor, Ring, Roles, SharedTile
from ptxgen.tiles.thread import WARPGROUP, uniform

GATHERERS = WARPGROUP // 2
"""The threads that gather a paged cache's keys; as many again gather its values and the queries."""
TMA_THREADS = 2 * WARP_SIZE


def produce_by_tma(k: Builder, roles: Roles, schedule: Schedule, rings: Rings, maps: list[MappedTensor]) -> None:
    """Copy a contiguous cache. One warp draws the tiles and copies their keys, and one their queries and values."""

    def copy(walk: Walk, ring: Ring, tensor: MappedTensor) -> None:
        with walk.starts() as start, ring.fill() as (stage,):
            stage.load(tensor, (walk.rows.sequence.number, walk.rows.kv_head, start, 0))

    def finish(ring: Ring) -> None:
        if schedule.blocks > 1:
            with k.if_(k.laneid == 0):
                ring.finish()

    with roles.producers():
        with roles.producer_warp(0):
            with schedule.tiles(draws=k.var(pred, True)) as walk, k.if_(k.laneid == 0):
                copy(walk, rings.keys, maps[1])
            finish(rings.keys)
            finish(schedule.ring)
            k.ret()
        with roles.producer_warp(1):
            with schedule.tiles() as walk, k.if_(k.laneid == 0):
                with rings.queries.fill() as (stage,):
                    stage.load(maps[0], (walk.rows.sequence.number, walk.top, walk.rows.first_head, 0))
                copy(walk, rings.values, maps[2])
            finish(rings.values)


@contextmanager
def _gathered(k: Builder, ring: Ring) -> Iterator[SharedTile]:
    """Give an empty stage, which becomes full when the `cp.async` copies of the block have landed.

    The producers do not wait for them, so it is the consumers that run the proxy fence ahead of `wgmma`.
    """
    cursor = ring.producer
    cursor.wait()
    yield cursor.tiles[0]
    k.cp_async_mbarrier_arrive(cursor.full)
    k.bar_warp_sync()
    with k.if_(k.laneid == 0):
        k.mbarrier_arrive(cursor.full)
    cursor.advance()


def produce_pages(k: Builder, roles: Roles, schedule: Schedule, rings: Rings) -> None:
    """Gather a paged cache by `cp.async`. Two warps take the keys, and two the queries and the values."""

    def gather(walk: Walk, plane: int, ring: Ring, thread: Reg[u32]) -> None:
        rows, layouts = walk.rows, [tile.layout for tile in ring.producer.tiles]
        source = rows.sequence.number, rows.kv_head
        reader = CacheReader(k, rows.options, rows.given, layouts, (GATHERERS, thread), source, walk.end.view(u32))
        with walk.starts() as start:
            reader.look_up(start.view(u32))
            with _gathered(k, ring) as stage:
                reader.fetch(start.view(u32), {plane: stage})

    with roles.producers() as thread:
        first_thread = uniform(k, thread)
        with k.if_(first_thread < GATHERERS):
            with schedule.tiles(draws=first_thread == 0) as walk:
                gather(walk, 0, rings.keys, thread)
            rings.keys.finish()  # A thread must outlive its copies.
        with k.else_():
            with schedule.tiles() as walk:
                with _gathered(k, rings.queries) as stage:
                    walk.rows.fetch(walk.top, stage, GATHERERS, thread - GATHERERS)
                gather(walk, 1, rings.values, thread - GATHERERS)
            rings.values.finish()
