"""For each library kernel, a launch to try or to time, with torch's way to do the same.

The reference on the host holds for the kernel's default parameters.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

from ptxgen.diagnostics import host
from ptxgen.diagnostics.trial import Results
from ptxgen.errors import InputError
from ptxgen.formats import SCHEMES, Scheme, get_scheme, to_numpy
from ptxgen.formats.dtypes import as_dtype
from ptxgen.formats.names import FLOAT_NAMES
from ptxgen.isa.targets import Dims
from ptxgen.kernels.cast.dequantize import RELAYOUT_THREADS
from ptxgen.kernels.cast.plan import plan_dequantize, plan_quantize, scale_matrix
from ptxgen.kernels.gemm import TILE_M
from ptxgen.kernels.gemm_tiling import MMA_K
from ptxgen.layout.scales import ceil_div
from ptxgen.ops.buffers import buffers_of

Peer = tuple[str, Callable[[], object]]


@frozen
class Launch:
    """`peer` takes the module torch and the arguments, with each array as a tensor; it gives a name and a call."""

    arguments: Sequence[object]
    grid: Dims
    params: Mapping[str, Any] = field(factory=dict)
    """Those of the kernel's that follow from the shape."""
    reference: Callable[[], Results] = dict
    tolerance: float = 0
    operations: int = 0
    peer: Callable[..., Peer] | None = None


@frozen
class Workload:
    """`make` takes the kernel's parameters and a shape."""

    make: Callable[..., Launch]
    to_try: tuple[int, ...]
    to_time: tuple[int, ...]


def _values(dtype: str, rows: int, columns: int) -> NDArray[Any]:
    if dtype not in FLOAT_NAMES:
        raise InputError(f"Only an input of {', '.join(FLOAT_NAMES)} can be made up, not one of {dtype}.")
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32).astype(as_dtype(dtype))


def _outputs(scheme: Scheme, shape: tuple[int, ...]) -> list[Any]:
    """The data, the scales and the tensor's scale."""
    return [*(np.zeros(sizes, as_dtype(dtype)) for sizes, dtype in buffers_of(scheme, shape)), 0][:3]


def _operand(scheme: Scheme, seed: int, *shape: int) -> tuple[list[Any], Callable[[], NDArray[Any]]]:
    """Random buffers, and the values that they stand for."""
    random, (data, room, outer) = np.random.default_rng(seed), _outputs(scheme, shape)
    data.view(np.uint8)[:] = random.integers(0, 256, data.view(np.uint8).shape, np.uint8) & 0xBF  # Never NaN.
    scales = random.uniform(0.5, 4, scale_matrix(scheme, shape)).astype(to_numpy(scheme.scale))
    stored = (
        host.stored(scheme, scales)
        if scheme.layout == "interleaved"
        else np.resize(scales, room.nbytes // scales.itemsize)
    )
    factor = 0.25 if scheme.two_level else 1
    return [
        data,
        stored,
        np.full_like(outer, factor) if scheme.two_level else 0,
    ], lambda: host.restored(scheme, data, scales) * factor


def _absmax(params: Mapping[str, Any], rows: int, columns: int) -> Launch:
    x, scheme = _values(params["dtype"], rows, columns), get_scheme(params["scheme"])
    plan, out = plan_quantize(scheme, params["dtype"], x.shape), np.zeros(scale_matrix(scheme, x.shape), np.float32)

    def peer(torch: Any, _: Any, x: Any, *__: Any) -> Peer:
        return "vector_norm(inf)", lambda: torch.linalg.vector_norm(x, float("inf"))

    arguments, whole = [out, x, 0, 0, plan.rows, plan.columns], out.size == 1
    return Launch(arguments, plan.grid, plan.params, lambda: {0: host.maxima(scheme, x)}, peer=peer if whole else None)


def _quantize(params: Mapping[str, Any], rows: int, columns: int) -> Launch:
    x, scheme = _values(params["dtype"], rows, columns), get_scheme(params["scheme"])
    outputs, plan = _outputs(scheme, x.shape), plan_quantize(scheme, params["dtype"], x.shape)
    outputs[0], outputs[1] = (each.view(np.uint8) if each.itemsize == 1 else each for each in outputs[:2])
    maxima = 0 if plan.finds_maxima else host.maxima(scheme, x)
    arguments = [*outputs, np.abs(x).max(keepdims=True).astype(np.float32), maxima, x, 0, 0, plan.rows, plan.columns, 0]
    return Launch(arguments, plan.grid, plan.params, lambda: dict(enumerate(host.quantized(scheme, x))))


def _dequantize(params: Mapping[str, Any], rows: int, columns: int) -> Launch:
    scheme, out = get_scheme(params["scheme"]), np.zeros((rows, columns), as_dtype(params["out_dtype"]))
    (buffers, values), plan = (
        _operand(scheme, 0, rows, columns),
        plan_dequantize(scheme, params["out_dtype"], out.shape),
    )
    return Launch(
        [out, *buffers, plan.rows, plan.columns], plan.grid, plan.params, lambda: {0: values().astype(out.dtype)}
    )


def _relayout(params: Mapping[str, Any], rows: int, columns: int) -> Launch:
    source, to = get_scheme(params["scheme"]), get_scheme(params["to"])
    scales = np.random.default_rng(0).integers(0, 256, scale_matrix(source, (rows, columns)), np.uint8)
    given, out = (_outputs(scheme, (rows, columns))[1].view(np.uint8) for scheme in (source, to))
    given = host.stored(source, scales) if source.layout == "interleaved" else given
    grid = ceil_div(scales.shape[1], RELAYOUT_THREADS), min(len(scales), 65535)
    return Launch([out, given, *scales.shape], grid, {}, lambda: {0: scales})


def _gemm(params: Mapping[str, Any], m: int, n: int, depth: int) -> Launch:
    if depth % MMA_K:
        raise InputError(f"K must be a multiple of {MMA_K}, not {depth}.")
    (a, left), (b, right), dtype = (
        _operand(SCHEMES["nvfp4"], 0, m, depth),
        _operand(SCHEMES["nvfp4"], 1, n, depth),
        as_dtype(params["out_dtype"]),
    )

    def peer(torch: Any, out: Any, a: Any, a_scales: Any, _: Any, b: Any, b_scales: Any, *__: Any) -> Peer:
        data = a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2).T
        scales = a_scales.view(torch.float8_e4m3fn), b_scales.view(torch.float8_e4m3fn)
        return "_scaled_mm", lambda: torch._scaled_mm(*data, *scales, out_dtype=out.dtype)

    arguments, grid = (
        [np.zeros((m, n), dtype), *a, *b, m, n, depth],
        ceil_div(m, TILE_M) * ceil_div(n, params["tile_n"]),
    )
    return Launch(
        arguments, grid, {}, lambda: {0: (left() @ right().T).astype(dtype)}, 2.0**-7, 2 * m * n * depth, peer
    )


_CAST = (130, 384), (8192, 8192)
WORKLOADS = {
    "absmax": Workload(_absmax, *_CAST),
    "gemm_nvfp4": Workload(_gemm, (130, 260, 576), (2048, 2048, 1024)),
    "relayout_scales": Workload(_relayout, *_CAST),
    **dict.fromkeys(["dequantize", "dequantize_nvfp4"], Workload(_dequantize, *_CAST)),
    **dict.fromkeys(["per_token_cast", "quantize", "quantize_nvfp4"], Workload(_quantize, *_CAST)),
}
