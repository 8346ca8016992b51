"""The kernel, and its names in the catalogue."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import Any, get_type_hints

from attrs import asdict, evolve

from ptxgen.builder.bounds import Bounds
from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import Kernel, Variant
from ptxgen.builder.params import Param
from ptxgen.ir.program import Argument, ParamValue
from ptxgen.isa.targets import Target
from ptxgen.kernels.gemm.arguments import arguments_of
from ptxgen.kernels.gemm.epilogue import epilogue
from ptxgen.kernels.gemm.launch import Tiling
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.options import Options
from ptxgen.kernels.gemm.plan import Plan, plan_for
from ptxgen.kernels.gemm.schedule import Schedule, Work
from ptxgen.kernels.gemm.warp_loop import warp_loop
from ptxgen.kernels.gemm.warpgroup_loop import warpgroup_loop
from ptxgen.kernels.launch import Launch
from ptxgen.tiles.pipeline import Feed, Pipeline
from ptxgen.tiles.tma_pipeline import TmaPipeline


def gemm(k: Builder, plan: Plan, given: Mapping[str, Any]) -> None:
    options, schedule = plan.options, Schedule(k, plan, given)
    matrices = [Matrix(k, plan, given, name) for name in plan.operands]
    stages = k, [*plan.stage.values()], options.stages, plan.threads
    pipeline = TmaPipeline(*stages, blocks=plan.blocks) if plan.has_producer else Pipeline(*stages)
    main_loop: Any = warpgroup_loop if options.pipeline == "wgmma" else warp_loop

    def feed(work: Work) -> Feed:
        strips, every = zip(*(strip for matrix in matrices for strip in matrix.strips(work)), strict=True)
        return Feed(strips, work.trips * (plan.trip_k // options.tile_k), every)

    with pipeline.run_each(schedule.items, feed) as work:
        sums = main_loop(k, plan, pipeline, matrices, work)
        schedule.join(work, sums)
        epilogue(k, plan, given, matrices, work, sums)


class Gemm(Kernel):
    """Its parameters are the fields of `Options`, and its arguments follow from them."""

    def __init__(self, name: str, summary: str, usual: Options) -> None:
        super().__init__(gemm, Bounds(), None)
        self.name, self.summary, self.usual = name, summary, usual

    @cached_property
    def _signature(self) -> tuple[tuple[Argument, ...], dict[str, Param]]:
        hints, parameters = get_type_hints(Options), inspect.signature(Options).parameters
        return (), {
            name: evolve(Param.of(p, hints[name]), default=getattr(self.usual, name)) for name, p in parameters.items()
        }

    def _variant(self, target: Target, params: dict[str, ParamValue]) -> Variant:
        plan = plan_for(target, Options(**params))  # type: ignore[arg-type]
        arguments = arguments_of(plan)

        def body(k: Builder, *values: Any) -> None:
            gemm(k, plan, {argument.name: value for argument, value in zip(arguments, values, strict=True)})

        grid = f"cdiv(m, {plan.options.tile_m}) * cdiv(n, {plan.options.tile_n}) * batches"
        bounds = Bounds(block=plan.block, min_blocks=plan.blocks, grid=grid)
        return Variant(asdict(plan.options), arguments, bounds, body)


def _of_two(name: str, what: str) -> Gemm:
    return Gemm(f"gemm_{name}", f"out[m, n] = a[m, depth] @ b[n, depth].T on {what}.", Options(a=name, b=name))


gemm_nvfp4 = _of_two("nvfp4", "NVFP4 operands, with block-scaled tensor cores")
gemm_mxfp4 = _of_two("mxfp4", "MXFP4 operands, with block-scaled tensor cores")
gemm_mxfp8 = _of_two("mxfp8", "MXFP8 operands, or any two MX ones, with block-scaled tensor cores")
gemm_fp8 = _of_two("fp8", "fp8 operands with scales for the tensor, for rows or for blocks")
gemm_int8 = _of_two("int8", "int8 operands")
gemm_bf16 = _of_two("bf16", "bf16 operands")
gemm_f16 = _of_two("f16", "f16 operands")
gemm_w4a16 = Gemm(
    "gemm_w4a16", "The GEMM of 16-bit rows by quantised weights, which it unpacks in registers.", Options(b="nvfp4")
)
gemv_nvfp4 = Gemm(
    "gemv_nvfp4", "The same for up to 8 rows, with K shared among the blocks.", Options(b="nvfp4", tile_m=8, split=True)
)
ffn = Gemm(
    "ffn",
    "out = silu(a @ b.T) * (a @ up.T): a feed-forward layer up to its down projection, for any GEMM's operands.",
    Options(activation="silu", gated=True),
)

GEMMS = ffn, gemm_bf16, gemm_f16, gemm_fp8, gemm_int8, gemm_mxfp4, gemm_mxfp8, gemm_nvfp4, gemm_w4a16, gemv_nvfp4


def gemm_for(plan: Plan) -> Gemm:
    """The one whose name suits it. They differ in their defaults alone."""
    if plan.options.gated:
        return ffn
    if plan.unpacks:
        return gemv_nvfp4 if plan.options.tile_m == gemv_nvfp4.usual.tile_m else gemm_w4a16
    if plan.a.inner_group:
        return gemm_mxfp8 if plan.atom.in_bytes else gemm_nvfp4 if plan.a.inner_group == 16 else gemm_mxfp4
    return {"bf16": gemm_bf16, "f16": gemm_f16, "s8": gemm_int8}.get(plan.a.element.name, gemm_fp8)


def launch_of(tiling: Tiling) -> Launch:
    """The launch record of a GEMM whose tiles and schedule have been chosen."""
    plan, split = tiling.plan, tiling.plan.options.split
    return Launch(
        gemm_for(plan),
        asdict(plan.options),
        (tiling.grid,),
        tiling.problem._asdict() | {"split_tiles": tiling.split_tiles, "alpha": 1.0},
        partials=tiling.partials if split else 0,
        counters=max(1, tiling.counters) if split else 0,
        maps=tiling.maps,
    )
