"""Matrix products."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, float_name
from ptxgen.formats.schemes import SCHEMES
from ptxgen.kernels.gemm import TILE_M, gemm_nvfp4
from ptxgen.kernels.gemm_tiling import MMA_K
from ptxgen.layout.scales import ceil_div
from ptxgen.ops.homes import IN_TORCH, is_traced
from ptxgen.ops.loading import loaded
from ptxgen.ops.tensor import QuantizedTensor, require_quantized
from ptxgen.runtime.device import Device
from ptxgen.runtime.function import Function

_NVFP4 = SCHEMES["nvfp4"].text
_WIDE = {"tile_n": 256, "stages": 3}
_NARROW = {"tile_n": 128, "stages": 2}  # Two such blocks share an SM.


def matmul(x: QuantizedTensor, w: QuantizedTensor, *, out_dtype: Any = None, device: Device | str | None = None) -> Any:
    """`x @ w.T`, as a linear layer: `[..., K]` by `[N, K]` gives `[..., N]`, summed in f32.

    By default it runs on x's device, and the result has the dtype that x had before it was quantised.
    """
    if type(x) is not QuantizedTensor or type(w) is not QuantizedTensor:
        require_quantized(x, "x")
        require_quantized(w, "w")
    if x._home is IN_TORCH and w._home is IN_TORCH and is_traced(x._buffers[0]):
        from ptxgen.ops import torch_ops

        return torch_ops.trace_matmul(x, w, out_dtype, device)
    return run_matmul(x if device is None else x.to(device), w, out_dtype)


def product_shape(x: tuple[int, ...], w: tuple[int, ...]) -> tuple[int, ...]:
    if len(w) != 2 or w[1] != x[-1]:
        raise InputError(f"matmul computes x @ w.T, so for x of {x} w must be (N, {x[-1]}), not {w}.")
    if w[1] % MMA_K:
        raise InputError(f"K must be a multiple of {MMA_K}, not {w[1]}; pad x and w with zeros before quantising.")
    return *x[:-1], w[0]


class _Plan(NamedTuple):
    gemm: Function
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sizes: tuple[int, int, int]
    grid: int


@lru_cache(maxsize=4096)
def _plan(device: Device, x: tuple[int, ...], w: tuple[int, int], out_dtype: Any) -> _Plan:
    dtype, shape, m, (n, depth) = float_name(out_dtype, "out_dtype"), product_shape(x, w), math.prod(x[:-1]), w
    tile = _NARROW if n <= _NARROW["tile_n"] else _WIDE
    grid = ceil_div(m, TILE_M) * ceil_div(n, tile["tile_n"])
    return _Plan(loaded(device, gemm_nvfp4, out_dtype=dtype, **tile), shape, as_dtype(dtype), (m, n, depth), grid)


def _operand(q: QuantizedTensor, name: str) -> QuantizedTensor:
    if q.scheme.but(recipe="", layout="plain") != SCHEMES["nvfp4"].but(layout="plain"):
        raise InputError(f'matmul takes NVFP4, and {name} is {q.scheme}; use ops.quantize({name}, "nvfp4").')
    return q.with_layout("interleaved")


def run_matmul(x: QuantizedTensor, w: QuantizedTensor, out_dtype: Any) -> Any:
    device = x.device
    if w._device is not device:
        w = w.to(device)
    if x._scheme != _NVFP4 or w._scheme != _NVFP4:
        x, w = _operand(x, "x"), _operand(w, "w")
    name = (
        x._dtype if out_dtype is None else out_dtype if type(out_dtype) is str else float_name(out_dtype, "out_dtype")
    )
    gemm, shape, dtype, sizes, grid = _plan(device, x.shape, w.shape, name)
    home = w._home if w._home.is_torch and not x._home.is_torch else x._home
    out = home.empty(device, shape, dtype)
    gemm.launch(out, *x._buffers, *w._buffers, *sizes, grid=grid)
    return home.give(out)
