"""The workloads of the kernels around a mixture's products. A shape is the tokens and the width, or the experts."""

from typing import Any

import numpy as np

from ptxgen.diagnostics.workloads.base import Job, Workload
from ptxgen.diagnostics.workloads.llm import Params, Values, job_of, random_array, wide
from ptxgen.formats.dtypes import as_dtype
from ptxgen.isa.chips import Chip
from ptxgen.kernels.moe import launches
from ptxgen.kernels.moe.launches import Mixture

_EXPERTS = 128


def _largest(logits: Values, top_k: int) -> Values:
    return np.argsort(-wide(logits), axis=1, kind="stable")[:, :top_k].astype(np.int32)


def _route(_: Chip, params: Params, tokens: int, experts: int) -> Job:
    mixture, logits = (
        Mixture(tokens, 1, experts, params["top_k"], params["sort"]),
        random_array(params, 0, tokens, experts),
    )
    chosen = _largest(logits, mixture.top_k)
    given = {"choices": np.zeros_like(chosen), "weights": np.zeros(chosen.shape, np.float32), "scores": logits}
    given |= {"ranks": np.zeros(chosen.shape, np.uint32), "offsets": np.zeros(experts, np.uint32)}
    given |= {} if params["id_type"] == "none" else {"ids": chosen.astype(as_dtype(params["id_type"]))}

    def reference() -> dict[str, Values]:
        odds = np.exp(np.take_along_axis(wide(logits), chosen, 1))
        return {"choices": chosen, "weights": odds / odds.sum(1, keepdims=True)}

    launch = launches.route(mixture, params["dtype"], params["id_type"], params["normalize"])
    return job_of(launch, given, reference, tolerance=2.0**-16)


def _routed(mixture: Mixture) -> tuple[dict[str, Any], Values]:
    """Random choices with the ranks and offsets that sort them, and the row that each pair then has."""
    choices = _largest(np.random.default_rng(0).random((mixture.tokens, _EXPERTS)), mixture.top_k)
    rows = np.argsort(np.argsort(choices.ravel(), kind="stable")).reshape(choices.shape)
    counts = np.bincount(choices.ravel(), minlength=_EXPERTS)
    ranks = rows - (counts.cumsum() - counts)[choices]
    return {"choices": choices, "ranks": ranks.astype(np.uint32), "offsets": counts.cumsum().astype(np.uint32)}, rows


def _gather(_: Chip, params: Params, tokens: int, width: int) -> Job:
    mixture, x = Mixture(tokens, width, _EXPERTS, params["top_k"], True), random_array(params, 0, tokens, width)
    given, rows = _routed(mixture)
    given |= {"out": np.zeros((mixture.pairs, width), x.dtype), "x": x}
    launch = launches.gather(mixture, params["dtype"])
    return job_of(launch, given, lambda: {"out": x[np.argsort(rows.ravel()) // mixture.top_k]}, tolerance=0)


def _combine(_: Chip, params: Params, tokens: int, width: int) -> Job:
    mixture = Mixture(tokens, width, _EXPERTS, params["top_k"], params["sort"])
    given, values = _routed(mixture)[0], random_array(params, 0, mixture.pairs, width)
    weights = np.random.default_rng(1).random((tokens, mixture.top_k), np.float32)
    given |= {"out": np.zeros((tokens, width), as_dtype(params["out_dtype"])), "rows": values, "weights": weights}
    if params["residual_dtype"] != "none":
        given["residual"] = np.zeros((tokens, width), as_dtype(params["residual_dtype"]))

    def reference() -> dict[str, Values]:
        return {"out": np.einsum("tj,tjw->tw", weights, wide(values).reshape(tokens, -1, width))}

    return job_of(
        launches.combine(mixture, params["dtype"], params["out_dtype"], params["residual_dtype"]), given, reference
    )


WORKLOADS = {
    "moe_route": Workload(_route, (11, 72), (4096, 128)),
    "moe_gather": Workload(_gather, (5, 1096), (4096, 2048)),
    "moe_combine": Workload(_combine, (5, 1096), (4096, 2048)),
}
