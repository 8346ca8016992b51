"""Attention, RMS norm and SwiGLU in Triton, for the same layouts as ours. Sizes are constants wherever ours are."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _attend(
    sums,
    total,
    top,
    q,
    keys,
    values,
    start,
    stop,
    visible,
    rate,
    HEAD: tl.constexpr,
    N: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Keys from `start` to `stop`. Only a masked loop tests for the end of the cache, or for `visible`."""
    places = tl.arange(0, N)[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
    keys, values = keys + start * HEAD, values + start * HEAD
    for first in range(start, stop, N):
        if MASKED:
            numbers = first + tl.arange(0, N)
            scores = tl.dot(q, tl.load(keys + places, numbers[:, None] < stop, 0.0).T)
            scores = tl.where(numbers[None, :] < visible[:, None], scores, -float("inf"))
            v = tl.load(values + places, numbers[:, None] < stop, 0.0)
        else:
            scores = tl.dot(q, tl.load(keys + places).T)
            v = tl.load(values + places)
        new_top = tl.maximum(top, tl.max(scores, 1) * rate)
        weights, factor = tl.exp2(scores * rate - new_top[:, None]), tl.exp2(top - new_top)
        total = total * factor + tl.sum(weights, 1)
        sums = tl.dot(weights.to(q.dtype), v, sums * factor[:, None])
        top = new_top
        keys, values = keys + N * HEAD, values + N * HEAD
    return sums, total, top


@triton.jit
def _both_loops(
    q, keys, values, start, clear, stop, visible, scale, HEAD: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    sums, total, top = tl.zeros((M, HEAD), tl.float32), tl.zeros((M,), tl.float32), tl.full((M,), -1e30, tl.float32)
    rate = scale * LOG2_E
    sums, total, top = _attend(sums, total, top, q, keys, values, start, clear, visible, rate, HEAD, N, False)
    return _attend(sums, total, top, q, keys, values, clear, stop, visible, rate, HEAD, N, True)


@triton.jit
def prefill(
    out,
    q,
    keys,
    values,
    lengths,
    tokens,
    capacity,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    head, top = tl.program_id(0), tl.program_id(1) * M
    length, rows, source = tl.load(lengths), top + tl.arange(0, M), (head // GROUP).to(tl.int64) * capacity * HEAD
    places, exists = (rows[:, None] * HEADS + head) * HEAD + tl.arange(0, HEAD)[None, :], rows[:, None] < tokens
    prefix = length - tokens
    clear, stop = (prefix + top + 1) // N * N, tl.minimum(prefix + top + M, length)
    own = tl.load(q + places, exists, 0.0)
    sums, total, _ = _both_loops(
        own, keys + source, values + source, 0, clear, stop, prefix + rows + 1, scale, HEAD, M, N
    )
    tl.store(out + places, sums / total[:, None], exists)


@triton.jit
def decode(
    parts,
    tops,
    q,
    keys,
    values,
    lengths,
    capacity,
    scale,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    """The first of two launches: each block leaves its result and the logarithm of its total weight."""
    split, head, length, rows = tl.program_id(0), tl.program_id(1), tl.load(lengths), tl.arange(0, M)
    share, source = tl.cdiv(tl.cdiv(length, N), tl.num_programs(0)) * N, head.to(tl.int64) * capacity * HEAD
    start = split * share
    stop = tl.maximum(tl.minimum(start + share, length), start)
    numbers, columns, exists = head * GROUP + rows, tl.arange(0, HEAD)[None, :], rows < GROUP
    own = tl.load(q + numbers[:, None] * HEAD + columns, exists[:, None], 0.0)
    sums, total, top = _both_loops(
        own, keys + source, values + source, start, stop // N * N, stop, stop + 0 * rows, scale, HEAD, M, N
    )
    places = numbers * tl.num_programs(0) + split
    tl.store(parts + places[:, None] * HEAD + columns, sums / total[:, None], exists[:, None])
    tl.store(tops + places, top + tl.log2(total), exists)


@triton.jit
def rmsnorm(out, total, x, residual, weight, eps, WIDTH: tl.constexpr, ADD: tl.constexpr):
    columns, start = tl.arange(0, WIDTH), tl.program_id(0).to(tl.int64) * WIDTH
    values = tl.load(x + start + columns)
    if ADD:
        values += tl.load(residual + start + columns)
        tl.store(total + start + columns, values)
    values = values.to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values) * (1.0 / WIDTH) + eps)
    tl.store(out + start + columns, values * tl.load(weight + columns).to(tl.float32) * factor)


@triton.jit
def swiglu(out, gate, up, columns, stride, SPAN: tl.constexpr, FAST: tl.constexpr):
    row, own = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    g = tl.load(gate + row * stride + own, own < columns).to(tl.float32)
    u = tl.load(up + row * stride + own, own < columns).to(tl.float32)
    gated = libdevice.fast_dividef(g, 1 + tl.exp2(g * -LOG2_E)) if FAST else g * tl.sigmoid(g)
    tl.store(out + row * columns + own, gated * u, own < columns)
