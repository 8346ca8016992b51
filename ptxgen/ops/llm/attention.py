"""Filling a cache of keys and values, and attending to it."""

from __future__ import annotations

from typing import Any

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype
from ptxgen.kernels.llm import attention_launches as launches
from ptxgen.kernels.llm.limits import require_number
from ptxgen.ops import tracing
from ptxgen.ops.call import Call, Given
from ptxgen.ops.launching import chip_of
from ptxgen.ops.tracing import Tensor, is_traced, torch_op
from ptxgen.runtime.device import Device


def _caches(call: Call, k_cache: Any, v_cache: Any, head: int | None = None) -> tuple[Given, Given]:
    keys, first = call.given("k_cache", k_cache), call.first
    _, kv_heads, capacity, own_head = keys.with_axes("batch", "kv_heads", "capacity", "head")
    keys.require((first.shape[0], kv_heads, capacity, own_head if head is None else head), first.dtype)
    return keys, call.given("v_cache", v_cache).require(keys.shape, keys.dtype)


def _scale(scale: Any) -> float | None:
    return None if scale is None else require_number("scale", scale, 2.0**-100, 2.0**100)


def rope_cache(
    qkv: Any,
    k_cache: Any,
    v_cache: Any,
    frequencies: Any,
    positions: Any = 0,
    *,
    q_weight: Any = None,
    k_weight: Any = None,
    eps: float = 1e-6,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Rotate the queries and keys of `qkv[batch, tokens, (heads + 2 * kv_heads) * head]`, and give the queries.

    Keys and values go into the caches, each `[batch, kv_heads, capacity, head]`, in place and from each sequence's
    position on. With weights, each head of queries and keys is RMS-normalised first.
    """
    if is_traced(qkv):
        positions = tracing.counts(qkv, positions, qkv.shape[:1])
        arguments = qkv, k_cache, v_cache, frequencies, positions, q_weight, k_weight, eps
        return tracing.into(out, tracing.trace("rope_cache", device, *arguments))
    return run_rope_cache(qkv, k_cache, v_cache, frequencies, positions, q_weight, k_weight, eps, out, device)


def run_rope_cache(
    qkv: Any,
    k_cache: Any,
    v_cache: Any,
    frequencies: Any,
    positions: Any,
    q_weight: Any,
    k_weight: Any,
    eps: float,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    qkv = (call := Call("qkv", qkv, device)).first
    (batch, tokens, width), caches = qkv.with_axes("batch", "tokens", "width"), _caches(call, k_cache, v_cache)
    (_, kv_heads, capacity, head), eps = caches[0].shape, require_number("eps", eps)
    if not head or width % head or (heads := width // head - 2 * kv_heads) < 1:
        raise InputError(f"For this cache a row of qkv has (heads + {2 * kv_heads}) * {head} values, not {width}.")
    if (norm := q_weight is not None) != (k_weight is not None):
        raise InputError("The norm takes both q_weight and k_weight; give the two, or neither.")
    launch = launches.rope_cache(tokens, heads, kv_heads, head, capacity, batch, qkv.half, norm)
    if tokens > capacity:
        raise InputError(f"{tokens} tokens do not fit in a cache for {capacity}; make a larger one.")
    named = {"q_weight": q_weight, "k_weight": k_weight}
    weights = {name: call.given(name, x).require((head,), qkv.dtype) for name, x in named.items() if norm}
    frequencies = call.given("frequencies", frequencies).require((head // 2,), as_dtype("f32"))
    with call:
        starts = call.counts("positions", positions, (batch,), capacity - tokens)
        q, (keys, values) = call.output((batch, tokens, heads, head), qkv.dtype, out), map(call.changed, caches)
        inputs = {"qkv": qkv, "frequencies": frequencies, "positions": starts, **weights}
        call.run(launch, q=q, k_cache=keys, v_cache=values, eps=eps, **inputs)
        return call.give(q)


def _fake_rope_cache(qkv: Any, k_cache: Any, **_: Any) -> Any:
    kv_heads, head = k_cache.shape[1], k_cache.shape[3]
    return qkv.new_empty((*qkv.shape[:2], qkv.shape[2] // head - 2 * kv_heads, head))


@torch_op("rope_cache", _fake_rope_cache, mutates=("k_cache", "v_cache"))
def _rope_cache(
    qkv: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    frequencies: Tensor,
    positions: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    on: str | None = None,
) -> Tensor:
    return run_rope_cache(qkv, k_cache, v_cache, frequencies, positions, q_weight, k_weight, eps, None, on)


def fmha_prefill(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    lengths: Any = None,
    *,
    counts: Any = None,
    causal: bool = True,
    scale: float | None = None,
    static: bool = False,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Attention of `q[batch, tokens, heads, head]` to the first `lengths` keys of each sequence; by default to all.

    A sequence has `counts` queries, by default `tokens`, and they are the last of its keys. With `static`, the kernel
    is built for these sizes alone.
    """
    if is_traced(q):
        lengths, counts = tracing.counts(q, lengths, q.shape[:1]), tracing.counts(q, counts, q.shape[:1])
        arguments = q, k_cache, v_cache, lengths, counts, causal, scale, static
        return tracing.into(out, tracing.trace("fmha_prefill", device, *arguments))
    return run_fmha_prefill(q, k_cache, v_cache, lengths, counts, causal, scale, static, out, device)


def run_fmha_prefill(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    lengths: Any,
    counts: Any,
    causal: bool,
    scale: float | None,
    static: bool,
    out: Any = None,
    device: Device | str | None = None,
    added: int = 0,
) -> Any:
    """The kernel adds `added` to each length, so that a model can pass the positions from before its step."""
    q = (call := Call("q", q, device)).first
    batch, tokens, heads, head = q.with_axes("batch", "tokens", "heads", "head")
    _, kv_heads, capacity, _ = (caches := _caches(call, k_cache, v_cache, head))[0].shape
    if static and lengths is not None:
        raise InputError("A static kernel attends to the whole cache; leave out lengths, or static.")
    launch = launches.fmha_prefill(
        tokens, heads, kv_heads, head, capacity, batch, q.half, causal, counts is not None, static
    )
    with call:
        lengths = call.counts("lengths", capacity if lengths is None else lengths, (batch,), capacity)
        counts = None if counts is None else call.counts("counts", counts, (batch,), tokens)
        inputs = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "lengths": lengths, "counts": counts}
        call.run(launch, out=(out := call.output(q.shape, q.dtype, out)), added=added, scale=_scale(scale), **inputs)
        return call.give(out)


def _fake_attention(q: Any, **_: Any) -> Any:
    return q.new_empty(q.shape)


@torch_op("fmha_prefill", _fake_attention)
def _fmha_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | None,
    counts: Tensor | None,
    causal: bool,
    scale: float | None,
    static: bool,
    on: str | None = None,
) -> Tensor:
    return run_fmha_prefill(q, k_cache, v_cache, lengths, counts, causal, scale, static, None, on)


def fmha_decode(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    lengths: Any = None,
    *,
    scale: float | None = None,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Attention of `q[batch, heads, head]` to the first `lengths` keys of each sequence; by default to all."""
    if is_traced(q):
        lengths = tracing.counts(q, lengths, q.shape[:1])
        return tracing.into(out, tracing.trace("fmha_decode", device, q, k_cache, v_cache, lengths, scale))
    return run_fmha_decode(q, k_cache, v_cache, lengths, scale, out, device)


def run_fmha_decode(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    lengths: Any,
    scale: float | None,
    out: Any = None,
    device: Device | str | None = None,
    added: int = 0,
) -> Any:
    """`added` is as for `run_fmha_prefill`."""
    q = (call := Call("q", q, device)).first
    batch, heads, head = q.with_axes("batch", "heads", "head")
    _, kv_heads, capacity, _ = (caches := _caches(call, k_cache, v_cache, head))[0].shape
    launch = launches.fmha_decode(heads, kv_heads, head, capacity, chip_of(call.device).sms, batch, q.half)
    with call:
        lengths = call.counts("lengths", capacity if lengths is None else lengths, (batch,), capacity)
        inputs = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "lengths": lengths}
        call.run(launch, out=(out := call.output(q.shape, q.dtype, out)), added=added, scale=_scale(scale), **inputs)
        return call.give(out)


@torch_op("fmha_decode", _fake_attention)
def _fmha_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor | None, scale: float | None, on: str | None = None
) -> Tensor:
    return run_fmha_decode(q, k_cache, v_cache, lengths, scale, None, on)
