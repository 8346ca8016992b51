"""Matrix products."""

from __future__ import annotations

from typing import Any

from ptxgen.errors import InputError
from ptxgen.formats.schemes import Scheme
from ptxgen.kernels.activations import Activation
from ptxgen.ops import tracing
from ptxgen.ops.call import no_array
from ptxgen.ops.product.dispatch import Epilogue, product_shape, run_matmul
from ptxgen.ops.replays import replayed
from ptxgen.ops.results import Wanted
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.ops.tracing import DType, Tensor, is_traced, torch_op
from ptxgen.runtime.device import Device


@replayed
def matmul(
    x: Any,
    w: Any,
    *,
    bias: Any = None,
    activation: Activation = "none",
    residual: Any = None,
    alpha: float = 1.0,
    out_dtype: Any = None,
    out_scheme: Scheme | str | None = None,
    global_scale: float | None = None,
    tune: bool = False,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """`activation(alpha * x @ w.T + bias) + residual`, as a linear layer: `[..., K]` by `[N, K]` gives `[..., N]`.

    Each operand is a quantised tensor, or an array of bf16 or f16. A `w` of `[..., N, K]` has a matrix for each of x's.
    It runs on x's device, and sums in f32. The result has the dtype that x has or had, or is quantised to `out_scheme`
    with `global_scale` as for `quantize`. With `tune`, a GPU times the best kernels and keeps the fastest for good.
    """
    wanted = Wanted(out_dtype, out_scheme, global_scale, None, out)
    return _matmul(x, w, Epilogue(bias, activation, residual, alpha), wanted, tune, device)


@replayed
def ffn(
    x: Any,
    gate: Any,
    up: Any,
    down: Any,
    *,
    activation: Activation = "silu",
    residual: Any = None,
    hidden_scheme: Scheme | str | None = None,
    hidden_scale: float | None = None,
    out_dtype: Any = None,
    tune: bool = False,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """`(activation(x @ gate.T) * (x @ up.T)) @ down.T + residual`, in two launches. Operands are as for `matmul`.

    The middle result has x's 16-bit type, or bf16. With a `hidden_scheme` it is quantised, by the tensor scale
    `hidden_scale` if that is given.
    """
    for name, weights in [("gate", gate), ("up", up), ("down", down)]:
        if weights is None or hasattr(weights, "weight"):
            raise no_array(name, weights)
    if hidden_scale is not None and hidden_scheme is None:
        raise InputError("hidden_scale is that of a quantised middle result; give hidden_scheme too, or leave it out.")
    half = None if not isinstance(x, QuantizedTensor) or x._dtype != "f32" else "bf16"
    middle = Wanted(half, hidden_scheme, hidden_scale)
    hidden = _matmul(x, gate, Epilogue(activation=activation, up=up), middle, tune, device)
    last = Wanted(x._dtype if half and out_dtype is None and out is None else out_dtype, out=out)
    return _matmul(hidden, down, Epilogue(residual=residual), last, tune, device)


def _matmul(x: Any, w: Any, epilogue: Epilogue, wanted: Wanted, tune: bool, device: Device | str | None) -> Any:
    if not is_traced(x):
        return run_matmul(x, w, epilogue, wanted, tune, device)
    own_dtype, own_device = (x._dtype, x._device) if isinstance(x, QuantizedTensor) else (x.dtype, None)
    dtype, scheme = tracing.torch_dtype(wanted.dtype_or(own_dtype)), tracing.text_of(wanted.out_scheme)
    device, up = (
        own_device if device is None else device,
        (None, "") if epilogue.up is None else tracing.parts(epilogue.up),
    )
    operands, finish = (*tracing.parts(x), *tracing.parts(w)), epilogue[:4]
    tensors = tracing.trace("matmul", device, *operands, dtype, *finish, scheme, wanted.global_scale, *up, tune)
    return tracing.into(wanted.out, tracing.result_of(tensors, (*x.shape[:-1], w.shape[-2]), dtype, scheme, device))


def _fake_matmul(
    x: list[Any], x_scheme: str, w: list[Any], w_scheme: str, out_dtype: Any, out_scheme: str | None, **_: Any
) -> list[Any]:
    shape = product_shape(tracing.shape_of(x, x_scheme), tracing.shape_of(w, w_scheme))
    return tracing.empty_tensors(x[0], shape, out_dtype, out_scheme)


@torch_op("matmul", _fake_matmul)
def _matmul_operator(
    x: list[Tensor],
    x_scheme: str,
    w: list[Tensor],
    w_scheme: str,
    out_dtype: DType,
    bias: Tensor | None = None,
    activation: str = "none",
    residual: Tensor | None = None,
    alpha: float = 1.0,
    out_scheme: str | None = None,
    global_scale: float | None = None,
    up: list[Tensor] | None = None,
    up_scheme: str = "",
    tune: bool = False,
    on: str | None = None,
) -> list[Tensor]:
    epilogue = Epilogue(bias, activation, residual, alpha, tracing.from_parts(up, up_scheme, on) if up else None)
    operands = tracing.from_parts(x, x_scheme, on), tracing.from_parts(w, w_scheme, on)
    return tracing.tensors_of(run_matmul(*operands, epilogue, Wanted(out_dtype, out_scheme, global_scale), tune, on))
