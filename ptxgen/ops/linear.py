"""Matrix products."""

import math
import numbers
from typing import Any, NamedTuple

from ptxgen.errors import InputError, unknown
from ptxgen.formats.dtypes import float_name
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.kernels.activations import ACTIVATIONS, Activation
from ptxgen.kernels.gemm.arguments import operand_names
from ptxgen.kernels.gemm.kinds import kind_of
from ptxgen.kernels.gemm.launch import Problem
from ptxgen.kernels.gemm.options import Options
from ptxgen.ops import product
from ptxgen.ops.homes import IN_TORCH, OnDevice, describe, is_traced, locate, on_stream_of
from ptxgen.ops.operands import Route, buffers_for, routes
from ptxgen.ops.results import Result
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.ops.workspace import Workspace
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.device import Device
from ptxgen.runtime.foreign import is_array

_KEPT_PLANS = 4096


class Epilogue(NamedTuple):
    """`up` is a second w, whose product multiplies the activated one."""

    bias: Any = None
    activation: str = "none"
    residual: Any = None
    alpha: float = 1.0
    out_dtype: Any = None
    out_scheme: Any = None
    global_scale: Any = None
    up: Any = None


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
            raise _no_array(name, weights)
    if hidden_scale is not None and hidden_scheme is None:
        raise InputError("hidden_scale is that of a quantised middle result; give hidden_scheme too, or leave it out.")
    half = None if not isinstance(x, QuantizedTensor) or x._dtype != "f32" else "bf16"
    first = Epilogue(activation=activation, out_dtype=half, out_scheme=hidden_scheme, global_scale=hidden_scale, up=up)
    last = Epilogue(residual=residual, out_dtype=x._dtype if half and out_dtype is None else out_dtype)
    return _matmul(_matmul(x, gate, first, tune, device), down, last, tune, device)


def _matmul(x: Any, w: Any, epilogue: Epilogue, tune: bool, device: Device | str | None) -> Any:
    if (x._home is IN_TORCH and is_traced(x._buffers[0])) if type(x) is QuantizedTensor else is_traced(x):
        from ptxgen.ops import torch_ops

        return torch_ops.trace_matmul(x, w, epilogue, tune, device)
    return run_matmul(x, w, epilogue, tune, device)


def product_shape(x: tuple[int, ...], w: tuple[int, ...]) -> tuple[int, ...]:
    if not x or len(w) < 2 or w[-1] != x[-1] or (len(w) > 2 and w[:-2] != x[:-2]):
        depth = x[-1] if x else "K"
        batched = f" or {(*x[:-2], 'N', depth)}".replace("'", "") * (len(x) > 2)
        raise InputError(f"matmul computes x @ w.T, so for x of {x} w must be (N, {depth}){batched}, not {w}.")
    return *x[:-1], w[-2]


class _Form(NamedTuple):
    """What a plan depends on of an argument. `kind` is a float type or a scheme."""

    kind: str
    shape: tuple[int, ...]


def _no_array(name: str, value: object) -> InputError:
    way_out = "; pass its .weight" if hasattr(value, "weight") else ""
    return InputError(f"{name} must be an array or a quantised tensor, not a {type(value).__name__}{way_out}.")


def _placed(value: Any, name: str, device: Device | str | None) -> tuple[Any, _Form, Device, OnDevice]:
    if type(value) is QuantizedTensor:
        value = value if device is None or value._device is device else value.to(device)
        return value, _Form(value._scheme, value.shape), value.device, value._home
    if not hasattr(value, "shape") and not is_array(value):
        raise _no_array(name, value)
    value, device, home = locate(value, device)
    shape, dtype = describe(value)
    return value, _Form(float_name(dtype, name), shape), device, home


class _Plan:
    """`is_direct` says that the kernel reads both operands' buffers as they are."""

    def __init__(self, device: Device, x: _Form, w: _Form, extras: tuple[Any, ...], activation: str, result: Result):
        (bias, residual, up), shape = extras, result.shape
        for name, form, wanted in [("bias", bias, shape[-1:]), ("residual", residual, shape), ("up", up, w.shape)]:
            if form and form.shape != wanted:
                raise InputError(f"For a product of {shape}, {name} must be {wanted}, not {form.shape}.")
            if form and name != "up":
                float_name(form.kind, name)
        if up and up.kind != w.kind:
            raise InputError("The gate and the up weights must be of one type, or in one scheme.")
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            raise unknown("activation", activation, ACTIVATIONS)
        batches, rows = (math.prod(w.shape[:-2]), x.shape[-2]) if len(w.shape) > 2 else (1, math.prod(x.shape[:-1]))
        self.problem = Problem(rows, w.shape[-2], w.shape[-1], batches).checked()
        self.routes = routes(x.kind, w.kind, device.target, self.problem)
        self.is_direct = all(
            route == Route(form.kind) and form.shape[-1] * kind_of(route.kind).bits % 128 == 0
            for route, form in zip(self.routes, (x, w), strict=True)
        )
        self.options = Options(
            a=self.routes[0].kind,
            b=self.routes[1].kind,
            out_dtype=result.stored,
            align=math.gcd(8, shape[-1]),  # type: ignore[arg-type]
            bias=bias.kind if bias else "none",
            activation=activation,  # type: ignore[arg-type]
            gated=bool(up),
            residual=residual.kind if residual else "none",
        )
        self.result, self.is_tuned = result, False
        self.product = None if 0 in shape else product.product_for(device, self.options, self.problem)


_PLANS: dict[object, _Plan] = {}


def run_matmul(
    x: Any,
    w: Any,
    epilogue: Epilogue,
    tune: bool = False,
    device: Device | str | None = None,
    workspace: Workspace | None = None,
) -> Any:
    bias, activation, residual, alpha, out_dtype, out_scheme, global_scale, up = epilogue
    x, x_form, device, x_home = _placed(x, "x", device)
    w, w_form, _, w_home = _placed(w, "w", device)
    home, extras = w_home if w_home.is_torch and not x_home.is_torch else x_home, {}
    if not (bias is residual is up is None):
        named = {"bias": bias, "residual": residual, "up": up}
        extras = {name: _placed(value, name, device) for name, value in named.items() if value is not None}
    if type(alpha) is not float and not isinstance(alpha, numbers.Real):
        raise InputError(f"alpha is a number, not {alpha!r}.")
    if out_dtype is None:
        out_dtype = x._dtype if type(x) is QuantizedTensor else x_form.kind
    forms = tuple(extras[name][1] if name in extras else None for name in named) if extras else (None, None, None)
    wanted = (
        float_name(out_dtype, "out_dtype") if type(out_dtype) is not str else out_dtype,
        out_scheme and get_scheme(out_scheme),
    )
    if (
        plan := _PLANS.get(key := (device, x_form, w_form, forms, str(activation), wanted, global_scale is None))
    ) is None:
        result = Result.of(product_shape(x_form.shape, w_form.shape), *wanted, global_scale)
        if len(_PLANS) >= _KEPT_PLANS:
            _PLANS.clear()
        plan = _PLANS[key] = _Plan(device, x_form, w_form, forms, activation, result)

    def run() -> Any:
        given = plan.result.buffers(device, home, global_scale)
        if plan.product:
            arguments = {"alpha": alpha, **given}
            operands = [("a", x, x_form, x_home), ("b", w, w_form, w_home)]
            for name, (value, form, _, its_home) in extras.items():
                if name == "up":
                    operands.append((name, value, form, its_home))
                else:
                    arguments[name] = its_home.take(device, value)
            for name, value, form, its_home in operands:
                direct = plan.is_direct and type(value) is QuantizedTensor
                route = plan.routes[name != "a"]
                buffers = value._buffers if direct else buffers_for(value, route, form.shape, device, its_home)
                arguments.update(zip(operand_names(name), buffers, strict=False))
            if tune and not plan.is_tuned and isinstance(device, Gpu):
                plan.product, plan.is_tuned = product.tune(device, plan.options, plan.problem, arguments, home), True
            plan.product.launch(arguments | plan.product.room_in(workspace or Workspace(device, home)))
        return plan.result.finish(given, device, home, global_scale)

    if type(x) is QuantizedTensor:
        return run()
    with on_stream_of(x, device):
        return run()
