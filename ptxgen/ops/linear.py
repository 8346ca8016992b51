"""Matrix products."""

from typing import Any

from ptxgen.errors import InputError
from ptxgen.formats.schemes import Scheme
from ptxgen.kernels.activations import Activation
from ptxgen.ops.dispatch import Epilogue, no_array, run_bare, run_matmul
from ptxgen.ops.homes import IN_TORCH, is_traced
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime.device import Device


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
    device: Device | str | None = None,
) -> Any:
    """`activation(alpha * x @ w.T + bias) + residual`, as a linear layer: `[..., K]` by `[N, K]` gives `[..., N]`.

    Each operand is a quantised tensor, or an array of bf16 or f16. A `w` of `[..., N, K]` has a matrix for each of x's.
    It runs on x's device, and sums in f32. The result has the dtype that x has or had, or is quantised to `out_scheme`
    with `global_scale` as for `quantize`. With `tune`, a GPU times the best kernels and keeps the fastest for good.
    """
    is_bare = bias is residual is None and out_scheme is None and global_scale is None and device is None
    is_bare = is_bare and activation == "none" and type(alpha) is float and alpha == 1 and not tune
    if is_bare and not _is_traced(x) and (y := run_bare(x, w, out_dtype)) is not None:
        return y
    return _matmul(x, w, Epilogue(bias, activation, residual, alpha, out_dtype, out_scheme, global_scale), tune, device)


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
    first = Epilogue(activation=activation, out_dtype=half, out_scheme=hidden_scheme, global_scale=hidden_scale, up=up)
    last = Epilogue(residual=residual, out_dtype=x._dtype if half and out_dtype is None else out_dtype)
    return _matmul(_matmul(x, gate, first, tune, device), down, last, tune, device)


def _is_traced(x: Any) -> bool:
    return (x._home is IN_TORCH and is_traced(x._buffers[0])) if type(x) is QuantizedTensor else is_traced(x)


def _matmul(x: Any, w: Any, epilogue: Epilogue, tune: bool, device: Device | str | None) -> Any:
    if _is_traced(x):
        from ptxgen.ops import torch_ops

        return torch_ops.trace_matmul(x, w, epilogue, tune, device)
    return run_matmul(x, w, epilogue, tune, device)
