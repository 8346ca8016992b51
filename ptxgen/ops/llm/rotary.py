"""The rotary embedding with the cache's append: alone, and fused with the attention of one new token."""

from __future__ import annotations

from typing import Any

from ptxgen.errors import InputError
from ptxgen.kernels.attention import launches
from ptxgen.kernels.llm.limits import require_number
from ptxgen.ops import tracing
from ptxgen.ops.call import Call
from ptxgen.ops.launching import chip_of
from ptxgen.ops.llm.attending import Attending, Scoring
from ptxgen.ops.llm.kv_cache import F32, KvCache, Stored
from ptxgen.ops.replays import replayed
from ptxgen.ops.tracing import Tensor, is_traced, torch_op
from ptxgen.runtime.device import Device


def _heads(width: int, kv_heads: int, head: int) -> int:
    """The number of query heads in a row of `qkv`."""
    if not head or width % head or (heads := width // head - 2 * kv_heads) < 1:
        raise InputError(f"For this cache a row of qkv has (heads + {2 * kv_heads}) * {head} values, not {width}.")
    return heads


def _rotation(call: Call, head: int, frequencies: Any, q_weight: Any, k_weight: Any, eps: float) -> dict[str, Any]:
    """The kernel's arguments for the rotation, and for the norm ahead of it."""
    if (q_weight is None) != (k_weight is None):
        raise InputError("The norm takes both q_weight and k_weight; give the two, or neither.")
    weights = {} if q_weight is None else {"q_weight": q_weight, "k_weight": k_weight}
    named: dict[str, Any] = {
        name: call.given(name, x).require((head,), call.first.dtype) for name, x in weights.items()
    }
    named["frequencies"] = call.given("frequencies", frequencies).require((head // 2,), F32)
    return named | {"eps": require_number("eps", eps)}


@replayed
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
    """Rotate the queries and keys of `qkv[batch, tokens, (heads + 2 * kv_heads) * head]`, and return the queries.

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
    (batch, tokens, width), keys = qkv.with_axes("batch", "tokens", "width"), call.given("k_cache", k_cache)
    _, kv_heads, capacity, head = keys.with_axes("batch", "kv_heads", "capacity", "head")
    keys.require((batch, kv_heads, capacity, head), qkv.dtype)
    caches = keys, call.given("v_cache", v_cache).require(keys.shape, keys.dtype)
    heads, inputs = _heads(width, kv_heads, head), _rotation(call, head, frequencies, q_weight, k_weight, eps)
    launch = launches.rope_cache(tokens, heads, kv_heads, head, capacity, batch, qkv.half, q_weight is not None)
    if tokens > capacity:
        raise InputError(f"{tokens} tokens do not fit in a cache for {capacity}; make a larger one.")
    with call:
        starts = call.counts("positions", positions, (batch,), capacity - tokens)
        q, (keys, values) = call.output((batch, tokens, heads, head), qkv.dtype, out), map(call.changed, caches)
        call.run(launch, q=q, k_cache=keys, v_cache=values, qkv=qkv, positions=starts, **inputs)
        return call.give(q)


def _fake_heads(qkv: Any, k_cache: Any, **_: Any) -> Any:
    kv_heads, head = k_cache.shape[1], k_cache.shape[3]
    return qkv.new_empty((*qkv.shape[:-1], qkv.shape[-1] // head - 2 * kv_heads, head))


@torch_op("rope_cache", _fake_heads, mutates=("k_cache", "v_cache"))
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


@replayed
def rope_decode(
    qkv: Any,
    k_cache: Any,
    v_cache: Any,
    frequencies: Any,
    positions: Any,
    *,
    q_weight: Any = None,
    k_weight: Any = None,
    eps: float = 1e-6,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Do `rope_cache` and then `fmha_decode` in one launch, and return the attention as `[batch, heads, head]`.

    `qkv` is `[batch, (heads + 2 * kv_heads) * head]`, one new token of each sequence. `positions` counts the keys that
    are in the caches before it.
    """
    rotation, scoring = (q_weight, k_weight, eps), Scoring(scale, window, softcap, sinks)
    if is_traced(qkv):
        arguments = qkv, k_cache, v_cache, frequencies, tracing.counts(qkv, positions, qkv.shape[:1]), *rotation
        return tracing.into(out, tracing.trace("rope_decode", device, *arguments, scale, window, softcap, sinks))
    return _run_rope_decode(qkv, k_cache, v_cache, positions, (frequencies, *rotation), scoring, out, device)


def _run_rope_decode(
    qkv: Any,
    k_cache: Any,
    v_cache: Any,
    positions: Any,
    rotation: tuple[Any, Any, Any, float],
    scoring: Scoring,
    out: Any,
    device: Device | str | None,
) -> Any:
    qkv = (call := Call("qkv", qkv, device)).first
    (batch, width), keys = qkv.with_axes("batch", "width"), call.given("k_cache", k_cache)
    _, kv_heads, capacity, head = keys.with_axes("batch", "kv_heads", "capacity", "head")
    keys.require((batch, kv_heads, capacity, head), qkv.dtype)
    cache = KvCache(call, Stored(k_cache), Stored(v_cache), head, paged=False)
    heads, inputs = _heads(width, kv_heads, head), _rotation(call, head, *rotation)
    if not capacity:
        raise InputError("A token does not fit in a cache for 0; make a larger one.")
    with call:
        lengths, rope = call.counts("positions", positions, (batch,), capacity - 1), "norm" * ("q_weight" in inputs)
        attending = Attending(call, cache, (batch, heads, head), scoring, out, rope=rope or "plain")
        launch = launches.decode(attending.options, batch, capacity, chip_of(call.device))
        strides = {"q_batch_stride": width, "q_token_stride": 0, "q_head_stride": head}
        attending.run(launch, q=qkv, lengths=lengths, **strides, **inputs)
        return attending.result()


@torch_op("rope_decode", _fake_heads, mutates=("k_cache", "v_cache"))
def _rope_decode(
    qkv: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    frequencies: Tensor,
    positions: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    on: str | None = None,
) -> Tensor:
    rotation, scoring = (frequencies, q_weight, k_weight, eps), Scoring(scale, window, softcap, sinks)
    return _run_rope_decode(qkv, k_cache, v_cache, positions, rotation, scoring, None, on)
