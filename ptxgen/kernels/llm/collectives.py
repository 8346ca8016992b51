"""Combining one value from each thread of a warp, or of a block."""

import operator
from collections.abc import Callable
from typing import Any, Literal

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import u32
from ptxgen.kernels.cast.tiling import power_above

Combine = Callable[[Reg[Any], Reg[Any]], Reg[Any]]


def _shuffle(k: Builder, mode: Literal["bfly", "up"], value: Reg[Any], distance: int) -> Reg[Any]:
    if value.type.bits == 64:
        return k.pack([k.shfl(mode, word, distance) for word in k.unpack(value, u32)]).view(value.type)
    return k.shfl(mode, value, distance)


def across_lanes(k: Builder, value: Reg[Any], combine: Combine, lanes: int = WARP_SIZE) -> Reg[Any]:
    """Combine the values of each run of `lanes`, a power of two. Every lane gets its run's result."""
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
        value = combine(value, _shuffle(k, "bfly", value, distance))
    return value


def across_block(k: Builder, value: Reg[Any], combine: Combine, threads: int) -> Reg[Any]:
    """Combine a block's values by an operation whose identity is 0. A loop needs a barrier between two calls."""
    value, warps = across_lanes(k, value, combine), threads // WARP_SIZE
    if warps == 1:
        return value
    shares, lanes = k.shared(value.type, warps), power_above(warps)
    k.st(shares + k.tid.x // WARP_SIZE, value, when=k.laneid == 0)
    k.bar_sync()
    number = k.tid.x % lanes
    k.ld(shares + number, out=(share := k.var(value.type, 0)), when=None if lanes == warps else number < warps)
    return across_lanes(k, share, combine, lanes)


def running_in_warp(k: Builder, value: Reg[Any]) -> Reg[Any]:
    for distance in (1, 2, 4, 8, 16):
        value = value + k.selp(_shuffle(k, "up", value, distance), 0, k.laneid >= distance)
    return value


def running_sum(k: Builder, value: Reg[Any]) -> tuple[Reg[Any], Reg[Any]]:
    """In a block of 32 warps: the sum of the integers up to and including this thread's, and the sum of all."""
    within, shares, warp = running_in_warp(k, value), k.shared(value.type, WARP_SIZE), k.tid.x // WARP_SIZE
    k.st(shares + warp, within, when=k.laneid == WARP_SIZE - 1)
    k.bar_sync()
    share = k.ld(shares + k.laneid)
    before, total = (
        k.redux("add", x) if value.type is u32 else across_lanes(k, x, operator.add)
        for x in (k.selp(share, 0, k.laneid < warp), share)
    )
    return within + before, total
