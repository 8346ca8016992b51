"""The norm, the gate, the embedding and elementwise functions, against torch."""

import numpy as np
import pytest
import torch
from support.llm import BF16, F16, F32, SLACK, assert_within, full, random, rms_norm, simulator

from ptxgen import Simulator, kernels, ops
from ptxgen.errors import BuildError, InputError
from ptxgen.kernels.activations import silu


@pytest.mark.parametrize(
    ("target", "dtype"), [("sm_80", BF16), ("sm_120a", F16), full("sm_80", F16), full("sm_120a", BF16)]
)
@pytest.mark.parametrize("width", [1, 7, 576, 1100, 4096, 5128, full(32768)])
def test_rmsnorm_is_torchs_rounded_once(target, dtype, width):
    x, weight = random(0, 3, width, dtype=dtype), random(1, width, dtype=dtype)
    x[1] *= 1e3
    x[2] *= 1e-3
    exact = rms_norm(x, weight, 1e-5)
    assert_within(ops.rmsnorm(x, weight, eps=1e-5, device=simulator(target)), exact, SLACK * exact.abs())


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_rmsnorm_gives_the_rounded_sum_and_normalises_that(device, dtype):
    (x, residual), weight = random(0, 2, 2, 3, 1100, dtype=dtype), random(1, 1100, dtype=dtype)
    out, total = ops.rmsnorm(x, weight, residual=residual, out_dtype=F32, device=device)
    assert torch.equal(total, x + residual)
    assert_within(out, exact := rms_norm(total, weight), SLACK * exact.abs())


def test_the_sum_may_replace_the_residual(device):
    x, residual = (device.array(random(seed, 2, 4096)) for seed in (0, 1))
    out, weight = device.empty((2, 4096), "bf16"), device.array(random(2, 4096))
    expected = [each.numpy() for each in ops.rmsnorm(x, weight, residual=residual)]
    device.load(kernels.rmsnorm.build(device.target, add=True)).launch(
        out, 0, 0, residual, x, residual, weight, 2, 1e-6
    )
    np.testing.assert_array_equal([out.numpy(), residual.numpy()], expected)


def gated(gate, up):
    return torch.nn.functional.silu(gate.double()) * up.double()


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("columns", [1, 6, 2056, full(12288)])
def test_swiglu_is_torchs_from_two_arrays_or_from_halves(device, dtype, columns):
    both = random(0, 3, 2 * columns, dtype=dtype, spread=4)
    both[1:, 0] = torch.tensor([-2000, 2000])
    gate, up = both.chunk(2, dim=1)
    exact = gated(gate, up)
    assert_within(ours := ops.swiglu(gate, up, device=device), exact, SLACK * exact.abs())
    assert torch.equal(ops.swiglu(both, device=device), ours)
    assert torch.equal(torch.from_dlpack(ops.swiglu(device.array(both))).cpu(), ours)


SCHEMES = [
    ("nvfp4", {"global_scale": 0.01}, 1),
    ("mxfp8", {}, 1),
    ("fp8", {"absmax": 3.0}, 1),
    ("e4m3,granularity=128,recipe=tilekernels,layout=tma", {}, 1),
    ("fp8_token", {}, None),
    ("nvfp4", {}, 0),
    ("fp8_block", {"absmax": None}, 0),
    full("nvfp4,layout=plain", {"global_scale": 3e-4}, 1),
    full("nvfp4", {"absmax": 3.0}, 0),
    full("mxfp4", {}, 1),
    full("mxfp6,layout=plain,packed_scales=true", {}, 1),
    full("int4", {}, 1),
    full("int2", {}, 1),
    full("q8s,granularity=64,scale=f16", {}, 1),
    full("e4m3,scale=ue8m0", {"absmax": 3.0}, 1),
    full("fp8", {}, 0),
    full("int8", {}, None),
]


@pytest.mark.parametrize("target", ["sm_120a", full("sm_80")])
@pytest.mark.parametrize(("scheme", "options", "at_once"), SCHEMES)
@pytest.mark.parametrize(("name", "width"), [("rmsnorm", 2688), ("swiglu", 2176), full("rmsnorm", 128)])
def test_a_quantised_result_is_the_cast_of_the_f32_one(name, width, scheme, options, at_once, target, monkeypatch):
    """`at_once` is None where only a kernel that holds whole rows can do it in one launch."""
    x, other = random(0, 3, width), random(1, *(3,) * (name == "swiglu"), width)
    x[1, 32:64], x[2, 5] = 0, torch.inf if name == "swiglu" and at_once else 90
    device, operation, casts, cast = simulator(target), getattr(ops, name), [], ops.results.quantize_into
    monkeypatch.setattr(ops.results, "quantize_into", lambda *arguments: casts.append(1) or cast(*arguments))
    ours = operation(x, other, out_scheme=scheme, **options, device=device)
    theirs = ops.quantize(operation(x, other, out_dtype=F32, device=device), scheme, **options, device=device)
    for a, b in zip(ours._buffers, theirs._buffers, strict=True):
        assert torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))
    assert (not casts) == (name == "rmsnorm" if at_once is None else at_once)


@pytest.mark.parametrize(
    ("dtype", "ids", "width"), [(BF16, torch.int64, 1096), (F32, torch.int32, 3), (F16, torch.int32, 576)]
)
def test_embedding_copies_rows(device, dtype, ids, width):
    table, ids = random(0, 50, width, dtype=dtype), torch.tensor([[0, 49, 7], [7, 1, 2]], dtype=ids)
    assert torch.equal(ops.embedding(ids, table, device=device), table[ids])


@pytest.mark.parametrize("ids", [np.array([5, 4, -1], np.int32), np.array([2**32 + 1, 4, -1], np.int64)])
def test_an_id_out_of_range_gives_zeros_on_the_device_and_is_refused_on_the_host(device, ids):
    table = random(0, 5, 16, dtype=F32).numpy()
    rows = ops.embedding(device.array(ids), device.array(table)).numpy()
    np.testing.assert_array_equal(rows, table[4] * np.array([[0], [1], [0]]))
    with pytest.raises(InputError, match="Each of ids must be a whole number from 0 to 4, not -1"):
        ops.embedding(ids, table)


def blend(k, a, share, b):
    return k.fma(a - b, share, b)


@pytest.mark.parametrize("count", [1, 2048, 4099])
@pytest.mark.parametrize(("first", "second", "out"), [(BF16, F32, None), (F32, F32, None), (F16, F16, F32)])
def test_elementwise_applies_a_function_to_arrays_and_numbers(device, count, first, second, out):
    a, b = random(0, count, dtype=first), random(1, count, dtype=second)
    expected = ((a.float() - b.float()) * 0.25 + b.float()).to(out or first)
    torch.testing.assert_close(
        ops.elementwise(blend, a, 0.25, b, out_dtype=out, device=device), expected, rtol=0, atol=0
    )


def test_elementwise_moves_16_bytes_at_a_time():
    sim, (gate, up) = Simulator(profile=True), random(0, 2, 2, 2048)
    ours = ops.elementwise(lambda k, a, b: silu(k, a) * b, gate, up, device=sim)
    moves = {line.spelling for line in sim.last_profile.values() if line.sectors_moved}
    assert moves == {"ld.global.v4.u32", "st.global.v4.u32"}
    assert_within(ours, exact := gated(gate, up), SLACK * exact.abs())


def test_no_rows_give_no_rows():
    x = random(0, 0, 32)
    results = ops.rmsnorm(x, random(1, 32)), ops.swiglu(x, x, out_scheme="mxfp8"), ops.elementwise(blend, x, 1, x)
    assert [each.shape for each in (*results, ops.embedding(torch.zeros(0).long(), random(1, 4, 32)))] == [(0, 32)] * 4
    assert ops.swiglu(random(0, 3, 0)).shape == (3, 0)


X, WEIGHT = random(0, 2, 32), random(1, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rmsnorm(X.float(), WEIGHT), "x must be bfloat16 or float16, not float32"),
        (lambda: ops.rmsnorm(X, WEIGHT[:16]), r"weight must be \(32,\) of bfloat16"),
        (lambda: ops.rmsnorm(X, WEIGHT, residual=X.half()), r"residual must be \(2, 32\) of bfloat16"),
        (lambda: ops.rmsnorm(X[0, 0], WEIGHT), r"x must be \[..., width\]"),
        (lambda: ops.rmsnorm(X, WEIGHT, eps=-1), "eps must be a number from 0"),
        (lambda: ops.rmsnorm(*random(0, 2, 32769)), "The width must be a whole number from 1 to 32768"),
        (lambda: ops.rmsnorm(X, WEIGHT, absmax=1), "give out_scheme too"),
        (lambda: ops.rmsnorm(X, WEIGHT, out_scheme="mxfp8", global_scale=1), "global_scale is for two levels"),
        (lambda: kernels.rmsnorm.build("sm_80", width=24, out_dtype="nvfp4"), "cannot write rows of 24 in nvfp4"),
        (lambda: kernels.swiglu.build("sm_80", out_dtype="fp8_token"), "write f32, and cast it"),
        (lambda: ops.swiglu(X[:, :3]), "Rows of 3 have no halves"),
        (lambda: ops.swiglu(X, X[:1]), r"up must be \(2, 32\)"),
        (lambda: ops.embedding(WEIGHT, X), "ids must be integers"),
        (lambda: ops.embedding([0], WEIGHT), r"table must be \[vocabulary, width\]"),
        (lambda: ops.elementwise(blend, X, 1, WEIGHT), "broadcast them first"),
        (lambda: ops.elementwise(blend, X, X), "must take the builder and the 2 operands"),
        (lambda: ops.elementwise(blend, 1, 2, 3), "at least one is an array"),
        (lambda: ops.elementwise(lambda k, *x: x[0], *[X] * 9), "up to 8 operands"),
        (lambda: kernels.elementwise.build("sm_80", operands="bf16"), "must take the builder and the 1 operands"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_an_elementwise_function_must_return_f32():
    with pytest.raises(BuildError, match="must return a register of f32"):
        ops.elementwise(lambda k, x: x > 0.0, X)
