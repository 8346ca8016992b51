"""For each library kernel, a launch to try or to time, with a reference on the host and torch's way to do the same."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ptxgen.diagnostics.trial import Results
from ptxgen.errors import InputError
from ptxgen.formats import nvfp4
from ptxgen.formats.dtypes import as_dtype
from ptxgen.isa.targets import Dims
from ptxgen.kernels.cast_nvfp4 import TENSOR_SCALE_THREADS
from ptxgen.kernels.gemm import TILE_M
from ptxgen.kernels.gemm_tiling import MMA_K
from ptxgen.layout.scales import ATOM, atom_count, ceil_div, interleaved

Peer = tuple[str, Callable[[], object]]


@frozen
class Launch:
    """`peer` takes the module torch and the arguments, with each array as a tensor; it gives a name and a call."""

    arguments: Sequence[object]
    grid: Dims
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


def _values(params: Mapping[str, Any], rows: int, columns: int) -> NDArray[Any]:
    if columns % nvfp4.GROUP:
        raise InputError(f"The last size must be a multiple of {nvfp4.GROUP}, not {columns}.")
    return (
        np.random.default_rng(0)
        .standard_normal((rows, columns), np.float32)
        .astype(as_dtype(params.get("dtype", "f32")))
    )


def _interleave(scales: NDArray[Any]) -> NDArray[Any]:
    stored = np.zeros(atom_count(*scales.shape) * ATOM.size, np.uint8)
    stored[interleaved(*scales.shape)(*np.indices(scales.shape, sparse=True))] = scales.view(np.uint8)
    return stored


def _pack(codes: NDArray[Any]) -> NDArray[Any]:
    return codes.view(np.uint8)[:, ::2] | codes.view(np.uint8)[:, 1::2] << 4


def _operand(seed: int, rows: int, columns: int) -> tuple[list[NDArray[Any]], Callable[[], NDArray[Any]]]:
    """Random NVFP4 buffers, and the values that they stand for."""
    random, groups = np.random.default_rng(seed), _values({}, 0, columns).shape[1] // nvfp4.GROUP
    codes = random.integers(0, 16, (rows, columns), np.uint8).view(as_dtype("e2m1"))
    scales = random.uniform(0.5, 4, (rows, groups)).astype(as_dtype("e4m3"))
    buffers = [_pack(codes), _interleave(scales), np.array(0.25, np.float32)]
    return buffers, lambda: codes.astype(np.float64) * np.repeat(scales.astype(np.float64), nvfp4.GROUP, axis=1) / 4


def _tensor_scale(params: Mapping[str, Any], rows: int, columns: int) -> Launch:
    x, top = _values(params, rows, columns), np.float32(nvfp4.LARGEST_SCALE * nvfp4.LARGEST_VALUE)
    groups = x.size // nvfp4.GROUP
    return Launch(
        [np.zeros((), np.float32), x, groups],
        min(1024, ceil_div(groups, TENSOR_SCALE_THREADS)),
        lambda: {0: np.array(np.abs(x.astype(np.float32)).max() / top)},
        peer=lambda torch, _, x, *__: ("vector_norm(inf)", lambda: torch.linalg.vector_norm(x, float("inf"))),
    )


def _quantize(params: Mapping[str, Any], rows: int, columns: int) -> Launch:
    x, outer, atoms = _values(params, rows, columns), np.float32(0.002), atom_count(rows, columns // nvfp4.GROUP)

    def reference() -> Results:
        groups = x.astype(np.float32).reshape(rows, -1, nvfp4.GROUP)
        wanted = np.abs(groups).max(-1) / np.float32(nvfp4.LARGEST_VALUE) / outer
        scales = wanted.clip(nvfp4.SMALLEST_SCALE, nvfp4.LARGEST_SCALE).astype(as_dtype("e4m3"))
        values = (groups * (1 / outer / scales.astype(np.float32))[..., None]).clip(-6, 6)
        return {0: _pack(values.astype(as_dtype("e2m1")).reshape(rows, -1)), 1: _interleave(scales)}

    outputs = np.zeros((rows, columns // 2), np.uint8), np.zeros(atoms * ATOM.size, np.uint8)
    return Launch([*outputs, x, np.array(outer), rows, columns], atoms, reference)


def _dequantize(params: Mapping[str, Any], rows: int, columns: int) -> Launch:
    (buffers, values), out = _operand(0, rows, columns), np.zeros((rows, columns), as_dtype(params["out_dtype"]))
    grid = atom_count(rows, columns // nvfp4.GROUP)
    return Launch([out, *buffers, rows, columns], grid, lambda: {0: values().astype(out.dtype)})


def _gemm(params: Mapping[str, Any], m: int, n: int, depth: int) -> Launch:
    if depth % MMA_K:
        raise InputError(f"K must be a multiple of {MMA_K}, not {depth}.")
    (a, left), (b, right), dtype = _operand(0, m, depth), _operand(1, n, depth), as_dtype(params["out_dtype"])

    def peer(torch: Any, out: Any, a: Any, a_scales: Any, _: Any, b: Any, b_scales: Any, *__: Any) -> Peer:
        data = a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2).T
        scales = a_scales.view(torch.float8_e4m3fn), b_scales.view(torch.float8_e4m3fn)
        return "_scaled_mm", lambda: torch._scaled_mm(*data, *scales, out_dtype=out.dtype)

    arguments, grid = (
        [np.zeros((m, n), dtype), *a, *b, m, n, depth],
        ceil_div(m, TILE_M) * ceil_div(n, params["tile_n"]),
    )
    return Launch(arguments, grid, lambda: {0: (left() @ right().T).astype(dtype)}, 2.0**-7, 2 * m * n * depth, peer)


WORKLOADS = {
    "dequantize_nvfp4": Workload(_dequantize, (130, 80), (8192, 8192)),
    "gemm_nvfp4": Workload(_gemm, (130, 260, 576), (2048, 2048, 1024)),
    "quantize_nvfp4": Workload(_quantize, (130, 80), (8192, 8192)),
    "tensor_scale_nvfp4": Workload(_tensor_scale, (130, 80), (8192, 8192)),
}
