"""Attention for many queries."""

import functools
from typing import Any, Literal

from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import TYPES, f32, s32, u32
from ptxgen.kernels.llm.cache import MMA, Head, key_count, pipeline_of, strip
from ptxgen.kernels.llm.limits import MAX_POSITIONS, Half, group_of, require_size
from ptxgen.kernels.llm.softmax import Softmax, inverse
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.copy import TiledCopy
from ptxgen.tiles.mma import TiledMma
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.tensor import GlobalTensor

KEYS = 64
"""Of one step."""
_SLICE = 16
_BAND = 32
"""The keys whose scores are finished together, so that they can be weighed while the next are multiplied."""
_LEAST_WARPS = 4
_SUMS = 64
"""The most that a thread has room for, beside its queries and a step's scores."""


def _threads(tile_m: int, head: int, **_: object) -> int:
    return max(_LEAST_WARPS * WARP_SIZE, tile_m * head // _SUMS)


@kernel(
    block=_threads,
    min_blocks=1,
    requires=MMA,
    grid=lambda fixed_tokens, **_: ("heads", f"cdiv({fixed_tokens or 'tokens'}, tile_m)"),
)
def fmha_prefill(
    k: Builder,
    out: Ptr[Any],
    q: Ptr[Any],
    k_cache: Ptr[Any],
    v_cache: Ptr[Any],
    lengths: Ptr[u32],
    counts: Ptr[u32],
    added: Reg[u32],
    tokens: Reg[u32],
    capacity: Reg[u32],
    scale: Reg[f32],
    *,
    heads: int = 32,
    kv_heads: int = 8,
    head: Head = 128,
    dtype: Half = "bf16",
    causal: bool = True,
    ragged: bool = False,
    fixed_tokens: int = 0,
    fixed_keys: int = 0,
    tile_m: Literal[64, 128] = 128,
) -> None:
    """Flash attention on tensor cores, of queries that are the last of the keys in a cache."""
    group, threads, element = group_of(heads, kv_heads), _threads(tile_m, head), TYPES[dtype]
    if require_size("fixed_tokens", fixed_tokens, MAX_POSITIONS, 0):
        tokens = k.mov(u32, fixed_tokens)
    # The last rows see the most keys, so their blocks go first.
    number, top, sequence = k.ctaid.x, (k.nctaid.y - 1 - k.ctaid.y) * tile_m, k.ctaid.z
    if require_size("fixed_keys", fixed_keys, MAX_POSITIONS, 0):
        keys = capacity = k.mov(u32, fixed_keys)
    else:
        keys = key_count(k, lengths + sequence, added, capacity)
    queries = k.min(k.ld(counts + sequence), tokens) if ragged else tokens

    def visible(row: Reg[u32]) -> Reg[s32]:
        return k.min((row + keys - queries + 1).view(s32), keys.view(s32)) if causal else keys.view(s32)

    def rows_of(pointer: Ptr[Any], count: Reg[u32]) -> GlobalTensor:
        start = pointer.view(element) + k.mul_wide(sequence * tokens, heads * head) + number * head
        return GlobalTensor.of(k, start, (count, head), (heads * head, 1)).narrow(0, top, tile_m)

    atom, warps = f"m16n8k16.{dtype}", (threads // WARP_SIZE, 1)
    first, second = (TiledMma(atom, (tile_m, *sizes), warps).get_slice(k) for sizes in [(_BAND, head), (head, _SLICE)])
    zeros = first.full(first.tiled.c.repeated((tile_m, KEYS)), f32, 0)
    own = SharedTile.allocate(k, SharedLayout.row_major(dtype, (tile_m, head)))
    TiledCopy.row_major(dtype, own.shape, threads).get_slice(k).copy(rows_of(q, queries), own)
    end = k.selp(k.max(visible(top + (tile_m - 1)), 0).view(u32), 0, top < queries)
    source = sequence * kv_heads + number // group
    strips = [strip(k, cache, dtype, head, source, capacity, 0, end) for cache in (k_cache, v_cache)]
    pipeline, seen_by_all = pipeline_of(k, dtype, (KEYS, head), threads), visible(top)
    softmax = Softmax(zeros, second.zeros(), scale)

    def visible_from(start: Reg[s32]) -> list[Reg[s32]]:
        return [visible(top + row) - start for row, _ in softmax.offsets.coordinates()]

    with pipeline.run(strips, ceil_div(end, KEYS)):
        held = first.load(first.tiled.a, own) if first.tiled.counts[0] == 1 else None
        with k.for_(0, end.view(s32), KEYS) as start:
            key_tile, value_tile = pipeline.tiles
            rows = held or first.load(first.tiled.a, own)
            bands = (
                first.product(rows, first.load(first.tiled.b, key_tile[at : at + _BAND]))
                for at in range(0, KEYS, _BAND)
            )
            scores = evolve(zeros, registers=tuple(value for band in bands for value in band.registers))
            weights = softmax.weights(scores, dtype, start > seen_by_all - KEYS, lambda: visible_from(start))
            k.comment("Add up the values")
            for at in range(0, KEYS, _SLICE):
                part = second.load(second.tiled.b, value_tile[at : at + _SLICE].T)
                second.accumulate(softmax.sums, weights[:, at : at + _SLICE].retile(second.tiled.a), part)
            pipeline.advance()
        pipeline.finish()
    factors = softmax.totals.map(functools.partial(inverse, k))
    if ragged:
        factors = factors.map_indexed(lambda factor, row, _: k.selp(factor, 0.0, top + row < queries))
    (softmax.sums * factors).store(rows_of(out, tokens))
