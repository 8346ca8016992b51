"""From the arguments of a matrix product to its launches. What follows from their shapes is worked out once."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from ptxgen.errors import InputError, unknown
from ptxgen.formats.dtypes import as_dtype, float_name
from ptxgen.formats.schemes import get_scheme
from ptxgen.kernels.activations import ACTIVATIONS
from ptxgen.kernels.gemm.arguments import operand_names
from ptxgen.kernels.gemm.kinds import kind_of
from ptxgen.kernels.gemm.launch import Problem
from ptxgen.kernels.gemm.options import Options
from ptxgen.ops import cast, product
from ptxgen.ops.homes import OnDevice, describe, locate, on_stream_of
from ptxgen.ops.operands import Route, buffers_for, routes
from ptxgen.ops.results import Result
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.ops.workspace import Workspace
from ptxgen.runtime.array import Array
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


def no_array(name: str, value: object) -> InputError:
    way_out = "; pass its .weight" if hasattr(value, "weight") else ""
    return InputError(f"{name} must be an array or a quantised tensor, not a {type(value).__name__}{way_out}.")


def _placed(value: Any, name: str, device: Device | str | None) -> tuple[Any, _Form, Device, OnDevice]:
    if type(value) is QuantizedTensor:
        value = value if device is None or value._device is device else value.to(device)
        return value, _Form(value._scheme, value.shape), value.device, value._home
    if not hasattr(value, "shape") and not is_array(value):
        raise no_array(name, value)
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
_BARE: dict[object, tuple[_Plan, Device, OnDevice, np.dtype[Any]]] = {}
"""The plans of products that have no epilogue and read their operands in place, by `_bare_key`."""


def _bare_key(x: Any, w: Any, out_dtype: Any) -> object:
    """None for operands that need a closer look."""
    if type(w) is not QuantizedTensor or not (out_dtype is None or type(out_dtype) is str):
        return None
    if type(x) is QuantizedTensor:
        return x._scheme, x.shape, x._dtype, x._device, x._home, w._scheme, w.shape, w._device, w._home, out_dtype
    return (x._kind, x.shape, w._scheme, w.shape, w._device, w._home, out_dtype) if type(x) is Array else None


def run_bare(x: Any, w: Any, out_dtype: Any) -> Any:
    """`x @ w.T` at the least cost to the host; None unless `run_matmul` has had the like."""
    if not (known := _BARE.get(_bare_key(x, w, out_dtype))):
        return None
    plan, device, home, dtype = known
    assert plan.product
    pointers = [out := home.empty(device, plan.result.shape, dtype), *getattr(x, "_buffers", (x,)), *w._buffers]
    if plan.product.chosen.plan.options.split:
        pointers += plan.product.room_in(Workspace(device, home)).values()
    plan.product.launch_on(pointers, 1.0)
    return home.give(out)


def run_matmul(
    x: Any,
    w: Any,
    epilogue: Epilogue,
    tune: bool = False,
    device: Device | str | None = None,
    workspace: Workspace | None = None,
) -> Any:
    bias, activation, residual, alpha, out_dtype, out_scheme, global_scale, up = epilogue
    asked = x, w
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
    dtype = out_dtype if type(out_dtype) is str else float_name(out_dtype, "out_dtype")
    scheme = None if out_scheme is None else get_scheme(out_scheme)
    key = device, x_form, w_form, forms, str(activation), dtype, scheme, global_scale is None
    if (plan := _PLANS.get(key)) is None:
        result = Result.of(product_shape(x_form.shape, w_form.shape), dtype, scheme, global_scale)
        if len(_PLANS) >= _KEPT_PLANS:
            _PLANS.clear()
            _BARE.clear()
        plan = _PLANS[key] = _Plan(device, x_form, w_form, forms, activation, result)
    in_place = plan.is_direct and x is asked[0] and w is asked[1] and getattr(x, "device", None) is device
    is_bare = in_place and plan.product and not (extras or scheme) and activation == "none"
    if is_bare and (bare := _bare_key(x, w, epilogue.out_dtype)):
        _BARE[bare] = plan, device, home, as_dtype(plan.result.dtype)

    def run() -> Any:
        given = plan.result.buffers(device, home, scaling := cast.Options(global_scale))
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
        return plan.result.finish(given, device, home, scaling)

    if type(x) is QuantizedTensor:
        return run()
    with on_stream_of(x, device):
        return run()
