"""Quantising, and back."""

import math
import numbers
from typing import Any

import numpy as np

from ptxgen.errors import InputError, unknown
from ptxgen.formats import nvfp4
from ptxgen.formats.elements import float_name
from ptxgen.formats.names import FloatName
from ptxgen.kernels.cast_nvfp4 import TENSOR_SCALE_THREADS, dequantize_nvfp4, quantize_nvfp4, tensor_scale_nvfp4
from ptxgen.layout.scales import ATOM, atom_count, ceil_div
from ptxgen.ops.host import dtype_name, take
from ptxgen.ops.loading import loaded
from ptxgen.ops.tensor import QuantizedTensor, placed
from ptxgen.runtime.device import Array, Device
from ptxgen.runtime.select import get_device

SCHEMES = ("nvfp4",)

_MAX_EXTENT = 2**31 - 1
_MAX_REDUCING_BLOCKS = 1024


def quantize(
    x: Any, scheme: str, *, global_scale: float | None = None, device: Device | str | None = None
) -> QuantizedTensor:
    """Quantise bf16, f16 or f32 values in groups along their last axis.

    The tensor scale comes from the largest finite magnitude, unless a calibrated `global_scale` is given.
    """
    if scheme not in SCHEMES:
        raise unknown("scheme", scheme, SCHEMES)
    if isinstance(x, QuantizedTensor):
        raise InputError("x is already quantised; ops.dequantize gives its values.")
    values, host = take(x)
    dtype = float_name(values.dtype, "x")
    if values.ndim == 0 or values.shape[-1] % nvfp4.GROUP:
        raise InputError(
            f"The last axis of x must be a multiple of {nvfp4.GROUP}, not {values.shape}; pad it with zeros."
        )
    rows, columns = math.prod(values.shape[:-1]), values.shape[-1]
    if max(rows, columns) > _MAX_EXTENT:
        raise InputError(f"x has {rows} rows of {columns}; the limit for each is {_MAX_EXTENT}. Split it.")
    calibrated = None if global_scale is None else _calibrated(global_scale)

    device = get_device(device)
    cast = loaded(device, quantize_nvfp4, dtype=dtype)
    source = device.array(values)
    tensor_scale = _find_tensor_scale(source, dtype) if calibrated is None else device.array(calibrated)
    atoms = atom_count(rows, columns // nvfp4.GROUP)
    data, scales = device.empty((*values.shape[:-1], columns // 2), "u8"), device.empty(atoms * ATOM.size, "u8")
    cast.launch(data, scales, source, tensor_scale, rows, columns, grid=atoms)
    return QuantizedTensor(scheme, values.shape, source.dtype, (data, scales, tensor_scale), host)


def _calibrated(scale: Any) -> np.float32:
    number = scale.item() if getattr(scale, "ndim", None) == 0 else scale
    largest = float(np.finfo(np.float32).max)
    if not isinstance(number, numbers.Real) or not nvfp4.SMALLEST_TENSOR_SCALE <= float(number) <= largest:
        raise InputError(f"global_scale must be a number from {nvfp4.SMALLEST_TENSOR_SCALE} to {largest}, not {scale}.")
    return np.float32(float(number))


def _find_tensor_scale(source: Array, dtype: FloatName) -> Array:
    device, groups = source.device, math.prod(source.shape) // nvfp4.GROUP
    tensor_scale = device.zeros((), "f32")
    blocks = min(max(1, ceil_div(groups, TENSOR_SCALE_THREADS)), _MAX_REDUCING_BLOCKS)
    loaded(device, tensor_scale_nvfp4, dtype=dtype).launch(tensor_scale, source, groups, grid=blocks)
    return tensor_scale


def dequantize(q: QuantizedTensor, *, out_dtype: Any = "float32", device: Device | str | None = None) -> Any:
    """The values that `q` stands for."""
    dtype = float_name(dtype_name(out_dtype), "out_dtype")
    q = placed(q, "q", device)
    out, columns = q.device.empty(q.shape, dtype), q.shape[-1]
    cast = loaded(q.device, dequantize_nvfp4, out_dtype=dtype)
    cast.launch(out, *q._buffers, q._rows, columns, grid=atom_count(q._rows, columns // nvfp4.GROUP))
    return q._host.give(out.numpy())
