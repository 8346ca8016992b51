"""A kernel from a Python function of single values."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ptxgen.builder.bounds import Bounds
from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import Kernel, Variant
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError, InputError, unknown
from ptxgen.formats.names import FLOAT_NAMES, FloatName
from ptxgen.ir.program import Argument, ParamValue
from ptxgen.isa.targets import Target
from ptxgen.isa.types import f32, u32
from ptxgen.kernels.dependent import wait_for_inputs
from ptxgen.tiles.copy import TiledCopy
from ptxgen.tiles.tensor import GlobalTensor
from ptxgen.tiles.words import VECTOR_BYTES

SCALAR = "scalar"
"""As the type of an operand: one f32 for all elements."""
THREADS = 128
SPAN = 16 * THREADS
MAX_OPERANDS = 8

Function = Callable[..., Reg[f32]]


def kinds_of(operands: str) -> list[str]:
    kinds = [kind.strip() for kind in operands.split(",")]
    for kind in set(kinds) - {*FLOAT_NAMES, SCALAR}:
        raise unknown("type of an operand", kind, [*FLOAT_NAMES, SCALAR])
    if len(kinds) > MAX_OPERANDS or set(kinds) == {SCALAR}:
        raise InputError(f"An elementwise kernel takes up to {MAX_OPERANDS} operands, one an array; not {operands}.")
    return kinds


def _apply(k: Builder, function: Function, out: Ptr[Any], operands: Sequence[Any], count: Reg[Any]) -> None:
    arrays, start = [x for x in operands if isinstance(x, Ptr)], k.mul_wide(k.ctaid.x, SPAN)

    def result(*values: Reg[f32]) -> Reg[f32]:
        loaded = iter(values)
        value = function(k, *(next(loaded) if isinstance(x, Ptr) else x for x in operands))
        if not isinstance(value, Reg) or value.type is not f32:
            raise BuildError(
                f"An elementwise function must return a register of f32, not {value!r}; see k.cvt, k.selp."
            )
        return value.get()

    wait_for_inputs(k)
    with k.if_(count - start >= SPAN):
        vector = 8 * VECTOR_BYTES // min(x.element.bits for x in [out, *arrays])
        copy = TiledCopy.row_major(f32, (1, SPAN), THREADS, vector).get_slice(k)
        first, *others = (copy.load(GlobalTensor.of(k, x + start, (1, SPAN))).to(f32) for x in arrays)
        first.map(result, *others).store(GlobalTensor.of(k, out + start, (1, SPAN)))
    with k.else_():
        k.comment("The last block, one element at a time")
        with k.for_(k.tid.x, k.cvt(u32, count - start), THREADS) as at:
            value = result(*(k.convert(f32, k.ld(x + start + at)) for x in arrays))
            k.st(out + start + at, k.convert(out.element, value))


def _parameters(k: Builder, *, operands: str = "bf16,bf16", out_dtype: FloatName = "bf16") -> None:
    """Apply a Python function to each element of some arrays; by default, add two."""


class Elementwise(Kernel):
    """`function(k, *operands)` gives each result, all in f32. The arguments are `out`, the operands and `count`."""

    def __init__(self, function: Function) -> None:
        super().__init__(_parameters, Bounds(block=THREADS, grid=f"cdiv(count, {SPAN})"), None)
        self.name, self._each = "elementwise", function

    def _variant(self, target: Target, params: dict[str, ParamValue]) -> Variant:
        kinds = kinds_of(str(params["operands"]))
        try:
            inspect.signature(self._each).bind(None, *kinds)
        except TypeError:
            raise InputError(
                f"The function must take the builder and the {len(kinds)} operands, as `lambda k, x, y: x * y` takes 2."
            ) from None
        arguments = (
            Argument("out", "u64", str(params["out_dtype"])),
            *(Argument(f"x{n}", "f32") if x == SCALAR else Argument(f"x{n}", "u64", x) for n, x in enumerate(kinds)),
            Argument("count", "u64"),
        )
        return Variant(params, arguments, self._bounds, lambda k, out, *x: _apply(k, self._each, out, x[:-1], x[-1]))


elementwise = Elementwise(lambda k, a, b: a + b)
