"""Quantising, and back."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import float_name
from ptxgen.formats.schemes import SCHEMES, Scheme, get_scheme
from ptxgen.kernels.cast.plan import absmax_launch, dequantize_launch, needs_maxima, quantize_launch, scale_matrix
from ptxgen.kernels.cast.recipes import least_tensor_scale
from ptxgen.kernels.cast.source import Source
from ptxgen.ops import stacks, tracing
from ptxgen.ops.buffers import has_padding
from ptxgen.ops.call import Call, Given, named_buffers
from ptxgen.ops.replays import replayed
from ptxgen.ops.tensor import QuantizedTensor, require_quantized
from ptxgen.ops.tracing import DType, Tensor, is_traced, torch_op
from ptxgen.runtime.device import Device

_BUFFERS = "data", "scales", "tensor_scale"


class Options(NamedTuple):
    global_scale: Any = None
    absmax: Any = None
    seed: Any = None


@replayed
def quantize(
    x: Any,
    scheme: Scheme | str,
    *,
    recipe: str | None = None,
    layout: str | None = None,
    global_scale: float | None = None,
    absmax: float | None = None,
    seed: int | None = None,
    out: QuantizedTensor | None = None,
    device: Device | str | None = None,
) -> QuantizedTensor:
    """Quantise an array of bf16, f16 or f32, or requantise a quantised tensor, and return a `QuantizedTensor`.

    `recipe` and `layout` replace those of the scheme. For a scheme with a scale for the whole tensor, a calibrated
    `absmax` is used in place of the tensor's largest magnitude, or `global_scale` in place of the scale that follows
    from it. With a `seed`, values round stochastically. `out` is a tensor of the same scheme and shape to overwrite.
    """
    text = scheme if isinstance(scheme, str) else scheme.text if isinstance(scheme, Scheme) else get_scheme(scheme).text
    text += ("" if recipe is None else f",recipe={recipe}") + ("" if layout is None else f",layout={layout}")
    options = Options(global_scale, absmax, seed)
    if not is_traced(x):
        return run_quantize(x, get_scheme(text), options, out, device)
    if isinstance(x, QuantizedTensor):
        device, dtype = x._device if device is None else device, x._dtype
        tensors = tracing.trace("requantize", device, *tracing.parts(x), text, *options)
    else:
        tensors, dtype = tracing.trace("quantize", device, x, text, *options), x.dtype
    result: QuantizedTensor = tracing.into(out, tracing.result_of(tensors, x.shape, dtype, text, device))
    return result


def run_quantize(x: Any, scheme: Scheme, options: Options, out: Any, device: Device | str | None) -> QuantizedTensor:
    call, options = Call("x", x, device, quantized=True), checked(scheme, options)
    with call:
        result = call.quantized_output(scheme, call.first.shape, call.first.floats, out)
        quantize_into(call, call.first, result, options)
        return call.give_quantized(result)


def quantize_into(call: Call, x: Given, result: QuantizedTensor, options: Options) -> None:
    """Fill the buffers of `result`. The options have been `checked`."""
    device, scheme, shape, buffers = call.device, result.scheme, result.shape, result._buffers
    (global_scale, absmax, key), (kind, source) = options, _readable(call, x)
    calibrated = (global_scale if scheme.two_level else absmax) is not None
    launch, whole, groups = quantize_launch(scheme, kind, shape, calibrated, key is not None), None, None
    if global_scale is not None:
        device._fill(buffers[2], global_scale, 4)
    elif absmax is not None:
        whole = call.filled((1,), "f32", absmax)
    elif scheme.two_level:
        whole = _maxima(call, SCHEMES["fp8"], kind, shape, source, finite=scheme.recipe == "finite")
    if absmax is not None and not scheme.two_level:
        groups = whole
    elif needs_maxima(launch):
        groups = _maxima(call, scheme, kind, shape, source)
    if 0 in shape:  # No block runs.
        device.clear(buffers[1])
        if scheme.two_level and global_scale is None:
            device._fill(buffers[2], _bits(1), 4)
    elif scheme.layout != "interleaved" and has_padding(scheme, shape):
        device.clear(buffers[1])
    call.run(
        launch, **dict(zip(_BUFFERS, buffers, strict=False)), tensor_maximum=whole, maxima=groups, key=key, **source
    )


def _readable(call: Call, x: Given) -> tuple[str, dict[str, Any]]:
    """An input's kind and its arguments. A scheme that the cast kernels cannot read is restored to f32 first."""
    if x.scheme:
        scheme = x.value.scheme
        if not Source.can_be(scheme) or (scheme.granularity[1] or 2) % 2 or x.shape[-1] % 2 or x.value._scale_stride:
            return "f32", {"x": restore(call, x.value, "f32")}
    return x.kind, named_buffers({"x": x})


def _maxima(
    call: Call, scheme: Scheme, kind: str, shape: tuple[int, ...], source: dict[str, Any], *, finite: bool = False
) -> Any:
    """A buffer with the largest magnitude of each of the scheme's groups."""
    found = call.filled((math.prod(scale_matrix(scheme, shape)), scheme._per_group), "f32", 0)
    call.run(absmax_launch(scheme, kind, shape, finite), maxima=found, **source)
    return found


def largest_magnitude(x: Any, device: Device | str | None) -> float:
    with Call("x", x, device, quantized=True) as call:
        kind, source = _readable(call, call.first)
        return float(call.device.array(_maxima(call, SCHEMES["fp8"], kind, call.first.shape, source)).numpy().item())


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.uint32))


def _number(name: str, given: Any, least: float) -> int | None:
    number, largest = given.item() if getattr(given, "ndim", None) == 0 else given, float(np.finfo(np.float32).max)
    if given is not None and not (isinstance(number, numbers.Real) and least <= float(number) <= largest):
        raise InputError(f"{name} must be a number from {least} to {largest}, not {given}.")
    return None if given is None else _bits(abs(float(number)))


def checked(scheme: Scheme, options: Options) -> Options:
    """The options as a kernel takes them: the numbers as their bits, and the seed mixed into a key."""
    global_scale, absmax, seed = options
    if global_scale is not None and (
        not scheme.two_level or scheme.recipe == "compressed-tensors" or absmax is not None
    ):
        raise InputError(
            'global_scale is for two levels with the recipe "finite" or "torchao"; else give absmax alone.'
        )
    if absmax is not None and not scheme.two_level and scheme.granularity != (None, None):
        raise InputError(f"absmax is the whole tensor's, and {scheme} has no scale for that; leave it out.")
    if absmax is not None and scheme.zero_point:
        raise InputError("absmax gives a range that is the same on both sides of zero; use it with no zero point.")
    if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 1 << 63):
        raise InputError(f"A seed is a whole number from 0 to 2^63 - 1, not {seed!r}.")
    key = None if seed is None else int(np.random.SeedSequence(int(seed)).generate_state(1, np.uint64)[0])
    least = least_tensor_scale(scheme) if scheme.two_level else 0
    return Options(_number("global_scale", global_scale, least), _number("absmax", absmax, 0), key)


@replayed
def dequantize(
    q: QuantizedTensor, *, out_dtype: Any = None, out: Any = None, device: Device | str | None = None
) -> Any:
    """Return the values that `q` stands for, as `out_dtype`: by default the dtype of `out`, or else float32."""
    require_quantized(q, "q")
    dtype = getattr(out, "dtype", "f32") if out_dtype is None else out_dtype
    if is_traced(q):
        device = q._device if device is None else device
        return tracing.into(out, tracing.trace("dequantize", device, *tracing.parts(q), tracing.torch_dtype(dtype)))
    return run_dequantize(q, dtype, out, device)


def run_dequantize(q: QuantizedTensor, out_dtype: Any, out: Any, device: Device | str | None) -> Any:
    with Call("q", q, device, quantized=True) as call:
        return call.give(restore(call, call.first.value, float_name(out_dtype, "out_dtype"), out))


def restore(call: Call, q: QuantizedTensor, dtype: str, out: Any = None) -> Any:
    """A buffer with the values that `q` stands for."""
    values = call.output(q.shape, dtype, out)
    if q._scale_stride:  # The kernel reads one tensor scale, so each matrix takes a launch.
        plain = q.with_layout("plain")
        for position in range(q.shape[0]):
            stacks.store(call.device, values, position, restore(call, plain[position], dtype))
    else:
        launch = dequantize_launch(q.scheme, dtype, q.shape)
        call.run(launch, out=values, **dict(zip(_BUFFERS, q._buffers, strict=False)))
    return values


def _fake_quantize(x: Any, scheme: str, **_: Any) -> list[Any]:
    return tracing.empty_tensors(x, x.shape, float_name(x.dtype, "x"), scheme)


@torch_op("quantize", _fake_quantize)
def _quantize(
    x: Tensor,
    scheme: str,
    global_scale: float | None = None,
    absmax: float | None = None,
    seed: int | None = None,
    on: str | None = None,
) -> list[Tensor]:
    return tracing.tensors_of(run_quantize(x, get_scheme(scheme), Options(global_scale, absmax, seed), None, on))


def _fake_requantize(x: list[Any], x_scheme: str, scheme: str, **_: Any) -> list[Any]:
    return tracing.empty_tensors(x[0], tracing.shape_of(x, x_scheme), None, scheme)


@torch_op("requantize", _fake_requantize)
def _requantize(
    x: list[Tensor],
    x_scheme: str,
    scheme: str,
    global_scale: float | None = None,
    absmax: float | None = None,
    seed: int | None = None,
    on: str | None = None,
) -> list[Tensor]:
    return _quantize(tracing.from_parts(x, x_scheme, on), scheme, global_scale, absmax, seed, on)


def _fake_dequantize(q: list[Any], scheme: str, out_dtype: Any, **_: Any) -> Any:
    return tracing.empty_tensors(q[0], tracing.shape_of(q, scheme), out_dtype, None)[0]


@torch_op("dequantize", _fake_dequantize)
def _dequantize(q: list[Tensor], scheme: str, out_dtype: DType, on: str | None = None) -> Tensor:
    return run_dequantize(tracing.from_parts(q, scheme, on), out_dtype, None, None)
