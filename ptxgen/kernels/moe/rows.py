"""Moving tokens' rows to their experts, and summing what the experts make of them."""

import math
from collections.abc import Iterator
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.formats.names import FloatName
from ptxgen.isa.types import f32, s32, u32
from ptxgen.kernels.dependent import wait_for_inputs
from ptxgen.kernels.llm.limits import MAX_GRID_SIDE, Half, require_size
from ptxgen.kernels.llm.rows import RUN, Stretch
from ptxgen.kernels.moe.routing import MAX_TOP_K

THREADS = 128
SPAN = THREADS * RUN
MAX_WIDTH = SPAN * MAX_GRID_SIDE
_GRID = "tokens", f"cdiv(width, {SPAN})"


def _stretch(k: Builder, width: int, columns: Reg[u32] | int) -> Stretch:
    """This block's part of a row of `width`, of which only the first `columns` are touched."""
    return Stretch(k, THREADS, 1, columns, math.gcd(RUN, require_size("The width", width, MAX_WIDTH)), k.ctaid.y * SPAN)


def _pairs(
    k: Builder, choices: Ptr[s32], order: tuple[Ptr[u32], Ptr[u32]] | None, experts: Reg[u32], top_k: int, width: int
) -> Iterator[tuple[Reg[u32], Stretch]]:
    """For each of the token's pairs: its row, and a stretch that is empty if the pair has no expert.

    `order` is the ranks and the offsets that sort the rows. Without it, a pair's row is its own number.
    """
    for number in range(require_size("top_k", top_k, MAX_TOP_K)):
        pair = k.ctaid.x * top_k + number
        choice = k.ld(choices + pair).view(u32)
        exists, row = choice < experts, pair
        if order:
            rank, start = k.vars(u32, 2, 0)
            k.ld(order[0] + pair, out=rank, when=exists)
            k.ld(order[1] + choice + -1, out=start, when=exists & (choice > 0))
            row = start + rank
        yield row, _stretch(k, width, k.selp(k.mov(u32, width), 0, exists))


@kernel(block=THREADS, grid=_GRID)
def moe_gather(
    k: Builder,
    out: Ptr[Any],
    x: Ptr[Any],
    choices: Ptr[s32],
    ranks: Ptr[u32],
    offsets: Ptr[u32],
    tokens: Reg[u32],
    experts: Reg[u32],
    *,
    width: int = 2048,
    top_k: int = 8,
    dtype: Half = "bf16",
) -> None:
    """Copy each token's row to its place among the rows of each of its experts."""
    wait_for_inputs(k)
    k.ret(when=k.ctaid.x >= tokens)
    values = _stretch(k, width, width).load(x, dtype, k.ctaid.x)
    for row, stretch in list(_pairs(k, choices, (ranks, offsets), experts, top_k, width)):
        values.store(stretch.tile(out, dtype, row, width))


@kernel(block=THREADS, grid=_GRID)
def moe_combine(
    k: Builder,
    out: Ptr[Any],
    rows: Ptr[Any],
    residual: Ptr[Any],
    choices: Ptr[s32],
    weights: Ptr[f32],
    ranks: Ptr[u32],
    offsets: Ptr[u32],
    tokens: Reg[u32],
    experts: Reg[u32],
    *,
    width: int = 2048,
    top_k: int = 8,
    dtype: Half = "bf16",
    out_dtype: FloatName = "bf16",
    residual_dtype: str = "none",
    sort: bool = False,
) -> None:
    """Sum the rows that a token's experts returned, each times its weight, in f32 and in the order of its choices.

    With `sort` the rows are sorted by expert, as `moe_gather` leaves them; otherwise they are in the pairs' order.
    """
    wait_for_inputs(k)
    k.ret(when=k.ctaid.x >= tokens)
    whole, token = _stretch(k, width, width), k.ctaid.x
    total = whole.zeros(f32) if residual_dtype == "none" else whole.load(residual, residual_dtype, token).to(f32)
    pairs = list(_pairs(k, choices, (ranks, offsets) if sort else None, experts, top_k, width))
    factors = [k.ld(weights + token * top_k + number) for number in range(top_k)]
    for values, factor in zip([stretch.load(rows, dtype, row, width) for row, stretch in pairs], factors, strict=True):
        total = values.to(f32).map(k.fma, factor, total)
    total.store(whole.tile(out, out_dtype, token))
