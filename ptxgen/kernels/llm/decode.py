"""Attention for one query of each head, shared among blocks along the cache."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import InputError
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import TYPES, f32, s32, u32
from ptxgen.kernels.cast.codes import to_words
from ptxgen.kernels.last_arrival import is_last_to_arrive
from ptxgen.kernels.llm.cache import MMA, STAGES, Head, key_count, pipeline_of, strip
from ptxgen.kernels.llm.limits import Half, group_of
from ptxgen.kernels.llm.softmax import NO_OFFSET, Softmax, inverse, power
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.mma import TiledMma
from ptxgen.tiles.partition import Partition
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.tensor import GlobalTensor
from ptxgen.tiles.words import store_words

WARPS = 4
THREADS = WARPS * WARP_SIZE
MAX_GROUP = 16

_TAIL = 4
"""A row of a part has its sums, and then room for its offset and total that also keeps rows off each other's banks."""
_RUN: Final = 4
_USUAL_SPLITS = 16
_AT_ONCE = 8
_DEPTH = 64
"""The columns of one chain of MMAs. With two chains, an MMA need not wait for the one before it."""


def step_keys(head: int) -> int:
    """They fill 16 KiB."""
    return 8192 // head


def least_keys(head: int) -> int:
    """Of a block, which asks for that many at once."""
    return STAGES * step_keys(head)


def _usual_grid(head: int, **_: object) -> tuple[str, str]:
    return f"max(1, min(cdiv(capacity, {least_keys(head)}), {_USUAL_SPLITS}))", "kv_heads"


def part_size(heads: int, kv_heads: int, head: int) -> int:
    """The f32 that a block leaves in `partials`."""
    if (group := group_of(heads, kv_heads)) > MAX_GROUP:
        raise InputError(f"fmha_decode takes up to {MAX_GROUP} heads for each of keys, not {group}; use fmha_prefill.")
    return group * (head + _TAIL)


class _Part(NamedTuple):
    """What a softmax holds for a run of one row's columns, after some of the keys."""

    offset: Reg[f32]
    sums: Sequence[Reg[f32]]
    """The total of the weights comes first."""

    @classmethod
    def load(cls, k: Builder, row: Ptr[f32], head: int, column: Reg[u32], when: Any = None) -> "_Part":
        tail, sums = [k.var(f32, NO_OFFSET), k.var(f32, 0.0)], k.vars(f32, _RUN, 0.0)
        k.ld(row + head, vec=2, out=tail, when=when)
        k.ld(row + column, vec=_RUN, out=sums, when=when)
        return cls(tail[0], [tail[1], *sums])

    def store(self, k: Builder, row: Ptr[f32], head: int, column: Reg[u32]) -> None:
        k.st(row + head, [self.offset, self.sums[0]], when=column == 0)
        k.st(row + column, list(self.sums[1:]))


def _joined(k: Builder, parts: Sequence[_Part]) -> _Part:
    offset, sums = functools.reduce(k.min, (part.offset for part in parts)), [k.mov(f32, 0.0)] * (1 + _RUN)
    for part in parts:
        factor = power(k, offset - part.offset)
        sums = [k.fma(value, factor, total) for value, total in zip(part.sums, sums, strict=True)]
    return _Part(offset, sums)


def _transposed(weights: Fragment, operand: Partition) -> Fragment:
    """Each register is a matrix of 8 queries by 8 keys. A lane holds two queries of one, and B wants two keys."""
    places = (weights.partition.positions[tuple(corner)] // 2 for corner in operand.values[::2].tolist())
    return evolve(
        weights, partition=operand, registers=tuple(weights.k.movmatrix(weights.registers[n]) for n in places)
    )


def _attend(
    k: Builder, q: GlobalTensor, strips: Sequence[GlobalTensor], count: Reg[u32], scale: Reg[f32], rows: int
) -> Softmax:
    """Each warp takes its own keys. They are the rows of both products, and the queries their few columns."""
    dtype, head, warp = q.element.name, q.shape[1], k.tid.x // WARP_SIZE
    step, own = step_keys(head), step_keys(head) // WARPS
    first = TiledMma(f"m16n8k16.{dtype}", (own, rows, _DEPTH)).get_slice(k, k.laneid)
    second = TiledMma(f"m16n8k16.{dtype}", (head, rows, own)).get_slice(k, k.laneid)
    spans, pipeline = (
        [slice(at, at + _DEPTH) for at in range(0, head, _DEPTH)],
        pipeline_of(k, dtype, (step, head), THREADS),
    )
    queries = [first.load(first.tiled.b, q.narrow(0, 0, rows)[:, span]) for span in spans]
    softmax = Softmax(first.full(first.tiled.c, f32, 0).T, second.zeros().T, scale)
    sums = evolve(softmax.sums, partition=second.tiled.c)
    with pipeline.run(strips, ceil_div(count, step)):
        with k.for_(count.view(s32), 0, -step) as left:
            key_tile, value_tile = (tile.local_tile((own, head), (warp, 0)) for tile in pipeline.tiles)
            parts = map(first.product, (first.load(first.tiled.a, key_tile[:, span]) for span in spans), queries)
            scores = functools.reduce(operator.add, parts).T
            weights = softmax.weights(scores, dtype, left < step, lambda: left - (warp * own).view(s32))
            second.accumulate(sums, second.load(second.tiled.a, value_tile.T), _transposed(weights, second.tiled.b))
            pipeline.advance()
        pipeline.finish()
    return softmax


def _share(k: Builder, softmax: Softmax) -> Ptr[f32]:
    """Each warp's part, one after another in shared memory."""
    (rows, head), warp = softmax.sums.shape, k.tid.x // WARP_SIZE
    pitch = head + _TAIL
    parts = SharedTile.allocate(k, SharedLayout(f32, Layout((WARPS * rows, pitch), (pitch, 1))))
    own = parts.local_tile((rows, pitch), (warp, 0))
    softmax.sums.store(own[:, :head])
    tails = zip(softmax.offsets.coordinates(), softmax.offsets.values, softmax.totals.values, strict=True)
    for (row, _), offset, total in tails:
        k.st(own.pointer.view(f32) + row * pitch + head, [offset, total], when=k.laneid < 4)
    k.bar_sync()
    return parts.pointer.view(f32)


@kernel(block=THREADS, min_blocks=1, requires=MMA, grid=_usual_grid)
def fmha_decode(
    k: Builder,
    out: Ptr[Any],
    q: Ptr[Any],
    k_cache: Ptr[Any],
    v_cache: Ptr[Any],
    lengths: Ptr[u32],
    partials: Ptr[f32],
    counters: Ptr[u32],
    added: Reg[u32],
    capacity: Reg[u32],
    scale: Reg[f32],
    *,
    heads: int = 32,
    kv_heads: int = 8,
    head: Head = 128,
    dtype: Half = "bf16",
) -> None:
    """Attention of one new token to a cache, whose length is read from memory and shared among the blocks."""
    size, group, element, pitch = part_size(heads, kv_heads, head), heads // kv_heads, TYPES[dtype], head + _TAIL
    split, source, rows = k.ctaid.x, k.ctaid.z * kv_heads + k.ctaid.y, 8 * ceil_div(group, 8)
    keys = key_count(k, lengths + k.ctaid.z, added, capacity)
    share = k.max(ceil_div(ceil_div(keys, step_keys(head)), k.nctaid.x) * step_keys(head), least_keys(head))
    busy, first = k.max(ceil_div(keys, share), 1), split * share
    k.ret(when=split >= busy)
    count = k.min(keys - first, share)
    strips = [strip(k, cache, dtype, head, source, capacity, first, count) for cache in (k_cache, v_cache)]
    queries = GlobalTensor.of(k, q.view(element) + k.mul_wide(source, group * head), (group, head))
    in_shared = _share(k, _attend(k, queries, strips, count, scale, rows))
    in_global = partials + k.mul_wide(source, k.nctaid.x) * size

    def finish(part: _Part, at: Reg[u32]) -> None:
        factor, place = inverse(k, part.sums[0]), out.view(element) + k.mul_wide(source, group * head) + at
        store_words(k, place, to_words(k, element, [value * factor for value in part.sums[1:]]), 2 * _RUN)

    k.comment("Join the warps' parts")
    with k.for_(k.tid.x * _RUN, group * head, THREADS * _RUN) as at:
        row, column = at // head * pitch, at % head
        part = _joined(k, [_Part.load(k, in_shared + row + warp * rows * pitch, head, column) for warp in range(WARPS)])
        with k.if_(busy == 1):
            finish(part, at)
        with k.else_():
            part.store(k, in_global + split * size + row, head, column)
    k.ret(when=busy == 1)
    k.comment("Of the warps with this number, the last to arrive joins the blocks' parts")
    k.ret(when=~is_last_to_arrive(k, counters + source * WARPS + k.tid.x // WARP_SIZE, busy))
    with k.for_(k.tid.x * _RUN, group * head, THREADS * _RUN) as at:
        offset, sums = k.var(f32, NO_OFFSET), k.vars(f32, 1 + _RUN, 0.0)
        with k.for_(0, busy, _AT_ONCE) as done:
            start = in_global + (done * size + at // head * pitch)
            parts = [_Part.load(k, start + n * size, head, at % head, done + n < busy) for n in range(_AT_ONCE)]
            joined = _joined(k, [_Part(offset, sums), *parts])
            for variable, value in zip([offset, *sums], [joined.offset, *joined.sums], strict=True):
                variable.set(value)
        finish(_Part(offset, sums), at)
