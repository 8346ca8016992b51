"""From the arguments of a matrix product to its launches."""

import math
import numbers
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from attrs import evolve

from ptxgen.errors import InputError, unknown
from ptxgen.formats.dtypes import float_name
from ptxgen.formats.schemes import Scheme
from ptxgen.kernels.activations import ACTIVATIONS
from ptxgen.kernels.gemm.kinds import kind_of
from ptxgen.kernels.gemm.plan import Problem
from ptxgen.kernels.launch import buffer_names
from ptxgen.kernels.llm import launches
from ptxgen.kernels.llm.limits import require_number
from ptxgen.kernels.product import Product
from ptxgen.kernels.quantized_store import is_local
from ptxgen.ops.call import Call, Given, classify, named_buffers
from ptxgen.ops.homes import IN_NUMPY
from ptxgen.ops.launching import chip_of, for_device
from ptxgen.ops.product.families import launch_for
from ptxgen.ops.product.operands import Route, buffers_for, routes
from ptxgen.ops.results import Result, Wanted
from ptxgen.ops.tuning import choice_for
from ptxgen.runtime.device import Device


class Epilogue(NamedTuple):
    """What a product does beside multiplying."""

    bias: Any = None
    activation: str = "none"
    residual: Any = None
    alpha: float = 1.0
    up: Any = None
    """A second w, whose product multiplies the activated one."""
    norm_weight: Any = None
    """With this, the rows of x are RMS-normalised first."""
    eps: float = 1e-6
    offsets: Any = None
    """With these, the rows of x are in groups, which end there and each take one matrix of w."""


def product_shape(x: tuple[int, ...], w: tuple[int, ...]) -> tuple[int, ...]:
    if not x or len(w) < 2 or w[-1] != x[-1] or (len(w) > 2 and w[:-2] != x[:-2]):
        depth = x[-1] if x else "K"
        batched = f" or {(*x[:-2], 'N', depth)}".replace("'", "") * (len(x) > 2)
        raise InputError(f"matmul computes x @ w.T, so for x of {x} w must be (N, {depth}){batched}, not {w}.")
    return *x[:-1], w[-2]


def grouped_shape(x: tuple[int, ...], w: tuple[int, ...]) -> tuple[int, ...]:
    if len(x) != 2 or len(w) != 3 or w[-1] != x[-1]:
        way_out = "; pass w.transpose(-2, -1) of what torch._grouped_mm takes" * (len(w) == 3 and x[-1:] == w[1:2])
        raise InputError(f"grouped_matmul takes x of [rows, K] and w of [experts, N, K], not {x} and {w}{way_out}.")
    return x[0], w[1]


def run_matmul(
    x: Any, w: Any, epilogue: Epilogue, wanted: Wanted, tune: bool = False, device: Device | str | None = None
) -> Any:
    call = Call("x", x, device, quantized=True)
    x, w = call.first, call.given("w", w, quantized=True)
    call.home = w.home if w.home.is_torch and not x.home.is_torch else x.home
    x.kind, w.kind  # noqa: B018 - Each refuses an array that is not of floats.
    is_grouped = epilogue.offsets is not None
    shape = (grouped_shape if is_grouped else product_shape)(x.shape, w.shape)
    extras = _extras(call, w, shape, epilogue)
    result = Result(call, shape, x.floats, wanted, partial(_can_write, shape[-1]))
    product, (left, right) = _product(x, w, extras, epilogue.activation, result.stored, is_grouped)
    offsets = call.given("offsets", epilogue.offsets) if is_grouped else None
    with call:
        ends = {"offsets": _offsets(call, offsets, product)} if offsets else {}
        arguments = result.arguments(over=[] if tune else [extras.get("residual")])
        if 0 not in shape and product.batches:
            with for_device(call.device, "matmul"):
                launch = launch_for(product, chip := chip_of(call.device))
                if launch is None:
                    x = _normalised(call, x, extras["norm_weight"], epilogue.eps)
                    launch = launch_for(evolve(product, norm=False), chip)
            for name, operand, route in [("a", x, left), ("b", w, right), ("up", extras.pop("up", None), right)]:
                if operand:
                    arguments.update(zip(buffer_names(name), buffers_for(call, operand, route), strict=False))
            arguments |= named_buffers(extras) | ends | {"alpha": float(epilogue.alpha), "eps": float(epilogue.eps)}
            choice = choice_for(call.device, launch)
            if tune:
                choice.tune(arguments, call.home)
            choice.runner(arguments, call.home)
        return result.finish()


def _can_write(columns: int, scheme: Scheme) -> bool:
    return is_local(scheme) and columns % (scheme.granularity[1] or 1) == 0


def _extras(call: Call, w: Given, shape: tuple[int, ...], epilogue: Epilogue) -> dict[str, Any]:
    """Check an epilogue, and classify those of its arrays that are given."""
    extras, bias = {}, shape[-1:] if epilogue.offsets is None else w.shape[:2]
    for name, wanted in [("bias", bias), ("residual", shape), ("up", w.shape), ("norm_weight", w.shape[-1:])]:
        if (value := getattr(epilogue, name)) is not None:
            extras[name] = given = call.given(name, value, quantized=True)
            if given.shape != wanted:
                raise InputError(f"For a product of {shape}, {name} must be {wanted}, not {given.shape}.")
            if name != "up":
                float_name(given.kind, name)
    if "up" in extras and extras["up"].kind != w.kind:
        raise InputError("The gate and the up weights must be of one type, or in one scheme.")
    if "norm_weight" in extras:
        if call.first.scheme:
            raise InputError("Only an array can be normalised; apply ops.rmsnorm before x is quantised.")
        require_number("eps", epilogue.eps)
        extras["norm_weight"].require(w.shape[-1:], call.first.dtype)
    if not isinstance(epilogue.alpha, numbers.Real):
        raise InputError(f"alpha is a number, not {epilogue.alpha!r}.")
    if not isinstance(epilogue.activation, str) or epilogue.activation not in ACTIVATIONS:
        raise unknown("activation", epilogue.activation, ACTIVATIONS)
    return extras


def _offsets(call: Call, offsets: Given, product: Product) -> Any:
    """The buffer of the groups' ends. Those on the host are checked, and the kernel clamps the others."""
    if offsets.shape != (product.batches,):
        raise InputError(
            f"offsets has the end of each of {product.batches} experts' rows, not a shape of {offsets.shape}."
        )
    buffer = call.counts("offsets", offsets.value, offsets.shape, product.m)
    is_on_host = offsets.home is IN_NUMPY or (offsets.home.is_torch and offsets.value.is_cpu)
    if is_on_host and (np.diff(np.asarray(offsets.value, np.int64)) < 0).any():
        raise InputError("offsets are where the experts' rows end, so they cannot decrease; pass the counts' cumsum.")
    return buffer


def _product(
    x: Given, w: Given, extras: dict[str, Given], activation: Any, stored: str, grouped: bool
) -> tuple[Product, tuple[Route, Route]]:
    """The problem that the kernels see, and the routes by which the operands come to its kinds."""
    batches, rows = (math.prod(w.shape[:-2]), x.shape[-2]) if len(w.shape) > 2 else (1, math.prod(x.shape[:-1]))
    problem = Problem(rows, w.shape[-2], w.shape[-1], batches).checked(grouped=grouped)
    left, right = routes(x.kind, w.kind, x.device.target, problem, stored, grouped)
    operands = {"a": x, "b": w, "up": extras.get("up")}
    strides = {f"{name}_scale_stride": q.value._scale_stride for name, q in operands.items() if q and q.scheme}
    if strides.get("a_scale_stride") and len(w.shape) == 2:
        raise InputError("x is a stack with a tensor scale for each matrix, so w must be a stack too; or index x.")
    kind_of(left.kind), kind_of(right.kind)  # Each refuses a scheme that no kernel reads.
    product = Product(
        **problem._asdict(),
        a=left.kind,
        b=right.kind,
        out_dtype=stored,
        bias=extras["bias"].kind if "bias" in extras else "none",
        activation=activation,
        gated="up" in extras,
        residual=extras["residual"].kind if "residual" in extras else "none",
        norm="norm_weight" in extras,
        grouped=grouped,
        **strides,
    )
    return product, (left, right)


def _normalised(call: Call, x: Given, weight: Given, eps: float) -> Given:
    """The norm as a launch of its own, for a product that no kernel folds it into."""
    launch = launches.rmsnorm(math.prod(x.shape[:-1]), x.shape[-1], x.half)
    call.run(launch, out=(rows := call.empty(x.shape, x.dtype)), x=x, weight=weight, eps=float(eps))
    return classify(x.name, rows, call.device)
