"""Quantising, and back."""

import math
import numbers
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ptxgen import kernels
from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, float_name
from ptxgen.formats.schemes import SCHEMES, Scheme, get_scheme
from ptxgen.kernels.cast.plan import Plan, plan_dequantize, plan_quantize, scale_matrix
from ptxgen.kernels.cast.recipes import least_tensor_scale
from ptxgen.kernels.cast.source import Source
from ptxgen.ops.buffers import has_padding, known_buffers
from ptxgen.ops.homes import IN_TORCH, OnDevice, describe, is_traced, locate, on_stream_of
from ptxgen.ops.loading import loaded
from ptxgen.ops.tensor import QuantizedTensor, require_quantized
from ptxgen.runtime.device import Device

_F32 = np.dtype(np.float32)
_plan_quantize, _plan_dequantize = lru_cache(4096)(plan_quantize), lru_cache(4096)(plan_dequantize)


class Options(NamedTuple):
    global_scale: Any = None
    absmax: Any = None
    seed: Any = None


def quantize(
    x: Any,
    scheme: Scheme | str,
    *,
    recipe: str | None = None,
    layout: str | None = None,
    global_scale: float | None = None,
    absmax: float | None = None,
    seed: int | None = None,
    device: Device | str | None = None,
) -> QuantizedTensor:
    """Quantise bf16, f16 or f32 values, or a quantised tensor again. `recipe` and `layout` change the scheme's.

    A calibrated `absmax` stands for the tensor's largest magnitude, or `global_scale` for the scale that comes from
    it. With a `seed`, values round stochastically.
    """
    text = scheme if isinstance(scheme, str) else scheme.text if isinstance(scheme, Scheme) else get_scheme(scheme).text
    text += ("" if recipe is None else f",recipe={recipe}") + ("" if layout is None else f",layout={layout}")
    if (x._home is IN_TORCH and is_traced(x._buffers[0])) if isinstance(x, QuantizedTensor) else is_traced(x):
        from ptxgen.ops import torch_ops

        return torch_ops.trace_quantize(x, text, global_scale, absmax, seed, device)
    return run_quantize(x, get_scheme(text), Options(global_scale, absmax, seed), device)


class _Input(NamedTuple):
    """`kind` is a float type, or a scheme."""

    value: Any
    device: Device
    home: OnDevice
    shape: tuple[int, ...]
    kind: str
    dtype: Any

    @classmethod
    def of(cls, x: Any, device: Device | str | None) -> "_Input":
        if not isinstance(x, QuantizedTensor):
            x, device, home = locate(x, device)
            shape, dtype = describe(x)
            return cls(x, device, home, shape, name := float_name(dtype, "x"), name)
        x = x if device is None else x.to(device)
        if Source.can_be(x.scheme) and (x.scheme.granularity[1] or 2) % 2 == 0 and x.shape[-1] % 2 == 0:
            return cls(x, x.device, x._home, x.shape, x._scheme, x._dtype)
        return cls(restore(x, "f32"), x.device, x._home, x.shape, "f32", x._dtype)

    def pointers(self) -> tuple[Any, ...]:
        """The values, their scales and their tensor's scale."""
        is_quantized = isinstance(self.value, QuantizedTensor)
        return (*(self.value._buffers if is_quantized else [self.home.take(self.device, self.value)]), 0, 0)[:3]

    def maxima(self, plan: Plan, pointers: tuple[Any, ...], count: int, *, finite: bool = False) -> Any:
        find = loaded(self.device, kernels.absmax, **plan.params, finite=finite)
        self.device.clear(found := self.home.empty(self.device, (count,), _F32))
        find.launch(found, *pointers, plan.rows, plan.columns, grid=plan.grid)
        return found

    def whole_maximum(self, pointers: tuple[Any, ...], *, finite: bool) -> Any:
        return self.maxima(_plan_quantize(SCHEMES["fp8"], self.kind, self.shape), pointers, 1, finite=finite)


def largest_magnitude(x: Any, device: Device | str | None) -> float:
    given = _Input.of(x, device)
    return float(given.device.array(given.whole_maximum(given.pointers(), finite=False)).numpy()[0])


def run_quantize(x: Any, scheme: Scheme, options: Options, device: Device | str | None) -> QuantizedTensor:
    given, (global_scale, absmax, key) = _Input.of(x, device), checked(scheme, options)
    device, home, shape = given.device, given.home, given.shape
    wanted, plan = known_buffers(scheme, shape), _plan_quantize(scheme, given.kind, shape)
    calibrated = (global_scale if scheme.two_level else absmax) is not None
    cast = loaded(device, kernels.quantize, **plan.params, calibrated=calibrated, stochastic=key is not None)
    with on_stream_of(given.value, device):
        source, buffers = given.pointers(), [home.empty(device, sizes, as_dtype(dtype)) for sizes, dtype in wanted]
        whole = groups = 0
        if global_scale is not None:
            device._fill(buffers[2], global_scale, 4)
        elif absmax is not None:
            device._fill(whole := home.empty(device, (1,), _F32), absmax, 4)
        elif scheme.two_level:
            whole = given.whole_maximum(source, finite=scheme.recipe == "finite")
        if absmax is not None and not scheme.two_level:
            groups = whole
        elif not plan.finds_maxima:
            groups = given.maxima(plan, source, math.prod(scale_matrix(scheme, shape)))
        if 0 in shape:  # No block runs.
            device.clear(buffers[1])
            if scheme.two_level and global_scale is None:
                device._fill(buffers[2], _bits(1), 4)
        elif scheme.layout != "interleaved" and has_padding(scheme, shape):
            device.clear(buffers[1])
        cast.launch(*[*buffers, 0][:3], whole, groups, *source, plan.rows, plan.columns, key or 0, grid=plan.grid)
    home.settle(device)
    return QuantizedTensor(scheme.text, shape, given.dtype, tuple(buffers), home, device)


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.uint32))


def _number(name: str, given: Any, least: float) -> int | None:
    number, largest = given.item() if getattr(given, "ndim", None) == 0 else given, float(np.finfo(np.float32).max)
    if given is not None and not (isinstance(number, numbers.Real) and least <= float(number) <= largest):
        raise InputError(f"{name} must be a number from {least} to {largest}, not {given}.")
    return None if given is None else _bits(abs(float(number)))


def checked(scheme: Scheme, options: Options) -> Options:
    """With the numbers as their bits, and the seed mixed into a key."""
    global_scale, absmax, seed = options
    if global_scale is not None and (
        not scheme.two_level or scheme.recipe == "compressed-tensors" or absmax is not None
    ):
        raise InputError(
            'global_scale is for two levels with the recipe "finite" or "torchao"; else give absmax alone.'
        )
    if absmax is not None and not scheme.two_level and scheme.granularity != (None, None):
        raise InputError(f"absmax is the whole tensor's, and {scheme} has no scale for that; leave it out.")
    if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 1 << 63):
        raise InputError(f"A seed is a whole number from 0 to 2^63 - 1, not {seed!r}.")
    key = None if seed is None else int(np.random.SeedSequence(int(seed)).generate_state(1, np.uint64)[0])
    least = least_tensor_scale(scheme) if scheme.two_level else 0
    return Options(_number("global_scale", global_scale, least), _number("absmax", absmax, 0), key)


def dequantize(q: QuantizedTensor, *, out_dtype: Any = "float32", device: Device | str | None = None) -> Any:
    """The values that `q` stands for."""
    require_quantized(q, "q")
    if q._home is IN_TORCH and is_traced(q._buffers[0]):
        from ptxgen.ops import torch_ops

        return torch_ops.trace_dequantize(q, out_dtype, device)
    return run_dequantize(q if device is None else q.to(device), out_dtype)


def run_dequantize(q: QuantizedTensor, out_dtype: Any) -> Any:
    return q._home.give(restore(q, float_name(out_dtype, "out_dtype")))


def restore(q: QuantizedTensor, dtype: str) -> Any:
    plan = _plan_dequantize(q.scheme, dtype, q.shape)
    cast, out = loaded(q.device, kernels.dequantize, **plan.params), q._home.empty(q.device, q.shape, as_dtype(dtype))
    cast.launch(out, *[*q._buffers, 0][:3], plan.rows, plan.columns, grid=plan.grid)
    return out
