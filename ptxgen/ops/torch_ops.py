"""The operations as `torch.ops.ptxgen`, with their shape functions. Importing this registers them."""

from typing import Any

import torch

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import float_name
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.ops.buffers import buffers_of, value_shape
from ptxgen.ops.cast import Options, run_dequantize, run_quantize
from ptxgen.ops.dispatch import Epilogue, product_shape, run_matmul
from ptxgen.ops.homes import IN_TORCH, locate
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime.device import Device

_LIBRARY = torch.library.Library("ptxgen", "DEF")
_NAMES: dict[Any, Any] = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_DTYPES = {key: dtype for dtype, name in _NAMES.items() for key in (dtype, name, str(dtype).removeprefix("torch."))}


def _checked_shape(text: str, buffers: list[Any]) -> tuple[int, ...]:
    """That of the values which the buffers stand for."""
    shape = value_shape(scheme := get_scheme(text), tuple(buffers[0].shape) if buffers else ())
    wanted = [(sizes, getattr(torch, name)) for sizes, name in buffers_of(scheme, shape)]
    if [(tuple(buffer.shape), buffer.dtype) for buffer in buffers] != wanted:
        raise InputError(f"A tensor of {shape} in {scheme} has the buffers {wanted}; pass what quantize gave.")
    return shape


def _tensor(scheme: str, buffers: list[Any], on: str | None) -> QuantizedTensor:
    shape, (_, device, home) = _checked_shape(scheme, buffers), locate(buffers[0], on)
    return QuantizedTensor(scheme, shape, "f32", tuple(home.take(device, buffer) for buffer in buffers), home, device)


def _quantize(
    x: Any, scheme: str, global_scale: Any = None, absmax: Any = None, seed: Any = None, on: str | None = None
) -> list[Any]:
    q = run_quantize(x, get_scheme(scheme), Options(global_scale, absmax, seed), on)
    return [q._home.give(buffer) for buffer in q._buffers]


def _empty_buffers(like: Any, scheme: str, shape: tuple[int, ...]) -> list[Any]:
    return [like.new_empty(sizes, dtype=getattr(torch, name)) for sizes, name in buffers_of(get_scheme(scheme), shape)]


def _fake_quantize(x: Any, scheme: str, *_: Any, **__: Any) -> list[Any]:
    float_name(x.dtype, "x")
    return _empty_buffers(x, scheme, tuple(x.shape))


def _requantize(
    x: Any, x_scheme: str, scheme: str, global_scale: Any = None, absmax: Any = None, seed: Any = None, on: Any = None
) -> list[Any]:
    return _quantize(_tensor(x_scheme, x, on), scheme, global_scale, absmax, seed, on)


def _fake_requantize(x: list[Any], x_scheme: str, scheme: str, *_: Any, **__: Any) -> list[Any]:
    return _empty_buffers(x[0], scheme, _checked_shape(x_scheme, x))


def _dequantize(q: list[Any], scheme: str, out_dtype: Any, on: str | None = None) -> Any:
    return run_dequantize(_tensor(scheme, q, on), out_dtype)


def _fake_dequantize(q: list[Any], scheme: str, out_dtype: Any, *_: Any, **__: Any) -> Any:
    return q[0].new_empty(_checked_shape(scheme, q), dtype=_dtype(out_dtype))


def _operand(scheme: str, buffers: list[Any], on: str | None) -> Any:
    """An array of floats has no scheme."""
    return _tensor(scheme, buffers, on) if scheme else buffers[0]


def _matmul(
    x: list[Any],
    x_scheme: str,
    w: list[Any],
    w_scheme: str,
    out_dtype: Any,
    bias: Any = None,
    activation: str = "none",
    residual: Any = None,
    alpha: float = 1.0,
    out_scheme: str | None = None,
    global_scale: float | None = None,
    up: list[Any] | None = None,
    up_scheme: str = "",
    tune: bool = False,
    on: str | None = None,
) -> list[Any]:
    second = _operand(up_scheme, up, on) if up else None
    epilogue = Epilogue(bias, activation, residual, alpha, out_dtype, out_scheme, global_scale, second)
    result = run_matmul(_operand(x_scheme, x, on), _operand(w_scheme, w, on), epilogue, tune, on)
    return [result._home.give(buffer) for buffer in result._buffers] if out_scheme else [result]


def _fake_matmul(
    x: list[Any], x_scheme: str, w: list[Any], w_scheme: str, out_dtype: Any, *rest: Any, **named: Any
) -> list[Any]:
    shapes = (_checked_shape(text, q) if text else tuple(q[0].shape) for text, q in [(x_scheme, x), (w_scheme, w)])
    shape, scheme = product_shape(*shapes), rest[4] if len(rest) > 4 else named.get("out_scheme")
    return _empty_buffers(x[0], scheme, shape) if scheme else [x[0].new_empty(shape, dtype=_dtype(out_dtype))]


def _register(start: str, result: str, real: Any, fake: Any) -> None:
    name = _LIBRARY.define(f"{start}, str? on=None) -> {result}", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ptxgen::{name}", fake, lib=_LIBRARY)


_TO = "str scheme, float? global_scale=None, float? absmax=None, int? seed=None"
_register(f"quantize(Tensor x, {_TO}", "Tensor[]", _quantize, _fake_quantize)
_register(f"requantize(Tensor[] x, str x_scheme, {_TO}", "Tensor[]", _requantize, _fake_requantize)
_register("dequantize(Tensor[] q, str scheme, ScalarType out_dtype", "Tensor", _dequantize, _fake_dequantize)
_register(
    "matmul(Tensor[] x, str x_scheme, Tensor[] w, str w_scheme, ScalarType out_dtype, Tensor? bias=None, "
    'str activation="none", Tensor? residual=None, float alpha=1.0, str? out_scheme=None, float? global_scale=None, '
    "Tensor[]? up=None, str up_scheme='', bool tune=False",
    "Tensor[]",
    _matmul,
    _fake_matmul,
)


def _dtype(dtype: Any) -> Any:
    """The usual names come first, since `torch.compile` cannot trace NumPy's."""
    return _DTYPES[dtype] if dtype in _DTYPES else _DTYPES[float_name(dtype, "out_dtype")]


def _name(device: Device | str | None, default: Device | str | None = None) -> str | None:
    device = default if device is None else device
    return device.name if isinstance(device, Device) else device


def trace_quantize(x: Any, scheme: str, global_scale: Any, absmax: Any, seed: Any, device: Any) -> QuantizedTensor:
    if isinstance(x, QuantizedTensor):
        on, dtype = _name(device, x._device), x._dtype
        buffers = torch.ops.ptxgen.requantize(list(x._buffers), x._scheme, scheme, global_scale, absmax, seed, on)
    else:
        buffers = torch.ops.ptxgen.quantize(x.detach(), scheme, global_scale, absmax, seed, on := _name(device))
        dtype = _NAMES[x.dtype]
    return QuantizedTensor(scheme, tuple(x.shape), dtype, tuple(buffers), IN_TORCH, on)


def trace_dequantize(q: QuantizedTensor, out_dtype: Any, device: Device | str | None) -> Any:
    return torch.ops.ptxgen.dequantize(list(q._buffers), q._scheme, _dtype(out_dtype), _name(device, q._device))


def _parts(operand: Any) -> tuple[list[Any], str]:
    return (
        (list(operand._buffers), operand._scheme) if isinstance(operand, QuantizedTensor) else ([operand.detach()], "")
    )


def trace_matmul(x: Any, w: Any, epilogue: Epilogue, tune: bool, device: Device | str | None) -> Any:
    bias, activation, residual, alpha, out_dtype, scheme, global_scale, up = epilogue
    own_dtype, own_device = (x._dtype, x._device) if isinstance(x, QuantizedTensor) else (x.dtype, None)
    dtype, on = _dtype(own_dtype if out_dtype is None else out_dtype), _name(device, own_device)
    scheme, second = scheme.text if isinstance(scheme, Scheme) else scheme, (None, "") if up is None else _parts(up)
    buffers = torch.ops.ptxgen.matmul(
        *_parts(x), *_parts(w), dtype, bias, activation, residual, alpha, scheme, global_scale, *second, tune, on
    )
    if scheme is None:
        return buffers[0]
    return QuantizedTensor(scheme, (*x.shape[:-1], w.shape[-2]), _NAMES[dtype], tuple(buffers), IN_TORCH, on)
