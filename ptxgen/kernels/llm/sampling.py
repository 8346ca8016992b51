"""Choosing the next token: the likeliest, or a draw by one block that needs no workspace."""

import functools
import math
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.formats.names import FloatName
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import f32, u32, u64
from ptxgen.kernels.dependent import wait_for_inputs
from ptxgen.kernels.last_arrival import is_last_to_arrive
from ptxgen.kernels.llm.limits import Align
from ptxgen.kernels.llm.logits import THREADS, Logits, odds, publish, random_number, rate_of, value_of
from ptxgen.kernels.llm.rows import RUN

SPLIT_THREADS = 128
SPLIT_COUNTERS = 4
"""For each row of `argmax_split`: the highest rank so far, in two words, and the count of blocks that have arrived."""
_WHOLE = 2.0**31
"""What the kept tokens weigh together. Integer weights have the same sum in any order."""


@kernel(block=THREADS, grid=1)
def argmax(
    k: Builder,
    tokens: Ptr[u32],
    logits: Ptr[Any],
    positions: Ptr[u32],
    vocabulary: Reg[u32],
    added: Reg[u32],
    *,
    dtype: FloatName = "f32",
    align: Align = 8,
    advance: bool = False,
) -> None:
    """Find each row's largest logit, the first of equals, and perhaps advance the row's position."""
    wait_for_inputs(k)
    publish(k, tokens, Logits(k, logits, vocabulary, dtype, align).best(), positions if advance else None, added)


@kernel(block=SPLIT_THREADS, grid=(1, f"cdiv(vocabulary, {SPLIT_THREADS * RUN})"))
def argmax_split(
    k: Builder,
    tokens: Ptr[u32],
    logits: Ptr[Any],
    positions: Ptr[u32],
    counters: Ptr[u32],
    vocabulary: Reg[u32],
    added: Reg[u32],
    *,
    dtype: FloatName = "f32",
    align: Align = 8,
    advance: bool = False,
) -> None:
    """Find each row's largest logit as `argmax` does, with any number of blocks sharing each row."""
    wait_for_inputs(k)
    best = Logits(k, logits, vocabulary, dtype, align, SPLIT_THREADS, split=True).best()
    k.ret(when=k.tid.x >= WARP_SIZE)
    own, leads = counters + k.ctaid.x * SPLIT_COUNTERS, k.tid.x == 0
    k.red("max", own.view(u64), best, when=leads)
    with k.if_(is_last_to_arrive(k, own + 2, k.nctaid.y) & leads):
        publish(k, tokens, k.atom("exch", own.view(u64), 0), positions if advance else None, added)


@kernel(block=THREADS, grid=1, requires="redux.sync.add.u32")
def sample(
    k: Builder,
    tokens: Ptr[u32],
    logits: Ptr[Any],
    positions: Ptr[u32],
    vocabulary: Reg[u32],
    added: Reg[u32],
    seed: Reg[u64],
    temperature: Reg[f32],
    top_k: Reg[u32],
    top_p: Reg[f32],
    *,
    dtype: FloatName = "f32",
    align: Align = 8,
    advance: bool = False,
) -> None:
    """Draw a token from each row of logits, by a seed and the row's position, with a temperature, top-k and top-p."""
    wait_for_inputs(k)
    row, random = (
        Logits(k, logits, vocabulary, dtype, align),
        random_number(k, seed, k.ctaid.x, k.ld(positions + k.ctaid.x)),
    )
    chosen = k.var(row.best(), name="chosen")
    top = value_of(k, chosen)
    with k.if_((temperature > 0.0) & (abs(top) < math.inf)):
        rate, floor = rate_of(k, temperature), k.var(u64, 0, name="floor")
        relative = functools.partial(odds, k, top=top, rate=rate)

        def share(unit: Reg[f32], value: Reg[f32]) -> Reg[u32]:
            return k.cvt(u32, relative(value) * unit, rounding="rni")

        with k.if_((top_k > 0) & (top_k < vocabulary)):
            k.comment("Top-k")
            floor.set(row.select(floor, lambda _: k.mov(u32, 1), lambda _: top_k))
        weight = functools.partial(share, _WHOLE / row.total(floor, relative))
        with k.if_(top_p < 1.0):
            k.comment("Top-p")
            floor.set(row.select(floor, weight, lambda total: k.cvt(u32, k.cvt(f32, total) * top_p, rounding="rpi")))
        k.comment("The draw")
        chosen.set(row.select(floor, weight, lambda total: k.mul_hi(random, total) + 1))
    publish(k, tokens, chosen, positions if advance else None, added)
