"""The GEMMs' workloads."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from ptxgen.diagnostics.trial import Results
from ptxgen.diagnostics.workloads.base import Job, Peer, Workload, outputs_of, random_operand, random_values
from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype
from ptxgen.isa.chips import Chip
from ptxgen.kernels.gemm.choice import candidates
from ptxgen.kernels.gemm.kernel import GEMMS, launch_of
from ptxgen.kernels.gemm.kinds import Kind
from ptxgen.kernels.gemm.options import from_parameters
from ptxgen.kernels.gemm.plan import Plan, Problem
from ptxgen.kernels.gemv.kernel import gemv
from ptxgen.kernels.gemv.launches import OF_PRODUCT, plans_for
from ptxgen.kernels.gemv.launches import launch_of as gemv_launch
from ptxgen.kernels.gemv.plan import MAX_ROWS, Options, plan_for
from ptxgen.kernels.launch import buffer_names
from ptxgen.kernels.product import Product


def _operand(kind: Kind, seed: int, rows: int, depth: int) -> tuple[list[Any], Callable[[], NDArray[Any]]]:
    if depth % (unit := max(128 // kind.bits, kind.inner_group)):
        raise InputError(f"For {kind.text}, K must be a multiple of {unit} here, not {depth}.")
    buffers, restored = random_operand(kind.scheme, seed, rows, depth) if kind.scheme else ([0], None)
    if restored and not kind.is_half:
        return buffers, restored
    values = random_values(kind.element.name, rows, depth, seed)
    return [values, *buffers[1:]], lambda: values.astype(np.float64)


def _half_peer(unpacks: bool, torch: Any, **given: Any) -> Peer:
    a, out = given["a"], given["out"]
    weights = a.new_zeros(out.shape[1], a.shape[1]) if unpacks else given["b"]
    return "matmul" + " on 16 bits" * unpacks, lambda: torch.matmul(a, weights.T)


def _peer(plan: Plan, torch: Any, **given: Any) -> Peer:
    a, b, out = given["a"], given["b"], given["out"]
    if plan.a.is_half:
        return _half_peer(not plan.b.is_half, torch, **given)
    if plan.a.element.name == "s8":
        return "_int_mm", lambda: torch._int_mm(a, b.T)
    a, b = (x.view(torch.float4_e2m1fn_x2) if plan.a.bits == 4 else x for x in (a, b))
    scales = [given[name].flatten() for name in ("a_scales", "b_scales")]
    return "_scaled_mm", lambda: torch._scaled_mm(a, b.T, *scales, out_dtype=out.dtype)


def _gemm(chip: Chip, params: Mapping[str, Any], m: int, n: int, depth: int) -> Job:
    if n % params["align"]:
        raise InputError(f"N must be a multiple of align, which is {params['align']}; pass -p align=1.")
    operation, asked = from_parameters(params)
    chosen = candidates(operation, Problem(m, n, depth).checked(), chip, asked)[0]
    plan, values = chosen.plan, {}
    outputs = (
        outputs_of(plan.out_scheme, (m, n)) if plan.out_scheme else [np.zeros((m, n), as_dtype(operation.out_dtype))]
    )
    given: dict[str, Any] = dict(zip(buffer_names("out"), outputs, strict=False))
    for seed, (name, (kind, _)) in enumerate(plan.operands.items()):
        buffers, values[name] = _operand(kind, seed, m if name == "a" else n, depth)
        given |= zip(buffer_names(name), buffers, strict=False)
    given["offsets"] = operation.grouped and np.array([m], np.uint32)
    for name, rows in [("bias", 1), ("residual", m)]:
        given[name] = getattr(operation, name) != "none" and random_values(getattr(operation, name), rows, n)

    def reference() -> Results:
        x, *weights = (values[name]() for name in plan.operands)
        y, *others = (x @ w.T for w in weights)
        return {"out": (y * (1 + np.tanh(y / 2)) / 2 * others[0] if others else y).astype(outputs[0].dtype)}

    operations, peer = 2 * m * n * depth * (1 + operation.gated), None if operation.gated else partial(_peer, plan)
    return Job(launch_of(chosen), given, reference, 2.0**-7, operations, peer)


def _gemv(chip: Chip, params: Mapping[str, Any], m: int, n: int, depth: int) -> Job:
    """The shape decides `depth` and `rows`, and the tuning choices that are left at their defaults."""
    if m > MAX_ROWS:
        raise InputError(f"gemv takes up to {MAX_ROWS} rows, not {m}; the GEMMs take more.")
    product = evolve(Product(m=m, n=n, **{name: params[name] for name in OF_PRODUCT}), depth=depth)
    asked = plan_for(Options(**{**params, "depth": depth}))
    chosen = {name: params[name] for name in ("tiles", "warps", "stages") if params[name] != gemv.defaults[name]}
    plan = plan_for(evolve(plans_for(product, chip, indexed=asked.options.indexed)[0].options, **chosen))
    x, values = random_values(product.a, m, depth), {}
    given: dict[str, Any] = {"out": np.zeros((m, n), as_dtype(product.out_dtype)), "a": x}
    for seed, name in enumerate(plan.matrices, 1):
        buffers, values[name] = _operand(plan.kind, seed, n, depth)
        given |= zip(buffer_names(name), buffers, strict=False)
    for name, rows in [("bias", 1), ("residual", m)]:
        given[name] = getattr(product, name) != "none" and random_values(getattr(product, name), rows, n)
    given |= {"norm_weight": random_values(product.a, 1, depth), "eps": 1e-6, "index": np.zeros(1, np.int32)}

    def reference() -> Results:
        return {"out": (x.astype(np.float64) @ values["b"]().T).astype(given["out"].dtype)}

    launch, peer = gemv_launch(plan, product, experts=1, repeat=1), partial(_half_peer, not plan.kind.is_half)
    return Job(launch, given, reference, 2.0**-7, 2 * m * n * depth * len(values), None if product.gated else peer)


_GEMM, _GEMV = Workload(_gemm, (130, 264, 576), (2048, 2048, 1024)), Workload(_gemm, (3, 264, 1088), (1, 12288, 4096))
WORKLOADS = {kernel.name: _GEMV if kernel.defaults["tile_m"] else _GEMM for kernel in GEMMS}
WORKLOADS[gemv.name] = evolve(_GEMV, make=_gemv)
