"""The GEMV, launched from its records with every tuning choice, against products in float64."""

import itertools
import math

import numpy as np
import pytest
from attrs import evolve
from support.products import ACTIVATIONS, DTYPES, assert_is_product, exact_values, operand, product_and_bound

from ptxgen import Simulator, ops
from ptxgen.errors import InputError, KernelFault
from ptxgen.isa.chips import CHIPS, nearest_chip
from ptxgen.kernels.gemv.kernel import gemv
from ptxgen.kernels.gemv.launches import gemv_launches, indexed_launch
from ptxgen.kernels.gemv.plan import Options, plan_for
from ptxgen.kernels.launch import buffer_names
from ptxgen.kernels.product import Product
from ptxgen.ops.launching import run
from ptxgen.ops.product.families import launch_for
from ptxgen.toolchain.ptxas import assemble

AWQ = "q4f,granularity=128,scale=f16,zero_point=true"
KINDS = [
    ("bf16", "nvfp4", 576),
    ("f16", AWQ, 1152),
    ("bf16", "mxfp4,layout=plain", 1440),
    ("bf16", "mxfp4", 1120),
    ("bf16", "int4", 1184),
    ("bf16", "fp8_block", 656),
    ("bf16", "bf16", 328),
    ("f16", "f16", 512),
    ("f16", "nvfp4", 1024),
    ("f16", "mxfp4,layout=plain", 1024),
    ("bf16", "mxfp8", 608),
    ("bf16", "mxfp6", 512),
    ("bf16", "fp8", 528),
    ("f16", "fp8_token", 512),
    ("f16", "e5m2,granularity=64,scale=bf16", 576),
    ("bf16", "e4m3,granularity=32,scale=ue8m0", 608),
    ("bf16", "e4m3,granularity=allx128", 640),
    ("bf16", "int8", 528),
    ("f16", "q8f,granularity=row,scale=f16,zero_point=true", 528),
    ("bf16", "q8f,granularity=64,zero_point=true", 576),
    ("bf16", AWQ, 1024),
    ("bf16", "q4f,granularity=32,zero_point=true", 1056),
    ("f16", "q4s,granularity=32,scale=f16", 1056),
    ("bf16", "q4s,granularity=128,scale=bf16", 896),
    ("bf16", "q4s,granularity=256,scale=f16", 1536),
    ("bf16", "e2m1,granularity=32,scale=ue4m3,two_level=true,layout=interleaved", 1056),
]


def small_chip(device, sms):
    """With few SMs, a block takes several tiles."""
    return nearest_chip(device.target).with_sms(sms)


def multiplied(device, launch, x, w, up=None, **arrays):
    shape = launch.arguments["batches"] * launch.arguments["m"], launch.arguments["n"]
    given = {name: device.array(array) for name, array in arrays.items() if np.ndim(array)}
    given = arrays | given | {"a": device.array(x), "out": device.empty(shape, launch.params["out_dtype"])}
    for name, weights in {"b": w, "up": up}.items():
        if weights is not None:
            buffers = weights._buffers if isinstance(weights, ops.QuantizedTensor) else [device.array(weights)]
            given |= zip(buffer_names(name), buffers, strict=False)
    run(device, launch, given)
    return given["out"].numpy()


@pytest.mark.sweep(10)
@pytest.mark.parametrize(("a", "b", "depth"), KINDS)
def test_each_kind_of_weights_gives_the_product(device, a, b, depth):
    x, w = operand(a, 3, depth), operand(b, 139, depth, device=device)
    launch = gemv_launches(Product(m=3, n=139, depth=depth, a=a, b=b, out_dtype="f32"), small_chip(device, 2))[0]
    assert_is_product(multiplied(device, launch, x, w), x, w)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "target"), list(zip(KINDS, itertools.cycle(["sm_90a", "sm_80", "sm_89"]))), ids=str)
def test_each_kind_is_right_on_another_target_and_assembles_without_spills(kind, target):
    a, b, depth = kind
    sim = Simulator(target, sanitize="strict")
    x, w = operand(a, 9, depth), operand(b, 128, depth, device=sim)
    launch = gemv_launches(Product(m=9, n=128, depth=depth, a=a, b=b, out_dtype="f32"), small_chip(sim, 2))[0]
    assert_is_product(multiplied(sim, launch, x, w), x, w)
    assert assemble(launch.build(target)).usage["gemv"].spill_bytes == 0


@pytest.mark.sweep(8)
@pytest.mark.parametrize("b", ["nvfp4", "int4"])
@pytest.mark.parametrize(
    ("m", "n", "depth", "sms"), [(7, 40, 1056, 3), (1, 1, 32, 9), (2, 256, 2048, 1), (16, 300, 1280, 3)]
)
def test_every_candidate_gives_the_product(device, b, m, n, depth, sms):
    x, w = operand("bf16", m, depth), operand(b, n, depth, device=device)
    launches = gemv_launches(Product(m=m, n=n, depth=depth, b=b, out_dtype="f32"), small_chip(device, sms))
    assert launches
    for launch in launches:
        assert_is_product(multiplied(device, launch, x, w), x, w)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("b", "m", "activation"), [("nvfp4", 11, "silu"), ("fp8_token", 1, "gelu"), ("bf16", 6, "relu")]
)
def test_the_norm_and_the_whole_epilogue_apply_in_order(device, b, m, activation):
    n, depth, eps = 72, 288, 3.0
    x, weight = operand("bf16", m, depth), operand("bf16", depth, seed=1)
    w, up = (operand(b, n, depth, seed=seed, device=device) for seed in (2, 3))
    bias, residual = operand("f16", n), operand("bf16", m, n)
    epilogue = {"bias": "f16", "activation": activation, "gated": True, "residual": "bf16", "norm": True}
    launch = gemv_launches(Product(m=m, n=n, depth=depth, b=b, out_dtype="f32", **epilogue), small_chip(device, 1))[0]
    y = multiplied(device, launch, x, w, up, bias=bias, residual=residual, norm_weight=weight, eps=eps, alpha=0.01)

    factor = 0.01 / np.sqrt((exact_values(x) ** 2).mean(1, keepdims=True) + eps)
    (first, _), (second, _) = (product_and_bound(x * weight, weights) for weights in (w, up))
    gate = ACTIVATIONS[activation](first * factor + exact_values(bias))
    expected = gate * second * factor + exact_values(residual)
    assert np.abs(y - expected).max() <= 1e-5 * np.abs(expected).max()


@pytest.mark.sweep(3)
@pytest.mark.parametrize(("m", "depth"), [(4, 96), (11, 1184), (1, 2048)])
def test_rows_of_f16_are_normalised_before_they_are_rounded(device, m, depth):
    """Times the norm's weight alone, the first row would overflow, and the last would lose its bits."""
    sizes = np.geomspace(1000, 1e-4, m)[:, None]
    x, weight = (operand("f32", m, depth) * sizes).astype("f2"), operand("f16", depth, seed=1)
    w, product = (
        operand("int4", 40, depth, device=device),
        Product(m=m, n=40, depth=depth, a="f16", b="int4", norm=True),
    )
    launch = gemv_launches(evolve(product, out_dtype="f32"), small_chip(device, 1))[0]
    rows = exact_values(x) * exact_values(weight) / np.sqrt((exact_values(x) ** 2).mean(1, keepdims=True) + 1e-9)
    error = multiplied(device, launch, x, w, norm_weight=weight, eps=1e-9) - rows @ exact_values(w).T
    assert (np.abs(error) <= 2.0**-11 * np.sqrt(rows**2 @ exact_values(w).T ** 2) * 2).all()


@pytest.mark.sweep(4)
@pytest.mark.parametrize(("b", "n"), [("nvfp4", 72), ("mxfp4,layout=plain", 37), ("bf16", 64), ("mxfp4", 128)])
def test_an_index_picks_each_rows_expert_and_one_that_names_none_gives_zeros(device, b, n):
    depth, index = 224, np.array([2, 0, -1, 1, 3, 2], np.int32)
    x, w, bias = operand("bf16", 3, depth), operand(b, 3 * n, depth, device=device), operand("f32", 3, n)
    product = Product(m=1, n=n, depth=depth, batches=6, b=b, out_dtype="f32", bias="f32")
    launch = indexed_launch(product, small_chip(device, 12), experts=3, repeat=2)
    y, (full, bound) = multiplied(device, launch, x, w, index=index, bias=bias), product_and_bound(x, w)
    for row, expert in enumerate(index):
        if expert in range(3):
            own = row // 2, slice(expert * n, (expert + 1) * n)
            assert (np.abs(y[row] - full[own] - bias[expert]) <= bound[own] + 1e-6 * np.abs(bias[expert])).all()
        else:
            assert not y[row].any()


@pytest.mark.sweep(3)
@pytest.mark.parametrize(("half", "scheme"), [("bf16", "nvfp4"), ("f16", "nvfp4"), ("bf16", "mxfp4")])
def test_every_code_by_every_scale_is_exact_and_a_nan_scale_spoils_its_row_alone(device, half, scheme):
    """Row r of the weights has scale code r, and row i of x picks out the weight whose code is i."""
    like = ops.quantize(np.zeros((128 if scheme == "nvfp4" else 256, 32), np.float32), scheme, device=device)
    codes = np.tile(np.array([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], np.uint8), (like.shape[0], 2))
    scales = np.repeat(np.arange(like.shape[0], dtype=np.uint8)[:, None], like.scales.shape[1], 1)
    outer = {"global_scale": 1.0} if scheme == "nvfp4" else {}
    w = ops.QuantizedTensor.from_parts(f"{scheme},layout=plain", codes, scales, device=device, **outer)
    w = w.with_layout("interleaved")
    launch = gemv_launches(
        Product(m=16, n=w.shape[0], depth=32, a=half, b=scheme, out_dtype="f32"), small_chip(device, 9)
    )[0]
    y, expected = multiplied(device, launch, np.eye(16, 32, dtype=DTYPES[half]), w), exact_values(w)[:, :16].T
    fits = np.abs(expected).max(0) < 2.0**128
    assert fits.sum() >= w.shape[0] - 3
    assert (y[:, fits] == expected[:, fits]).all()
    assert np.isnan(y[:, -1]).all()


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_a_models_products_have_candidates_that_fit_and_cover_every_row(chip):
    shapes = (6144, 4096), (4096, 12288), (12288, 4096), (151936, 4096), (576, 1536)
    for (n, depth), m, b in zip(shapes * 3, [1, 8, 16] * 5, ["nvfp4"] * 5 + ["bf16"] * 5 + [AWQ] * 5, strict=True):
        launches = gemv_launches(Product(m=m, n=n, depth=depth, b=b, gated=True, norm=True), chip)
        assert launches
        assert all(math.prod(launch.grid) * launch.params["tiles"] * 32 >= n for launch in launches)
        assert all(plan_for(Options(**launch.params)).shared_bytes <= chip.target.max_shared for launch in launches)


def test_the_plan_knows_the_shared_memory_that_a_build_takes():
    params = {"rows": 16, "tiles": 3, "gated": True, "norm": True, "depth": 256, "warps": 2}
    assert gemv.build("sm_80", **params).manifest.dynamic_shared == plan_for(Options(**params)).shared_bytes


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        ({"depth": 48}, "multiple of 32"),
        ({"b": "int2"}, "4 to 8 bits"),
        ({"b": "f16"}, "weights of bf16"),
        ({"a": "f16", "b": "mxfp4"}, "layout=plain"),
        ({"b": "nvfp4,layout=plain"}, "groups of 32"),
    ],
    ids=str,
)
def test_what_it_cannot_compute_is_refused_and_left_to_the_gemm(params, reason):
    with pytest.raises(InputError, match=reason):
        gemv.build("sm_90a", **params)
    assert gemv_launches(evolve(Product(m=1, n=64, depth=128, b="nvfp4"), **params), CHIPS["h100"]) == []


@pytest.mark.parametrize(
    ("m", "n", "depth", "kernel"),
    [(16, 4096, 12288, "gemv"), (17, 4096, 4096, "gemm_w4a16"), (1, 128, 65536, "gemv_nvfp4")],
    ids=["few rows", "too many rows", "too few tiles"],
)
def test_a_product_takes_the_gemv_where_it_suits_and_keeps_the_gemm_as_a_candidate(m, n, depth, kernel):
    launch = launch_for(Product(m=m, n=n, depth=depth, b="nvfp4"), CHIPS["h100"])
    assert launch.kernel.name == kernel
    assert any(each.kernel is not gemv for each in launch.candidates[:2])


def test_it_only_prefetches_before_its_wait_even_where_the_kernel_ahead_writes_its_weights():
    sim, x, w = Simulator("sm_90a", sanitize="strict"), operand("bf16", 16, 64), operand("bf16", 64, 64)
    program = gemv.build(sim.target, b="bf16", depth=64, rows=16, warps=2)
    assert program.manifest.dependent
    assert program.ptx.index("cp.async.bulk.prefetch") < program.ptx.index("griddepcontrol.wait")

    def twice(program):
        function, rows, weights = sim.load(program), sim.array(x), sim.array(w)
        middle, out = sim.zeros((16, 64), "bf16"), sim.empty((16, 16), "bf16")
        function.launch(middle, rows, weights, 16, 64, 1, 1.0)
        function.launch(out, rows, middle, 16, 16, 1, 1.0)
        return middle.numpy(), out.numpy()

    middle, out = twice(program)
    expected, bound = product_and_bound(x, middle)
    assert (np.abs(exact_values(out) - expected) <= bound + 2.0**-8 * np.abs(expected)).all()
    with pytest.raises(KernelFault, match=r"before its griddepcontrol\.wait"):
        twice(evolve(program, ptx=program.ptx.replace("griddepcontrol.wait;", "")))


@pytest.mark.full
@pytest.mark.parametrize("b", ["nvfp4", "mxfp4", "int4", AWQ, "fp8_block", "bf16"])
@pytest.mark.parametrize("m", [1, 16])
def test_the_default_for_a_layers_heaviest_product_does_not_spill(b, m):
    product = Product(m=m, n=12288, depth=4096, b=b, norm=True, gated=True, activation="silu", bias="bf16")
    assert assemble(gemv_launches(product, CHIPS["h100"])[0].build("sm_90a")).usage["gemv"].spill_bytes == 0
