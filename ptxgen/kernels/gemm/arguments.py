"""A GEMM's arguments. A build has only those that its options use."""

from ptxgen.ir.program import TENSOR_MAP, Argument
from ptxgen.kernels.gemm.launch import Problem
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.launch import buffer_names


def arguments_of(plan: Plan) -> tuple[Argument, ...]:
    options, scheme = plan.options, plan.out_scheme
    results = "any" if scheme else options.out_dtype, scheme and "any", scheme and scheme.two_level and "f32"
    pointers: dict[str, object] = dict(zip(buffer_names("out"), results, strict=True))
    for name, (kind, _) in plan.operands.items():
        types = kind.element.name if kind.is_half else "any", kind.has_scales and "any", kind.two_level and "f32"
        pointers |= zip(buffer_names(name), types, strict=True)
    pointers |= {"bias": options.bias, "residual": options.residual}
    pointers |= {"partials": options.split and "f32", "counters": options.split and "u32"}
    return (
        *(Argument(name, "u64", to) for name, to in pointers.items() if isinstance(to, str) and to != "none"),
        *(Argument(name, "u32") for name in [*Problem._fields, *["split_tiles"] * options.split]),
        Argument("alpha", "f32"),
        *(Argument(f"{name}_map", TENSOR_MAP) for name in plan.stage if plan.has_producer),
    )
