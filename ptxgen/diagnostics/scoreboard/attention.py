"""The scoreboard's attention, with Qwen3-8B's 32 query heads and 8 heads of keys and values."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ptxgen import ops
from ptxgen.diagnostics.scoreboard.cases import Case, Contest, Maker, Side, size_text

_PREFILL = [
    (1, 512, 128, True),
    (4, 4096, 128, True),
    (1, 16384, 128, True),
    (4, 4096, 128, False),
    (4, 4096, 64, True),
]
_DECODE = [(1, 512), (1, 4096), (1, 32768), (32, 4096)]
_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
_GROUP = 4
"""The query heads that share a head of keys."""


def cases(small: bool) -> Iterator[Case]:
    kv_heads = 1 if small else 8
    for batch, tokens, head, causal in [(2, 24, 64, True)] if small else _PREFILL:
        name = f"fmha_prefill {size_text(batch, tokens)}, head {head}{', causal' * causal}"
        yield Case(name, _prefill, (batch, tokens, kv_heads, head, causal))
    for batch, keys in [(2, 40)] if small else _DECODE:
        yield Case(f"fmha_decode {size_text(batch, keys)}", _decode, (batch, keys, kv_heads, 128))
    tokens = 5 if small else 16384
    yield Case(f"rope_cache {size_text(1, tokens)}", _rope_cache, (tokens, kv_heads, 128))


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
    q, lengths = make.normal(batch, tokens, _GROUP * kv_heads, head), make.integers([tokens] * batch)
    return Contest(
        inputs=[make.normal(2, batch, kv_heads, tokens, head)],
        ours=lambda cache: partial(ops.fmha_prefill, q, cache[0], cache[1], lengths, causal=causal),
        peers=_peers(q, causal),
        reference=lambda cache: _exact(q, cache[0], cache[1], causal),
        nbytes=2 * (q.nbytes + q.nbytes // _GROUP),
        operations=4 * q.numel() * tokens / (1 + causal),
    )


def _decode(make: Maker, batch: int, keys: int, kv_heads: int, head: int) -> Contest:
    q, lengths = make.normal(batch, _GROUP * kv_heads, head), make.integers([keys] * batch)
    cache_bytes = 4 * batch * kv_heads * keys * head
    return Contest(
        inputs=make.copies(cache_bytes, lambda: make.normal(2, batch, kv_heads, keys, head)),
        ours=lambda cache: partial(ops.fmha_decode, q, cache[0], cache[1], lengths),
        peers=_peers(q[:, None], False),
        reference=lambda cache: _exact(q[:, None], cache[0], cache[1], False)[:, 0],
        nbytes=cache_bytes + 2 * q.nbytes,
    )


def _rope_cache(make: Maker, tokens: int, kv_heads: int, head: int) -> Contest:
    heads = _GROUP * kv_heads
    qkv, start = make.normal(1, tokens, (heads + 2 * kv_heads) * head), make.integers([0])
    frequencies = 1e6 ** -(torch.arange(head // 2, device=make.device) / (head // 2))

    def by_torch(cache: torch.Tensor) -> torch.Tensor:
        angles = torch.arange(tokens, device=make.device)[:, None, None] * frequencies
        by_head, cos, sin = qkv.view(1, tokens, -1, head), angles.cos(), angles.sin()
        low, high = by_head[:, :, : heads + kv_heads].float().chunk(2, -1)
        turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(qkv.dtype)
        cache[0].copy_(turned[:, :, heads:].transpose(1, 2))
        cache[1].copy_(by_head[:, :, heads + kv_heads :].transpose(1, 2))
        return turned[:, :, :heads].contiguous()

    def with_cache(run: Callable[[torch.Tensor], Any], cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return run(cache), cache

    def joined(results: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return torch.cat([each.flatten() for each in results])

    def ours(cache: torch.Tensor) -> Any:
        return ops.rope_cache(qkv, cache[0], cache[1], frequencies, start)

    return Contest(
        inputs=[make.normal(2, 1, kv_heads, tokens, head)],
        ours=lambda cache: partial(with_cache, ours, cache),
        peers={"Inductor": lambda cache: partial(make.compiled(by_torch), cache.clone())},
        reference=lambda cache: joined(with_cache(by_torch, cache.clone())),
        nbytes=2 * qkv.nbytes,
        checked=joined,
    )
