"""Attention for many queries on Hopper: producers fill rings, and consumer warpgroups take turns on `wgmma`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attrs import evolve

from ptxgen.builder.bounds import Bounds
from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.ir.program import TENSOR_MAP, Argument
from ptxgen.isa.types import pred, s32, u8, u32
from ptxgen.kernels import dependent
from ptxgen.kernels.attention import arguments
from ptxgen.kernels.attention.arguments import AttentionKernel, Given
from ptxgen.kernels.attention.hopper_plan import Plan, Rings, Walk
from ptxgen.kernels.attention.hopper_producers import GATHERERS, TMA_THREADS, produce_by_tma, produce_pages
from ptxgen.kernels.attention.masks import Span, Visible, crosses, holds_not_finite, set_aside_not_finite
from ptxgen.kernels.attention.options import Options
from ptxgen.kernels.attention.schedule import Schedule
from ptxgen.kernels.attention.softmax import Softmax
from ptxgen.tiles import ConsumerCursor, Fragment, MappedTensor, Ring, Roles, SharedLayout, SharedTile, WarpgroupMma
from ptxgen.tiles.thread import WARPGROUP

WGMMA = "wgmma.fence.sync.aligned"

_ALL_BARRIER, _TURN_BARRIERS, _SCAN_BARRIERS = 1, 2, 5
"""Named barriers. Of the last two kinds each consumer warpgroup has one."""


class _Turns:
    """The consumer warpgroups issue their products in turn, so one is at its softmax while another's products run."""

    def __init__(self, k: Builder, warpgroup: Reg[u32], count: int) -> None:
        self._k, self._warpgroup = k, warpgroup
        self._own, self._next = (
            warpgroup + _TURN_BARRIERS,
            k.selp(0, warpgroup + 1, warpgroup == count - 1) + _TURN_BARRIERS,
        )
        with k.if_(warpgroup == count - 1):
            k.bar_arrive(self._next, 2 * WARPGROUP)

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._k.bar_sync(self._own, threads=2 * WARPGROUP)
        yield
        self._k.bar_arrive(self._next, 2 * WARPGROUP)

    def finish(self) -> None:
        """Take up the turn that the last warpgroup passed at its end."""
        with self._k.if_(self._warpgroup == 0):
            self._k.bar_sync(self._own, threads=2 * WARPGROUP)


class _Edges:
    """The rare work of one tile: masking, rescaling the output, and setting aside values that are not finite."""

    def __init__(self, k: Builder, walk: Walk, warpgroup: Reg[u32], softmax: Softmax, output: Fragment) -> None:
        self._k, self._walk, self._warpgroup, self._output = k, walk, warpgroup, output
        self._factors, self._is_due = softmax.offsets.var("factor"), k.var(pred, False)
        self._overlap = Plan.of(walk.rows.options).overlap

    def is_edge(self, start: Reg[s32]) -> Reg[pred]:
        return crosses(self._walk.seen_by_all, start, self._walk.step) | (start < 0)

    def visible(self, start: Reg[s32]) -> Visible:
        walk, zero = self._walk, self._k.mov(s32, 0)
        spans = (walk.mask.span((walk.top + row) // walk.rows.pack) for row, _ in self._factors.coordinates())
        return [Span(zero if span.first is None else span.first, span.end).counted_from(start) for span in spans]

    def rescale(self, factors: Fragment) -> None:
        """Rescale the output; with overlap, once the product that is adding to it has ended."""
        if self._overlap:
            self._factors.set(factors)
        else:
            self._output.set(self._output * factors)
        self._is_due.set(True)

    def settle(self, start: Reg[s32], values: ConsumerCursor) -> None:
        """After a long step, as every edge is, finish rescaling the output, and guard it against the step's values."""
        with self._k.if_(self._is_due):
            if self._overlap:
                self._output.set(self._output * self._factors)
            self._is_due.set(False)
            self.set_aside(self.scan(start, values), start, values)

    def scan(self, start: Reg[s32], values: ConsumerCursor) -> Reg[pred] | None:
        """Whether a step that some rows see only in part has a value that is not finite; None if rows never differ.

        Each warpgroup scans the whole tile, so that they meet only if it holds such a value.
        """
        k, walk = self._k, self._walk
        if not walk.mask.differs_by_row:
            return None
        found = k.var(pred, False)
        with k.if_(crosses(walk.seen_by_all, start, walk.step)):
            values.wait()
            own = holds_not_finite(k, values.tiles[0], WARPGROUP, k.tid.x % WARPGROUP)
            found.set(k.bar_red("or", self._warpgroup + _SCAN_BARRIERS, own, threads=WARPGROUP))
            k.fence_proxy("async", space="shared::cta")
        return found

    def set_aside(self, found: Reg[pred] | None, start: Reg[s32], values: ConsumerCursor) -> None:
        k, threads = self._k, len(self._output.partition.threads)

        def sync() -> None:
            k.fence_proxy("async", space="shared::cta")
            k.bar_sync(_ALL_BARRIER, threads=threads)

        if found is not None:
            with k.if_(k.vote("any", found)):
                set_aside_not_finite(values.tiles[0], self._output, self.visible(start), threads, k.tid.x, sync)


def _operand(k: Builder, cursor: ConsumerCursor) -> SharedTile:
    """The current stage's tile. The reduction makes ptxas work out its descriptors in uniform registers."""
    (tile,) = cursor.tiles
    return evolve(tile, pointer=k.pointer(u8, k.redux("or", tile.pointer.address), "shared"))


def _give_back(cursor: ConsumerCursor) -> None:
    cursor.release()
    cursor.advance()


class _Consumer:
    """One warpgroup, which takes 64 rows of each tile."""

    def __init__(self, k: Builder, options: Options, rings: Rings, warpgroup: Reg[u32]) -> None:
        self._k, self._options, self._warpgroup = k, options, warpgroup
        self._queries, self._keys, self._values = map(ConsumerCursor, rings)
        plan = self._plan = Plan.of(options)
        shapes = (options.tile_m, plan.step, options.head), (options.tile_m, options.head, plan.step)
        self._qk, self._pv = (WarpgroupMma(options.dtype, shape, (plan.warpgroups, 1)).get_slice(k) for shape in shapes)
        self.turns = _Turns(k, warpgroup, plan.warpgroups)

    def _wait_for(self, *cursors: ConsumerCursor) -> list[SharedTile]:
        tiles = [_operand(self._k, cursor) for cursor in cursors]
        for cursor in cursors:
            cursor.wait()
        if self._options.page_size:
            self._k.fence_proxy("async", space="shared::cta")
        return tiles

    def _next_queries(self) -> SharedTile | Fragment:
        self._queries.wait()
        if not self._plan.holds_queries:
            return _operand(self._k, self._queries)
        held = self._qk.load(self._qk.tiled.a, self._queries.tiles[0])
        _give_back(self._queries)
        return held

    def attend(self, walk: Walk) -> None:
        """Each step multiplies for its own scores and for the last step's output, and weighs while the second runs."""
        k, qk, pv, turn, overlap = self._k, self._qk, self._pv, self.turns.turn, self._plan.overlap
        queries, keys, values = self._next_queries(), self._keys, self._values
        scores, output, start = qk.zeros(), pv.zeros(), k.var(s32, walk.end - walk.step, name="start")
        softmax = Softmax(self._options, walk.rows.given, scores)
        edges = _Edges(k, walk, self._warpgroup, softmax, output)

        (key_tile,) = self._wait_for(keys)
        with turn():
            qk.start(scores, queries, key_tile, add=False)
        not_finite = edges.scan(start, values)
        qk.wait()
        _give_back(keys)
        probabilities = softmax.first_probabilities(scores, edges.visible(start)).retile(pv.tiled.a).var()
        edges.set_aside(not_finite, start, values)

        def step(previous: Fragment, following: Fragment) -> None:
            key_tile, value_tile = self._wait_for(keys, values)
            with turn():
                qk.start(scores, queries, key_tile, add=False)
                pv.start(output, previous, value_tile.T)
            qk.wait(1)
            _give_back(keys)
            if not overlap:
                pv.wait()
                _give_back(values)
            softmax.probabilities(scores, edges.is_edge(start), lambda: edges.visible(start), edges.rescale, following)
            if overlap:
                pv.wait()
                _give_back(values)
            edges.settle(start, values)

        # With overlap, the probabilities go back and forth between two sets of registers, and are not copied.
        sets = [probabilities, probabilities.var()] if overlap else [probabilities]
        with k.loop():
            for previous, following in zip(sets, reversed(sets), strict=True):
                start -= walk.step
                with k.if_(k.vote("any", start <= walk.stop)):
                    probabilities.set(previous)
                    k.break_()
                step(previous, following)

        if not self._plan.holds_queries:
            _give_back(self._queries)
        (value_tile,) = self._wait_for(values)
        with turn():
            pv.start(output, probabilities, value_tile.T)
        pv.wait()
        _give_back(values)
        walk.rows.store(walk.top, output, softmax)


def _prefill(k: Builder, options: Options, given: Given) -> None:
    """Flash attention on Hopper's `wgmma` for many queries of each sequence, with a contiguous or a paged cache."""
    plan, is_paged, multicast = Plan.of(options), bool(options.page_size), options.multicast
    query_layout, layout = (SharedLayout.panels(options.dtype, (n, options.head)) for n in (options.tile_m, plan.step))
    threads: dict[str, Any] = {"consumers": plan.consumers, "producers": GATHERERS * is_paged}
    rings = Rings(
        Ring(k, [query_layout], plan.query_stages, **threads, multicast=False, fenced=plan.holds_queries),
        *(Ring(k, [layout], plan.stages, **threads, multicast=multicast, fenced=False) for _ in "kv"),
    )
    schedule = Schedule(k, options, given, plan.pack, plan.consumers + (WARPGROUP if is_paged else TMA_THREADS))
    # With a soft cap, 232 registers are too few for these consumers. Wider heads need the producers' 40 instead.
    is_crowded = is_paged and options.capped and options.head <= 128 and plan.consumers == 2 * WARPGROUP
    roles = Roles(k, consumers=plan.consumers, registers=(24, 240) if is_crowded else None)
    if is_paged:
        dependent.wait_for_inputs(k)
        produce_pages(k, roles, schedule, rings)
    else:
        maps = [MappedTensor(k, given["q_map"], query_layout, rank=4, row_axis=1)]
        maps += [MappedTensor(k, given[name], layout, rank=4, multicast=multicast) for name in ("k_map", "v_map")]
        with k.if_(k.tid.x == plan.consumers):
            for tensor in maps:
                tensor.prefetch()
        dependent.wait_for_inputs(k)
        produce_by_tma(k, roles, schedule, rings, maps)
    with roles.consumers():
        consumer = _Consumer(k, options, rings, roles.warpgroup)
        with schedule.tiles() as walk:
            consumer.attend(walk)
        consumer.turns.finish()


def _declare(options: Options) -> tuple[list[Argument], Bounds]:
    given = [*arguments.sequence_arguments(options), *arguments.pointers(counters="u32")]
    given += arguments.scalars("u32", tiles=True, section=True)
    if options.page_size:
        given += arguments.query_arguments(options) + arguments.cache_arguments(options)
    else:
        given += [Argument(f"{name}_map", TENSOR_MAP) for name in "qkv"]
    block = Plan.of(options).consumers + WARPGROUP
    return given, Bounds(block=block, min_blocks=1, cluster=2 if options.multicast else None)


_PARAMS = "heads", "kv_heads", "head", "dtype", "page_size", "queries", "causal", "windowed", "capped", "sinks", "lse"
_TUNING = "tile_m", "overlap", "multicast"
attention_prefill_wgmma = AttentionKernel(
    "attention_prefill_wgmma", _prefill, [*_PARAMS, "skip_decode", *_TUNING], _declare, requires=WGMMA
)
