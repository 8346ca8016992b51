"""Inputs, references in f64, and error bounds for a language model's kernels."""

from functools import cache

import pytest
import torch

from ptxgen import Simulator

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SLACK = 2.0**-19
"""For a few dozen roundings of f32 and its approximate functions."""


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@cache
def simulator(target):
    return Simulator(target, sanitize="strict")


def random(seed, *shape, dtype=BF16, spread=1.0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * spread).to(dtype)


def rounding(dtype):
    """The largest relative error of one."""
    return torch.finfo(dtype).eps / 2


def assert_within(ours, exact, bound):
    """`bound` is on the error before the result is rounded to its dtype."""
    assert ours.shape == exact.shape
    allowed = bound + rounding(ours.dtype) * (exact.abs() + bound + torch.finfo(ours.dtype).smallest_normal)
    excess = (ours.double() - exact).abs() / allowed
    assert (excess <= 1).all(), f"the error is up to {excess.max()} times its bound"


def rms_norm(x, weight, eps=1e-6):
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), eps)


def attention(q, k, v, lengths, counts, causal, scale=None):
    """Torch's result for each sequence alone, and the bound: each weight is rounded once, and its logit is in f32."""
    exact, bound = torch.zeros((2, *q.shape), dtype=torch.float64)
    for number, (keys, queries) in enumerate(zip(lengths, counts, strict=True)):
        if not keys or not queries:
            continue
        own = [q[number, :queries].transpose(0, 1).double(), k[number, :, :keys].double(), v[number, :, :keys].double()]
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
        options = {"attn_mask": mask, "scale": scale, "enable_gqa": True}
        result, magnitude = (
            torch.nn.functional.scaled_dot_product_attention(*own[:2], values, **options).transpose(0, 1)
            for values in (own[2], own[2].abs())
        )
        logit = own[0].norm(dim=-1).max() * own[1].norm(dim=-1).max() * (scale or q.shape[-1] ** -0.5)
        exact[number, :queries], bound[number, :queries] = result, magnitude * (rounding(q.dtype) + SLACK * (1 + logit))
    return exact, bound
