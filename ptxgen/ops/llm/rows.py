"""Operations on the rows of a matrix."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from ptxgen.errors import InputError
from ptxgen.formats.schemes import MAX_EXTENT, Scheme
from ptxgen.kernels.llm import launches
from ptxgen.kernels.llm.limits import require_number, require_size
from ptxgen.kernels.llm.rows import can_write
from ptxgen.ops import tracing
from ptxgen.ops.call import Call
from ptxgen.ops.replays import replayed
from ptxgen.ops.results import Result, Wanted
from ptxgen.ops.tracing import DType, Tensor, is_traced, torch_op
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device


@replayed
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
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Return `x / sqrt(mean(x * x) + eps) * weight`, with the mean taken along the last axis.

    With a `residual`, it normalises `x + residual` and returns a pair: the result, and that sum. `out` may then be a
    pair too. The result has x's dtype or `out_dtype`, or is quantised to `out_scheme`, with `global_scale` or `absmax`
    as for `quantize`.
    """
    out, total = out if isinstance(out, tuple) and len(out) == 2 and residual is not None else (out, None)
    wanted = Wanted(out_dtype, out_scheme, global_scale, absmax, out)
    if not is_traced(x):
        return run_rmsnorm(x, weight, eps, residual, wanted, total, device)
    dtype, scheme = tracing.torch_dtype(wanted.dtype_or(x.dtype)), tracing.text_of(out_scheme)
    tensors = tracing.trace("rmsnorm", device, x, weight, eps, residual, dtype, scheme, global_scale, absmax)
    if residual is None:
        return tracing.into(out, tracing.result_of(tensors, x.shape, dtype, scheme, device))
    normed = tracing.result_of(tensors[:-1], x.shape, dtype, scheme, device)
    return tracing.into(out, normed), tracing.into(total, tensors[-1])


def run_rmsnorm(
    x: Any, weight: Any, eps: float, residual: Any, wanted: Wanted, total: Any, device: Device | str | None
) -> Any:
    x = (call := Call("x", x, device)).first
    (*outer, width), dtype, eps = x.with_axes("...", "width"), x.half, require_number("eps", eps)
    weight = call.given("weight", weight).require((width,), x.dtype)
    residual = None if residual is None else call.given("residual", residual).require(x.shape, x.dtype)
    result = Result(call, x.shape, dtype, wanted, partial(can_write, columns=width, whole_rows=True))
    launch = launches.rmsnorm(math.prod(outer), width, dtype, result.stored, residual is not None)
    with call:
        outputs = result.arguments(over=[x, residual])
        total = (
            None if residual is None else call.output(x.shape, dtype, total, name="The sum's out", over=[x, residual])
        )
        call.run(launch, **outputs, total=total, x=x, residual=residual, weight=weight, eps=eps)
        return result.finish() if residual is None else (result.finish(), call.give(total))


def _fake_rmsnorm(x: Any, residual: Any, out_dtype: Any, out_scheme: str | None, **_: Any) -> list[Any]:
    return tracing.empty_tensors(x, x.shape, out_dtype, out_scheme) + (
        [] if residual is None else [x.new_empty(x.shape)]
    )


@torch_op("rmsnorm", _fake_rmsnorm)
def _rmsnorm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None,
    out_dtype: DType,
    out_scheme: str | None,
    global_scale: float | None,
    absmax: float | None,
    on: str | None = None,
) -> list[Tensor]:
    result = run_rmsnorm(x, weight, eps, residual, Wanted(out_dtype, out_scheme, global_scale, absmax), None, on)
    return tracing.tensors_of(result) if residual is None else [*tracing.tensors_of(result[0]), result[1]]


@replayed
def swiglu(
    gate: Any,
    up: Any = None,
    *,
    out_dtype: Any = None,
    out_scheme: Scheme | str | None = None,
    global_scale: float | None = None,
    absmax: float | None = None,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Return `silu(gate) * up`. Without `up`, the first half of each row of `gate` is the gate and the second is up.

    The options for the result's type are those of `rmsnorm`.
    """
    wanted = Wanted(out_dtype, out_scheme, global_scale, absmax, out)
    if not is_traced(gate):
        return run_swiglu(gate, up, wanted, device)
    dtype, scheme = tracing.torch_dtype(wanted.dtype_or(gate.dtype)), tracing.text_of(out_scheme)
    tensors = tracing.trace("swiglu", device, gate, up, dtype, scheme, global_scale, absmax)
    return tracing.into(out, tracing.result_of(tensors, _gated_shape(gate, up), dtype, scheme, device))


def run_swiglu(gate: Any, up: Any, wanted: Wanted, device: Device | str | None) -> Any:
    gate = (call := Call("gate", gate, device)).first
    *outer, stride = gate.with_axes("...", "width")
    if up is None and stride % 2:
        raise InputError(f"Rows of {stride} have no halves to be the gate and up; pass up as well.")
    up, columns = (None, stride // 2) if up is None else (call.given("up", up).require(gate.shape, gate.dtype), stride)
    result = Result(call, (*outer, columns), gate.half, wanted, partial(can_write, columns=columns, whole_rows=False))
    launch = launches.swiglu(rows := math.prod(outer), columns, stride, gate.half, result.stored)
    with call:
        outputs, (both,) = result.arguments(over=[gate, up]), gate.buffers()
        if up is None and rows:
            up = both.view(gate.dtype, None, 2 * columns) if type(both) is Array else both.reshape(-1)[columns:]
        call.run(launch, **outputs, gate=both, up=up)
        return result.finish()


def _gated_shape(gate: Any, up: Any) -> tuple[int, ...]:
    return (*gate.shape[:-1], gate.shape[-1] // 2) if up is None else tuple(gate.shape)


def _fake_swiglu(gate: Any, up: Any, out_dtype: Any, out_scheme: str | None, **_: Any) -> list[Any]:
    return tracing.empty_tensors(gate, _gated_shape(gate, up), out_dtype, out_scheme)


@torch_op("swiglu", _fake_swiglu)
def _swiglu(
    gate: Tensor,
    up: Tensor | None,
    out_dtype: DType,
    out_scheme: str | None,
    global_scale: float | None,
    absmax: float | None,
    on: str | None = None,
) -> list[Tensor]:
    return tracing.tensors_of(run_swiglu(gate, up, Wanted(out_dtype, out_scheme, global_scale, absmax), on))


@replayed
def embedding(ids: Any, table: Any, *, out: Any = None, device: Device | str | None = None) -> Any:
    """Return `table[ids]`, on the table's device.

    An id out of range is refused if `ids` is on the host, and gives a row of zeros if it is on a device.
    """
    if is_traced(table) or is_traced(ids):
        return tracing.into(out, tracing.trace("embedding", device, ids, table))
    return run_embedding(ids, table, out, device)


def run_embedding(ids: Any, table: Any, out: Any, device: Device | str | None) -> Any:
    table, ids = (call := Call("table", table, device)).first, call.given("ids", ids)
    vocabulary, width = table.with_axes("vocabulary", "width")
    with call:
        numbers = call.integers(ids, require_size("The vocabulary", vocabulary, MAX_EXTENT) - 1)
        launch = launches.embedding(math.prod(ids.shape), width, vocabulary, table.floats, f"u{8 * ids.dtype.itemsize}")
        call.run(launch, out=(rows := call.output((*ids.shape, width), table.dtype, out)), table=table, ids=numbers)
        return call.give(rows)


@torch_op("embedding", lambda ids, table, **_: table.new_empty((*ids.shape, table.shape[1])))
def _embedding(ids: Tensor, table: Tensor, on: str | None = None) -> Tensor:
    return run_embedding(ids, table, None, on)
