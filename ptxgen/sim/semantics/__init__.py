"""What each instruction computes. The scheduler runs branches and calls itself."""

from collections.abc import Sequence

from ptxgen.ir.nodes import Operand
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Slot, Value
from ptxgen.isa.types import u64
from ptxgen.sim.semantics import (
    async_copy,
    atomics,
    barriers,
    bits,
    bulk,
    compare,
    control,
    convert,
    floats,
    integers,
    launch_control,
    matrix_moves,
    mbarriers,
    memory,
    mma,
    tcgen05,
    tensors,
    video,
    warps,
    wgmma,
    wmma,
)
from ptxgen.sim.semantics.base import refuse, types_of
from ptxgen.sim.step import Compute, Flow

_CHAPTERS = (
    *(integers, bits, compare, convert, control, warps, barriers, mbarriers),
    *(memory, atomics, async_copy, bulk, tensors, matrix_moves, mma, wmma, wgmma, tcgen05, launch_control),
)
_SEMANTICS = {name: factory for chapter in _CHAPTERS for name, factory in chapter.SEMANTICS.items()}
_FLOWS: dict[str, Flow] = {
    "bra": "branch",
    "brx.idx": "branch",
    "ret": "exit",
    "exit": "exit",
    "barrier.cluster.wait": "cluster",
    "bar.warp.sync": "warp",
    **dict.fromkeys(barriers.WAITS, "barrier"),
    **dict.fromkeys(barriers.ARRIVALS, "warp"),
}


def meaning(variant: Variant, operands: Sequence[Operand]) -> Compute:
    if variant.is_video:
        return video.meaning(variant, operands)
    on_floats = variant.name in floats.SEMANTICS and types_of(variant)[-1].kind == "float"
    return (floats.SEMANTICS if on_floats else _SEMANTICS).get(variant.name, refuse)(variant)


def flow_of(variant: Variant) -> Flow:
    if variant.name.startswith("wgmma"):
        return "warpgroup"
    return _FLOWS.get(variant.name, "warp" if "sync" in variant.qualifiers else "next")


def sources_of(variant: Variant) -> dict[str, Slot]:
    """Return the operands that an instruction reads.

    `wgmma` also reads its result, and `isspacep` reads the whole of a register of either width.
    """
    if variant.name == "isspacep":
        return {"a": Value(u64)}
    return variant.slots if variant.name.startswith("wgmma") else variant.sources
