"""Prefill and decode with short, fixed argument lists, for dense arrays and a cache of their own type."""

from typing import Any, Literal

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import f32, u32
from ptxgen.kernels import dependent
from ptxgen.kernels.attention import decode, decode_plan, prefill
from ptxgen.kernels.attention.options import MMA, Options
from ptxgen.kernels.attention.sequences import QueryRows, Sequence
from ptxgen.kernels.llm.limits import Half


def _strides(k: Builder, options: Options, tokens: Reg[u32], capacity: Reg[u32]) -> dict[str, Any]:
    """Those of `q[batch, tokens, heads, head]` and of caches that are `[batch, kv_heads, capacity, head]`."""
    width, per_head = options.heads * options.head, k.mul_wide(capacity, options.row_bytes)
    of_cache = {"batch": per_head * options.kv_heads, "head": per_head, "token": options.row_bytes}
    strides = {f"{plane}_{axis}_stride": stride for plane in options.planes for axis, stride in of_cache.items()}
    return strides | {
        "q_batch_stride": k.mul_wide(tokens, width),
        "q_token_stride": width,
        "q_head_stride": options.head,
    }


def _prefill_threads(ragged: bool, **params: Any) -> int:
    return prefill.threads_of(Options(**params))


@kernel(
    block=_prefill_threads,
    min_blocks=1,
    requires=MMA,
    grid=lambda fixed_tokens, **_: ("heads", f"cdiv({fixed_tokens or 'tokens'}, tile_m)"),
)
def fmha_prefill(
    k: Builder,
    out: Ptr[Any],
    q: Ptr[Any],
    k_cache: Ptr[Any],
    v_cache: Ptr[Any],
    lengths: Ptr[u32],
    counts: Ptr[u32],
    added: Reg[u32],
    tokens: Reg[u32],
    capacity: Reg[u32],
    scale: Reg[f32],
    *,
    heads: int = 32,
    kv_heads: int = 8,
    head: int = 128,
    dtype: Half = "bf16",
    causal: bool = True,
    ragged: bool = False,
    fixed_tokens: int = 0,
    fixed_keys: int = 0,
    tile_m: Literal[64, 128] = 128,
) -> None:
    """Flash attention on tensor cores, of queries that are the last of the keys in a cache."""
    sizes: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads, "head": head, "tile_m": tile_m}
    sizes |= {"fixed_tokens": fixed_tokens, "fixed_keys": fixed_keys}
    options = Options(**sizes, dtype=dtype, causal=causal, queries="counted" if ragged else "all")
    tokens, capacity = k.mov(u32, fixed_tokens or tokens), k.mov(u32, fixed_keys or capacity)
    given = {"out": out, "q": q, "k_cache": k_cache, "v_cache": v_cache, "lengths": lengths, "counts": counts}
    given |= {"added": added, "tokens": tokens, "capacity": capacity, "scale": scale}  # type: ignore[dict-item]
    given |= _strides(k, options, tokens, capacity)
    dependent.wait_for_inputs(k)
    rows = QueryRows(k, options, given, Sequence.of(k, options, given, k.ctaid.z), k.ctaid.x, 1)
    prefill.attend(k, rows, (k.nctaid.y - 1 - k.ctaid.y) * tile_m)  # The last rows see the most keys, and go first.


@kernel(
    block=lambda **params: decode_plan.warps_of(Options(**params)) * WARP_SIZE,
    min_blocks=1,
    requires=MMA,
    grid=lambda **params: decode_plan.usual_grid(Options(**params)),
)
def fmha_decode(
    k: Builder,
    out: Ptr[Any],
    q: Ptr[Any],
    k_cache: Ptr[Any],
    v_cache: Ptr[Any],
    lengths: Ptr[u32],
    partials: Ptr[f32],
    counters: Ptr[u32],
    added: Reg[u32],
    capacity: Reg[u32],
    scale: Reg[f32],
    *,
    heads: int = 32,
    kv_heads: int = 8,
    head: int = 128,
    dtype: Half = "bf16",
) -> None:
    """Attention of one new token to a cache, whose length is read from memory and shared among the blocks."""
    options, tokens = Options(heads=heads, kv_heads=kv_heads, head=head, dtype=dtype), k.mov(u32, 1)
    given: dict[str, Any] = {"out": out, "q": q, "k_cache": k_cache, "v_cache": v_cache, "lengths": lengths}
    given |= {"partials": partials, "counters": counters, "added": added, "tokens": tokens, "capacity": capacity}
    decode.decode(k, options, given | {"scale": scale} | _strides(k, options, tokens, capacity))
