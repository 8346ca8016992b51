"""Attention to a paged cache, and writing into one."""

from __future__ import annotations

from typing import Any

import numpy as np
from attrs import evolve

from ptxgen.errors import InputError
from ptxgen.kernels.attention import launches
from ptxgen.kernels.attention.decode_plan import MAX_GROUP
from ptxgen.kernels.attention.options import Options
from ptxgen.ops import tracing
from ptxgen.ops.call import U32, Call, Given
from ptxgen.ops.homes import ALIGNMENT, IN_NUMPY
from ptxgen.ops.launching import chip_of
from ptxgen.ops.llm.attending import Attending, Scoring, as_list, fake_results, traced_result
from ptxgen.ops.llm.kv_cache import KvCache, Stored
from ptxgen.ops.replays import replayed
from ptxgen.ops.strided import strided
from ptxgen.ops.tracing import Tensor, is_traced, torch_op
from ptxgen.runtime.device import Device


def _pages(call: Call, keys: Stored, values: Stored) -> KvCache:
    cache = KvCache(call, keys, values, call.first.shape[-1], paged=True)
    if cache.rows.bit_count() != 1:
        raise InputError(f"The page size must be a power of two, not {cache.rows}; pages are [pages, page_size, ...].")
    return cache


def _numbers(call: Call, given: Given, *, narrow: bool) -> Any:
    """A buffer of page or slot numbers, unchecked, since any that is out of range stands for none."""
    value, size = given.value, given.dtype.itemsize
    if given.dtype.kind not in "iu" or size < 4:
        raise InputError(f"{given.name} must be integers of 32 or 64 bits, not {given.dtype}.")
    if narrow and size == 8:
        if given.home is not IN_NUMPY and not given.home.is_torch:
            raise InputError(f"On the device, {given.name} must be int32 or uint32, not {given.dtype}.")
        signed = value.long() if given.home.is_torch else value.astype(np.int64)
        held = signed.clip(-1, 2**31 - 1)
        value, size = held.int() if given.home.is_torch else held.astype(np.int32), 4
    return given.home.adopt(call.device, value, given.shape, U32 if size == 4 else np.dtype(np.uint64))


def _starts(call: Call, query_starts: Any, sequences: int, tokens: int) -> Any:
    if (given := call.given("query_starts", query_starts)).shape != (sequences + 1,):
        raise InputError(f"For {sequences} sequences, query_starts has {sequences + 1} entries; not {given.shape}.")
    buffer = call.counts("query_starts", query_starts, given.shape, tokens)
    if given.is_on_host and ((starts := np.asarray(given.value))[0] or (starts[1:] < starts[:-1]).any()):
        raise InputError("query_starts begins with 0 and never falls; give the running sum of the numbers of queries.")
    return buffer


@replayed
def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    block_table: Any,
    lengths: Any,
    query_starts: Any = None,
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
    """Return the causal attention of the packed queries `q[tokens, heads, head]` to a paged cache.

    Args:
        k_pages: The keys, as `[pages, page_size, kv_heads, head]` with any strides but the last. They are in the
            dtype of `q` or in fp8; or NVFP4, as a pair of its codes and its block scales; or a quantised tensor.
        v_pages: The values, likewise.
        block_table: `[sequences, most_pages]`: the pages of each sequence, in order.
        lengths: How many keys each sequence has. Its queries are the last of them.
        query_starts: `[sequences + 1]`: where each sequence's queries start in `q`, and where the last one's end.
            Without it each sequence has one query.
        scale: What the logits are multiplied by; by default `head ** -0.5`.
        window: A query sees only the keys that are fewer than this many positions from its own.
        softcap: Each logit becomes `softcap * tanh(logit / softcap)`.
        sinks: `[heads]`: for each head one more logit, which takes its share of the softmax and has no value.
        return_lse: Return a pair of the result and `[tokens, heads]` of f32, the log-sum-exp of each row's logits.
        k_scale: What quantised keys are multiplied by: a number, or an array of one f32.
        v_scale: The same for the values.
        tune: On a GPU, time the candidate kernels and keep the fastest for these sizes.
    """
    keys, values = Stored.of("k_pages", k_pages, k_scale), Stored.of("v_pages", v_pages, v_scale)
    scoring = Scoring(scale, window, softcap, sinks, return_lse)
    if is_traced(q):
        table = tracing.counts(q, block_table, ())
        sizes = table, tracing.counts(q, lengths, table.shape[:1]), tracing.counts(q, query_starts, ())
        arguments = q, *keys.traced(q), *values.traced(q), *sizes, *scoring, tune
        return traced_result(tracing.trace("paged_attention", device, *arguments), out)
    return _attend(q, keys, values, (block_table, lengths, query_starts), scoring, tune, out, device)


def _attend(
    q: Any,
    keys: Stored,
    values: Stored,
    batch: tuple[Any, Any, Any],
    scoring: Scoring,
    tune: bool,
    out: Any,
    device: Device | str | None,
) -> Any:
    """Sequences of one query go to the decode kernel, where it takes their heads, and the others to prefill."""
    q, (block_table, lengths, query_starts) = (call := Call("q", q, device)).first, batch
    tokens, heads, _ = q.with_axes("tokens", "heads", "head")
    cache, table, is_packed = _pages(call, keys, values), call.given("block_table", block_table), batch[2] is not None
    sequences, width = table.with_axes("sequences", "most_pages")
    if not is_packed and tokens != sequences:
        raise InputError(f"q has {tokens} tokens for {sequences} sequences; give query_starts, or one query for each.")
    capacity, chip, decodes = width * cache.rows, chip_of(call.device), heads <= MAX_GROUP * cache.kv_heads
    with call:
        named = {
            "block_table": _numbers(call, table, narrow=True),
            "lengths": call.counts("lengths", lengths, (sequences,), capacity),
            "query_starts": _starts(call, query_starts, sequences, tokens) if is_packed else None,
        }
        attending = Attending(call, cache, q.shape, scoring, out, queries="packed" if is_packed else "all")
        attending.take_queries("token" if is_packed else "batch", "head")
        options, each = attending.options, tokens if is_packed else 1
        if is_packed or not decodes:
            launch = launches.prefill(evolve(options, skip_decode=decodes), each, sequences, capacity, chip)
            attending.run(launch, tune, **named)
        if decodes:
            attending.run(launches.decode(options, sequences, capacity, chip, each), tune, **named)
        return attending.result()


@torch_op("paged_attention", fake_results)
def _paged_attention(
    q: Tensor,
    k_pages: Tensor,
    k_blocks: Tensor | None,
    k_scale: Tensor | None,
    v_pages: Tensor,
    v_blocks: Tensor | None,
    v_scale: Tensor | None,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor | None,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
    tune: bool,
    on: str | None = None,
) -> list[Tensor]:
    stored = Stored(k_pages, k_blocks, k_scale), Stored(v_pages, v_blocks, v_scale)
    scoring = Scoring(scale, window, softcap, sinks, return_lse)
    return as_list(_attend(q, *stored, (block_table, lengths, query_starts), scoring, tune, None, on))


@replayed
def paged_append(
    k: Any,
    v: Any,
    k_pages: Any,
    v_pages: Any,
    slots: Any,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
    device: Device | str | None = None,
) -> None:
    """Write the new keys and values, each `[tokens, kv_heads, head]`, into a paged cache in place.

    `slots[token]` is `page * page_size + row`; a token whose slot is out of range, such as -1, is skipped. The pages
    and their scales are as for `paged_attention`, and what is written is quantised as they are.
    """
    keys = Stored.of("k_pages", k_pages, k_scale, changed=True)
    values = Stored.of("v_pages", v_pages, v_scale, changed=True)
    if is_traced(k):
        tracing.trace("paged_append", device, k, v, *keys.traced(k), *values.traced(k), tracing.counts(k, slots, ()))
    else:
        _append(k, v, keys, values, slots, device)


def _append(k: Any, v: Any, keys: Stored, values: Stored, slots: Any, device: Device | str | None) -> None:
    k = (call := Call("k", k, device)).first
    tokens, kv_heads, head = k.with_axes("tokens", "kv_heads", "head")
    v, cache, slots = (
        call.given("v", v).require(k.shape, k.dtype),
        _pages(call, keys, values),
        call.given("slots", slots),
    )
    if cache.kv_heads != kv_heads:
        raise InputError(f"k has {kv_heads} heads, but k_pages has {cache.kv_heads}; it is [pages, page_size, ...].")
    slots.require((tokens,), slots.dtype)
    with call:
        numbers, (named, fields) = _numbers(call, slots, narrow=False), cache.arguments(changed=True)
        for name, given in ("k", k), ("v", v):
            new = strided(call, given, align=ALIGNMENT)
            token, each_head = (stride // 2 for stride in new.strides)
            named |= {name: new.span, f"{name}_token_stride": token, f"{name}_head_stride": each_head}
        fields |= {"heads": kv_heads, "head": head, "dtype": k.half, "slot_type": f"u{8 * slots.dtype.itemsize}"}
        call.run(launches.paged_append(Options(**fields), tokens), slots=numbers, **named)


@torch_op("paged_append", lambda **_: None, mutates=("k_pages", "k_blocks", "v_pages", "v_blocks"))
def _paged_append(
    k: Tensor,
    v: Tensor,
    k_pages: Tensor,
    k_blocks: Tensor | None,
    k_scale: Tensor | None,
    v_pages: Tensor,
    v_blocks: Tensor | None,
    v_scale: Tensor | None,
    slots: Tensor,
    on: str | None = None,
) -> None:
    _append(k, v, Stored(k_pages, k_blocks, k_scale), Stored(v_pages, v_blocks, v_scale), slots, on)
