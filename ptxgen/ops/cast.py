"""Quantising, and back."""

import math
import numbers
from typing import Any

import numpy as np

from ptxgen.errors import InputError, unknown
from ptxgen.formats import nvfp4
from ptxgen.formats.elements import as_dtype, float_name
from ptxgen.kernels.cast_nvfp4 import TENSOR_SCALE_THREADS, dequantize_nvfp4, quantize_nvfp4, tensor_scale_nvfp4
from ptxgen.layout.scales import ATOM, atom_count, ceil_div
from ptxgen.ops.homes import IN_TORCH, describe, is_traced, locate, on_stream_of
from ptxgen.ops.loading import loaded
from ptxgen.ops.tensor import QuantizedTensor, require_quantized
from ptxgen.runtime.device import Device

SCHEMES = ("nvfp4",)

_MAX_EXTENT = 2**31 - 1
_MAX_REDUCING_BLOCKS = 1024


def quantize(
    x: Any, scheme: str, *, global_scale: float | None = None, device: Device | str | None = None
) -> QuantizedTensor:
    """Quantise bf16, f16 or f32 values in groups along their last axis.

    The tensor scale comes from the largest finite magnitude, unless a calibrated `global_scale` is given.
    """
    if is_traced(x):
        from ptxgen.ops import torch_ops

        return torch_ops.trace_quantize(x, scheme, global_scale, device)
    return run_quantize(x, scheme, global_scale, device)


def buffers_for(scheme: str, shape: tuple[int, ...]) -> tuple[tuple[tuple[int, ...], str], ...]:
    """The shape and dtype of each buffer of a quantised tensor."""
    if scheme not in SCHEMES:
        raise unknown("scheme", scheme, SCHEMES)
    if not shape or shape[-1] % nvfp4.GROUP:
        raise InputError(f"The last axis of x must be a multiple of {nvfp4.GROUP}, not {shape}; pad it with zeros.")
    atoms = atom_count(math.prod(shape[:-1]), shape[-1] // nvfp4.GROUP)
    return ((*shape[:-1], shape[-1] // 2), "uint8"), ((atoms * ATOM.size,), "float8_e4m3fn"), ((), "float32")


def run_quantize(x: Any, scheme: str, global_scale: float | None, device: Device | str | None) -> QuantizedTensor:
    if isinstance(x, QuantizedTensor):
        raise InputError("x is already quantised; ops.dequantize gives its values.")
    x, device, home = locate(x, device)
    shape, given_dtype = describe(x)
    dtype, wanted = float_name(given_dtype, "x"), buffers_for(scheme, shape)
    rows, columns = math.prod(shape[:-1]), shape[-1]
    if max(rows, columns) > _MAX_EXTENT:
        raise InputError(f"x has {rows} rows of {columns}; the limit for each is {_MAX_EXTENT}. Split it.")
    calibrated = None if global_scale is None else _calibrated(global_scale)

    cast, groups = loaded(device, quantize_nvfp4, dtype=dtype), rows * columns // nvfp4.GROUP
    with on_stream_of(x, device):
        source = home.take(device, x)
        data, scales, tensor_scale = (home.empty(device, sizes, as_dtype(name)) for sizes, name in wanted)
        device._fill(tensor_scale, calibrated or 0, 4)
        if calibrated is None:
            blocks = min(max(1, ceil_div(groups, TENSOR_SCALE_THREADS)), _MAX_REDUCING_BLOCKS)
            loaded(device, tensor_scale_nvfp4, dtype=dtype).launch(tensor_scale, source, groups, grid=blocks)
        cast.launch(data, scales, source, tensor_scale, rows, columns, grid=atom_count(rows, columns // nvfp4.GROUP))
    home.settle(device)
    return QuantizedTensor(scheme, shape, dtype, (data, scales, tensor_scale), home, device)


def _calibrated(scale: Any) -> int:
    """Its bits."""
    number = scale.item() if getattr(scale, "ndim", None) == 0 else scale
    largest = float(np.finfo(np.float32).max)
    if not isinstance(number, numbers.Real) or not nvfp4.SMALLEST_TENSOR_SCALE <= float(number) <= largest:
        raise InputError(f"global_scale must be a number from {nvfp4.SMALLEST_TENSOR_SCALE} to {largest}, not {scale}.")
    return int(np.float32(float(number)).view(np.uint32))


def dequantize(q: QuantizedTensor, *, out_dtype: Any = "float32", device: Device | str | None = None) -> Any:
    """The values that `q` stands for."""
    require_quantized(q, "q")
    if q._home is IN_TORCH and is_traced(q._buffers[0]):
        from ptxgen.ops import torch_ops

        return torch_ops.trace_dequantize(q, out_dtype, device)
    return run_dequantize(q if device is None else q.to(device), out_dtype)


def run_dequantize(q: QuantizedTensor, out_dtype: Any) -> Any:
    dtype, device, rows, columns = float_name(out_dtype, "out_dtype"), q.device, math.prod(q.shape[:-1]), q.shape[-1]
    cast, out = loaded(device, dequantize_nvfp4, out_dtype=dtype), q._home.empty(device, q.shape, as_dtype(dtype))
    cast.launch(out, *q._buffers, rows, columns, grid=atom_count(rows, columns // nvfp4.GROUP))
    return q._home.give(out)
