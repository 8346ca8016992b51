"""Indexing and stacking quantised tensors change no value."""

import numpy as np
import pytest
import torch

from ptxgen import ops
from ptxgen.errors import InputError
from ptxgen.ops import QuantizedTensor

KINDS = {"numpy": lambda sim, x: x, "array": lambda sim, x: sim.array(x), "torch": lambda sim, x: torch.from_numpy(x)}
KEYS = [1, -1, slice(1, None), (2, slice(3, 9)), (slice(None, None, 2), slice(1, None, 2)), (0, 5), slice(2, 1)]


def experts(rows, count=3):
    """Their magnitudes differ, so that each has a tensor scale of its own."""
    values = np.random.default_rng(0).normal(size=(count, rows, 64))
    return (values * 7.0 ** np.arange(count)[:, None, None]).astype("f4")


def restored(q):
    return np.asarray(ops.dequantize(q))


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("scheme", "rows", "kind"),
    [
        ("nvfp4", 128, "numpy"),
        ("nvfp4", 128, "torch"),
        ("nvfp4,recipe=compressed-tensors", 10, "torch"),
        ("nvfp4,recipe=compressed-tensors", 128, "array"),
        ("fp8", 11, "array"),
        ("fp8", 11, "torch"),
        ("e4m3,granularity=32,scale=ue8m0,packed_scales=true,layout=tma", 10, "numpy"),
        ("mxfp4", 10, "array"),
        ("int4", 10, "torch"),
    ],
)
def test_a_stack_and_its_parts_hold_the_values_of_the_tensors(sim, scheme, rows, kind):
    parts = [ops.quantize(KINDS[kind](sim, matrix), scheme) for matrix in experts(rows)]
    stack, expected = QuantizedTensor.stack(parts), np.stack([restored(part) for part in parts])
    np.testing.assert_array_equal(restored(stack), expected, strict=True)
    for key in KEYS:
        np.testing.assert_array_equal(restored(stack[key]), expected[key], strict=True)
    assert [each.shape for each in stack] == [(rows, 64)] * 3
    if stack.scheme.two_level:
        assert np.asarray(stack.global_scale).tolist() == [np.asarray(part.global_scale).item() for part in parts]


def test_stacks_stack_again_and_are_quantised_again():
    shared = ops.quantize(experts(16), "nvfp4")
    own = QuantizedTensor.stack(ops.quantize(matrix, "nvfp4") for matrix in experts(16)).with_layout("interleaved")
    both = QuantizedTensor.stack([shared, own])
    np.testing.assert_array_equal(restored(both), [restored(shared), restored(own)])
    assert (both.global_scale.shape, shared[1].global_scale) == ((2, 3), shared.global_scale)
    np.testing.assert_array_equal(restored(ops.quantize(own, "int8")), restored(ops.quantize(restored(own), "int8")))


def test_a_stack_on_a_gpu_is_restored_rightly_however_often(gpu):
    part = ops.quantize(gpu.array(experts(2)[0]), "nvfp4")
    stack = QuantizedTensor.stack([part])
    for _ in range(3):
        np.testing.assert_array_equal(restored(stack)[0], restored(part))


def test_parts_with_a_scale_for_each_expert_make_a_stack():
    q = ops.quantize(experts(4), "nvfp4,layout=plain")
    factors = np.float32([1, 2, 4])
    scaled = QuantizedTensor.from_parts(q.scheme, q.data, q.scales, q.global_scale * factors)
    np.testing.assert_array_equal(restored(scaled), restored(q) * factors[:, None, None])
    with pytest.raises(InputError, match=r"global_scale must be \(3,\)"):
        QuantizedTensor.from_parts(q.scheme, q.data, q.scales, factors[:2])


@pytest.mark.parametrize("scheme", ["e4m3,granularity=4x32", "e4m3,granularity=column"])
def test_scales_that_rows_share_follow_their_rows(scheme):
    parts = [ops.quantize(matrix, scheme) for matrix in experts(12)]
    np.testing.assert_array_equal(restored(parts[1][4:11]), restored(parts[1])[4:11])
    np.testing.assert_array_equal(restored(QuantizedTensor.stack(parts)[2]), restored(parts[2]))


def test_what_cannot_be_taken_or_stacked_is_refused():
    blocks, own = ops.quantize(experts(8), "e4m3,granularity=4x32"), ops.quantize(experts(8)[0], "nvfp4")
    for attempt, message in [
        (lambda: blocks[3], "past the end of an axis of 3"),
        (lambda: blocks[0, 0, :32], "axes before its last"),
        (lambda: blocks[::-1], "step forwards"),
        (lambda: blocks[[0, 1]], "whole numbers and slices"),
        (lambda: blocks[0, 2:], "starts at a multiple of 4"),
        (lambda: blocks[:, :6], "straddle"),
        (lambda: QuantizedTensor.stack([own, own])[:, 3], "different tensor scales"),
        (lambda: QuantizedTensor.stack([]), "one or more"),
        (lambda: QuantizedTensor.stack([own, blocks[0]]), "one scheme, shape and device"),
        (lambda: QuantizedTensor.stack([own, experts(8)[0]]), r"tensors\[1\] is a ndarray"),
    ]:
        with pytest.raises(InputError, match=message):
            attempt()
