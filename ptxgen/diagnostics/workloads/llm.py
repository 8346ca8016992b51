"""The workloads of a language model's kernels. Their references are in f64."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxgen.diagnostics.workloads.base import Launch, Peer, Workload, outputs_of, random_values
from ptxgen.formats.dtypes import as_dtype
from ptxgen.formats.names import FLOAT_NAMES
from ptxgen.formats.schemes import get_scheme
from ptxgen.kernels.llm import setups
from ptxgen.kernels.llm.elementwise import SCALAR, elementwise, kinds_of
from ptxgen.toolchain.chips import Chip

Params = Mapping[str, Any]
Values = NDArray[Any]

_EPS = 1e-6
_TOLERANCE = 2.0**-7
"""A step of bf16 at the largest result."""


def _random(params: Params, seed: int, *shape: int) -> Values:
    return random_values(params["dtype"], 1, int(np.prod(shape)), seed).reshape(shape)


def _wide(values: Values) -> Values:
    return values.astype(np.float64)


def _launch(
    setup: setups.Setup,
    arguments: list[Any],
    reference: Callable[[], dict[int, Values]],
    peer: Any = None,
    tolerance: float = _TOLERANCE,
    operations: int = 0,
) -> Launch:
    def rounded() -> dict[int, Values]:
        return {place: values.astype(arguments[place].dtype) for place, values in reference().items()}

    return Launch(arguments, setup.grid, setup.params, rounded, tolerance, operations, peer)


def _outputs(out_dtype: str, *shape: int) -> list[Any]:
    if out_dtype in FLOAT_NAMES:
        return [np.zeros(shape, as_dtype(out_dtype)), 0, 0]
    return [*outputs_of(get_scheme(out_dtype), shape)[:2], np.ones(1, np.float32)]


def _normalised(x: Values, weight: Values) -> Values:
    return _wide(x) / np.sqrt(np.mean(_wide(x) ** 2, axis=-1, keepdims=True) + _EPS) * _wide(weight)


def _rmsnorm(_: Chip, params: Params, rows: int, width: int) -> Launch:
    setup, add = setups.rmsnorm(rows, width, params["dtype"], params["out_dtype"], params["add"]), params["add"]
    x, weight = _random(params, 0, rows, width), _random(params, 1, width)
    inputs = [np.zeros_like(x), x, _random(params, 2, rows, width)] if add else [0, x, 0]

    def peer(torch: Any, *given: Any) -> Peer:
        return "rms_norm", lambda: torch.nn.functional.rms_norm(given[4], (width,), given[6], _EPS)

    arguments = [*_outputs(params["out_dtype"], rows, width), *inputs, weight, rows, _EPS]
    is_plain = not add and params["out_dtype"] == params["dtype"]
    return _launch(setup, arguments, lambda: {0: _normalised(x, weight)}, peer if is_plain else None)


def _swiglu(_: Chip, params: Params, rows: int, columns: int) -> Launch:
    setup = setups.swiglu(rows, columns, None, params["dtype"], params["out_dtype"])
    gate, up = _random(params, 0, rows, columns), _random(params, 1, rows, columns)

    def peer(torch: Any, *given: Any) -> Peer:
        return "silu * up", lambda: torch.nn.functional.silu(given[3]) * given[4]

    arguments = [*_outputs(params["out_dtype"], rows, columns), gate, up, rows, columns, columns]
    is_plain = params["out_dtype"] == params["dtype"]
    return _launch(
        setup, arguments, lambda: {0: _wide(gate) / (1 + np.exp(-_wide(gate))) * _wide(up)}, peer if is_plain else None
    )


def _elementwise(_: Chip, params: Params, rows: int, columns: int) -> Launch:
    setup = setups.elementwise(elementwise, rows * columns, params["operands"], params["out_dtype"])
    kinds = kinds_of(params["operands"])
    operands: Any = [0.5 if x == SCALAR else random_values(x, rows, columns, seed) for seed, x in enumerate(kinds)]

    def peer(torch: Any, out: Any, a: Any, b: Any, *_: Any) -> Peer:
        return "add", lambda: a + b

    arguments = [_outputs(params["out_dtype"], rows, columns)[0], *operands, rows * columns]
    return _launch(setup, arguments, lambda: {0: _wide(operands[0]) + _wide(operands[1])}, peer, tolerance=0)


def _embedding(_: Chip, params: Params, tokens: int, width: int) -> Launch:
    setup, table = (
        setups.embedding(tokens, width, params["dtype"], params["id_type"]),
        _random(params, 0, tokens, width),
    )
    ids = np.random.default_rng(0).permutation(tokens).astype(as_dtype(params["id_type"]))
    return _launch(setup, [np.zeros_like(table), table, ids, tokens, tokens], lambda: {0: table[ids]}, tolerance=0)


def _rope_cache(_: Chip, params: Params, tokens: int, position: int) -> Launch:
    heads, kv_heads, head, capacity = params["heads"], params["kv_heads"], params["head"], position + tokens
    setup = setups.rope_cache(tokens, heads, kv_heads, head, capacity, 1, params["dtype"], params["norm"])
    qkv, weights = _random(params, 0, tokens, heads + 2 * kv_heads, head), _random(params, 1, 2, head)
    frequencies = (1e6 ** -np.linspace(0, 1, head // 2, endpoint=False)).astype(np.float32)
    outputs = [np.zeros(shape, qkv.dtype) for shape in [(tokens, heads, head), *[(kv_heads, capacity, head)] * 2]]

    def reference() -> dict[int, Values]:
        angles = np.tile(np.arange(position, capacity)[:, None, None] * _wide(frequencies), 2)
        *rotated, v = np.split(qkv, [heads, heads + kv_heads], axis=1)
        q, k = (
            x * np.cos(angles) + np.roll(x, head // 2, axis=-1) * np.repeat([-1, 1], head // 2) * np.sin(angles)
            for x in map(_normalised, rotated, weights)
        )
        k, v = (np.pad(_wide(x).swapaxes(0, 1), [(0, 0), (position, 0), (0, 0)]) for x in (k, v))
        return {0: q, 1: k, 2: v}

    sizes = np.array([position], np.uint32), tokens, qkv[0].size, capacity
    return _launch(setup, [*outputs, qkv, *weights, frequencies, *sizes, _EPS], reference)


def _attention(params: Params, tokens: int, keys: int) -> tuple[list[Any], Callable[[], dict[int, Values]], Any]:
    """The first five arguments, the causal reference, and the peer."""
    heads, kv_heads, head = params["heads"], params["kv_heads"], params["head"]
    q, (k, v) = _random(params, 0, tokens, heads, head), _random(params, 1, 2, kv_heads, keys, head)

    def reference() -> dict[int, Values]:
        own_k, own_v = (np.repeat(_wide(x), heads // kv_heads, axis=0) for x in (k, v))
        weights = np.tril(np.exp(_wide(q).swapaxes(0, 1) @ own_k.swapaxes(1, 2) / head**0.5), keys - tokens)
        return {0: (weights / weights.sum(axis=2, keepdims=True) @ own_v).swapaxes(0, 1)}

    def peer(torch: Any, _: Any, q: Any, k: Any, v: Any, *__: Any) -> Peer:
        attend, causal = torch.nn.functional.scaled_dot_product_attention, params.get("causal", False) and tokens > 1
        return "scaled_dot_product_attention", lambda: attend(
            q.transpose(0, 1)[None], k[None], v[None], is_causal=causal, enable_gqa=True
        )

    return [np.zeros_like(q), q, k, v, np.array([keys], np.uint32)], reference, peer if tokens in (1, keys) else None


def _prefill(_: Chip, params: Params, tokens: int, keys: int) -> Launch:
    heads, head, causal = params["heads"], params["head"], params["causal"]
    setup = setups.fmha_prefill(tokens, heads, params["kv_heads"], head, keys, 1, params["dtype"], causal)
    arguments, reference, peer = _attention(params, tokens, keys)
    pairs = sum(range(max(0, keys - tokens) + 1, keys + 1)) if causal else tokens * keys
    arguments += [0, 0, tokens, keys, head**-0.5]
    return _launch(setup, arguments, reference, peer, operations=4 * pairs * heads * head)


def _decode(chip: Chip, params: Params, keys: int) -> Launch:
    heads, head = params["heads"], params["head"]
    setup = setups.fmha_decode(heads, params["kv_heads"], head, keys, chip.sms, 1, params["dtype"])
    arguments, reference, peer = _attention(params, 1, keys)
    arguments += [np.zeros(setup.partials, np.float32), np.zeros(setup.counters, np.uint32), 0, keys, head**-0.5]
    return _launch(setup, arguments, reference, peer, operations=4 * keys * heads * head)


def _choice(params: Params, rows: int, vocabulary: int) -> list[Any]:
    return [np.zeros(rows, np.uint32), _random(params, 0, rows, vocabulary), np.zeros(rows, np.uint32), vocabulary, 1]


def _argmax(_: Chip, params: Params, rows: int, vocabulary: int) -> Launch:
    setup, arguments = (
        setups.argmax(rows, vocabulary, params["dtype"], params["advance"]),
        _choice(params, rows, vocabulary),
    )

    def peer(torch: Any, _: Any, logits: Any, *__: Any) -> Peer:
        return "argmax", lambda: logits.argmax(-1)

    return _launch(setup, arguments, lambda: {0: arguments[1].argmax(-1)}, peer, tolerance=0)


def _sample(_: Chip, params: Params, rows: int, vocabulary: int) -> Launch:
    """The best of 20 has at least 5% of their weight, so top-p keeps it alone; every stage still runs."""
    setup, arguments = (
        setups.sample(rows, vocabulary, params["dtype"], params["advance"]),
        _choice(params, rows, vocabulary),
    )
    return _launch(setup, [*arguments, 7, 0.8, 20, 0.04], lambda: {0: arguments[1].argmax(-1)}, tolerance=0)


WORKLOADS = {
    "argmax": Workload(_argmax, (2, 9000), (1, 151936)),
    "elementwise": Workload(_elementwise, (5, 1001), (8192, 8192)),
    "embedding": Workload(_embedding, (5, 1096), (4096, 4096)),
    "fmha_decode": Workload(_decode, (140,), (8192,)),
    "fmha_prefill": Workload(_prefill, (9, 70), (4096, 4096)),
    "rmsnorm": Workload(_rmsnorm, (5, 1096), (8192, 4096)),
    "rope_cache": Workload(_rope_cache, (3, 20), (4096, 4096)),
    "sample": Workload(_sample, (2, 9000), (1, 151936)),
    "swiglu": Workload(_swiglu, (5, 2056), (4096, 12288)),
}
