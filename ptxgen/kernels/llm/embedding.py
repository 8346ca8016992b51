"""Looking up tokens."""

from typing import Any, Literal

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.formats.names import FloatName
from ptxgen.isa.types import TYPES, u32
from ptxgen.kernels.dependent import wait_for_inputs
from ptxgen.kernels.llm.limits import MAX_GRID_SIDE, require_size
from ptxgen.kernels.llm.rows import RUN, Stretch

THREADS = 128
SPAN = THREADS * RUN
MAX_WIDTH = SPAN * MAX_GRID_SIDE


@kernel(block=THREADS, grid=("tokens", f"cdiv(width, {SPAN})"))
def embedding(
    k: Builder,
    out: Ptr[Any],
    table: Ptr[Any],
    ids: Ptr[Any],
    tokens: Reg[u32],
    vocabulary: Reg[u32],
    *,
    width: int = 4096,
    dtype: FloatName = "bf16",
    id_type: Literal["u32", "u64"] = "u32",
) -> None:
    """Copy each token's row of a table. An id that the table does not have gives zeros."""
    wait_for_inputs(k)
    stretch = Stretch(k, THREADS, 1, require_size("The width", width, MAX_WIDTH), RUN, k.ctaid.y * SPAN)
    token = k.ctaid.x
    type_: Any = TYPES[id_type]
    k.ret(when=token >= tokens)
    number: Reg[Any] = k.ld(ids.view(type_) + token)
    exists = number < (vocabulary if type_ is u32 else k.cvt(type_, vocabulary))
    destination = stretch.tile(out, dtype, token)
    with k.if_(exists):
        stretch.load(table, dtype, number if type_ is u32 else k.cvt(u32, number)).store(destination)
    with k.else_():
        stretch.zeros(dtype).store(destination)
