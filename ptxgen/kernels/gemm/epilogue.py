"""From a tile's sums to its part of the result."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.isa.types import f32
from ptxgen.kernels.activations import ACTIVATIONS
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.runs import merged
from ptxgen.kernels.gemm.schedule import Work
from ptxgen.kernels.quantized_store import QuantizedOutput
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.tensor import GlobalTensor


def epilogue(
    k: Builder, plan: Plan, given: Mapping[str, Any], matrices: Sequence[Matrix], work: Work, sums: Sequence[Fragment]
) -> None:
    """activation(alpha * a @ b.T + bias) * (alpha * a @ up.T) + residual"""
    options, scheme, m, n = plan.options, plan.out_scheme, given["m"], given["n"]
    top, align = work.batch * m, max(options.align, plan.out_group)

    def tile_of(name: str, element: Any = None) -> GlobalTensor:
        rows = GlobalTensor.of(k, given[name], (top + m, n), element=element, align=align).narrow(
            0, top + work.row, options.tile_m
        )
        return rows.narrow(1, work.column, options.tile_n, multiple=options.tile_n)

    def scaled(values: Fragment, b: Matrix) -> Fragment:
        factors = [*matrices[0].final_scales(values, work), *b.final_scales(values, work), given["alpha"]]
        return functools.reduce(operator.mul, merged(factors), values.to(f32))

    k.comment("Scale the sums, finish them and store them")
    values = scaled(sums[0], matrices[1])
    if options.bias != "none":
        bias = GlobalTensor.of(k, given["bias"], (1, n), (0, 1), align=align)
        values += values.load_matching(bias.narrow(1, work.column, options.tile_n, multiple=options.tile_n)).to(f32)
    values = values.map(functools.partial(ACTIVATIONS[options.activation], k))
    if options.gated:
        values *= scaled(sums[1], matrices[2])
    if options.residual != "none":
        values = values.widened((residual := tile_of("residual")).align)
        values = values.retile(values.partition.by_rows)
        values += values.load_matching(residual).to(f32)
    if scheme:
        out = QuantizedOutput(scheme, given["out_scales"], given.get("out_tensor_scale"), m * given["batches"], n)
        out.store(values, tile_of("out", scheme), top + work.row, work.column, top + m)
    else:
        values.store(tile_of("out"))
