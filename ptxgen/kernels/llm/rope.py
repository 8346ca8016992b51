"""The rotary embedding, and the cache of keys and values."""

import math
import operator
import struct
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import TYPES, f32, u32, u64
from ptxgen.kernels import dependent
from ptxgen.kernels.attention.options import require_head
from ptxgen.kernels.cast.tiling import power_above
from ptxgen.kernels.llm.collectives import across_lanes
from ptxgen.kernels.llm.limits import Half, group_of
from ptxgen.kernels.llm.norm import inverse_rms
from ptxgen.kernels.llm.products import product, sum_of_squares
from ptxgen.kernels.llm.rows import RUN
from ptxgen.tiles.copy import TiledCopy
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.tensor import GlobalTensor

TOKENS = 16
"""The tokens of a block, which takes one head."""

_TURN = 1 / math.tau
(_TURN_HIGH,) = struct.unpack("f", struct.pack("f", _TURN))


def angle_of(k: Builder, frequency: Reg[f32], position: Reg[f32]) -> Reg[f32]:
    """The exact product, less its whole turns. A pair of f32 holds the turns, so none of their fraction is lost."""
    high = frequency * _TURN_HIGH
    low = k.fma(frequency, _TURN - _TURN_HIGH, k.fma(frequency, _TURN_HIGH, -high))
    whole = k.cvt(f32, position * high, rounding="rni")
    return k.fma(position, low, k.fma(position, high, -whole)) * math.tau


def _width(head: int) -> int:
    """The columns of a tile of half a head. A row has a power of two of lanes, of which some may be idle."""
    return power_above(require_head(head) // 2)


@kernel(block=lambda head, **_: TOKENS * _width(head) // RUN, grid=(f"cdiv(tokens, {TOKENS})", "heads + 2 * kv_heads"))
def rope_cache(
    k: Builder,
    q: Ptr[Any],
    k_cache: Ptr[Any],
    v_cache: Ptr[Any],
    qkv: Ptr[Any],
    q_weight: Ptr[Any],
    k_weight: Ptr[Any],
    frequencies: Ptr[f32],
    positions: Ptr[u32],
    tokens: Reg[u32],
    stride: Reg[u32],
    capacity: Reg[u32],
    eps: Reg[f32],
    *,
    heads: int = 32,
    kv_heads: int = 8,
    head: int = 128,
    dtype: Half = "bf16",
    norm: bool = True,
) -> None:
    """Rotate queries and keys by position, perhaps after a norm of each head; append keys and values to a cache."""
    group_of(heads, kv_heads)
    element, half, top, number, sequence = TYPES[dtype], head // 2, k.ctaid.x * TOKENS, k.ctaid.y, k.ctaid.z
    width = _width(head)
    copy = TiledCopy.row_major(dtype, (TOKENS, width), TOKENS * width // RUN).get_slice(k)
    dependent.wait_for_inputs(k)
    start, is_query = k.ld(positions + sequence), number < heads

    def halves(pointer: Ptr[Any], rows: Any, pitch: Any) -> list[GlobalTensor]:
        tensor = GlobalTensor.of(k, pointer.view(element), (rows, head), (pitch, 1), align=RUN).narrow(0, top, TOKENS)
        return [part.narrow(1, 0, width) for part in (tensor[:, :half], tensor[:, half:])]

    def line(pointer: Ptr[Any]) -> Fragment:
        return copy.load(GlobalTensor.of(k, pointer, (TOKENS, half), (0, 1)).narrow(1, 0, width))

    def append(cache: Ptr[Any], first_head: int, parts: list[Fragment]) -> None:
        used = k.min(start, capacity)
        place = (
            cache.view(element)
            + k.mad_wide(sequence * kv_heads + number - first_head, capacity, k.cvt(u64, used)) * head
        )
        for part, tile in zip(parts, halves(place, k.min(tokens, capacity - used), head), strict=True):
            part.store(tile)

    source = qkv.view(element) + k.mul_wide(sequence * tokens, stride) + number * head
    parts = [copy.load(tile) for tile in halves(source, tokens, stride)]
    with k.if_(number >= heads + kv_heads):
        append(v_cache, heads + kv_heads, parts)
        k.ret()
    if norm:
        k.comment("Normalise the head")
        weight = k.selp(q_weight.view(element), k_weight.view(element), is_query)
        squares = across_lanes(k, sum_of_squares(parts[0]) + sum_of_squares(parts[1]), operator.add, width // RUN)
        factor = inverse_rms(k, squares, head, eps)
        parts = [product(part, line(weight + at)) * factor for part, at in zip(parts, (0, half), strict=True)]
    k.comment("Rotate")
    a, b = (part.to(f32) for part in parts)
    position = k.cvt(f32, start + top + a.coordinates()[0][0])
    angles = line(frequencies).map(lambda frequency: angle_of(k, frequency, position))
    cosines, sines = angles.map(k.cos), angles.map(k.sin)
    parts = [a.map(k.fma, cosines, (b * sines).map(operator.neg)).to(dtype), b.map(k.fma, cosines, a * sines).to(dtype)]
    with k.if_(is_query):
        place = q.view(element) + k.mul_wide(sequence * tokens, heads * head) + number * head
        for part, tile in zip(parts, halves(place, tokens, heads * head), strict=True):
            part.store(tile)
    with k.else_():
        append(k_cache, heads, parts)
