"""A language model's operations in `torch.ops.ptxgen`, with their shape functions. Importing this registers them."""

from collections.abc import Sequence
from typing import Any

import torch

from ptxgen.errors import InputError
from ptxgen.formats.schemes import Scheme
from ptxgen.ops.homes import IN_TORCH
from ptxgen.ops.llm.attention import run_fmha_decode, run_fmha_prefill, run_rope_cache
from ptxgen.ops.llm.pointwise import run_elementwise
from ptxgen.ops.llm.rows import Wanted, run_embedding, run_rmsnorm, run_swiglu
from ptxgen.ops.llm.sampling import run_argmax, run_sample
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.ops.torch_ops import _NAMES, _dtype, _empty_buffers, _name, _register
from ptxgen.runtime.device import Device

_FUNCTIONS: list[Any] = []
"""Those of `elementwise`, which a graph names by their place here."""


def _buffers(result: Any) -> list[Any]:
    return list(map(result._home.give, result._buffers)) if isinstance(result, QuantizedTensor) else [result]


def _empty(like: Any, shape: Sequence[int], dtype: Any, scheme: str | None) -> list[Any]:
    return _empty_buffers(like, scheme, tuple(shape)) if scheme else [like.new_empty(shape, dtype=dtype)]


def _rmsnorm(x: Any, weight: Any, eps: float, residual: Any, *rest: Any) -> list[Any]:
    result = run_rmsnorm(x, weight, eps, residual, Wanted(*rest[:4]), [*rest, None][4])
    return _buffers(result) if residual is None else [*_buffers(result[0]), result[1]]


def _fake_rmsnorm(x: Any, weight: Any, eps: float, residual: Any, dtype: Any, scheme: Any, *_: Any) -> list[Any]:
    return _empty(x, x.shape, dtype, scheme) + ([] if residual is None else [x.new_empty(x.shape)])


def _swiglu(gate: Any, up: Any, *rest: Any) -> list[Any]:
    return _buffers(run_swiglu(gate, up, Wanted(*rest[:4]), [*rest, None][4]))


def _gated_shape(gate: Any, up: Any) -> tuple[int, ...]:
    return (*gate.shape[:-1], gate.shape[-1] // 2) if up is None else tuple(gate.shape)


def _fake_swiglu(gate: Any, up: Any, dtype: Any, scheme: Any, *_: Any) -> list[Any]:
    return _empty(gate, _gated_shape(gate, up), dtype, scheme)


def _elementwise(function: int, arrays: list[Any], numbers: list[float], dtype: Any, on: str | None = None) -> Any:
    if not 0 <= function < len(_FUNCTIONS):
        raise InputError("This graph's elementwise function belongs to another process; trace it again in this one.")
    operands = [number if array is None else array for array, number in zip(arrays, numbers, strict=True)]
    return run_elementwise(_FUNCTIONS[function], operands, dtype, on)


def _fake_elementwise(function: int, arrays: list[Any], numbers: list[float], dtype: Any, *_: Any) -> Any:
    first = next(array for array in arrays if array is not None)
    return first.new_empty(first.shape, dtype=dtype)


def _fake_rope_cache(qkv: Any, k_cache: Any, *_: Any) -> Any:
    _, kv_heads, _, head = k_cache.shape
    return qkv.new_empty((*qkv.shape[:2], qkv.shape[2] // head - 2 * kv_heads, head))


def _fake_attention(q: Any, *_: Any) -> Any:
    return q.new_empty(q.shape)


def _fake_tokens(logits: Any, *_: Any) -> Any:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int32)


_WANTED = "ScalarType out_dtype, str? out_scheme, float? global_scale, float? absmax"
_ATTENTION = "Tensor q, Tensor k_cache, Tensor v_cache, Tensor? lengths"
_register(
    f"rmsnorm(Tensor x, Tensor weight, float eps, Tensor? residual, {_WANTED}", "Tensor[]", _rmsnorm, _fake_rmsnorm
)
_register(f"swiglu(Tensor gate, Tensor? up, {_WANTED}", "Tensor[]", _swiglu, _fake_swiglu)
_register(
    "elementwise(int function, Tensor?[] arrays, float[] numbers, ScalarType out_dtype",
    "Tensor",
    _elementwise,
    _fake_elementwise,
)
_register(
    "embedding(Tensor ids, Tensor table",
    "Tensor",
    run_embedding,
    lambda ids, table, *_: table.new_empty((*ids.shape, table.shape[1])),
)
_register(
    "rope_cache(Tensor qkv, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor frequencies, Tensor positions, "
    "Tensor? q_weight, Tensor? k_weight, float eps",
    "Tensor",
    run_rope_cache,
    _fake_rope_cache,
)
_register(
    f"fmha_prefill({_ATTENTION}, Tensor? counts, bool causal, float? scale, bool static",
    "Tensor",
    run_fmha_prefill,
    _fake_attention,
)
_register(f"fmha_decode({_ATTENTION}, float? scale", "Tensor", run_fmha_decode, _fake_attention)
_register("argmax(Tensor logits", "Tensor", run_argmax, _fake_tokens)
_register(
    "sample(Tensor logits, Tensor step, int seed, float temperature, int top_k, float top_p",
    "Tensor",
    run_sample,
    _fake_tokens,
)


def trace(name: str, device: Device | str | None, *arguments: Any) -> Any:
    plain = (x.detach() if isinstance(x, torch.Tensor) and x.requires_grad else x for x in arguments)
    return getattr(torch.ops.ptxgen, name)(*plain, _name(device))


def counts(like: Any, value: Any, shape: Sequence[int]) -> Any:
    """A number for all, or a list, as a tensor."""
    if value is None or isinstance(value, torch.Tensor):
        return value
    return (
        like.new_full(shape, value, dtype=torch.int32)
        if isinstance(value, int)
        else like.new_tensor(value, dtype=torch.int32)
    )


def _plain(x: Any, wanted: Wanted) -> Wanted:
    dtype, scheme, global_scale, absmax = wanted
    scheme = scheme.text if isinstance(scheme, Scheme) else scheme
    return Wanted(x.dtype if dtype is None else _dtype(dtype), scheme, global_scale, absmax)


def _result(buffers: list[Any], shape: tuple[int, ...], wanted: Wanted, device: Device | str | None) -> Any:
    if wanted.out_scheme is None:
        return buffers[0]
    return QuantizedTensor(wanted.out_scheme, shape, _NAMES[wanted.out_dtype], tuple(buffers), IN_TORCH, _name(device))


def trace_rmsnorm(x: Any, weight: Any, eps: float, residual: Any, wanted: Wanted, device: Device | str | None) -> Any:
    buffers = trace("rmsnorm", device, x, weight, eps, residual, *(wanted := _plain(x, wanted)))
    if residual is None:
        return _result(buffers, tuple(x.shape), wanted, device)
    return _result(buffers[:-1], tuple(x.shape), wanted, device), buffers[-1]


def trace_swiglu(gate: Any, up: Any, wanted: Wanted, device: Device | str | None) -> Any:
    buffers = trace("swiglu", device, gate, up, *(wanted := _plain(gate, wanted)))
    return _result(buffers, _gated_shape(gate, up), wanted, device)


def _place_of(function: Any) -> int:
    if function not in _FUNCTIONS:
        _FUNCTIONS.append(function)
    return _FUNCTIONS.index(function)


# As `torch.compiler.assume_constant_result` does, without the seconds that it takes to import the compiler.
_place_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


def trace_elementwise(function: Any, operands: Sequence[Any], out_dtype: Any, device: Device | str | None) -> Any:
    arrays = [x.detach() if isinstance(x, torch.Tensor) else None for x in operands]
    numbers = [0.0 if isinstance(x, torch.Tensor) else float(x) for x in operands]
    dtype = next(x.dtype for x in arrays if x is not None) if out_dtype is None else _dtype(out_dtype)
    return trace("elementwise", device, _place_of(function), arrays, numbers, dtype)
