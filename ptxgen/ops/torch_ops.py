"""The operations as `torch.ops.ptxgen`, with their shape functions. Importing this registers them."""

from typing import Any

import torch

from ptxgen.errors import InputError
from ptxgen.formats.elements import float_name
from ptxgen.ops.cast import buffers_for, run_dequantize, run_quantize
from ptxgen.ops.homes import IN_TORCH, locate
from ptxgen.ops.linear import product_shape, run_matmul
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime.device import Device

_LIBRARY = torch.library.Library("ptxgen", "DEF")
_NAMES: dict[Any, Any] = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_DTYPES = {key: dtype for dtype, name in _NAMES.items() for key in (dtype, name, str(dtype).removeprefix("torch."))}


def _register(schema: str, real: Any, fake: Any) -> None:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ptxgen::{name}", fake, lib=_LIBRARY)


def _checked_shape(scheme: str, buffers: list[Any]) -> tuple[int, ...]:
    """That of the values which the buffers stand for."""
    shape = (*buffers[0].shape[:-1], 2 * buffers[0].shape[-1]) if buffers and buffers[0].ndim else ()
    wanted = [(sizes, getattr(torch, name)) for sizes, name in buffers_for(scheme, shape)]
    if [(tuple(buffer.shape), buffer.dtype) for buffer in buffers] != wanted:
        raise InputError(f"A tensor of {shape} in {scheme} has the buffers {wanted}; pass what quantize gave.")
    return shape


def _tensor(scheme: str, buffers: list[Any], device: str | None) -> QuantizedTensor:
    shape, (_, chosen, home) = _checked_shape(scheme, buffers), locate(buffers[0], device)
    data, scales, tensor_scale = (home.take(chosen, buffer) for buffer in buffers)
    return QuantizedTensor(scheme, shape, "f32", (data, scales, tensor_scale), home, chosen)


def _quantize(x: Any, scheme: str, global_scale: float | None = None, on: str | None = None) -> list[Any]:
    q = run_quantize(x, scheme, global_scale, on)
    return [q._home.give(buffer) for buffer in q._buffers]


def _fake_quantize(x: Any, scheme: str, *_: Any, **__: Any) -> list[Any]:
    float_name(x.dtype, "x")
    return [x.new_empty(sizes, dtype=getattr(torch, name)) for sizes, name in buffers_for(scheme, tuple(x.shape))]


def _dequantize(q: list[Any], scheme: str, out_dtype: Any, on: str | None = None) -> Any:
    return run_dequantize(_tensor(scheme, q, on), out_dtype)


def _fake_dequantize(q: list[Any], scheme: str, out_dtype: Any, *_: Any, **__: Any) -> Any:
    return q[0].new_empty(_checked_shape(scheme, q), dtype=_dtype(out_dtype))


def _matmul(x: list[Any], x_scheme: str, w: list[Any], w_scheme: str, out_dtype: Any, on: str | None = None) -> Any:
    return run_matmul(_tensor(x_scheme, x, on), _tensor(w_scheme, w, on), out_dtype)


def _fake_matmul(x: list[Any], x_scheme: str, w: list[Any], w_scheme: str, out_dtype: Any, *_: Any, **__: Any) -> Any:
    shape = product_shape(_checked_shape(x_scheme, x), _checked_shape(w_scheme, w))
    return x[0].new_empty(shape, dtype=_dtype(out_dtype))


_DEVICE = "str? on=None"
_register(f"quantize(Tensor x, str scheme, float? global_scale=None, {_DEVICE}) -> Tensor[]", _quantize, _fake_quantize)
_register(
    f"dequantize(Tensor[] q, str scheme, ScalarType out_dtype, {_DEVICE}) -> Tensor", _dequantize, _fake_dequantize
)
_register(
    f"matmul(Tensor[] x, str x_scheme, Tensor[] w, str w_scheme, ScalarType out_dtype, {_DEVICE}) -> Tensor",
    _matmul,
    _fake_matmul,
)


def _dtype(dtype: Any) -> Any:
    """The usual names come first, since `torch.compile` cannot trace NumPy's."""
    return _DTYPES[dtype] if dtype in _DTYPES else _DTYPES[float_name(dtype, "out_dtype")]


def _name(device: Device | str | None, default: Device | str | None = None) -> str | None:
    device = default if device is None else device
    return device.name if isinstance(device, Device) else device


def trace_quantize(x: Any, scheme: str, global_scale: float | None, device: Device | str | None) -> QuantizedTensor:
    data, scales, tensor_scale = torch.ops.ptxgen.quantize(x.detach(), scheme, global_scale, _name(device))
    return QuantizedTensor(
        scheme, tuple(x.shape), _NAMES[x.dtype], (data, scales, tensor_scale), IN_TORCH, _name(device)
    )


def trace_dequantize(q: QuantizedTensor, out_dtype: Any, device: Device | str | None) -> Any:
    return torch.ops.ptxgen.dequantize(list(q._buffers), q.scheme, _dtype(out_dtype), _name(device, q._device))


def trace_matmul(x: QuantizedTensor, w: QuantizedTensor, out_dtype: Any, device: Device | str | None) -> Any:
    dtype = _dtype(x._dtype if out_dtype is None else out_dtype)
    return torch.ops.ptxgen.matmul(
        list(x._buffers), x.scheme, list(w._buffers), w.scheme, dtype, _name(device, x._device)
    )
