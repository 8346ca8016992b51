"""The casts' workloads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ptxgen.diagnostics import host
from ptxgen.diagnostics.workloads.base import Launch, Peer, Workload, outputs_of, random_operand, random_values
from ptxgen.formats import get_scheme
from ptxgen.formats.dtypes import as_dtype
from ptxgen.kernels.cast.dequantize import RELAYOUT_THREADS
from ptxgen.kernels.cast.plan import plan_dequantize, plan_quantize, scale_matrix
from ptxgen.layout.nested import ceil_div
from ptxgen.toolchain.chips import Chip


def _absmax(_: Chip, params: Mapping[str, Any], rows: int, columns: int) -> Launch:
    x, scheme = random_values(params["dtype"], rows, columns), get_scheme(params["scheme"])
    plan, out = plan_quantize(scheme, params["dtype"], x.shape), np.zeros(scale_matrix(scheme, x.shape), np.float32)

    def peer(torch: Any, _: Any, x: Any, *__: Any) -> Peer:
        return "vector_norm(inf)", lambda: torch.linalg.vector_norm(x, float("inf"))

    arguments, whole = [out, x, 0, 0, plan.rows, plan.columns], out.size == 1
    return Launch(arguments, plan.grid, plan.params, lambda: {0: host.maxima(scheme, x)}, peer=peer if whole else None)


def _quantize(_: Chip, params: Mapping[str, Any], rows: int, columns: int) -> Launch:
    x, scheme = random_values(params["dtype"], rows, columns), get_scheme(params["scheme"])
    outputs, plan = outputs_of(scheme, x.shape), plan_quantize(scheme, params["dtype"], x.shape)
    outputs[0], outputs[1] = (each.view(np.uint8) if each.itemsize == 1 else each for each in outputs[:2])
    maxima = 0 if plan.finds_maxima else host.maxima(scheme, x)
    arguments = [*outputs, np.abs(x).max(keepdims=True).astype(np.float32), maxima, x, 0, 0, plan.rows, plan.columns, 0]
    return Launch(arguments, plan.grid, plan.params, lambda: dict(enumerate(host.quantized(scheme, x))))


def _dequantize(_: Chip, params: Mapping[str, Any], rows: int, columns: int) -> Launch:
    scheme, out = get_scheme(params["scheme"]), np.zeros((rows, columns), as_dtype(params["out_dtype"]))
    (buffers, values), plan = (
        random_operand(scheme, 0, rows, columns),
        plan_dequantize(scheme, params["out_dtype"], out.shape),
    )
    return Launch(
        [out, *buffers, plan.rows, plan.columns], plan.grid, plan.params, lambda: {0: values().astype(out.dtype)}
    )


def _relayout(_: Chip, params: Mapping[str, Any], rows: int, columns: int) -> Launch:
    source, to = get_scheme(params["scheme"]), get_scheme(params["to"])
    scales = np.random.default_rng(0).integers(0, 256, scale_matrix(source, (rows, columns)), np.uint8)
    given, out = (outputs_of(scheme, (rows, columns))[1].view(np.uint8) for scheme in (source, to))
    given = host.stored(source, scales) if source.layout == "interleaved" else given
    grid = ceil_div(scales.shape[1], RELAYOUT_THREADS), min(len(scales), 65535)
    return Launch([out, given, *scales.shape], grid, {}, lambda: {0: scales})


_CAST = (130, 384), (8192, 8192)
WORKLOADS = {
    "absmax": Workload(_absmax, *_CAST),
    "relayout_scales": Workload(_relayout, *_CAST),
    **dict.fromkeys(["dequantize", "dequantize_nvfp4"], Workload(_dequantize, *_CAST)),
    **dict.fromkeys(["per_token_cast", "quantize", "quantize_nvfp4"], Workload(_quantize, *_CAST)),
}
