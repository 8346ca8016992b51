"""Attention in Triton as it is written for Hopper: tiles come by TMA, and the products become `wgmma`."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def prefill(out, queries, keys, values, length, scale, HEAD: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    """One head, with no mask: the loop that causal attention spends its time in too."""
    top, rate = tl.program_id(0) * M, scale * LOG2_E
    q, output = queries.load([top, 0]), tl.zeros((M, HEAD), tl.float32)
    total, largest = tl.zeros((M,), tl.float32), tl.full((M,), -1e30, tl.float32)
    for first in range(0, length, N):
        scores = tl.dot(q, keys.load([first, 0]).T)
        following = tl.maximum(largest, tl.max(scores, 1) * rate)
        weights, factor = tl.exp2(scores * rate - following[:, None]), tl.exp2(largest - following)
        total = total * factor + tl.sum(weights, 1)
        output = tl.dot(weights.to(q.dtype), values.load([first, 0]), output * factor[:, None])
        largest = following
    places = (top + tl.arange(0, M))[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
    tl.store(out + places, output / total[:, None])
