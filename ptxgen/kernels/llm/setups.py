"""For each kernel, its parameters, grid and workspace for given sizes. Sizes past its limits are refused."""

import math
import numbers
from typing import Any, NamedTuple

from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.kernel import Kernel
from ptxgen.errors import InputError
from ptxgen.formats.schemes import MAX_EXTENT
from ptxgen.isa.types import f32
from ptxgen.kernels.llm import decode, norm, prefill, rope, sampling
from ptxgen.kernels.llm import elementwise as each
from ptxgen.kernels.llm import embedding as lookup
from ptxgen.kernels.llm import swiglu as gate
from ptxgen.kernels.llm.limits import MAX_GRID_SIDE, MAX_POSITIONS, group_of, require_size
from ptxgen.kernels.llm.rows import RUN, out_scheme
from ptxgen.layout.nested import ceil_div

_MOST_TOKENS = 2**21
_MOST_SPLITS = 64


class Setup(NamedTuple):
    """`partials` counts f32 of any contents, and `counters` u32 that start at 0, which each launch leaves so."""

    kernel: Kernel
    params: dict[str, Any]
    grid: tuple[int, ...]
    partials: int = 0
    counters: int = 0


def _setup(kernel: Kernel, grid: tuple[int, ...], **params: Any) -> Setup:
    kernel._bind(params)
    return Setup(kernel, params, grid)


def _rows(rows: int) -> int:
    return require_size("The number of rows", rows, MAX_EXTENT, 0)


def require_number(name: str, value: Any, least: float = 0, most: float = FORMATS[f32].largest) -> float:
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise InputError(f"{name} must be a number from {least:.3g} to {most:.3g}, not {value!r}.")
    return float(value)


def embedding(tokens: int, width: int, dtype: str = "bf16", id_type: str = "u32") -> Setup:
    grid = _rows(tokens), ceil_div(require_size("The width", width, lookup.MAX_WIDTH), lookup.SPAN)
    return _setup(lookup.embedding, grid, width=width, dtype=dtype, id_type=id_type)


def rmsnorm(rows: int, width: int, dtype: str = "bf16", out_dtype: str | None = None, add: bool = False) -> Setup:
    out_scheme(out_dtype := out_dtype or dtype, require_size("The width", width, norm.MAX_WIDTH), whole_rows=True)
    return _setup(norm.rmsnorm, (_rows(rows),), width=width, dtype=dtype, out_dtype=out_dtype, add=add)


def swiglu(
    rows: int, columns: int, stride: int | None = None, dtype: str = "bf16", out_dtype: str | None = None
) -> Setup:
    require_size("The width", columns, gate.MAX_COLUMNS, 0)
    align = math.gcd(RUN, columns, 0 if stride is None else require_size("The stride", stride, MAX_EXTENT, columns))
    out_scheme(out_dtype := out_dtype or dtype, columns if align == RUN else align, whole_rows=False)
    grid = _rows(rows), ceil_div(columns, gate.SPAN)
    return _setup(gate.swiglu, grid, dtype=dtype, out_dtype=out_dtype, align=align)


def elementwise(kernel: Kernel, count: int, operands: str, out_dtype: str) -> Setup:
    each.kinds_of(operands)
    grid = ceil_div(require_size("The number of elements", count, MAX_EXTENT * each.SPAN, 0), each.SPAN)
    return _setup(kernel, (grid,), operands=operands, out_dtype=out_dtype)


def _heads(tokens: int, heads: int, kv_heads: int, head: int, capacity: int, batch: int, dtype: str) -> dict[str, Any]:
    group_of(heads, kv_heads)
    require_size("The cache's capacity", capacity, MAX_POSITIONS, 0)
    _rows(require_size("The batch", batch, MAX_GRID_SIDE, 0) * require_size("tokens", tokens, _MOST_TOKENS, 0))
    return {"heads": heads, "kv_heads": kv_heads, "head": head, "dtype": dtype}


def rope_cache(
    tokens: int,
    heads: int,
    kv_heads: int,
    head: int,
    capacity: int,
    batch: int = 1,
    dtype: str = "bf16",
    norm: bool = False,
) -> Setup:
    params = _heads(tokens, heads, kv_heads, head, capacity, batch, dtype)
    return _setup(rope.rope_cache, (ceil_div(tokens, rope.TOKENS), heads + 2 * kv_heads, batch), **params, norm=norm)


def fmha_decode(
    heads: int, kv_heads: int, head: int, capacity: int, sms: int, batch: int = 1, dtype: str = "bf16"
) -> Setup:
    """With at most a block for each of the `sms`, so that all run at once."""
    params, sources = _heads(1, heads, kv_heads, head, capacity, batch, dtype), batch * kv_heads
    setup, size = _setup(decode.fmha_decode, (), **params), decode.part_size(heads, kv_heads, head)
    splits = max(1, min(sms // max(1, sources), ceil_div(capacity, decode.least_keys(head)), _MOST_SPLITS))
    return setup._replace(
        grid=(splits, kv_heads, batch), partials=sources * splits * size, counters=sources * decode.WARPS
    )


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
) -> Setup:
    params, tile_m = _heads(tokens, heads, kv_heads, head, capacity, batch, dtype), 64 if tokens <= 64 else 128
    params |= {"causal": causal, "ragged": ragged, "tile_m": tile_m}
    params |= {"fixed_tokens": tokens, "fixed_keys": capacity} if static else {}
    return _setup(prefill.fmha_prefill, (heads, ceil_div(tokens, tile_m), batch), **params)


def _choice(kernel: Kernel, rows: int, vocabulary: int, dtype: str, advance: bool) -> Setup:
    align = math.gcd(RUN, require_size("The vocabulary", vocabulary, sampling.MAX_VOCABULARY))
    return _setup(kernel, (_rows(rows),), dtype=dtype, align=align, advance=advance)


def argmax(rows: int, vocabulary: int, dtype: str = "f32", advance: bool = False) -> Setup:
    return _choice(sampling.argmax, rows, vocabulary, dtype, advance)


def sample(rows: int, vocabulary: int, dtype: str = "f32", advance: bool = False) -> Setup:
    return _choice(sampling.sample, rows, vocabulary, dtype, advance)


def check_sampling(seed: Any, temperature: Any, top_k: Any, top_p: Any) -> tuple[int, float, int, float]:
    """The last four arguments of `sample`."""
    return (
        require_size("The seed", seed, 2**63 - 1, 0),
        require_number("The temperature", temperature),
        require_size("top_k", top_k, MAX_EXTENT, 0),
        require_number("top_p", top_p, 0, 1),
    )
