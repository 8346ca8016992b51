"""The scoreboard's attention, with Qwen3-8B's 32 query heads and 8 heads of keys and values."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from attrs import evolve
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ptxgen import ops
from ptxgen.diagnostics.scoreboard.cases import Call, Case, Contest, Maker, Side, size_text

_PREFILL = [
    (1, 512, 128, True),
    (4, 4096, 128, True),
    (1, 16384, 128, True),
    (4, 4096, 128, False),
    (4, 4096, 64, True),
    (4, 4096, 64, False),
]
_DECODE = [(1, 512), (1, 4096), (1, 32768), (32, 4096)]
_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
_GROUP = 4
"""The query heads that share a head of keys."""
_HEAD, _PAGE = 128, 16


def cases(small: bool) -> Iterator[Case]:
    kv_heads = 1 if small else 8
    for batch, tokens, head, causal in [(2, 24, 64, True)] if small else _PREFILL:
        name = f"fmha_prefill {size_text(batch, tokens)}, head {head}{', causal' * causal}"
        yield Case(name, _prefill, (batch, tokens, kv_heads, head, causal))
    for name, dtype, sizes in [
        ("fmha_decode", "bfloat16", _DECODE),
        ("fmha_decode", "float8_e4m3fn", _DECODE[-2:]),
        ("paged_attention decode", "bfloat16", _DECODE[-2:]),
        ("paged_attention decode", "float8_e4m3fn", _DECODE[-1:]),
    ]:
        for size in [(2, 48)] if small else sizes:
            arguments = *size, kv_heads, getattr(torch, dtype), name != "fmha_decode"
            yield Case(f"{name} {size_text(*size)}{', fp8 cache' * (dtype != 'bfloat16')}", _decode, arguments)
    batch, tokens = (2, 32) if small else (4, 4096)
    yield Case(f"paged_attention prefill {size_text(batch, tokens)}", _paged_prefill, (batch, tokens, kv_heads))
    yield Case(f"paged_append {batch * tokens}", _paged_append, (batch * tokens, kv_heads))
    yield Case(f"rope_cache {size_text(batch, tokens)}", _rope_cache, (batch, tokens, kv_heads))
    yield Case(f"rope_decode {size_text(1, tokens)}", _rope_decode, (tokens, kv_heads))


def _exact(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """Attention of `q[batch, tokens, heads, head]` in f32. It takes one head at a time, to bound the scores' memory."""
    result = torch.empty_like(q, dtype=torch.float32)
    later = torch.ones(q.shape[1], k.shape[2], dtype=torch.bool, device=q.device).triu(1) & causal
    for head in range(q.shape[2]):
        scores = q[:, :, head].float() @ k[:, head // _GROUP].float().mT * q.shape[-1] ** -0.5
        result[:, :, head] = scores.masked_fill_(later, -torch.inf).softmax(-1) @ v[:, head // _GROUP].float()
    return result


def _sdpa(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(q.transpose(1, 2), k, v, is_causal=causal, enable_gqa=True)


def _peers(q: torch.Tensor, causal: bool) -> dict[str, Side]:
    def side(backend: SDPBackend) -> Side:
        return lambda cache: partial(_sdpa, backend, q, cache[0], cache[1], causal)

    return {name: side(backend) for name, backend in _BACKENDS.items()}


def _prefill(make: Maker, batch: int, tokens: int, kv_heads: int, head: int, causal: bool) -> Contest:
    return _contiguous_prefill(make, make.normal(batch, tokens, _GROUP * kv_heads, head), causal)


def _contiguous_prefill(make: Maker, q: torch.Tensor, causal: bool) -> Contest:
    batch, tokens, heads, head = q.shape
    lengths = make.integers([tokens] * batch)
    return Contest(
        inputs=[make.normal(2, batch, heads // _GROUP, tokens, head)],
        ours=lambda cache: partial(ops.fmha_prefill, q, cache[0], cache[1], lengths, causal=causal),
        peers=_peers(q, causal),
        reference=lambda cache: _exact(q, cache[0], cache[1], causal),
        nbytes=2 * (q.nbytes + q.nbytes // _GROUP),
        operations=4 * q.numel() * tokens / (1 + causal),
    )


def _paged(make: Maker, cache: torch.Tensor, dtype: torch.dtype) -> tuple[Any, Any, Any]:
    """The keys and the values of `cache[2, batch, kv_heads, keys, head]` in shuffled pages, and their block table."""
    in_order = cache.transpose(2, 3).reshape(2, -1, _PAGE, cache.shape[2], cache.shape[4])
    order = torch.randperm(in_order.shape[1])
    keys, values = in_order[:, order.to(make.device)].to(dtype)
    return keys, values, make.integers(order.argsort().view(cache.shape[1], -1))


def _decode(make: Maker, batch: int, keys: int, kv_heads: int, dtype: torch.dtype, paged: bool) -> Contest:
    """The peers read the same keys from a contiguous bf16 cache, which is all that torch has."""
    q, lengths = make.normal(batch, _GROUP * kv_heads, _HEAD), make.integers([keys] * batch)
    cache_bytes = 2 * batch * kv_heads * keys * _HEAD * dtype.itemsize

    def ours(cache: torch.Tensor) -> Call:
        if paged:
            return partial(ops.paged_attention, q, *_paged(make, cache, dtype), lengths)
        return partial(ops.fmha_decode, q, cache[0].to(dtype), cache[1].to(dtype), lengths)

    return Contest(
        inputs=make.copies(cache_bytes, lambda: make.normal(2, batch, kv_heads, keys, _HEAD)),
        ours=ours,
        peers=_peers(q[:, None], False),
        reference=lambda cache: _exact(q[:, None], cache[0].to(dtype), cache[1].to(dtype), False)[:, 0],
        nbytes=cache_bytes + 2 * q.nbytes,
    )


def _paged_prefill(make: Maker, batch: int, tokens: int, kv_heads: int) -> Contest:
    q, lengths = make.normal(batch, tokens, _GROUP * kv_heads, _HEAD), make.integers([tokens] * batch)
    packed, starts = q.flatten(0, 1), make.integers([tokens * sequence for sequence in range(batch + 1)])
    return evolve(
        _contiguous_prefill(make, q, True),
        ours=lambda cache: partial(ops.paged_attention, packed, *_paged(make, cache, q.dtype), lengths, starts),
        checked=lambda result: result.view(q.shape),
    )


def _paged_append(make: Maker, tokens: int, kv_heads: int) -> Contest:
    new, slots = make.normal(2, tokens, kv_heads, _HEAD), torch.randperm(tokens).to(make.device)

    def ours(pages: torch.Tensor) -> torch.Tensor:
        ops.paged_append(new[0], new[1], pages[0], pages[1], slots)
        return pages

    def by_torch(pages: torch.Tensor) -> torch.Tensor:
        pages.view(new.shape).index_copy_(1, slots, new)
        return pages

    return Contest(
        inputs=[make.normal(2, tokens // _PAGE, _PAGE, kv_heads, _HEAD)],
        ours=lambda pages: partial(ours, pages),
        peers={"torch": lambda pages: partial(by_torch, pages)},
        reference=lambda pages: by_torch(pages.clone()),
        nbytes=2 * new.nbytes,
        tolerance=0,
    )


def _frequencies(make: Maker) -> torch.Tensor:
    return 1e6 ** -(torch.arange(_HEAD // 2, device=make.device) / (_HEAD // 2))


def _rotated(qkv: torch.Tensor, cache: torch.Tensor, frequencies: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`ops.rope_cache` in plain torch, for tokens that fill the end of the cache. Returns the queries and the cache."""
    (batch, tokens, _), (kv_heads, keys) = qkv.shape, cache.shape[2:4]
    angles = torch.arange(keys - tokens, keys, device=qkv.device)[:, None, None] * frequencies
    by_head, cos, sin = qkv.view(batch, tokens, -1, _HEAD), angles.cos(), angles.sin()
    low, high = by_head[:, :, :-kv_heads].float().chunk(2, -1)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(qkv.dtype)
    cache[0, :, :, -tokens:] = turned[:, :, -kv_heads:].transpose(1, 2)
    cache[1, :, :, -tokens:] = by_head[:, :, -kv_heads:].transpose(1, 2)
    return turned[:, :, :-kv_heads].contiguous(), cache


def _rope_cache(make: Maker, batch: int, tokens: int, kv_heads: int) -> Contest:
    qkv, frequencies = make.normal(batch, tokens, (_GROUP + 2) * kv_heads * _HEAD), _frequencies(make)
    starts = make.integers([0] * batch)

    def joined(results: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return torch.cat([each.flatten() for each in results])

    return Contest(
        inputs=[make.normal(2, batch, kv_heads, tokens, _HEAD)],
        ours=lambda cache: lambda: (ops.rope_cache(qkv, cache[0], cache[1], frequencies, starts), cache),
        peers={"Inductor": lambda cache: partial(make.compiled(_rotated), qkv, cache, frequencies)},
        reference=lambda cache: joined(_rotated(qkv, cache.clone(), frequencies)),
        nbytes=2 * qkv.nbytes,
        checked=joined,
    )


def _rope_decode(make: Maker, keys: int, kv_heads: int) -> Contest:
    """The peers do the attention alone."""
    qkv, frequencies = make.normal(1, (_GROUP + 2) * kv_heads * _HEAD), _frequencies(make)
    position = make.integers([keys - 1])

    def reference(cache: torch.Tensor) -> torch.Tensor:
        q, filled = _rotated(qkv[None], cache.clone(), frequencies)
        return _exact(q, filled[0], filled[1], False)[:, 0]

    return evolve(
        _decode(make, 1, keys, kv_heads, qkv.dtype, paged=False),
        ours=lambda cache: partial(ops.rope_decode, qkv, cache[0], cache[1], frequencies, position),
        reference=reference,
    )
