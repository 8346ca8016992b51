"""The workloads of the row kernels and of sampling. Their references are in f64."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from ptxgen.diagnostics.workloads.base import Job, Peer, Workload, outputs_of, random_values
from ptxgen.formats.dtypes import as_dtype
from ptxgen.formats.names import FLOAT_NAMES
from ptxgen.formats.schemes import get_scheme
from ptxgen.isa.chips import Chip
from ptxgen.kernels.launch import Launch
from ptxgen.kernels.llm import launches
from ptxgen.kernels.llm.elementwise import SCALAR, elementwise, kinds_of

Params = Mapping[str, Any]
Values = NDArray[Any]

EPS = 1e-6
_TOLERANCE = 2.0**-7
"""One unit in the last place of bf16, relative to the largest result."""


def random_array(params: Params, seed: int, *shape: int) -> Values:
    return random_values(params["dtype"], 1, int(np.prod(shape)), seed).reshape(shape)


def wide(values: Values) -> Values:
    return values.astype(np.float64)


def job_of(
    launch: Launch,
    given: dict[str, Any],
    reference: Callable[[], dict[str, Values]],
    peer: Any = None,
    tolerance: float = _TOLERANCE,
    operations: int = 0,
) -> Job:
    """A job whose reference is rounded to the types of the arrays that it stands for."""

    def rounded() -> dict[str, Values]:
        return {name: values.astype(given[name].dtype) for name, values in reference().items()}

    return Job(launch, given, rounded, tolerance, operations, peer)


def _outputs(out_dtype: str, *shape: int) -> dict[str, Any]:
    if out_dtype in FLOAT_NAMES:
        return {"out": np.zeros(shape, as_dtype(out_dtype))}
    data, scales, _ = outputs_of(get_scheme(out_dtype), shape)
    return {"out": data, "out_scales": scales, "out_tensor_scale": np.ones(1, np.float32)}


def normalised(x: Values, weight: Values) -> Values:
    return wide(x) / np.sqrt(np.mean(wide(x) ** 2, axis=-1, keepdims=True) + EPS) * wide(weight)


def _rmsnorm(_: Chip, params: Params, rows: int, width: int) -> Job:
    launch = launches.rmsnorm(rows, width, params["dtype"], params["out_dtype"], params["add"])
    x, weight = random_array(params, 0, rows, width), random_array(params, 1, width)
    given = _outputs(params["out_dtype"], rows, width) | {"x": x, "weight": weight, "eps": EPS}
    given |= {"total": np.zeros_like(x), "residual": random_array(params, 2, rows, width)} if params["add"] else {}

    def peer(torch: Any, x: Any, weight: Any, **_: Any) -> Peer:
        return "rms_norm", lambda: torch.nn.functional.rms_norm(x, (width,), weight, EPS)

    is_plain = not params["add"] and params["out_dtype"] == params["dtype"]
    return job_of(launch, given, lambda: {"out": normalised(x, weight)}, peer if is_plain else None)


def _swiglu(_: Chip, params: Params, rows: int, columns: int) -> Job:
    launch = launches.swiglu(rows, columns, None, params["dtype"], params["out_dtype"])
    gate, up = random_array(params, 0, rows, columns), random_array(params, 1, rows, columns)

    def peer(torch: Any, gate: Any, up: Any, **_: Any) -> Peer:
        return "silu * up", lambda: torch.nn.functional.silu(gate) * up

    def reference() -> dict[str, Values]:
        return {"out": wide(gate) / (1 + np.exp(-wide(gate))) * wide(up)}

    given = _outputs(params["out_dtype"], rows, columns) | {"gate": gate, "up": up}
    return job_of(launch, given, reference, peer if params["out_dtype"] == params["dtype"] else None)


def _elementwise(_: Chip, params: Params, rows: int, columns: int) -> Job:
    launch = launches.elementwise(elementwise, rows * columns, params["operands"], params["out_dtype"])
    given = _outputs(params["out_dtype"], rows, columns)
    for place, kind in enumerate(kinds_of(params["operands"])):
        given[f"x{place}"] = 0.5 if kind == SCALAR else random_values(kind, rows, columns, place)

    def peer(torch: Any, x0: Any, x1: Any, **_: Any) -> Peer:
        return "add", lambda: x0 + x1

    return job_of(launch, given, lambda: {"out": wide(given["x0"]) + wide(given["x1"])}, peer, tolerance=0)


def _embedding(_: Chip, params: Params, tokens: int, width: int) -> Job:
    launch = launches.embedding(tokens, width, tokens, params["dtype"], params["id_type"])
    table = random_array(params, 0, tokens, width)
    ids = np.random.default_rng(0).permutation(tokens).astype(as_dtype(params["id_type"]))
    given = {"out": np.zeros_like(table), "table": table, "ids": ids}
    return job_of(launch, given, lambda: {"out": table[ids]}, tolerance=0)


def _choice(params: Params, rows: int, vocabulary: int) -> dict[str, Any]:
    logits = random_array(params, 0, rows, vocabulary)
    return {"tokens": np.zeros(rows, np.uint32), "logits": logits, "positions": np.zeros(rows, np.uint32)}


def _argmax(chip: Chip, params: Params, rows: int, vocabulary: int, *, split: bool = False) -> Job:
    shape = rows, vocabulary, params["dtype"], int(params["advance"])
    launch = launches.argmax_split(*shape, chip.sms) if split else launches.argmax(*shape)
    given = _choice(params, rows, vocabulary)

    def peer(torch: Any, logits: Any, **_: Any) -> Peer:
        return "argmax", lambda: logits.argmax(-1)

    return job_of(launch, given, lambda: {"tokens": given["logits"].argmax(-1)}, peer, tolerance=0)


def _sample(_: Chip, params: Params, rows: int, vocabulary: int) -> Job:
    """Return a sampling job with one possible result, in which every stage still runs.

    The best of 20 tokens has at least 5% of their weight, so top-p keeps it alone.
    """
    launch = launches.sample(rows, vocabulary, params["dtype"], int(params["advance"]))
    given = _choice(params, rows, vocabulary) | launches.check_sampling(7, 0.8, 20, 0.04)
    return job_of(launch, given, lambda: {"tokens": given["logits"].argmax(-1)}, tolerance=0)


def _sample_rows(chip: Chip, params: Params, rows: int, vocabulary: int) -> Job:
    job = _sample(chip, params, rows, vocabulary)
    launch = launches.sample_rows(rows, vocabulary, params["dtype"], int(params["advance"]), chip.sms * params["split"])
    likeliest = {"tokens": job.reference()["tokens"]} if launch.params["split"] else {}
    return evolve(job, launch=launch, given={**job.given, **likeliest})


WORKLOADS = {
    "argmax_split": Workload(partial(_argmax, split=True), (2, 9000), (1, 151936)),
    "sample_rows": Workload(_sample_rows, (2, 9000), (1, 151936)),
    "argmax": Workload(_argmax, (2, 9000), (1, 151936)),
    "elementwise": Workload(_elementwise, (5, 1001), (8192, 8192)),
    "embedding": Workload(_embedding, (5, 1096), (4096, 4096)),
    "rmsnorm": Workload(_rmsnorm, (5, 1096), (8192, 4096)),
    "sample": Workload(_sample, (2, 9000), (1, 151936)),
    "swiglu": Workload(_swiglu, (5, 2056), (4096, 12288)),
}
