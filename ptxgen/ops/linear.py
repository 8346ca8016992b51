"""Matrix products."""

from typing import Any

from ptxgen.errors import InputError
from ptxgen.formats.elements import float_name
from ptxgen.kernels.gemm import TILE_M, gemm_nvfp4
from ptxgen.kernels.gemm_tiling import MMA_K
from ptxgen.layout.scales import ceil_div
from ptxgen.ops.host import dtype_name
from ptxgen.ops.loading import loaded
from ptxgen.ops.tensor import QuantizedTensor, placed
from ptxgen.runtime.device import Device

_WIDE = {"tile_n": 256, "stages": 3}
_NARROW = {"tile_n": 128, "stages": 2}  # Two such blocks share an SM.


def matmul(x: QuantizedTensor, w: QuantizedTensor, *, out_dtype: Any = None, device: Device | str | None = None) -> Any:
    """`x @ w.T`, as a linear layer: `[..., K]` by `[N, K]` gives `[..., N]`, summed in f32.

    By default it runs on x's device, and the result has the dtype that x had before it was quantised.
    """
    x = placed(x, "x", device)
    w = placed(w, "w", x.device)
    dtype = float_name(x.dtype if out_dtype is None else dtype_name(out_dtype), "out_dtype")
    if len(w.shape) != 2 or w.shape[1] != x.shape[-1]:
        raise InputError(f"matmul computes x @ w.T, so for x of {x.shape} w must be (N, {x.shape[-1]}), not {w.shape}.")
    m, (n, depth) = x._rows, w.shape
    if depth % MMA_K:
        raise InputError(f"K must be a multiple of {MMA_K}, not {depth}; pad x and w with zeros before quantising.")

    tile = _NARROW if n <= _NARROW["tile_n"] else _WIDE
    gemm = loaded(x.device, gemm_nvfp4, out_dtype=dtype, **tile)
    out = x.device.empty((*x.shape[:-1], n), dtype)
    gemm.launch(out, *x._buffers, *w._buffers, m, n, depth, grid=ceil_div(m, TILE_M) * ceil_div(n, tile["tile_n"]))
    return (w._host if x._host.torch_device is None else x._host).give(out.numpy())
