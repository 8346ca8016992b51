"""The casts' workloads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ptxgen.diagnostics import host
from ptxgen.diagnostics.workloads.base import Job, Peer, Workload, outputs_of, random_operand, random_values
from ptxgen.formats import get_scheme
from ptxgen.formats.dtypes import as_dtype
from ptxgen.isa.chips import Chip
from ptxgen.kernels.cast import plan

_BUFFERS = "data", "scales", "tensor_scale"


def _absmax(_: Chip, params: Mapping[str, Any], rows: int, columns: int) -> Job:
    x, scheme = random_values(params["dtype"], rows, columns), get_scheme(params["scheme"])
    launch = plan.absmax_launch(scheme, params["dtype"], x.shape, params["finite"])
    given = {"maxima": np.zeros(plan.scale_matrix(scheme, x.shape), np.float32), "x": x}

    def peer(torch: Any, x: Any, **_: Any) -> Peer:
        return "vector_norm(inf)", lambda: torch.linalg.vector_norm(x, float("inf"))

    is_whole = given["maxima"].size == 1
    return Job(launch, given, lambda: {"maxima": host.maxima(scheme, x)}, peer=peer if is_whole else None)


def _quantize(_: Chip, params: Mapping[str, Any], rows: int, columns: int) -> Job:
    x, scheme = random_values(params["dtype"], rows, columns), get_scheme(params["scheme"])
    launch = plan.quantize_launch(scheme, params["dtype"], x.shape, params["calibrated"], params["stochastic"])
    outputs = outputs_of(scheme, x.shape)
    outputs[0], outputs[1] = (each.view(np.uint8) if each.itemsize == 1 else each for each in outputs[:2])
    given = dict(zip(_BUFFERS, outputs, strict=True))
    given |= {"x": x, "tensor_maximum": np.abs(x).max(keepdims=True).astype(np.float32)}
    given |= {"maxima": host.maxima(scheme, x)} if plan.needs_maxima(launch) else {}
    return Job(launch, given, lambda: dict(zip(_BUFFERS, host.quantized(scheme, x), strict=False)))


def _dequantize(_: Chip, params: Mapping[str, Any], rows: int, columns: int) -> Job:
    scheme, out = get_scheme(params["scheme"]), np.zeros((rows, columns), as_dtype(params["out_dtype"]))
    buffers, values = random_operand(scheme, 0, rows, columns)
    launch = plan.dequantize_launch(scheme, params["out_dtype"], out.shape)
    return Job(launch, dict(zip(_BUFFERS, buffers, strict=True), out=out), lambda: {"out": values().astype(out.dtype)})


def _relayout(_: Chip, params: Mapping[str, Any], rows: int, columns: int) -> Job:
    source, to = get_scheme(params["scheme"]), get_scheme(params["to"])
    scales = np.random.default_rng(0).integers(0, 256, plan.scale_matrix(source, (rows, columns)), np.uint8)
    given, out = (outputs_of(scheme, (rows, columns))[1].view(np.uint8) for scheme in (source, to))
    given = host.stored(source, scales) if source.layout == "interleaved" else given
    return Job(
        plan.relayout_launch(source, to, (rows, columns)), {"out": out, "scales": given}, lambda: {"out": scales}
    )


_CAST = (130, 384), (8192, 8192)
WORKLOADS = {
    "absmax": Workload(_absmax, *_CAST),
    "relayout_scales": Workload(_relayout, *_CAST),
    **dict.fromkeys(["dequantize", "dequantize_nvfp4"], Workload(_dequantize, *_CAST)),
    **dict.fromkeys(["per_token_cast", "quantize", "quantize_nvfp4"], Workload(_quantize, *_CAST)),
}
