"""Combining one value from each thread of a warp, or of a block."""

from collections.abc import Callable
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import u32
from ptxgen.kernels.cast.tiling import power_above

Combine = Callable[[Reg[Any], Reg[Any]], Reg[Any]]


def across_lanes(k: Builder, value: Reg[Any], combine: Combine, lanes: int = WARP_SIZE) -> Reg[Any]:
    """Over each run of `lanes`, a power of two. Every lane gets the result."""
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
        if value.type.bits == 64:
            other = k.pack([k.shfl("bfly", word, distance) for word in k.unpack(value, u32)]).view(value.type)
        else:
            other = k.shfl("bfly", value, distance)
        value = combine(value, other)
    return value


def across_block(k: Builder, value: Reg[Any], combine: Combine, threads: int) -> Reg[Any]:
    """For an operation that 0 leaves alone. In a loop, a barrier must stand between two trips through it."""
    value, warps = across_lanes(k, value, combine), threads // WARP_SIZE
    if warps == 1:
        return value
    shares, lanes = k.shared(value.type, warps), power_above(warps)
    k.st(shares + k.tid.x // WARP_SIZE, value, when=k.laneid == 0)
    k.bar_sync()
    number = k.tid.x % lanes
    k.ld(shares + number, out=(share := k.var(value.type, 0)), when=None if lanes == warps else number < warps)
    return across_lanes(k, share, combine, lanes)


def _running_in_warp(k: Builder, value: Reg[u32]) -> Reg[u32]:
    for distance in (1, 2, 4, 8, 16):
        earlier, exists = k.shfl("up", value, distance, pair=True)
        value = value + k.selp(earlier, 0, exists)
    return value


def running_sum(k: Builder, value: Reg[u32]) -> tuple[Reg[u32], Reg[u32]]:
    """In a block of 32 warps: the sum up to and with this thread's value, and that of all."""
    within, shares, warp = _running_in_warp(k, value), k.shared(u32, WARP_SIZE), k.tid.x // WARP_SIZE
    k.st(shares + warp, within, when=k.laneid == WARP_SIZE - 1)
    k.bar_sync()
    share = k.ld(shares + k.laneid)
    return within + k.redux("add", k.selp(share, 0, k.laneid < warp)), k.redux("add", share)
