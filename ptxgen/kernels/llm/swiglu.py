"""The gate of a feed-forward layer."""

from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32, u32
from ptxgen.kernels.activations import silu
from ptxgen.kernels.dependent import wait_for_inputs
from ptxgen.kernels.llm.limits import MAX_GRID_SIDE, Align, Half
from ptxgen.kernels.llm.rows import RUN, Stretch, out_scheme

THREADS, _RUNS = 64, 4
SPAN = THREADS * _RUNS * RUN
MAX_COLUMNS = SPAN * MAX_GRID_SIDE


@kernel(block=THREADS, grid=("rows", f"cdiv(columns, {SPAN})"))
def swiglu(
    k: Builder,
    out: Ptr[Any],
    out_scales: Ptr[Any],
    out_tensor_scale: Ptr[f32],
    gate: Ptr[Any],
    up: Ptr[Any],
    rows: Reg[u32],
    columns: Reg[u32],
    stride: Reg[u32],
    *,
    dtype: Half = "bf16",
    out_dtype: str = "bf16",
    align: Align = 8,
) -> None:
    """out = silu(gate) * up, as floats or quantised."""
    wait_for_inputs(k)
    scheme, row = out_scheme(out_dtype, SPAN if align == RUN else align, whole_rows=False), k.ctaid.x
    stretch = Stretch(k, THREADS, _RUNS, columns, align, k.ctaid.y * SPAN)
    gates, ups = (stretch.load(pointer, dtype, row, stride) for pointer in (gate, up))
    values = gates.to(f32).map(lambda value: silu(k, value)) * ups.to(f32)
    stretch.store(values, (out, out_scales, out_tensor_scale), scheme or out_dtype, row, rows)
