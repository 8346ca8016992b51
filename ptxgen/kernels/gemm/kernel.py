"""The kernel, and its names in the catalogue."""

import inspect
from functools import cached_property
from typing import Any, get_type_hints

from attrs import evolve

from ptxgen.builder.bounds import Bounds
from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import Kernel, Variant
from ptxgen.builder.params import Param
from ptxgen.ir.program import Argument, ParamValue
from ptxgen.isa.targets import Target
from ptxgen.kernels.gemm.arguments import arguments_of
from ptxgen.kernels.gemm.families import plan_for
from ptxgen.kernels.gemm.options import Config, Operation, from_parameters
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.tiling import Tiling
from ptxgen.kernels.launch import Launch


def gemm(k: Builder, plan: Plan, *values: Any) -> None:
    plan.emit(k, {argument.name: value for argument, value in zip(arguments_of(plan), values, strict=True)})


class Gemm(Kernel):
    """A kernel whose parameters are the fields of `Operation` and `Config`, and whose arguments follow from them."""

    def __init__(self, name: str, summary: str, **defaults: ParamValue) -> None:
        super().__init__(gemm, Bounds(), None)
        self.name, self.summary, self._defaults = name, summary, defaults

    @cached_property
    def _signature(self) -> tuple[tuple[Argument, ...], dict[str, Param]]:
        params = {
            name: Param.of(parameter, get_type_hints(part)[name])
            for part in (Operation, Config)
            for name, parameter in inspect.signature(part).parameters.items()
        }
        return (), params | {name: evolve(params[name], default=value) for name, value in self._defaults.items()}

    def _variant(self, target: Target, params: dict[str, ParamValue]) -> Variant:
        plan = plan_for(target, *from_parameters(params))
        config, cluster = plan.config, plan.cluster
        down = f"cdiv(m, {config.tile_m * config.cluster_m})"
        across = f"cdiv(n, {config.tile_n * config.cluster_n})" + f" * {cluster}" * (cluster > 1)
        grid = f"({down} + batches) * {across}" if plan.operation.grouped else f"{down} * {across} * batches"
        bounds = Bounds(block=plan.block, min_blocks=plan.blocks, grid=grid, cluster=cluster if cluster > 1 else None)
        return Variant(plan.params, arguments_of(plan), bounds, lambda k, *values: gemm(k, plan, *values))


def _of_two(name: str, what: str) -> Gemm:
    return Gemm(f"gemm_{name}", f"out[m, n] = a[m, depth] @ b[n, depth].T on {what}.", a=name, b=name)


gemm_nvfp4 = _of_two("nvfp4", "NVFP4 operands, with block-scaled tensor cores")
gemm_mxfp4 = _of_two("mxfp4", "MXFP4 operands, with block-scaled tensor cores")
gemm_mxfp8 = _of_two("mxfp8", "MXFP8 operands, or any two MX ones, with block-scaled tensor cores")
gemm_fp8 = _of_two("fp8", "fp8 operands with scales for the tensor, for rows or for blocks")
gemm_int8 = _of_two("int8", "int8 operands")
gemm_bf16 = _of_two("bf16", "bf16 operands")
gemm_f16 = _of_two("f16", "f16 operands")
gemm_w4a16 = Gemm(
    "gemm_w4a16", "The GEMM of 16-bit rows by quantised weights, which it unpacks in registers.", b="nvfp4"
)
gemv_nvfp4 = Gemm(
    "gemv_nvfp4", "The same for up to 8 rows, with K shared among the blocks.", b="nvfp4", tile_m=8, split=True
)
ffn = Gemm(
    "ffn",
    "out = silu(a @ b.T) * (a @ up.T): a feed-forward layer up to its down projection, for any GEMM's operands.",
    activation="silu",
    gated=True,
)

GEMMS = ffn, gemm_bf16, gemm_f16, gemm_fp8, gemm_int8, gemm_mxfp4, gemm_mxfp8, gemm_nvfp4, gemm_w4a16, gemv_nvfp4


def gemm_for(plan: Plan) -> Gemm:
    """Return the kernel whose name suits a plan. They differ in their defaults alone."""
    a, b = plan.a, plan.b
    if plan.operation.gated:
        return ffn
    if plan.unpacks:
        return gemv_nvfp4 if plan.config.tile_m == gemv_nvfp4.defaults["tile_m"] else gemm_w4a16
    if a.inner_group:
        return gemm_mxfp8 if max(a.bits, b.bits) > 4 else gemm_nvfp4 if a.inner_group == 16 else gemm_mxfp4
    return {"bf16": gemm_bf16, "f16": gemm_f16, "s8": gemm_int8}.get(a.element.name, gemm_fp8)


def launch_of(tiling: Tiling) -> Launch:
    """Return the launch record of a GEMM whose tiles and schedule have been chosen."""
    plan, split = tiling.plan, tiling.plan.config.split
    return Launch(
        gemm_for(plan),
        plan.params,
        (tiling.grid,),
        tiling.problem._asdict() | {"split_tiles": tiling.split_tiles, "alpha": 1.0},
        partials=tiling.partials if split else 0,
        counters=max(1, tiling.counters) if split else 0,
        maps=tiling.maps,
    )
