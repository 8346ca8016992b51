"""RMS normalisation."""

import operator
from typing import Any

from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import vector
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import f32, u32
from ptxgen.kernels.dependent import wait_for_inputs
from ptxgen.kernels.llm.collectives import across_block
from ptxgen.kernels.llm.limits import Half, require_size
from ptxgen.kernels.llm.products import product, sum_of_squares
from ptxgen.kernels.llm.rows import RUN, Stretch, out_scheme
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.fragment import Fragment

MAX_WIDTH = 32768
"""A block holds its row in registers."""
_MOST_RUNS, _USUAL_THREADS = 4, 128


def _runs(width: int) -> int:
    return min(_MOST_RUNS, ceil_div(require_size("The width", width, MAX_WIDTH), _USUAL_THREADS * RUN))


def _threads(width: int, **_: object) -> int:
    return WARP_SIZE * ceil_div(width, WARP_SIZE * RUN * _runs(width))


def inverse_rms(k: Builder, squares: Reg[f32], count: int, eps: Reg[f32]) -> Reg[f32]:
    return k.rsqrt(k.fma(squares, 1 / count, eps))


def _sum(a: Fragment, b: Fragment) -> Fragment:
    """In pairs, by `fma` since sm_80 has no `add` of bf16."""
    pair = vector(a.element.ptx, 2)
    words = (a.k.fma(x.view(pair), 1.0, y.view(pair)).view(u32) for x, y in zip(a.registers, b.registers, strict=True))
    return evolve(a, registers=tuple(words))


@kernel(block=_threads, grid="rows", requires="fma.rn.bf16x2")
def rmsnorm(
    k: Builder,
    out: Ptr[Any],
    out_scales: Ptr[Any],
    out_tensor_scale: Ptr[f32],
    total: Ptr[Any],
    x: Ptr[Any],
    residual: Ptr[Any],
    weight: Ptr[Any],
    rows: Reg[u32],
    eps: Reg[f32],
    *,
    width: int = 4096,
    dtype: Half = "bf16",
    out_dtype: str = "bf16",
    add: bool = False,
) -> None:
    """Divide each row by its root mean square and weight it, perhaps after adding a residual."""
    wait_for_inputs(k)
    threads, row, scheme = _threads(width), k.ctaid.x, out_scheme(out_dtype, width, whole_rows=True)
    stretch = Stretch(k, threads, _runs(width), width, RUN)
    values, weights = stretch.load(x, dtype, row), stretch.load(weight, dtype)
    if add:
        values = _sum(values, stretch.load(residual, dtype, row))
        values.store(stretch.tile(total, dtype, row))
    factor = inverse_rms(k, across_block(k, sum_of_squares(values), operator.add, threads), width, eps)
    stretch.store(
        product(values, weights) * factor, (out, out_scales, out_tensor_scale), scheme or out_dtype, row, rows
    )
