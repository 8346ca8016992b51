"""A GEMM's arguments. A build has only those that its parameters use."""

from ptxgen.ir.program import TENSOR_MAP, Argument
from ptxgen.kernels.gemm.plan import Plan, Problem
from ptxgen.kernels.launch import buffer_names


def arguments_of(plan: Plan) -> tuple[Argument, ...]:
    operation, split, scheme = plan.operation, plan.config.split, plan.out_scheme
    results = "any" if scheme else operation.out_dtype, scheme and "any", scheme and scheme.two_level and "f32"
    pointers: dict[str, object] = dict(zip(buffer_names("out"), results, strict=True))
    for name, (kind, _) in plan.operands.items():
        types = kind.element.name if kind.is_half else "any", kind.has_scales and "any", kind.two_level and "f32"
        pointers |= zip(buffer_names(name), types, strict=True)
    pointers |= {"bias": operation.bias, "residual": operation.residual, "offsets": operation.grouped and "u32"}
    pointers |= {"partials": split and "f32", "counters": split and "u32"}
    mapped = [*plan.stage, *["out"] * (plan.config.store == "tma")] if plan.has_producer else []
    return (
        *(Argument(name, "u64", to) for name, to in pointers.items() if isinstance(to, str) and to != "none"),
        *(Argument(name, "u32") for name in [*Problem._fields, *["split_tiles"] * split]),
        Argument("alpha", "f32"),
        *(Argument(f"{name}_map", TENSOR_MAP) for name in mapped),
    )
