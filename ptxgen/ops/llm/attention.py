"""Attention to a contiguous cache."""

from __future__ import annotations

from typing import Any, NamedTuple

from ptxgen.errors import InputError
from ptxgen.kernels.attention import launches
from ptxgen.ops import tracing
from ptxgen.ops.call import Call
from ptxgen.ops.launching import chip_of
from ptxgen.ops.llm.attending import Attending, Scoring, as_list, fake_results, traced_result
from ptxgen.ops.llm.kv_cache import KvCache, Stored
from ptxgen.ops.replays import replayed
from ptxgen.ops.tracing import Tensor, is_traced, torch_op
from ptxgen.runtime.device import Device


class Extent(NamedTuple):
    """Which keys and queries count, as `fmha_prefill`'s arguments of these names say."""

    lengths: Any = None
    counts: Any = None
    causal: bool = True
    static: bool = False
    added: int = 0
    """The kernel adds this to each length, so that a model can pass the positions from before its step."""


@replayed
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
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    k_scale: Any = None,
    v_scale: Any = None,
    tune: bool = False,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Return the attention of `q[batch, tokens, heads, head]` to the first `lengths` keys of each sequence, or to all.

    The caches are `[batch, kv_heads, capacity, head]`. A sequence has `counts` queries, by default `tokens`, and they
    are the last of its keys. With `static`, the kernel may be built for these sizes alone. The other options are as
    for `paged_attention`.
    """
    stored = Stored.of("k_cache", k_cache, k_scale), Stored.of("v_cache", v_cache, v_scale)
    extent, scoring = Extent(lengths, counts, causal, static), Scoring(scale, window, softcap, sinks, return_lse)
    return (_trace if is_traced(q) else attend)(q, 4, *stored, extent, scoring, tune, out, device)


@replayed
def fmha_decode(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    lengths: Any = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    k_scale: Any = None,
    v_scale: Any = None,
    tune: bool = False,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Return the attention of `q[batch, heads, head]` to the first `lengths` keys of each sequence, or to all.

    The caches are `[batch, kv_heads, capacity, head]`, and the options are as for `paged_attention`.
    """
    stored = Stored.of("k_cache", k_cache, k_scale), Stored.of("v_cache", v_cache, v_scale)
    scoring = Scoring(scale, window, softcap, sinks, return_lse)
    return (_trace if is_traced(q) else attend)(q, 3, *stored, Extent(lengths), scoring, tune, out, device)


def attend(
    q: Any,
    rank: int,
    keys: Stored,
    values: Stored,
    extent: Extent,
    scoring: Scoring,
    tune: bool = False,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Run prefill if `q` is to have a `rank` of 4, and decode if of 3."""
    q, is_prefill = (call := Call("q", q, device)).first, rank == 4
    batch, *_, head = q.with_axes("batch", *["tokens"] * is_prefill, "heads", "head")
    cache, tokens = KvCache(call, keys, values, head, paged=False), q.shape[1] if is_prefill else 1
    if cache.outer != batch:
        raise InputError(f"k_cache must be for a batch of {batch}, as q is; not for {cache.outer}.")
    if extent.static and extent.lengths is not None:
        raise InputError("A static kernel attends to the whole cache; leave out lengths, or static.")
    capacity, chip = cache.rows, chip_of(call.device)
    fields: dict[str, Any] = {"causal": bool(extent.causal), "queries": "all" if extent.counts is None else "counted"}
    fields |= {"fixed_tokens": tokens, "fixed_keys": capacity} if extent.static else {}
    with call:
        lengths = call.counts("lengths", capacity if extent.lengths is None else extent.lengths, (batch,), capacity)
        counts = None if extent.counts is None else call.counts("counts", extent.counts, (batch,), tokens)
        attending = Attending(call, cache, q.shape, scoring, out, **fields)
        attending.take_queries("batch", *["token"] * is_prefill, "head")
        if is_prefill:
            launch = launches.prefill(attending.options, tokens, batch, capacity, chip)
        else:
            launch = launches.decode(attending.options, batch, capacity, chip)
        attending.run(launch, tune, lengths=lengths, counts=counts, added=extent.added)
        return attending.result()


def _trace(
    q: Any,
    rank: int,
    keys: Stored,
    values: Stored,
    extent: Extent,
    scoring: Scoring,
    tune: bool,
    out: Any,
    device: Device | str | None,
) -> Any:
    """Call `torch.ops.ptxgen.attention`, or the shorter operator of the operation's own name where that will do."""
    lengths, counts = tracing.counts(q, extent.lengths, q.shape[:1]), tracing.counts(q, extent.counts, q.shape[:1])
    is_plain = scoring.is_plain and not tune and all(x is None for x in (*keys[1:], *values[1:]))
    if is_plain or q.ndim != rank:
        given, more = (q, keys.codes, values.codes, lengths), (counts, extent.causal, scoring.scale, extent.static)
        name, rest = ("fmha_prefill", more) if rank == 4 else ("fmha_decode", (scoring.scale,))
        return tracing.into(out, tracing.trace(name, device, *given, *rest))
    arguments = q, *keys.traced(q), *values.traced(q), lengths, counts, extent.causal, extent.static, *scoring, tune
    return traced_result(tracing.trace("attention", device, *arguments), out)


@torch_op("attention", fake_results)
def _attention(
    q: Tensor,
    k_cache: Tensor,
    k_blocks: Tensor | None,
    k_scale: Tensor | None,
    v_cache: Tensor,
    v_blocks: Tensor | None,
    v_scale: Tensor | None,
    lengths: Tensor | None,
    counts: Tensor | None,
    causal: bool,
    static: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
    tune: bool,
    on: str | None = None,
) -> list[Tensor]:
    stored = Stored(k_cache, k_blocks, k_scale), Stored(v_cache, v_blocks, v_scale)
    extent, scoring = Extent(lengths, counts, causal, static), Scoring(scale, window, softcap, sinks, return_lse)
    return as_list(attend(q, q.ndim, *stored, extent, scoring, tune, None, on))


def _fake_result(q: Any, **_: Any) -> Any:
    return q.new_empty(q.shape)


@torch_op("fmha_prefill", _fake_result)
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
    extent = Extent(lengths, counts, causal, static)
    return attend(q, 4, Stored(k_cache), Stored(v_cache), extent, Scoring(scale), device=on)


@torch_op("fmha_decode", _fake_result)
def _fmha_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor | None, scale: float | None, on: str | None = None
) -> Tensor:
    return attend(q, 3, Stored(k_cache), Stored(v_cache), Extent(lengths), Scoring(scale), device=on)
