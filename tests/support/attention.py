"""Attention in f64 with every option, and caches in every layout and type that hold poison wherever they are unused."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from support.llm import BF16, SLACK, assert_within, random, rounding

from ptxgen import Simulator

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


@cache
def strict(target):
    return Simulator(target, sanitize="strict", sums="fast")


def exact(q, k, v, *, causal=True, scale=None, window=None, softcap=None, sinks=None):
    """For one sequence's `[tokens, heads, head]` each: the result, its error bound, the log-sum-exp and its bound.

    Hidden keys are left out of each row's sums, not weighed by zero.
    """
    (tokens, heads, head), keys = q.shape, len(k)
    k, v = (x.double().repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    logits = torch.einsum("thd,khd->thk", q.double(), k) * (scale := scale or head**-0.5)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    distance = (torch.arange(tokens)[:, None] + keys - tokens - torch.arange(keys))[:, None]
    seen = ((distance >= 0) | (not causal)) & (distance.abs() < (window or 2**40))
    sink = torch.full((heads,), -torch.inf) if sinks is None else sinks
    logits = torch.cat([logits.masked_fill(~seen, -torch.inf), sink.double().expand(tokens, heads)[..., None]], dim=2)
    lse = logits.logsumexp(2)
    weights = (logits[..., :-1] - lse[..., None]).exp().masked_fill(~seen, 0)
    finite = v.nan_to_num(0, 0, 0)
    result, magnitude = (torch.einsum("thk,khd->thd", weights, x) for x in (finite, finite.abs()))
    for key in (~v.isfinite()).flatten(1).any(1).nonzero():
        result += torch.where(seen[..., key], v[key] - finite[key], 0)
    largest = torch.einsum("thd,khd->thk", q.double().abs(), k.abs()).masked_fill(~seen, 0).nan_to_num(0, 0)
    slack = SLACK * (1 + scale * torch.nn.functional.pad(largest, (0, 1)).amax(2))
    return result, magnitude * (rounding(q.dtype) + slack[..., None]), lse, 4 * slack


def assert_sequence(ours, ours_lse, q, k, v, **options):
    result, bound, lse, slack = exact(q, k, v, **options)
    is_odd = ~result.isfinite()
    torch.testing.assert_close(ours.double()[is_odd], result[is_odd], equal_nan=True)
    assert_within(ours.masked_fill(is_odd, 0), result.masked_fill(is_odd, 0), bound.masked_fill(is_odd, 0))
    if ours_lse is not None:
        assert ours_lse.dtype == torch.float32
        assert ((ours_lse == lse) | ((ours_lse - lse).abs() <= slack)).all()


class Stored(NamedTuple):
    """Keys and values, `[2, ..., head]`: the arrays that store them, and what they stand for."""

    planes: list
    values: torch.Tensor
    scales: dict

    @classmethod
    def random(cls, kind, dtype, *shape):
        if kind is None:
            return cls([values := random(1, 2, *shape, dtype=dtype)], values.double(), {})
        outer = torch.tensor([0.37, 1.7]).view(2, *[1] * len(shape))
        scales = {"k_scale": outer[0].flatten(), "v_scale": float(outer[1])}
        if kind != "nvfp4":
            codes = random(1, 2, *shape, spread=2).to(kind)
            return cls([codes], codes.double() * outer, scales)
        generator = np.random.default_rng(1)
        codes = torch.from_numpy(generator.integers(0, 16, (2, *shape), np.uint8))
        blocks = torch.from_numpy(generator.uniform(0.2, 1.5, (2, *shape[:-1], shape[-1] // 16))).to(E4M3)
        values = _E2M1[codes.long()] * blocks.double().repeat_interleave(16, -1) * outer
        return cls([codes[..., ::2] | codes[..., 1::2] << 4, blocks], values, scales)

    def poison(self, *index):
        """Make NaN of these rows."""
        for plane in self.planes:
            plane.view(torch.int8)[(slice(None), *index)] = -1

    def arrays(self, order=None):
        """The keys and the values as an operation takes them. In memory, their axes are in `order`."""
        planes = self.planes
        if order:
            planes = [x.permute(*order, 4).contiguous().permute(*np.argsort(order), 4) for x in planes]
        return [planes[0][n] if len(planes) == 1 else (planes[0][n], planes[1][n]) for n in range(2)]


VLLM, FLASHINFER, HEADS_FIRST = (0, 1, 2, 3), (1, 0, 2, 3), (1, 0, 3, 2)
"""Orders of the axes [keys or values, pages, page_size, kv_heads]."""


class Paged(NamedTuple):
    stored: Stored
    table: torch.Tensor
    lengths: list

    @classmethod
    def shuffled(cls, lengths, page_size, kv_heads, head, kind=None, dtype=BF16):
        """Unused entries of the table are -1."""
        counts = [-(-length // page_size) for length in lengths]
        stored = Stored.random(kind, dtype, sum(counts) + 1, page_size, kv_heads, head)
        pages = torch.from_numpy(np.random.default_rng(2).permutation(sum(counts) + 1).astype(np.int32))
        table = torch.full((len(lengths), max(counts, default=0) + 1), -1, dtype=torch.int32)
        stored.poison(pages[-1])
        for row, own, length in zip(table, pages[:-1].split(counts), lengths, strict=True):
            row[: len(own)] = own
            if length % page_size:
                stored.poison(own[-1], slice(length % page_size, None))
        return cls(stored, table, lengths)

    def sequence(self, number):
        """Its keys and its values."""
        return self.stored.values[:, self.table[number].long()].flatten(1, 2)[:, : self.lengths[number]]
