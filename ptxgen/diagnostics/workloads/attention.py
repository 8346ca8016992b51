"""The workloads of attention and of filling its cache. Their references are in f64."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.diagnostics.workloads.base import Job, Peer, Workload
from ptxgen.diagnostics.workloads.llm import EPS, Params, Values, job_of, normalised, random_array, wide
from ptxgen.isa.chips import Chip
from ptxgen.kernels.llm import attention_launches as launches


def _rope_cache(_: Chip, params: Params, tokens: int, position: int) -> Job:
    heads, kv_heads, head, capacity = params["heads"], params["kv_heads"], params["head"], position + tokens
    launch = launches.rope_cache(tokens, heads, kv_heads, head, capacity, 1, params["dtype"], params["norm"])
    qkv, weights = random_array(params, 0, tokens, heads + 2 * kv_heads, head), random_array(params, 1, 2, head)
    frequencies = (1e6 ** -np.linspace(0, 1, head // 2, endpoint=False)).astype(np.float32)
    outputs = [np.zeros(shape, qkv.dtype) for shape in [(tokens, heads, head), *[(kv_heads, capacity, head)] * 2]]

    def reference() -> dict[str, Values]:
        angles = np.tile(np.arange(position, capacity)[:, None, None] * wide(frequencies), 2)
        *rotated, v = np.split(qkv, [heads, heads + kv_heads], axis=1)
        q, k = (
            x * np.cos(angles) + np.roll(x, head // 2, axis=-1) * np.repeat([-1, 1], head // 2) * np.sin(angles)
            for x in map(normalised, rotated, weights)
        )
        k, v = (np.pad(wide(x).swapaxes(0, 1), [(0, 0), (position, 0), (0, 0)]) for x in (k, v))
        return {"q": q, "k_cache": k, "v_cache": v}

    given: dict[str, Any] = dict(zip(("q", "k_cache", "v_cache"), outputs, strict=True))
    given |= {"qkv": qkv, "q_weight": weights[0], "k_weight": weights[1], "frequencies": frequencies, "eps": EPS}
    return job_of(launch, given | {"positions": np.array([position], np.uint32)}, reference)


def _attention(params: Params, tokens: int, keys: int) -> tuple[dict[str, Any], Callable[[], dict[str, Values]], Any]:
    """The arrays, the causal reference, and the peer."""
    heads, kv_heads, head = params["heads"], params["kv_heads"], params["head"]
    q, (k, v) = random_array(params, 0, tokens, heads, head), random_array(params, 1, 2, kv_heads, keys, head)

    def reference() -> dict[str, Values]:
        own_k, own_v = (np.repeat(wide(x), heads // kv_heads, axis=0) for x in (k, v))
        weights = np.tril(np.exp(wide(q).swapaxes(0, 1) @ own_k.swapaxes(1, 2) / head**0.5), keys - tokens)
        return {"out": (weights / weights.sum(axis=2, keepdims=True) @ own_v).swapaxes(0, 1)}

    def peer(torch: Any, q: Any, k_cache: Any, v_cache: Any, **_: Any) -> Peer:
        attend, causal = torch.nn.functional.scaled_dot_product_attention, params.get("causal", False) and tokens > 1
        return "scaled_dot_product_attention", lambda: attend(
            q.transpose(0, 1)[None], k_cache[None], v_cache[None], is_causal=causal, enable_gqa=True
        )

    given = {"out": np.zeros_like(q), "q": q, "k_cache": k, "v_cache": v, "lengths": np.array([keys], np.uint32)}
    return given, reference, peer if tokens in (1, keys) else None


def _prefill(_: Chip, params: Params, tokens: int, keys: int) -> Job:
    heads, head, causal = params["heads"], params["head"], params["causal"]
    launch = launches.fmha_prefill(tokens, heads, params["kv_heads"], head, keys, 1, params["dtype"], causal)
    given, reference, peer = _attention(params, tokens, keys)
    pairs = sum(range(max(0, keys - tokens) + 1, keys + 1)) if causal else tokens * keys
    return job_of(launch, given, reference, peer, operations=4 * pairs * heads * head)


def _decode(chip: Chip, params: Params, keys: int) -> Job:
    heads, head = params["heads"], params["head"]
    launch = launches.fmha_decode(heads, params["kv_heads"], head, keys, chip.sms, 1, params["dtype"])
    given, reference, peer = _attention(params, 1, keys)
    return job_of(launch, given, reference, peer, operations=4 * keys * heads * head)


WORKLOADS = {
    "fmha_decode": Workload(_decode, (140,), (8192,)),
    "fmha_prefill": Workload(_prefill, (9, 70), (4096, 4096)),
    "rope_cache": Workload(_rope_cache, (3, 20), (4096, 4096)),
}
