"""The GEMV kernel: its arguments, and the order in which its parts run."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import Any, get_type_hints

from ptxgen.builder.bounds import Bounds
from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import Kernel, Variant
from ptxgen.builder.params import Param
from ptxgen.builder.values import Reg
from ptxgen.ir.program import Argument, ParamValue
from ptxgen.isa.table import require_on
from ptxgen.isa.targets import Target
from ptxgen.isa.types import f32, u32
from ptxgen.kernels import dependent
from ptxgen.kernels.gemv.epilogue import Epilogue
from ptxgen.kernels.gemv.plan import TILE_ROWS, Options, Plan, plan_for
from ptxgen.kernels.gemv.product import Multiplier
from ptxgen.kernels.gemv.rows import Rows
from ptxgen.kernels.gemv.share import Share
from ptxgen.kernels.gemv.stream import Stream
from ptxgen.kernels.gemv.sums import Sums
from ptxgen.kernels.launch import buffer_names

MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"


def _gemv(k: Builder, plan: Plan, given: Mapping[str, Any]) -> None:
    """out[m, n] = a[m, depth] @ b[n, depth].T for up to 16 rows, with weights of 4 to 16 bits."""
    options, batch = plan.options, k.ctaid.y
    share = Share(k, plan, _chosen_expert(k, plan, given) if options.indexed else batch, given["n"])
    stream, sums = Stream(share, given), Sums(share)
    rows = Rows(share, given, (batch // given["repeat"] if options.indexed else batch) * given["m"])
    if not options.indexed:
        if dependent.can_overlap(k):
            k.comment("Prefetch weights while the kernel ahead runs")
            stream.prefetch()
        dependent.wait_for_inputs(k, release=False)
    k.ret(when=share.is_empty)

    k.comment("Start the loads")
    rows.load(0)
    stream.start()
    if options.norm and not plan.norms_sums:
        rows.measure()
        rows.load(0)
    epilogue, multiply = Epilogue(share, given, sums, rows), Multiplier(share, stream.scales)
    sums.clear()

    k.comment("In each pass, a warp takes one step along K through all the block's tiles")
    with k.for_(plan.passes) as pass_:
        dependent.release_next(k, when=pass_ >= _last_pass_with_copies(plan))
        activations, step = rows.take(), pass_ * options.warps + share.warp
        rows.load(pass_ + 1)
        with sums.each_tile() as tile:
            for matrix in range(len(plan.matrices)):
                weights = stream.take(matrix)
                sums.store(tile, matrix, multiply(weights, step, activations, sums.load(tile, matrix)))

    k.comment("Add up the warps' sums, finish them and store them")
    if plan.norms_sums:
        rows.store_squares()
    k.bar_sync()
    epilogue.run()


def _last_pass_with_copies(plan: Plan) -> int:
    """The next kernel is let go in this pass, so that its prefetches take over as this one's copies run out."""
    return max(0, plan.passes - 1 - plan.options.stages // (plan.options.tiles * len(plan.matrices)))


def _chosen_expert(k: Builder, plan: Plan, given: Mapping[str, Any]) -> Reg[u32]:
    """Return the batch's matrix. If the index names none, the block stores zeros and ends."""
    dependent.wait_for_inputs(k, release=False)
    expert: Reg[u32] = k.ld(given["index"] + k.ctaid.y).view(u32)
    with k.if_(expert >= given["experts"]):
        out, m, n, width = given["out"], given["m"], given["n"], plan.options.tiles * TILE_ROWS
        start = k.ctaid.x * width
        with k.for_(m) as row, k.for_(start + k.tid.x, k.min(start + width, n), plan.threads) as column:
            k.st(out + k.mul_wide(k.ctaid.y * m + row, n) + column, k.convert(out.element, k.mov(f32, 0.0)))
        k.ret()
    return expert


def _arguments(plan: Plan) -> tuple[Argument, ...]:
    """Return the arguments that a build uses, in order."""
    options, kind = plan.options, plan.kind
    pointers: dict[str, object] = {"out": options.out_dtype, "a": options.a}
    for name in plan.matrices:
        types = options.a if kind.is_half else "any", kind.has_scales and "any", kind.two_level and "f32"
        pointers |= zip(buffer_names(name), types, strict=True)
    pointers |= {"bias": options.bias, "residual": options.residual}
    pointers |= {"norm_weight": options.norm and options.a, "index": options.indexed and "s32"}
    sizes = ["m", "n", "batches", *["experts", "repeat"] * options.indexed]
    sizes += [f"{name}_scale_stride" for name in plan.matrices if kind.two_level]
    return (
        *(Argument(name, "u64", to) for name, to in pointers.items() if isinstance(to, str) and to != "none"),
        *(Argument(name, "u32") for name in sizes),
        *(Argument(name, "f32") for name in ["alpha", *["eps"] * options.norm]),
    )


class Gemv(Kernel):
    """Its parameters are the fields of `Options`, and its arguments follow from them."""

    def __init__(self) -> None:
        super().__init__(_gemv, Bounds(), None)
        self.name = "gemv"

    @cached_property
    def _signature(self) -> tuple[tuple[Argument, ...], dict[str, Param]]:
        hints = get_type_hints(Options)
        return (), {name: Param.of(p, hints[name]) for name, p in inspect.signature(Options).parameters.items()}

    def _variant(self, target: Target, params: dict[str, ParamValue]) -> Variant:
        require_on(MMA, target)
        plan = plan_for(Options(**params))  # type: ignore[arg-type]
        arguments = _arguments(plan)

        def body(k: Builder, *values: Any) -> None:
            _gemv(k, plan, {argument.name: value for argument, value in zip(arguments, values, strict=True)})

        return Variant(params, arguments, Bounds(block=plan.threads, min_blocks=plan.blocks, grid=plan.grid), body)


gemv = Gemv()
