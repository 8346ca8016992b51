import itertools

import numpy as np
import pytest
from support.gemms import check, planned
from support.products import exact_values, operand, product_and_bound

from ptxgen import Simulator, ops
from ptxgen.errors import InputError
from ptxgen.ops import QuantizedTensor

OFFSETS = np.array([0, 37, 37, 38, 150], np.int32)
PAIRS = [
    ("sm_90a", "bf16", "bf16"),
    ("sm_120a", "nvfp4", "nvfp4"),
    ("sm_80", "bf16", "nvfp4"),
    ("sm_90a", "bf16", "mxfp4"),
    ("sm_90a", "e4m3,granularity=128", "fp8_block"),
    ("sm_90a", "fp8_block", "fp8"),
    ("sm_90a", "nvfp4", "nvfp4"),
    ("sm_120a", "mxfp8", "mxfp4"),
    ("sm_89", "fp8_token", "fp8_token"),
    ("sm_80", "int8", "int8"),
    ("sm_80", "f16", "int4"),
    ("sm_100a", "nvfp4", "nvfp4"),
    ("sm_100a", "bf16", "bf16"),
]


def experts(kind, count, n, depth, device):
    """Each is quantised alone, and their sizes differ, so each has a tensor scale of its own."""
    values = [operand("f32", n, depth, seed=each) * 3.0**each for each in range(count)]
    if kind in ("bf16", "f16"):
        return (stack := np.stack(values).astype(operand(kind, 1, 1).dtype)), list(stack)
    each = [ops.quantize(matrix, kind, device=device) for matrix in values]
    return QuantizedTensor.stack(each), each


def assert_is_grouped_product(y, x, matrices, offsets):
    for w, (begin, end) in zip(matrices, itertools.pairwise([0, *offsets]), strict=True):
        expected, bound = product_and_bound(x, w)
        assert (np.abs(y - expected) <= bound)[begin:end].all()


@pytest.mark.parametrize(("target", "a", "b"), PAIRS)
@pytest.mark.sweep(7)
def test_each_experts_rows_meet_its_own_weights_whatever_the_counts(target, a, b):
    device = Simulator(target, sanitize="strict")
    x, (w, matrices) = operand(a, 150, 128, device=device), experts(b, len(OFFSETS), 128, 128, device)
    assert_is_grouped_product(ops.grouped_matmul(x, w, OFFSETS, out_dtype="f32", device=device), x, matrices, OFFSETS)


@pytest.mark.parametrize(
    ("target", "a", "params"),
    [
        ("sm_90a", "bf16", {"tile_m": 64, "tile_n": 64, "cluster_n": 2, "store": "tma", "out_dtype": "bf16"}),
        ("sm_120a", "nvfp4", {"tile_m": 64, "tile_n": 64}),
    ],
)
def test_offsets_on_the_device_are_clamped_and_later_rows_are_left_alone(target, a, params):
    plan = planned(target, a, a, grouped=True, bias="f32", align=8, **params)
    check(Simulator(target, sanitize="strict"), plan, 90, 128, 64, 4, grid=2, offsets=[-5, 70, 3, 80])


@pytest.mark.full
def test_an_offset_past_the_rows_reaches_outside_no_array():
    plan = planned("sm_80", "bf16", "bf16", grouped=True, tile_m=16, tile_n=64)
    check(Simulator("sm_80", sanitize="strict"), plan, 20, 8, 16, 3, grid=2, offsets=[4, 2**31 - 1, 9])


@pytest.mark.full
def test_a_quantised_result_is_what_quantize_makes_of_the_floats():
    device = Simulator("sm_120a", sanitize="strict")
    x, (w, _) = operand("mxfp8", 150, 128, device=device), experts("mxfp8", len(OFFSETS), 128, 128, device)
    floats, fused = (
        ops.grouped_matmul(x, w, OFFSETS, activation="relu", up=w, **wanted)
        for wanted in ({"out_dtype": "f32"}, {"out_scheme": "mxfp8"})
    )
    assert (exact_values(fused) == exact_values(ops.quantize(floats, "mxfp8", device=device))).all()


def test_a_batch_takes_the_tensor_scale_of_each_of_its_matrices():
    device = Simulator("sm_80")
    (x, rows), (w, matrices) = experts("nvfp4", 2, 3, 32, device), experts("nvfp4", 2, 8, 32, device)
    for y, *operands in zip(ops.matmul(x, w, out_dtype="f32"), rows, matrices, strict=True):
        expected, bound = product_and_bound(*operands)
        assert (np.abs(y - expected) <= bound).all()
    with pytest.raises(InputError, match="w must be a stack too"):
        ops.matmul(x, matrices[0])


@pytest.mark.full
def test_it_agrees_with_torch_and_compiles():
    torch = pytest.importorskip("torch")
    x, w = (torch.randn(*shape, generator=torch.manual_seed(0)).bfloat16() for shape in [(40, 64), (3, 32, 64)])
    offsets = torch.tensor([9, 9, 40], dtype=torch.int32)
    eager = ops.grouped_matmul(x, w, offsets)
    torch.testing.assert_close(eager, torch._grouped_mm(x, w.transpose(-2, -1), offsets))
    assert torch.equal(torch.compile(ops.grouped_matmul, fullgraph=True, backend="aot_eager")(x, w, offsets), eager)


def test_no_rows_give_no_rows():
    assert ops.grouped_matmul(operand("bf16", 0, 16), operand("bf16", 2, 8, 16), [0, 0]).shape == (0, 8)


@pytest.mark.parametrize(
    ("w", "offsets", "message"),
    [
        ((2, 16, 8), [1, 4], r"pass w.transpose\(-2, -1\)"),
        ((8, 16), [4], r"w of \[experts, N, K\]"),
        ((2, 8, 16), [0, 1, 4], "each of 2 experts"),
        ((2, 8, 16), [3, 1], "cannot decrease"),
        ((2, 8, 16), [1, 5], "offsets"),
        ((2, 8, 16), [1.0, 4.0], "integers"),
        ((2, 8, 16), None, "offsets must be an array"),
    ],
)
def test_bad_input_is_refused(w, offsets, message):
    with pytest.raises(InputError, match=message):
        ops.grouped_matmul(operand("bf16", 4, 16), operand("bf16", *w), offsets)
