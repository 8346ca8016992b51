"""Attention for one query of each sequence. Warps and blocks share the keys of a head, and then join their parts."""

import functools
import math
import operator
from typing import Any

from attrs import evolve

from ptxgen.builder.bounds import Bounds
from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import InputError
from ptxgen.ir.program import Argument
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import f32, s32, u8, u32
from ptxgen.kernels import dependent
from ptxgen.kernels.attention import arguments
from ptxgen.kernels.attention.arguments import SHARED_PARAMS, AttentionKernel, Given
from ptxgen.kernels.attention.cache import CacheReader, CacheRing, Stored, stage_layouts
from ptxgen.kernels.attention.decode_plan import (
    LONG_SHARE,
    TAIL,
    least_keys,
    part_size,
    query_rows,
    step_keys,
    usual_grid,
    warp_bytes,
    warp_keys,
    warps_of,
)
from ptxgen.kernels.attention.masks import Span
from ptxgen.kernels.attention.options import Options
from ptxgen.kernels.attention.parts import Join
from ptxgen.kernels.attention.rotary import prefetch_cache, rotate_and_append
from ptxgen.kernels.attention.sequences import QueryRows, Sequence
from ptxgen.kernels.attention.softmax import Softmax
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.fragment import Fragment, Tile
from ptxgen.tiles.mma import ThreadMma, TiledMma
from ptxgen.tiles.partition import Partition
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.tensor import GlobalTensor
from ptxgen.tiles.thread import uniform

_CHAINS = 2
"""The sums that a step's scores are split into, so that an MMA need not wait for the one before it."""
_EXPONENT_BITS, _ONE = 0x7F800000, 0x3F800000


def _operand_type(options: Options) -> str:
    """Quantised codes are unpacked to f16, which holds them exactly and takes the fewest instructions."""
    return "f16" if options.is_quantized else options.dtype


def _in_f16(k: Builder, queries: list[Fragment]) -> tuple[list[Fragment], Reg[f32]]:
    """Divide a warp's queries by the power of two that takes the largest to 2^14, and return them in f16, with it."""
    wide = [part.to(f32) for part in queries]
    exponents = (value.view(u32) & _EXPONENT_BITS for part in wide for value in part.values)
    largest = functools.reduce(k.max, (k.selp(bits, 0, bits != _EXPONENT_BITS) for bits in exponents))
    unit = k.max(k.redux("max", largest), 15 << 23) - (14 << 23)
    inverse = (2 * _ONE - unit).view(f32)
    return [(part * inverse).to("f16") for part in wide], unit.view(f32)


def _transposed(weights: Fragment, operand: Partition) -> Fragment:
    """Each register is a matrix of 8 queries by 8 keys. A lane holds two queries of one, and B wants two keys."""
    places = (weights.partition.positions[tuple(corner)] // 2 for corner in operand.values[::2].tolist())
    return evolve(
        weights, partition=operand, registers=tuple(weights.k.movmatrix(weights.registers[n]) for n in places)
    )


def _products(k: Builder, options: Options) -> tuple[ThreadMma, ThreadMma]:
    """`keys @ queries.T` for some of the head's columns, and `values.T @ probabilities.T`.

    For a quantised cache the columns are reordered, so that a lane unpacks neighbouring codes that share a scale.
    """
    head, rows, keys = options.head, query_rows(options), warp_keys(options)
    atom, depth, key_order, value_order = f"m16n8k16.{_operand_type(options)}", math.gcd(head, 64), None, None
    if options.is_quantized:
        run = depth // 4 if options.cache == "nvfp4" else 4
        key_order = Layout((2, 4, run // 2, depth // (4 * run)), (1, run, 2, 4 * run))
        run = math.gcd(head, 128) // 8
        value_order = Layout((8, run, head // (8 * run)), (run, 1, 8 * run))
    qk = TiledMma(atom, (keys, rows, depth), order=(None, None, key_order))
    pv = TiledMma(atom, (head, rows, keys), order=(value_order, None, None))
    return qk.get_slice(k, k.laneid), pv.get_slice(k, k.laneid)


def _operand(mma: ThreadMma, partition: Partition, stored: Stored, dtype: str) -> Fragment:
    if stored.codes.element.name == dtype:
        return mma.load(partition, stored.codes)
    return stored.unpacked(mma.load(partition.by_rows, stored.codes), dtype)


def _attend(k: Builder, rows: QueryRows, q: Any, first: Reg[u32], end: Reg[u32], memory: Ptr[u8]) -> None:
    """Leave in a warp's memory its part of the softmax, over its share of the keys from `first` up to `end`.

    The keys are the rows of both products, and the queries their few columns. Each warp copies its own keys, so the
    loop has no barrier of the block, and it refills a stage before it waits for the other.
    """
    options, own, step = rows.options, warp_keys(rows.options), step_keys(rows.options)
    (qk, pv), head, dtype = _products(k, options), options.head, _operand_type(options)
    layouts, source = stage_layouts(options, own), (rows.sequence.number, k.ctaid.y)
    reader = CacheReader(k, options, rows.given, layouts, (WARP_SIZE, k.laneid), source, end)
    ring, depth = CacheRing(k, reader, layouts, memory, first, step), qk.tiled.shape[2]
    queries = [qk.load(qk.tiled.b, q[:, at : at + depth]) for at in range(0, head, depth)]
    scale = rows.given["scale"]
    if dtype != options.dtype:
        queries, unit = _in_f16(k, queries)
        scale = scale * unit
    softmax, sums = Softmax(options, {**rows.given, "scale": scale}, qk.full(qk.tiled.c, f32, 0).T, dtype), pv.zeros()
    output = sums.T
    with k.for_((end - first).view(s32), 0, -step) as left:
        k.cp_async_wait_group(1)
        k.bar_warp_sync()
        keys, values = ring.tiles
        chains: list[Any] = [None] * min(_CHAINS, len(queries))
        for number, part in enumerate(queries):
            columns = _operand(qk, qk.tiled.a, keys.columns(number * depth, (number + 1) * depth), dtype)
            chains[number % _CHAINS] = qk.product(columns.retile(qk.tiled.a), part, chains[number % _CHAINS])
        scores = functools.reduce(operator.add, chains).T
        probabilities = softmax.probabilities(
            scores, left < own, lambda: [Span(None, left)], lambda factors: output.set(output * factors)
        )
        columns = _operand(pv, pv.tiled.a.T, values, dtype).T.retile(pv.tiled.a)
        pv.accumulate(sums, columns, _transposed(probabilities, pv.tiled.b))
        k.bar_warp_sync()
        ring.refill()
    k.cp_async_wait_group(0)
    k.bar_warp_sync()
    pitch = head + TAIL
    layout = SharedLayout(f32, Layout((output.shape[0], head), (pitch, 1)))
    output.store(SharedTile(memory, layout, layout.shape))
    tails = zip(softmax.offsets.coordinates(), softmax.offsets.values, softmax.totals.values, strict=True)
    for (row, _), offset, total in tails:
        k.st(memory.view(f32) + row * pitch + head, [offset, total], when=k.laneid < 4)


def decode(k: Builder, options: Options, given: Given) -> None:
    """Attention of one query of each sequence to a contiguous or a paged cache, whose keys the blocks share."""
    part_size(options)
    dependent.wait_for_inputs(k)
    given = {**given, "added": k.mov(u32, 1)} if options.rope != "none" else given
    sequence, step = Sequence.of(k, options, given, k.ctaid.z), step_keys(options)
    if options.queries == "packed":
        k.ret(when=sequence.queries != 1)
    rows = QueryRows(k, options, given, sequence, k.ctaid.y * options.group, options.group)
    count = k.min(sequence.keys, given["window"]) if options.windowed else sequence.keys
    steps = ceil_div(count, step)
    own_steps = ceil_div(steps, k.nctaid.x)
    if "usual_splits" in given:  # The other blocks are for sequences that would otherwise hold the whole batch up.
        own_steps = k.max(own_steps, k.min(ceil_div(steps, given["usual_splits"]), LONG_SHARE // step))
    share = k.max(own_steps * step, least_keys(options))
    busy, first = k.max(ceil_div(count, share), 1), sequence.keys - count + k.ctaid.x * share
    # The blocks of a cluster all come to its barriers, unless the first has every key.
    k.ret(when=(k.ctaid.x > 0) & (busy == 1) if options.splits else k.ctaid.x >= busy)
    memory = k.shared(u8, warps_of(options) * warp_bytes(options), align=128, dynamic=True)
    queries: Tile
    if options.rope == "none":
        strides = given["q_head_stride"], 1
        whole = GlobalTensor.of(k, rows.start(), (options.group, options.head), strides, align=8)
        queries = whole.narrow(0, 0, query_rows(options))
    else:
        prefetch_cache(k, rows, first)
        queries = rotate_and_append(k, rows, query_rows(options), warps_of(options), k.ctaid.x == busy - 1)
    warp = uniform(k, k.tid.x // WARP_SIZE)
    end, own = k.min(first + share, sequence.keys), memory + warp * warp_bytes(options)
    _attend(k, rows, queries, first + warp * warp_keys(options), end, own)
    k.bar_sync()
    if options.splits:
        Join(k, rows, memory, busy).in_cluster()
    else:
        Join(k, rows, memory, busy).in_global_memory()


def _declare(options: Options) -> tuple[list[Argument], Bounds]:
    if options.queries == "counted":
        raise InputError("Decode has one query for each sequence; give queries=all, or queries=packed.")
    norm = options.rope == "norm" and options.dtype
    given = [
        *arguments.sequence_arguments(options),
        *arguments.query_arguments(options),
        *arguments.cache_arguments(options),
        *arguments.pointers(partials=not options.splits and "f32", counters=not options.splits and "u32"),
        *arguments.pointers(frequencies=options.rope != "none" and "f32", q_weight=norm, k_weight=norm),
        *arguments.scalars("f32", eps=norm),
        *arguments.scalars("u32", usual_splits=not options.splits),
    ]
    grid, cluster = (*usual_grid(options), "sequences"), options.splits if options.splits > 1 else None
    return given, Bounds(block=warps_of(options) * WARP_SIZE, min_blocks=1, cluster=cluster, grid=grid)


attention_decode = AttentionKernel("attention_decode", decode, [*SHARED_PARAMS, "rope", "splits"], _declare)
