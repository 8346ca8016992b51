"""The rotary embedding and the cache's append as a prologue of decode, which saves a decoder layer one launch."""

import functools
import operator
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import TYPES, f32, pred, u16, u32
from ptxgen.kernels.attention.cache import Plane
from ptxgen.kernels.attention.sequences import QueryRows
from ptxgen.kernels.llm.collectives import across_lanes
from ptxgen.kernels.llm.norm import inverse_rms
from ptxgen.kernels.llm.rope import angle_of
from ptxgen.layout.layout import Layout
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout

_LINE_BYTES = 128


def prefetch_cache(k: Builder, rows: QueryRows, first: Reg[u32]) -> None:
    """Start bringing the block's first keys and values into L2, since their copies must wait for the append."""
    options, key = rows.options, first + k.tid.x
    for name in options.planes:
        row = Plane.of(k, rows.given, name, rows.kv_head, rows.sequence.number).row(key)
        for at in range(0, options.row_bytes, _LINE_BYTES):
            k.prefetch(row + at, level="L2", when=key < rows.sequence.keys)


def rotate_and_append(k: Builder, rows: QueryRows, tile_rows: int, warps: int, appends: Reg[pred]) -> SharedTile:
    """Return the block's rotated queries. Where `appends` holds, also write the new key and value into the cache.

    `q` is then a row of all query heads, key heads and value heads, and `lengths` holds the token's position. Each
    warp takes whole heads, and a lane the elements `i` and `i + head / 2` that are rotated together.
    """
    options, given, sequence = rows.options, rows.given, rows.sequence.number
    element: Any = TYPES[options.dtype]
    half, group, pitch = options.head // 2, options.group, options.head + 8
    tile = SharedTile.allocate(k, SharedLayout(element, Layout((tile_rows, options.head), (pitch, 1))))
    position, warp, kv_head = k.ld(given["lengths"] + sequence), k.tid.x // WARP_SIZE, k.ctaid.y
    has_lane = {at: k.laneid + at < half for at in range(0, half, WARP_SIZE)}
    places = [(at + side, exists) for side in (0, half) for at, exists in has_lane.items()]

    def load(pointer: Ptr[Any], when: Reg[pred]) -> list[Reg[Any]]:
        own = pointer.view(u16) + k.laneid
        return [k.ld(own + at, out=k.var(u16, 0), when=when & exists).view(element) for at, exists in places]

    def store(pointer: Ptr[Any], values: list[Reg[Any]], when: Reg[pred]) -> None:
        for (at, exists), value in zip(places, values, strict=True):
            k.st(pointer.view(element) + k.laneid + at, value, when=when & exists)

    k.comment("Load this warp's heads: those of the queries, then the key, then the value")
    slots, heads, weights = [warp + first for first in range(0, group + 2, warps)], [], []
    for slot in slots:
        beyond = options.heads + kv_head + (slot - group) * options.kv_heads - rows.first_head
        start = rows.start() + k.mul_wide(k.selp(slot, beyond, slot < group), given["q_head_stride"])
        heads.append(load(start, slot < group + 2))
        if options.rope == "norm":
            weight: Any = k.selp(given["q_weight"], given["k_weight"], slot < group)
            weights.append(load(weight, slot <= group))
    frequencies = (k.ld(given["frequencies"] + k.min(k.laneid + at, half - 1)) for at in has_lane)
    angles = [angle_of(k, frequency, k.cvt(f32, position)) for frequency in frequencies]
    turns = [(k.cos(angle), k.sin(angle)) for angle in angles]
    fits = appends & (position < given["capacity"])
    key_row, value_row = (Plane.of(k, given, name, kv_head, sequence).row(position) for name in options.planes)
    for number, (slot, loaded) in enumerate(zip(slots, heads, strict=True)):
        store(value_row, loaded, fits & (slot == group + 1))
        values = [k.convert(f32, value) for value in loaded]
        if weights:
            squares = functools.reduce(operator.add, (value * value for value in values))
            factor = inverse_rms(k, across_lanes(k, squares, operator.add), options.head, given["eps"])
            values = [x * k.convert(f32, weight) * factor for x, weight in zip(values, weights[number], strict=True)]
        pairs = list(zip(values, values[len(turns) :], turns, strict=False))
        rotated = [k.fma(a, cosine, -(b * sine)) for a, b, (cosine, sine) in pairs]
        rotated += [k.fma(b, cosine, a * sine) for a, b, (cosine, sine) in pairs]
        rounded = [k.convert(element, value) for value in rotated]
        store(tile.pointer.view(element) + slot * pitch, rounded, slot < group)
        store(key_row, rounded, fits & (slot == group))
    with k.for_(k.tid.x + group * pitch, (tile_rows - 1) * pitch + options.head, warps * WARP_SIZE) as at:
        k.st(tile.pointer.view(u16) + at, 0)
    k.bar_sync()
    return tile
