"""Operations on the rows of a matrix."""

import math
from typing import Any, NamedTuple

from ptxgen.errors import InputError
from ptxgen.formats.schemes import MAX_EXTENT, Scheme, get_scheme
from ptxgen.kernels.llm import setups
from ptxgen.kernels.llm.limits import require_size
from ptxgen.kernels.llm.rows import can_write
from ptxgen.ops.cast import Options, checked
from ptxgen.ops.homes import is_traced
from ptxgen.ops.llm.call import Call, Shape
from ptxgen.ops.results import Result
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device


class Wanted(NamedTuple):
    """The kind of a result."""

    out_dtype: Any = None
    out_scheme: Any = None
    global_scale: Any = None
    absmax: Any = None


class _Output:
    """The kernel writes the scheme where it can make the scales; else it writes f32, for `quantize`."""

    def __init__(self, call: Call, shape: Shape, wanted: Wanted, *, whole_rows: bool) -> None:
        self._call, self._options = call, Options(wanted.global_scale, wanted.absmax)
        dtype = call.first.half if wanted.out_dtype is None else wanted.out_dtype
        scheme = None if wanted.out_scheme is None else get_scheme(wanted.out_scheme)
        self._result, self._absmax = Result.of(shape, dtype, scheme, wanted.global_scale), None
        if scheme is None and wanted.absmax is not None:
            raise InputError("absmax is that of a quantised result; give out_scheme too, or leave it out.")
        if scheme:
            global_scale, self._absmax, _ = checked(scheme, self._options)
            needs_absmax = scheme.granularity == (None, None) and not scheme.two_level
            has_all = (global_scale is not None, self._absmax is not None) == (scheme.two_level, needs_absmax)
            at_once = has_all and 0 not in shape and can_write(scheme, shape[-1], whole_rows=whole_rows)
            self._result = self._result._replace(stored=scheme.text if at_once else "f32")
        self.stored = self._result.stored

    def arguments(self) -> list[Any]:
        call = self._call
        self._buffers = self._result.buffers(call.device, call.home, self._options)
        last = 0
        if self._absmax is not None and self.stored != "f32":
            call.device._fill(last := call.empty((1,), "f32"), self._absmax, 4)
        return [*self._buffers.values(), *[0, last][len(self._buffers) - 1 :]]

    def finish(self) -> Any:
        return self._result.finish(self._buffers, self._call.device, self._call.home, self._options)


def rmsnorm(
    x: Any,
    weight: Any,
    *,
    eps: float = 1e-6,
    residual: Any = None,
    out_dtype: Any = None,
    out_scheme: Scheme | str | None = None,
    global_scale: float | None = None,
    absmax: float | None = None,
    device: Device | str | None = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last axis. With a `residual`, that of the sum, and the sum.

    The result has x's dtype, or is quantised to `out_scheme`, with `global_scale` or `absmax` as for `quantize`.
    """
    wanted = Wanted(out_dtype, out_scheme, global_scale, absmax)
    if is_traced(x):
        from ptxgen.ops import torch_llm

        return torch_llm.trace_rmsnorm(x, weight, eps, residual, wanted, device)
    return run_rmsnorm(x, weight, eps, residual, wanted, device)


def run_rmsnorm(x: Any, weight: Any, eps: float, residual: Any, wanted: Wanted, device: Device | str | None) -> Any:
    x = (call := Call("x", x, device)).first
    (*outer, width), dtype, eps = x.with_axes("...", "width"), x.half, setups.require_number("eps", eps)
    weight = call.given("weight", weight).require((width,), x.dtype)
    residual = None if residual is None else call.given("residual", residual).require(x.shape, x.dtype)
    out, rows = _Output(call, x.shape, wanted, whole_rows=True), math.prod(outer)
    setup = setups.rmsnorm(rows, width, dtype, out.stored, add=residual is not None)
    with call.on_stream():
        total = 0 if residual is None else call.empty(x.shape, dtype)
        call.launch(setup, *out.arguments(), total, *map(call.take, (x, residual, weight)), rows, eps)
        return out.finish() if residual is None else (out.finish(), call.home.give(total))


def swiglu(
    gate: Any,
    up: Any = None,
    *,
    out_dtype: Any = None,
    out_scheme: Scheme | str | None = None,
    global_scale: float | None = None,
    absmax: float | None = None,
    device: Device | str | None = None,
) -> Any:
    """`silu(gate) * up`, with a result as `rmsnorm` has. Without `up`, they are the halves of each row of `gate`."""
    wanted = Wanted(out_dtype, out_scheme, global_scale, absmax)
    if is_traced(gate):
        from ptxgen.ops import torch_llm

        return torch_llm.trace_swiglu(gate, up, wanted, device)
    return run_swiglu(gate, up, wanted, device)


def run_swiglu(gate: Any, up: Any, wanted: Wanted, device: Device | str | None) -> Any:
    gate = (call := Call("gate", gate, device)).first
    *outer, stride = gate.with_axes("...", "width")
    if up is None and stride % 2:
        raise InputError(f"Rows of {stride} have no halves to be the gate and up; pass up as well.")
    up, columns = (None, stride // 2) if up is None else (call.given("up", up).require(gate.shape, gate.dtype), stride)
    out, rows = _Output(call, (*outer, columns), wanted, whole_rows=False), math.prod(outer)
    setup = setups.swiglu(rows, columns, stride, gate.half, out.stored)
    with call.on_stream():
        first, second = call.take(gate), call.take(up)
        if up is None and rows:
            second = first.view(gate.dtype, None, 2 * columns) if type(first) is Array else first.reshape(-1)[columns:]
        call.launch(setup, *out.arguments(), first, second, rows, columns, stride)
        return out.finish()


def embedding(ids: Any, table: Any, *, device: Device | str | None = None) -> Any:
    """`table[ids]`, on the table's device. An id that it lacks is refused on the host, and gives zeros on a device."""
    if is_traced(table) or is_traced(ids):
        from ptxgen.ops import torch_llm

        return torch_llm.trace("embedding", device, ids, table)
    return run_embedding(ids, table, device)


def run_embedding(ids: Any, table: Any, device: Device | str | None = None) -> Any:
    table, ids = (call := Call("table", table, device)).first, call.given("ids", ids)
    (vocabulary, width), tokens = table.with_axes("vocabulary", "width"), math.prod(ids.shape)
    with call.on_stream():
        numbers = call.integers(ids, require_size("The vocabulary", vocabulary, MAX_EXTENT) - 1)
        setup = setups.embedding(tokens, width, table.kind, f"u{8 * ids.dtype.itemsize}")
        call.launch(
            setup, out := call.empty((*ids.shape, width), table.dtype), call.take(table), numbers, tokens, vocabulary
        )
        return call.home.give(out)
