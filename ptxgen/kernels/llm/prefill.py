"""Attention for many queries."""

import functools
from typing import Any, Literal

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import TYPES, f32, s32, u32
from ptxgen.kernels.llm.cache import KEYS, Head, key_count, pipeline_of, strip
from ptxgen.kernels.llm.limits import MAX_POSITIONS, Half, group_of, require_size
from ptxgen.kernels.llm.softmax import Softmax, inverse, masked
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.copy import TiledCopy
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.mma import TiledMma
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.tensor import GlobalTensor

_SLICE = 16
_MOST_WARPS = 8
_QUERY_REGISTERS = 32
"""The most that a thread keeps its queries in; more are read from shared memory at each step."""


def _threads(tile_m: int, **_: object) -> int:
    return WARP_SIZE * min(_MOST_WARPS, tile_m // _SLICE)


@kernel(block=_threads, grid=lambda fixed_tokens, **_: ("heads", f"cdiv({fixed_tokens or 'tokens'}, tile_m)"))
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
    tile_m: Literal[64, 128, 256] = 128,
) -> None:
    """Flash attention on tensor cores, of queries that are the last of the keys in a cache."""
    group, threads, element = group_of(heads, kv_heads), _threads(tile_m), TYPES[dtype]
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
    first, second = (TiledMma(atom, (tile_m, width, _SLICE), warps).get_slice(k) for width in (KEYS, head))
    own = SharedTile.allocate(k, SharedLayout.row_major(dtype, (tile_m, head)))
    TiledCopy.row_major(dtype, own.shape, threads).get_slice(k).copy(rows_of(q, queries), own)
    end = k.selp(k.max(visible(top + (tile_m - 1)), 0).view(u32), 0, top < queries)
    source = sequence * kv_heads + number // group
    strips = [strip(k, cache, dtype, head, source, capacity, 0, end) for cache in (k_cache, v_cache)]
    pipeline, seen_by_all = pipeline_of(k, dtype, head, threads), visible(top)
    softmax = Softmax(first.full(first.tiled.c, f32, 0), second.zeros(), scale)

    def query_slice(at: int) -> Fragment:
        return first.load(first.tiled.a, own[:, at : at + _SLICE])

    with pipeline.run(strips, ceil_div(end, KEYS)):
        is_held = tile_m * head // (2 * threads) <= _QUERY_REGISTERS
        held = {at: query_slice(at) for at in range(0, head, _SLICE) if is_held}
        with k.for_(0, end.view(s32), KEYS) as start:
            k.comment("Scores")
            (key_tile, value_tile), scores = pipeline.tiles, first.zeros()
            for at in range(0, head, _SLICE):
                part = first.load(first.tiled.b, key_tile[:, at : at + _SLICE])
                first.accumulate(scores, held[at] if is_held else query_slice(at), part)
            with k.if_(start > seen_by_all - KEYS):
                scores.set(masked(scores, [visible(top + row) - start for row, _ in softmax.offsets.coordinates()]))
            k.comment("Weigh the values")
            weights = softmax.weights(scores).to(dtype)
            for at in range(0, KEYS, _SLICE):
                part = second.load(second.tiled.b, value_tile[at : at + _SLICE].T)
                second.accumulate(softmax.sums, weights[:, at : at + _SLICE].retile(second.tiled.a), part)
            pipeline.advance()
        pipeline.finish()
    factors = softmax.totals.map(functools.partial(inverse, k))
    if ragged:
        factors = factors.map_indexed(lambda factor, row, _: k.selp(factor, 0.0, top + row < queries))
    (softmax.sums * factors).store(rows_of(out, tokens))
