"""The workloads of attention and of filling its cache. Their references are in f64."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ptxgen import kernels
from ptxgen.builder.kernel import Kernel
from ptxgen.diagnostics.workloads.base import Job, Peer, Workload
from ptxgen.diagnostics.workloads.llm import EPS, Params, Values, job_of, normalised, random_array, wide
from ptxgen.formats import to_numpy
from ptxgen.formats.dtypes import as_dtype
from ptxgen.isa.chips import Chip
from ptxgen.kernels.attention import launches
from ptxgen.kernels.attention.options import SCALE_GROUP, Options
from ptxgen.layout.nested import ceil_div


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


def _options(params: Params) -> Options:
    return Options(**{"heads": params["kv_heads"]} | {name: x for name, x in params.items() if name != "ragged"})


def _cache(options: Options, batch: int, keys: int) -> tuple[dict[str, Any], Callable[[], Values]]:
    """A random cache as the kernels' arguments, and its keys and values as `[2, batch, kv_heads, keys, head]`.

    The pages of a paged one are in reverse order.
    """
    size, kv_heads, head = options.page_size, options.kv_heads, options.head
    pages, is_nvfp4 = batch * ceil_div(keys, size or 1), options.cache == "nvfp4"
    leading = (pages, size, kv_heads) if size else (batch, kv_heads, keys)
    axes = ("page", "token", "head") if size else ("batch", "head", "token")
    values = random_array({"dtype": options.dtype}, 1, 2, *leading, head).astype(to_numpy(options.stored))
    planes = list(values)
    if is_nvfp4:
        codes = values.view(np.uint8)
        planes = [
            *codes[..., ::2] | codes[..., 1::2] << 4,
            *np.ones((2, *leading, head // SCALE_GROUP), to_numpy("e4m3")),
        ]
    given: dict[str, Any] = {"pages": pages, "block_table": np.arange(pages, dtype=np.uint32)[::-1].copy()}
    for name, plane in zip(options.planes, planes, strict=True):
        given |= {name: plane, **{f"{name}_{axis}_stride": n for axis, n in zip(axes, plane.strides, strict=False)}}

    def contents() -> Values:
        if not size:
            return wide(values)
        return wide(values[:, ::-1]).reshape(2, batch, -1, kv_heads, head)[:, :, :keys].swapaxes(2, 3)

    return given, contents


def _queries(options: Options, batch: int, tokens: int, keys: int) -> dict[str, Any]:
    """The queries, the results and the sequences' sizes, with values for the options that leave the result as it is."""
    heads, head = options.heads, options.head
    width = heads + 2 * options.kv_heads * (options.rope != "none")
    q, steps = (
        random_array({"dtype": options.dtype}, 0, batch, tokens, width, head),
        np.arange(batch + 1, dtype=np.uint32),
    )
    given = {"q": q, "q_batch_stride": tokens * width * head, "q_token_stride": width * head, "q_head_stride": head}
    given |= {"out": np.zeros((batch, tokens, heads, head), q.dtype), "lse": np.zeros(q.shape[:-1], np.float32)}
    given |= {"lengths": np.full(batch, keys - (options.rope != "none"), np.uint32), "query_starts": steps * tokens}
    given |= {"counts": np.full(batch, tokens, np.uint32), "sinks": np.full(heads, -np.inf, np.float32)}
    given |= {"q_weight": np.ones(head, q.dtype), "k_weight": np.ones(head, q.dtype), "eps": EPS}
    return given | {"frequencies": np.ones(head // 2, np.float32), "window": keys + tokens, "softcap": 2.0**20}


def _attention(kernel: Kernel, chip: Chip, params: Params, batch: int, tokens: int, keys: int) -> Job:
    options = _options(params)
    (cache, contents), given = _cache(options, batch, keys), _queries(options, batch, tokens, keys)
    capacity, all_tokens = keys + -keys % (options.page_size or 1), tokens * batch ** (options.queries == "packed")
    launch = launches.as_given(kernel, options, all_tokens, batch, capacity, chip)
    given |= cache | {"q_map": given["q"], "k_map": cache["k_cache"], "v_map": cache["v_cache"]}
    names = {argument.name for argument in kernel._variant(chip.target, kernel._bind(params)).arguments} | {"q"}
    given = {name: value for name, value in given.items() if name in names}
    seen = keys - tokens if options.causal else keys

    def reference() -> dict[str, Values]:
        k, v = np.repeat(contents(), options.group, axis=2)
        weights = np.tril(np.exp(wide(given["q"]).swapaxes(1, 2) @ k.swapaxes(2, 3) / options.head**0.5), seen)
        return {"out": (weights / weights.sum(axis=3, keepdims=True) @ v).swapaxes(1, 2)}

    def peer(torch: Any, q: Any, **rest: Any) -> Peer:
        k, v = (rest.get(f"{name}_cache", rest.get(f"{name}_map")) for name in "kv")
        attend, causal = torch.nn.functional.scaled_dot_product_attention, options.causal and tokens > 1
        return "scaled_dot_product_attention", lambda: attend(
            q.transpose(1, 2), k, v, is_causal=causal, enable_gqa=True
        )

    has_peer = tokens in (1, keys) and not (options.page_size or options.is_quantized or options.rope != "none")
    pairs = sum(range(max(0, keys - tokens) + 1, keys + 1)) if options.causal else tokens * keys
    operations = 4 * batch * pairs * options.heads * options.head
    return job_of(launch, given, reference, peer if has_peer else None, operations=operations)


def _prefill(kernel: Kernel, chip: Chip, params: Params, tokens: int, keys: int) -> Job:
    return _attention(kernel, chip, params, 1, tokens, keys)


def _paged_append(_: Chip, params: Params, tokens: int) -> Job:
    options = _options(params)
    (given, _contents), head = _cache(options, 1, tokens), options.head
    new, slots = random_array(params, 0, 2, tokens, options.kv_heads, head), np.arange(tokens)[::-1]
    given |= {"k": new[0], "v": new[1], "slots": slots.astype(as_dtype(options.slot_type))}
    given |= {f"{name}_{axis}_stride": n for name in "kv" for axis, n in [("token", new[0, 0].size), ("head", head)]}

    def reference() -> dict[str, Values]:
        caches = {name: given[name].copy() for name in ("k_cache", "v_cache")}
        for cache, rows in zip(caches.values(), new, strict=True):
            cache.reshape(-1, *rows.shape[1:])[slots] = rows
        return caches

    return job_of(launches.paged_append(options, tokens), given, reference, tolerance=0)


_PAIR = {"heads": 2, "kv_heads": 1}
WORKLOADS = {
    "attention_decode": Workload(
        lambda chip, params, batch, keys: _attention(kernels.attention_decode, chip, params, batch, 1, keys),
        (1, 140),
        (32, 4096),
        [_PAIR | {"splits": 2, "page_size": 16, "cache": "e4m3"}],
    ),
    "attention_prefill": Workload(partial(_prefill, kernels.attention_prefill), (9, 70), (4096, 4096)),
    "attention_prefill_wgmma": Workload(
        partial(_prefill, kernels.attention_prefill_wgmma),
        (9, 270),
        (4096, 4096),
        [_PAIR | {"multicast": True}, _PAIR | {"page_size": 16, "queries": "packed"}],
    ),
    "fmha_decode": Workload(
        lambda chip, params, keys: _attention(kernels.fmha_decode, chip, params, 1, 1, keys), (140,), (8192,)
    ),
    "fmha_prefill": Workload(partial(_prefill, kernels.fmha_prefill), (9, 70), (4096, 4096)),
    "paged_append": Workload(_paged_append, (20,), (4096,)),
    "rope_cache": Workload(_rope_cache, (3, 20), (4096, 4096)),
}
