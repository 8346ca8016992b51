"""The launch records of attention and of filling its cache. Sizes past a kernel's limits are refused."""

from functools import lru_cache
from typing import Any

from ptxgen.formats.schemes import MAX_EXTENT
from ptxgen.kernels.launch import Launch, unused
from ptxgen.kernels.llm import decode, prefill, rope
from ptxgen.kernels.llm.limits import MAX_GRID_SIDE, MAX_POSITIONS, group_of, require_size
from ptxgen.layout.nested import ceil_div

_MOST_TOKENS = 2**21
_MOST_SPLITS = 64
_cached = lru_cache(maxsize=1024)


def _heads(tokens: int, heads: int, kv_heads: int, head: int, capacity: int, batch: int, dtype: str) -> dict[str, Any]:
    group_of(heads, kv_heads)
    require_size("The cache's capacity", capacity, MAX_POSITIONS, 0)
    rows = require_size("The batch", batch, MAX_GRID_SIDE, 0) * require_size("tokens", tokens, _MOST_TOKENS, 0)
    require_size("The number of rows", rows, MAX_EXTENT, 0)
    return {"heads": heads, "kv_heads": kv_heads, "head": head, "dtype": dtype}


@_cached
def rope_cache(
    tokens: int,
    heads: int,
    kv_heads: int,
    head: int,
    capacity: int,
    batch: int = 1,
    dtype: str = "bf16",
    norm: bool = False,
) -> Launch:
    params = _heads(tokens, heads, kv_heads, head, capacity, batch, dtype) | {"norm": norm}
    arguments = {"tokens": tokens, "stride": (heads + 2 * kv_heads) * head, "capacity": capacity, "eps": 0.0}
    arguments |= {} if norm else unused("q_weight", "k_weight")
    return Launch(rope.rope_cache, params, (ceil_div(tokens, rope.TOKENS), heads + 2 * kv_heads, batch), arguments)


@_cached
def fmha_decode(
    heads: int, kv_heads: int, head: int, capacity: int, sms: int, batch: int = 1, dtype: str = "bf16"
) -> Launch:
    """It has at most one block for each of the chip's `sms`, so that all run at once."""
    params, sources = _heads(1, heads, kv_heads, head, capacity, batch, dtype), batch * kv_heads
    decode.fmha_decode._bind(params)
    splits = max(1, min(sms // max(1, sources), ceil_div(capacity, decode.least_keys(head)), _MOST_SPLITS))
    return Launch(
        decode.fmha_decode,
        params,
        (splits, kv_heads, batch),
        {"added": 0, "capacity": capacity, "scale": head**-0.5},
        partials=sources * splits * decode.part_size(heads, kv_heads, head),
        counters=sources * decode.WARPS,
    )


@_cached
def fmha_prefill(
    tokens: int,
    heads: int,
    kv_heads: int,
    head: int,
    capacity: int,
    batch: int = 1,
    dtype: str = "bf16",
    causal: bool = True,
    ragged: bool = False,
    static: bool = False,
) -> Launch:
    params, tile_m = _heads(tokens, heads, kv_heads, head, capacity, batch, dtype), 64 if tokens <= 64 else 128
    params |= {"causal": causal, "ragged": ragged, "tile_m": tile_m}
    params |= {"fixed_tokens": tokens, "fixed_keys": capacity} if static else {}
    arguments = {"added": 0, "tokens": tokens, "capacity": capacity, "scale": max(head, 1) ** -0.5}
    arguments |= {} if ragged else unused("counts")
    return Launch(prefill.fmha_prefill, params, (heads, ceil_div(tokens, tile_m), batch), arguments)
