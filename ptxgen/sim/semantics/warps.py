"""Shuffles, votes and reductions across a warp."""

import functools
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Either
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.semantics import codec, floats
from ptxgen.sim.semantics.base import Factory, chosen
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, Mask, uniform

WARPGROUP = 4 * WARP_SIZE
PART_OF_A_WARP = "runs this with part of its warp; all 32 lanes of a .sync.aligned instruction must take part."

_BITS = np.uint32(1) << np.arange(WARP_SIZE, dtype=np.uint32)
_REDUCTIONS: dict[str, Any] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def ballot(lanes: Mask) -> Array:
    """Return, for each lane, the bits of a mask that belong to its warp."""
    return np.repeat(np.packbits(lanes, bitorder="little").view(np.uint32), WARP_SIZE)


def warpgroups(batch: Batch) -> Array:
    """Return the number of each lane's warpgroup."""
    return batch.block_of * -(-batch.launch.lanes_per_block // WARPGROUP) + batch.thread_of // WARPGROUP


def _own_bits(batch: Batch) -> Array:
    return np.tile(_BITS, batch.size // WARP_SIZE)


def require_whole_warps(batch: Batch) -> None:
    if batch.active is not None and (partial := batch.active & (ballot(batch.active) != 0xFFFFFFFF)).any():
        raise LaneFault(partial.argmax(), PART_OF_A_WARP)


def _partners(batch: Batch, members: Array | None) -> Array:
    """Return for each lane the mask of the lanes that it works with; without `members`, its warp's active lanes."""
    if members is None:
        return ballot(batch.active_mask())
    if (uniform(members) != 0xFFFFFFFF).any():
        outside = batch.active_mask() & (members & batch.unit(_own_bits) == 0)
        if outside.any():
            raise LaneFault(outside.argmax(), f"is not in its own mask of members, {members[outside.argmax()]:#x}.")
    return members if batch.active is None else members & ballot(batch.active)


def _shfl(variant: Variant) -> Compute:
    mode = variant.qualifiers[-2]

    def run(batch: Batch, values: Array, amount: Array, clamp: Array, members: Array | None = None) -> Any:
        partners = _partners(batch, members)
        amount, clamp = (x[:1] if x.strides == (0,) else x.reshape(-1, WARP_SIZE) for x in (amount, clamp))
        lane, amount = np.arange(WARP_SIZE), amount & 31
        segment = (clamp >> 8) & 31  # The lane bits that a shuffle leaves alone.
        first = lane & segment
        bound = first | (clamp & 31 & ~segment)
        source = {"up": lane - amount, "down": lane + amount, "bfly": lane ^ amount, "idx": first | amount & ~segment}
        in_range = source[mode] >= bound if mode == "up" else source[mode] <= bound
        origin = np.where(in_range, source[mode], lane)
        result = values.take((batch.lanes[::WARP_SIZE, None] + origin).ravel())
        if (uniform(partners) != 0xFFFFFFFF).any():
            idle = batch.active_mask() & (partners.reshape(-1, WARP_SIZE) & _BITS[origin] == 0).ravel()
            if idle.any():
                byte = batch.memory.garbage(idle, "shuffles from a lane that takes no part.")
                result = np.where(idle, np.uint32(byte * 0x01010101), result)
        if isinstance(variant.results["d"], Either):
            return [result, np.broadcast_to(in_range, (batch.size // WARP_SIZE, WARP_SIZE)).ravel()]
        return result

    return run


def _vote(variant: Variant) -> Compute:
    mode = variant.qualifiers[-2]

    def run(batch: Batch, votes: Array, members: Array | None = None) -> Any:
        partners = _partners(batch, members)
        ayes = ballot(votes) & partners
        if mode == "ballot":
            return ayes
        return ayes != 0 if mode == "any" else (ayes == partners) | ((ayes == 0) & (mode == "uni"))

    return run


def _match(variant: Variant) -> Compute:
    def run(batch: Batch, values: Array, members: Array) -> Any:
        partners, warps = _partners(batch, members), values.reshape(-1, WARP_SIZE)
        alike = np.packbits(warps[:, :, None] == warps[:, None, :], bitorder="little").view(np.uint32) & partners
        if "any" in variant.qualifiers:
            return alike
        result = np.where(alike == partners, partners, np.uint32(0))
        return [result, alike == partners] if isinstance(variant.results["d"], Either) else result

    return run


def _redux(variant: Variant) -> Compute:
    operation, on_floats = chosen(variant, _REDUCTIONS), "f32" in variant.qualifiers
    combine: Any = floats.extreme_of_two(operation, variant.qualifiers) if on_floats else _REDUCTIONS[operation]

    def run(batch: Batch, values: Array, members: Array) -> Any:
        partners = _partners(batch, members).reshape(-1, WARP_SIZE)
        values = (np.abs(values) if "abs" in variant.qualifiers else values).reshape(partners.shape)
        if not on_floats and (partners == 0xFFFFFFFF).all():
            return np.repeat(combine.reduce(values, axis=1, dtype=values.dtype), WARP_SIZE)

        def fold(total: Array, lane: int) -> Array:
            counts = (partners & _BITS[lane] != 0) & (np.arange(WARP_SIZE) != lane)
            return np.where(counts, combine(total, values[:, lane, None]), total)

        result = functools.reduce(fold, range(WARP_SIZE), values).ravel()
        return codec.canonical(result) if on_floats else result

    return run


def _elect(batch: Batch, members: Array) -> list[Array]:
    partners = _partners(batch, members)
    lowest = partners & -partners
    return [np.bitwise_count(lowest - 1).astype(np.uint32), lowest == batch.unit(_own_bits)]


def _meet(batch: Batch, members: Array) -> None:
    _partners(batch, members)


SEMANTICS: dict[str, Factory] = {
    "shfl": _shfl,
    "vote": _vote,
    "match": _match,
    "redux": _redux,
    "elect": lambda _: _elect,
    "activemask": lambda _: lambda batch: ballot(batch.active_mask()),
    "bar.warp.sync": lambda _: _meet,
}
