"""Filling a cache of keys and values, and attending to it."""

from typing import Any

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype
from ptxgen.kernels.llm import setups
from ptxgen.ops.homes import is_traced
from ptxgen.ops.llm.call import U32, Call, Given
from ptxgen.ops.product import chip_of
from ptxgen.runtime.device import Device


def _caches(call: Call, k_cache: Any, v_cache: Any, head: int | None = None) -> tuple[Given, Given]:
    keys, first = call.given("k_cache", k_cache), call.first
    _, kv_heads, capacity, own_head = keys.with_axes("batch", "kv_heads", "capacity", "head")
    keys.require((first.shape[0], kv_heads, capacity, own_head if head is None else head), first.dtype)
    return keys, call.given("v_cache", v_cache).require(keys.shape, keys.dtype)


def _scale(scale: Any, head: int) -> float:
    return head**-0.5 if scale is None else setups.require_number("scale", scale, 2.0**-100, 2.0**100)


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
    device: Device | str | None = None,
) -> Any:
    """Rotate the queries and keys of `qkv[batch, tokens, (heads + 2 * kv_heads) * head]`, and give the queries.

    Keys and values go into the caches, each `[batch, kv_heads, capacity, head]`, in place and from each sequence's
    position on. With weights, each head of queries and keys is RMS-normalised first.
    """
    if is_traced(qkv):
        from ptxgen.ops import torch_llm

        positions = torch_llm.counts(qkv, positions, qkv.shape[:1])
        return torch_llm.trace(
            "rope_cache", device, qkv, k_cache, v_cache, frequencies, positions, q_weight, k_weight, eps
        )
    return run_rope_cache(qkv, k_cache, v_cache, frequencies, positions, q_weight, k_weight, eps, device)


def run_rope_cache(
    qkv: Any,
    k_cache: Any,
    v_cache: Any,
    frequencies: Any,
    positions: Any,
    q_weight: Any,
    k_weight: Any,
    eps: float,
    device: Device | str | None = None,
) -> Any:
    qkv = (call := Call("qkv", qkv, device)).first
    (batch, tokens, width), caches = qkv.with_axes("batch", "tokens", "width"), _caches(call, k_cache, v_cache)
    (_, kv_heads, capacity, head), eps = caches[0].shape, setups.require_number("eps", eps)
    if not head or width % head or (heads := width // head - 2 * kv_heads) < 1:
        raise InputError(f"For this cache a row of qkv has (heads + {2 * kv_heads}) * {head} values, not {width}.")
    if (norm := q_weight is not None) != (k_weight is not None):
        raise InputError("The norm takes both q_weight and k_weight; give the two, or neither.")
    setup = setups.rope_cache(tokens, heads, kv_heads, head, capacity, batch, qkv.half, norm)
    if tokens > capacity:
        raise InputError(f"{tokens} tokens do not fit in a cache for {capacity}; make a larger one.")
    named = {"q_weight": q_weight, "k_weight": k_weight}
    weights = [call.given(name, x).require((head,), qkv.dtype) if norm else None for name, x in named.items()]
    frequencies = call.given("frequencies", frequencies).require((head // 2,), as_dtype("f32"))
    with call.on_stream():
        starts = call.counts("positions", positions, (batch,), capacity - tokens)
        q, inputs = call.empty((batch, tokens, heads, head), qkv.dtype), map(call.take, (qkv, *weights, frequencies))
        call.launch_on(caches, setup, [q], [*inputs, starts, tokens, width, capacity, eps])
        return call.home.give(q)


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
    device: Device | str | None = None,
) -> Any:
    """Attention of `q[batch, tokens, heads, head]` to the first `lengths` keys of each sequence; by default to all.

    A sequence has `counts` queries, by default `tokens`, and they are the last of its keys. With `static`, the kernel
    is built for these sizes alone.
    """
    if is_traced(q):
        from ptxgen.ops import torch_llm

        lengths, counts = torch_llm.counts(q, lengths, q.shape[:1]), torch_llm.counts(q, counts, q.shape[:1])
        return torch_llm.trace("fmha_prefill", device, q, k_cache, v_cache, lengths, counts, causal, scale, static)
    return run_fmha_prefill(q, k_cache, v_cache, lengths, counts, causal, scale, static, device)


def run_fmha_prefill(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    lengths: Any,
    counts: Any,
    causal: bool,
    scale: float | None,
    static: bool,
    device: Device | str | None = None,
) -> Any:
    q = (call := Call("q", q, device)).first
    batch, tokens, heads, head = q.with_axes("batch", "tokens", "heads", "head")
    _, kv_heads, capacity, _ = (caches := _caches(call, k_cache, v_cache, head))[0].shape
    if static and lengths is not None:
        raise InputError("A static kernel attends to the whole cache; leave out lengths, or static.")
    setup = setups.fmha_prefill(
        tokens, heads, kv_heads, head, capacity, batch, q.half, causal, counts is not None, static
    )
    with call.on_stream():
        lengths = call.counts("lengths", capacity if lengths is None else lengths, (batch,), capacity)
        counts = 0 if counts is None else call.counts("counts", counts, (batch,), tokens)
        out, inputs = call.empty(q.shape, q.dtype), map(call.take, (q, *caches))
        call.launch(setup, out, *inputs, lengths, counts, 0, tokens, capacity, _scale(scale, head))
        return call.home.give(out)


def fmha_decode(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    lengths: Any = None,
    *,
    scale: float | None = None,
    device: Device | str | None = None,
) -> Any:
    """Attention of `q[batch, heads, head]` to the first `lengths` keys of each sequence; by default to all."""
    if is_traced(q):
        from ptxgen.ops import torch_llm

        lengths = torch_llm.counts(q, lengths, q.shape[:1])
        return torch_llm.trace("fmha_decode", device, q, k_cache, v_cache, lengths, scale)
    return run_fmha_decode(q, k_cache, v_cache, lengths, scale, device)


def run_fmha_decode(
    q: Any, k_cache: Any, v_cache: Any, lengths: Any, scale: float | None, device: Device | str | None = None
) -> Any:
    q = (call := Call("q", q, device)).first
    batch, heads, head = q.with_axes("batch", "heads", "head")
    _, kv_heads, capacity, _ = (caches := _caches(call, k_cache, v_cache, head))[0].shape
    setup = setups.fmha_decode(heads, kv_heads, head, capacity, chip_of(call.device).sms, batch, q.half)
    with call.on_stream():
        lengths = call.counts("lengths", capacity if lengths is None else lengths, (batch,), capacity)
        call.device.clear(counters := call.empty((setup.counters,), U32))
        out, partials = call.empty(q.shape, q.dtype), call.empty((setup.partials,), "f32")
        inputs = map(call.take, (q, *caches))
        call.launch(setup, out, *inputs, lengths, partials, counters, 0, capacity, _scale(scale, head))
        return call.home.give(out)
