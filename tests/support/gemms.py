"""Running one chosen GEMM kernel, and holding its result against float64."""

import numpy as np
from support.products import ACTIVATIONS, exact_values, operand, product_and_bound

from ptxgen.isa.targets import get_target
from ptxgen.kernels.gemm.families import plan_for
from ptxgen.kernels.gemm.kernel import launch_of
from ptxgen.kernels.gemm.options import from_parameters
from ptxgen.kernels.gemm.plan import Problem
from ptxgen.kernels.gemm.tiling import Tiling
from ptxgen.kernels.launch import buffer_names
from ptxgen.ops.call import Call
from ptxgen.ops.launching import Workspace
from ptxgen.ops.product.operands import Route, buffers_for

ROUNDING = {"f32": 0, "bf16": 2.0**-8, "f16": 2.0**-11}
UNTOUCHED = 7.0


def planned(target, a, b, **params):
    defaults = {"a": a, "b": b, "out_dtype": "f32", "align": 1}
    return plan_for(get_target(target), *from_parameters(defaults | params))


def check(device, plan, m, n, depth, batches=1, grid=None, split_tiles=0, launches=1, offsets=None):
    """Returns the simulator's profile. `offsets` are the ends of a grouped GEMM's `batches` groups."""
    problem, operation = Problem(m, n, depth, batches), plan.operation
    launch = launch_of(Tiling(plan, problem, grid or Tiling.tiles_of(plan, problem), split_tiles))
    leading = (1 if operation.grouped else batches), m
    operands = {
        name: operand(kind.text, *(leading if name == "a" else (batches, n)), depth, seed=len(name) - 1, device=device)
        for name, (kind, _) in plan.operands.items()
    }
    call, workspace, given = Call("x", operands["a"], device, quantized=True), Workspace(device), {}
    for name, value in operands.items():
        buffers = buffers_for(call, call.given(name, value, quantized=True), Route(plan.operands[name][0].text))
        given |= zip(buffer_names(name), buffers, strict=False)
    shapes = {"bias": (batches if operation.grouped else 1, 1, n), "residual": (*leading, n)}
    extras = {name: operand(kind, *shapes[name]) for name in shapes if (kind := getattr(operation, name)) != "none"}
    given |= {name: device.array(value) for name, value in extras.items()}
    if operation.grouped:
        given["offsets"] = device.array(np.array(offsets, np.int32).view(np.uint32))
    expected, bound = _expected(plan, operands, extras, offsets)
    for _ in range(launches):
        out = device.array(np.full_like(operand(operation.out_dtype, *leading, n), UNTOUCHED))
        with workspace:
            call.run(launch, out=out, **given)
        profile = getattr(device, "last_profile", {})
        error = np.abs(out.numpy().astype(np.float64) - expected)
        assert (error <= bound + ROUNDING[operation.out_dtype] * (np.abs(expected) + bound)).all()
    return profile


def _expected(plan, operands, extras, offsets):
    """The result and the bound of its error. A grouped one is cut from the products of all rows with every matrix."""
    x, *weights = operands.values()
    (y, bound), *ups = (product_and_bound(x, w) for w in weights)
    y = y + exact_values(extras.get("bias", 0))
    if plan.operation.activation != "none":
        y, bound = ACTIVATIONS[plan.operation.activation](y), 1.2 * bound + 2.0**-20 * np.abs(y)
    for up, its_bound in ups:
        y, bound = y * up, bound * (np.abs(up) + its_bound) + np.abs(y) * its_bound
    y, bound = y + exact_values(extras.get("residual", 0)), bound + 2.0**-22 * np.abs(y)
    bound = bound + 2.0**-23 * np.abs(y)
    if offsets is None:
        return y, bound
    rows = np.arange(y.shape[1])
    group = np.searchsorted(np.maximum.accumulate(offsets), rows, side="right")
    chosen, is_written = (np.minimum(group, len(offsets) - 1), rows), (group < len(offsets))[:, None]
    return np.where(is_written, y[chosen], UNTOUCHED)[None], (bound[chosen] * is_written)[None]
