"""Bringing a product's operands into kinds that the device's tensor cores take, without changing a value."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.isa.table import exists_on
from ptxgen.isa.targets import Target
from ptxgen.kernels.cast.plan import dequantize_launch, relayout_launch
from ptxgen.kernels.gemm.kinds import HALVES, kind_of
from ptxgen.kernels.gemm.padding import pad_launch
from ptxgen.kernels.gemm.plan import Problem, native_atom
from ptxgen.kernels.gemm.tensor_memory_loop import multiplies_on_tcgen05
from ptxgen.kernels.gemm.tiling import as_dense
from ptxgen.kernels.gemm.unpacking_loop import unpacks_on_wgmma
from ptxgen.layout.scales import ATOM_ROWS
from ptxgen.ops.buffers import known_buffers
from ptxgen.ops.call import Call, Given
from ptxgen.ops.cast import restore
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.tiles.atoms import MmaAtom

MANY_ROWS = 1024
"""From this many rows of x on, w is widened once in memory, and not again by each tile of rows."""
MANY_ROWS_ON_WGMMA = 8192
"""The same where unpacking hides under `wgmma`. By the model, widening costs under 5% of a product from here on."""
_LONGEST_INT8 = 2**17
"""So many products of 8-bit integers could overflow their sum."""
_ONE = int(np.float32(1).view(np.uint32))


class Route(NamedTuple):
    """`stored` is the operand's type, or its scheme with the layout that the kernel reads."""

    stored: str
    widened_to: str = ""

    @property
    def kind(self) -> str:
        return f"{self.stored} as {self.widened_to}" if self.widened_to else self.stored


def _plain(scheme: Scheme) -> str:
    """The scheme with plain scales, and without zero points, which widening subtracts."""
    return scheme.but(layout="plain", packed_scales=False, zero_point=False).text


def _interleaved(scheme: Scheme, problem: Problem) -> str | None:
    """The scheme with interleaved scales, for `problem.batches` matrices of `problem.m` rows; None if it has none."""
    group = scheme.granularity[1] or 0
    fits = scheme.granularity in ((1, 16), (1, 32)) and scheme.scale_bytes == 1 and problem.depth % group == 0
    in_whole_atoms = problem.batches == 1 or problem.m % ATOM_ROWS == 0
    return scheme.but(layout="interleaved", packed_scales=False).text if fits and in_whole_atoms else None


def _for_half(scheme: Scheme, problem: Problem, half: str) -> str:
    """Scales go into the elements only where each product of a code and a scale is a value of the 16-bit type."""
    is_exact = half == "bf16" if scheme.scale == "ue8m0" else scheme.values.element.bits < 8
    return (is_exact and _interleaved(scheme, problem)) or _plain(scheme)


@lru_cache(maxsize=4096)
def routes(
    x: str, w: str, target: Target, problem: Problem, out: str = "bf16", grouped: bool = False
) -> tuple[Route, Route]:
    """Return how each operand comes to the kernel. Each of `x`, `w` and `out` is a float type or a scheme."""
    halves = {text for text in (x, w) if text in HALVES}
    if "f32" in (x, w) or len(halves) > 1:
        found = " by ".join(text if text in (*HALVES, "f32") else str(get_scheme(text)) for text in (x, w))
        raise InputError(
            f"matmul takes quantised tensors, and arrays of bf16 or of f16; not {found}.\n"
            'Convert the arrays to one of those, or quantise them: ops.quantize(x, "nvfp4").'
        )
    sides = (x, problem._replace(batches=1) if grouped else problem), (w, problem._replace(m=problem.n))
    has_zeros = [text not in HALVES and get_scheme(text).zero_point for text in (x, w)]
    if not halves and not any(has_zeros):
        inner = [_interleaved(get_scheme(text), side) for text, side in sides]
        left, right = (found or _plain(get_scheme(text)) for found, text in zip(inner, (x, w), strict=True))
        # An empty K has no tensor map, which `tcgen05` cannot do without.
        if problem.depth and all(inner) and multiplies_on_tcgen05(kind_of(left), kind_of(right), target):
            return Route(left), Route(right)
        atom = native_atom(kind_of(left), kind_of(right), target)
        if (
            atom
            and exists_on(MmaAtom(atom).spelling, target)
            and not (".s8" in atom and problem.depth >= _LONGEST_INT8)
        ):
            return Route(left), Route(right)
    half = next(iter(halves), "bf16")
    first, second = (
        Route(text) if text in HALVES else Route(_for_half(get_scheme(text), side, half), half) for text, side in sides
    )
    most = MANY_ROWS_ON_WGMMA if unpacks_on_wgmma(target, first.kind, second.stored, out) else MANY_ROWS
    rows = as_dense(problem).m if grouped else problem.m
    return first, second if rows >= most else Route(w if has_zeros[1] else second.stored)


def buffers_for(call: Call, operand: Given, route: Route) -> tuple[Any, ...]:
    """An operand's buffers in the route's kind: its elements, and then any scales and tensor scale."""
    if operand.scheme and operand.value.scheme.zero_point and route.widened_to:
        data, *scales = _without_zeros(call, operand.value, route.widened_to)
    elif operand.scheme:
        tensor = operand.value.with_layout(get_scheme(route.stored).layout)
        data, *scales = tensor._buffers
        data = _widened(call, tensor, route.widened_to) if route.widened_to else data
    else:
        data, *scales = operand.buffers()
    kind, (*outer, depth) = kind_of(route.kind), operand.shape
    if (size := depth * kind.bits // 8) != (padded := kind.row_bytes(depth)):
        dtype, rows = as_dtype(kind.element.name if kind.is_half else "u8"), math.prod(outer)
        source, data = data, call.empty((rows, padded // dtype.itemsize), dtype)
        call.run(pad_launch(rows, size, padded), out=data, x=source)
    return data, *scales


def _without_zeros(call: Call, q: QuantizedTensor, half: str) -> tuple[Any, Any]:
    """A tensor's codes less their zero points, as a 16-bit type, and its scales alone."""
    symmetric, (data, pairs) = q.scheme.but(zero_point=False), q._buffers
    codes, scales = call.empty(q.shape, half), call.empty(*known_buffers(symmetric, q.shape)[1])
    call.run(dequantize_launch(q.scheme, half, q.shape, scaled=False), out=codes, data=data, scales=pairs)
    call.run(relayout_launch(q.scheme, symmetric, q.shape), out=scales, scales=pairs)
    return codes, scales


def _widened(call: Call, q: QuantizedTensor, half: str) -> Any:
    """A tensor's codes as a 16-bit type, multiplied by its scales if those are interleaved."""
    scheme, one = q.scheme, call.filled((), "f32", _ONE)
    if scheme.layout == "interleaved":
        buffers = (*q._buffers[:2], one)[: len(q._buffers)]
    else:
        scheme, buffers = Scheme(scheme.value, store=scheme.store), (q._buffers[0], one)
    return restore(call, QuantizedTensor(scheme.text, q.shape, q._dtype, buffers, q._home, q.device), half)
