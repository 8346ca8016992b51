"""Integer schemes with zero points, against compressed-tensors' asymmetric quantisation and float64."""

import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from support.products import DTYPES, operand
from support.recipes import codes_of, spread

from ptxgen import Simulator, ops
from ptxgen.errors import InputError

AWQ = "q4f,granularity=128,scale=f16,zero_point=true"


def lopsided(*shape):
    random = np.random.default_rng(shape)
    offsets = np.repeat(random.uniform(-3, 3, (*shape[:-1], -(-shape[-1] // 32))), 32, -1)[..., : shape[-1]]
    return ((random.normal(size=shape) + offsets) * 2.0 ** random.uniform(-3, 3, (*shape[:-1], 1))).astype("f4")


def exact_values(q):
    codes = codes_of(q)
    scales, zeros = (spread(x.astype("f8"), q.scheme, codes.shape) for x in (q.scales, q.zero_points))
    return ((codes - zeros) * scales).reshape(q.shape)


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 128)])
def test_it_gives_the_scales_zero_points_and_values_of_compressed_tensors(bits, group):
    x, args = lopsided(6, 256), QuantizationArgs(num_bits=bits, symmetric=False, strategy="group", group_size=group)
    groups = torch.from_numpy(x).reshape(6, -1, group)
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), args)
    q = ops.quantize(x, f"q{bits}f,granularity={group},zero_point=true")
    np.testing.assert_array_equal(q.scales, scales)
    np.testing.assert_array_equal(q.zero_points, zeros)
    np.testing.assert_array_equal(ops.dequantize(q), fake_quantize(torch.from_numpy(x), scales, zeros, args))


@pytest.mark.parametrize(
    ("scheme", "dtype", "target"),
    [
        ("q4f,granularity=tensor,scale=f16", "bf16", "sm_90a"),
        ("q8f,granularity=row,scale=bf16", "f16", "sm_75"),
        ("q2f,granularity=48", "f32", "sm_80"),
        ("q4f,granularity=column,axis=-2", "bf16", "sm_120a"),
        ("q4f,granularity=16x32,scale=f16", "f16", "sm_86"),
    ],
)
@pytest.mark.sweep(5)
def test_each_value_is_restored_to_within_a_step(scheme, dtype, target):
    x = lopsided(24, 144).astype(DTYPES[dtype])
    x[3] = 0
    q = ops.quantize(x, f"{scheme},zero_point=true", device=Simulator(target, sanitize="strict"))
    restored, steps = ops.dequantize(q), spread(q.scales.astype("f8"), q.scheme, x.shape)
    np.testing.assert_array_equal(restored, exact_values(q).astype("f4"))
    assert (np.abs(restored - x.astype("f4")) <= steps * (1.01 if "bf16" in scheme else 0.51)).all()
    assert not restored[3].any()


@pytest.mark.parametrize(
    ("rows", "kind", "scheme", "target"),
    [
        (1, "bf16", AWQ, "sm_90a"),
        (40, "f16", "q4f,granularity=32,scale=bf16,zero_point=true", "sm_80"),
        (130, "bf16", AWQ, "sm_90a"),
        (9, "bf16", "q8f,granularity=row,zero_point=true", "sm_120a"),
        (5, "int8", "q8f,granularity=row,zero_point=true", "sm_90a"),
        (70, "bf16", "q8f,granularity=64,scale=f16,zero_point=true", "sm_89"),
        (33, "f16", "q8f,granularity=8x64,zero_point=true", "sm_90a"),
        (20, "bf16", "q4f,granularity=tensor,zero_point=true", "sm_90a"),
        (20, "bf16", "q2f,granularity=16,zero_point=true", "sm_90a"),
        (3, "f16", "q2f,granularity=16,zero_point=true", "sm_80"),
    ],
)
@pytest.mark.sweep(10)
def test_a_product_subtracts_them_as_it_unpacks(runners, rows, kind, scheme, target):
    device = Simulator(target, sanitize="strict")
    x, w = operand(kind, rows, 320, device=device), ops.quantize(lopsided(24, 320), scheme, device=device)
    left = x.astype("f8") if kind in DTYPES else ops.dequantize(x).astype("f8")
    runners.clear()
    error = ops.matmul(x, w, out_dtype="f32", device=device) - left @ exact_values(w).T
    assert len(runners) == 1 or kind not in DTYPES
    assert (np.abs(error) <= 2.0**-18 * (np.abs(left) @ np.abs(exact_values(w)).T)).all()


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_each_expert_of_a_gated_product_has_its_own(target):
    device, x = Simulator(target, sanitize="strict"), operand("bf16", 40, 256)
    gate, up = (ops.quantize(lopsided(2, rows, 256)[:, :24], AWQ, device=device) for rows in (24, 25))
    found = ops.grouped_matmul(x, gate, np.int32([7, 40]), up=up, out_dtype="f32", device=device)
    each = (x.astype("f8") @ exact_values(gate).mT) * (x.astype("f8") @ exact_values(up).mT)
    np.testing.assert_allclose(
        found, np.concatenate([each[0, :7], each[1, 7:]]), rtol=1e-3, atol=1e-5 * abs(each).max()
    )


@pytest.mark.full
def test_either_operand_and_the_result_may_have_them():
    q = ops.quantize(lopsided(8, 128), AWQ)
    product = ops.matmul(q, q, out_dtype="f32")
    np.testing.assert_allclose(product, exact_values(q) @ exact_values(q).T, rtol=1e-4)
    result = ops.matmul(q, q, out_scheme="q8f,granularity=32,zero_point=true")
    assert (np.abs(ops.dequantize(result) - product) <= result.scales).all()


@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "q4f,scale=ue8m0", "q8f,layout=tma", "q4f,scale=f16,two_level=1"])
def test_other_schemes_cannot_have_them(scheme):
    with pytest.raises(InputError, match="Zero points are for q8f, q4f and q2f"):
        ops.quantize(lopsided(1, 32), f"{scheme},zero_point=true")
