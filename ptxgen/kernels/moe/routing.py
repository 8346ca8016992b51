"""Routing: each token's experts and weights, and the order that sorts its rows by expert.

A pair is a token with one of its `top_k` experts; pair `token * top_k + j` is the token's jth choice.
"""

import operator
from functools import reduce
from typing import Any, Literal

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.formats.names import FloatName, float_type
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import TYPES, f32, pred, s32, u32
from ptxgen.kernels.activations import LOG2_E
from ptxgen.kernels.dependent import wait_for_inputs
from ptxgen.kernels.last_arrival import is_last_to_arrive
from ptxgen.kernels.llm.collectives import across_lanes, running_in_warp
from ptxgen.kernels.llm.limits import require_size

MAX_EXPERTS, MAX_TOP_K = 1024, WARP_SIZE
"""A warp holds a token's logits in registers, and a lane holds each of its choices."""
TOKENS_PER_BLOCK = 8
_TAKEN = -(2**31)
"""A key below that of any logit."""


@kernel(block=TOKENS_PER_BLOCK * WARP_SIZE, grid=f"cdiv(tokens, {TOKENS_PER_BLOCK})", requires="redux.sync.max.s32")
def moe_route(
    k: Builder,
    choices: Ptr[s32],
    weights: Ptr[f32],
    ranks: Ptr[u32],
    offsets: Ptr[u32],
    scores: Ptr[Any],
    ids: Ptr[Any],
    counters: Ptr[u32],
    tokens: Reg[u32],
    *,
    experts: int = 128,
    top_k: int = 8,
    dtype: FloatName = "bf16",
    id_type: Literal["none", "u32", "u64"] = "none",
    normalize: bool = True,
    sort: bool = False,
) -> None:
    """Choose each token's top_k experts by their logits, and weight them by a softmax.

    With an `id_type`, the choices are given in `ids`, and `scores` holds their weights in place of logits. An id that
    names no expert becomes `experts`, with a weight of 0. With `sort`, `ranks` gets each pair's place among its
    expert's rows, in no fixed order, and `offsets` the end of each expert's rows. That takes `experts + 1` counters.
    """
    require_size("top_k", top_k, min(MAX_TOP_K, require_size("The number of experts", experts, MAX_EXPERTS)))
    wait_for_inputs(k)
    token, floats = k.ctaid.x * TOKENS_PER_BLOCK + k.tid.x // WARP_SIZE, scores.view(float_type(dtype))
    with k.if_(token < tokens):
        pair, is_choice = token * top_k + k.laneid, k.laneid < top_k
        if id_type == "none":
            choice, weight = _top_k(k, floats + k.mul_wide(token, experts), experts, top_k, normalize)
        else:
            choice, weight = _given(k, ids.view(TYPES[id_type]) + pair, floats + pair, experts, is_choice)
        k.st(choices + pair, choice.view(s32), when=is_choice)
        k.st(weights + pair, weight, when=is_choice)
        if sort:
            with k.if_(is_choice & (choice < experts)):
                k.st(ranks + pair, k.atom("add", counters + 1 + choice, 1))
    if sort:
        k.bar_sync()
        with k.if_(k.tid.x < WARP_SIZE), k.if_(is_last_to_arrive(k, counters, k.nctaid.x)):
            _sum_counts(k, offsets, counters + 1, experts)


def _flipped(bits: Reg[s32]) -> Reg[s32]:
    """Turn a float's bits into an integer that orders as the float does, or turn that back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _top_k(k: Builder, logits: Ptr[Any], experts: int, top_k: int, normalize: bool) -> tuple[Reg[u32], Reg[f32]]:
    """Return in lane j the jth best expert and its weight. Of equal logits the first wins, and NaN beats all."""
    numbers, values = [k.laneid + first for first in range(0, experts, WARP_SIZE)], []
    for number in numbers:
        value = k.convert(f32, k.ld(logits + k.min(number, experts - 1)))
        values.append(k.selp(value + 0.0, float("-inf"), number < experts))  # The sum has one zero and one NaN.
    keys = [k.var(_flipped(value.view(s32))) for value in values]
    choice, chosen = k.var(u32, 0), k.var(f32, float("-inf"))
    with k.for_(top_k) as turn:
        best = k.redux("max", reduce(k.max, [key.get() for key in keys]))
        holders = [k.selp(number, MAX_EXPERTS, key == best) for key, number in zip(keys, numbers, strict=True)]
        winner = k.redux("min", reduce(k.min, holders))
        for key, number in zip(keys, numbers, strict=True):
            key.set(k.selp(_TAKEN, key, number == winner))
        choice.set(k.selp(winner, choice, k.laneid == turn))
        chosen.set(k.selp(_flipped(best).view(f32), chosen, k.laneid == turn))
    highest = k.shfl("idx", chosen, 0)

    def odds(logit: Reg[f32]) -> Reg[f32]:
        return k.ex2((logit - highest) * LOG2_E, ftz=True)

    own = odds(chosen)
    total = across_lanes(k, own if normalize else reduce(operator.add, map(odds, values)), operator.add)
    return choice, own / total


def _given(k: Builder, id_: Ptr[Any], weight: Ptr[Any], experts: int, exists: Reg[pred]) -> tuple[Reg[u32], Reg[f32]]:
    choice, value = k.var(u32, experts), k.var(f32, 0.0)
    with k.if_(exists):
        number, given = k.ld(id_), k.convert(f32, k.ld(weight))
        choice.set(k.selp(number if number.type is u32 else k.cvt(u32, number), experts, number < experts))
        value.set(k.selp(given, 0.0, number < experts))
    return choice, value


def _sum_counts(k: Builder, offsets: Ptr[u32], counts: Ptr[u32], experts: int) -> None:
    """One warp stores the running sums of the counts, and leaves the counts at zero."""
    numbers = [k.laneid + first for first in range(0, experts, WARP_SIZE)]
    found, earlier = k.vars(u32, len(numbers), 0), k.mov(u32, 0)
    for number, count in zip(numbers, found, strict=True):
        k.atom("exch", counts + number, 0, out=count, when=number < experts)
    for number, count in zip(numbers, found, strict=True):
        end = running_in_warp(k, count) + earlier
        k.st(offsets + number, end, when=number < experts)
        earlier = k.shfl("idx", end, WARP_SIZE - 1)
