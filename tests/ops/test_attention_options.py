"""Every option of attention, paged and contiguous, against f64 under the strict sanitiser."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from support.attention import E4M3, E5M2, FLASHINFER, HEADS_FIRST, VLLM, Paged, Stored, assert_sequence, strict
from support.llm import BF16, F16, full, random

from ptxgen import ops
from ptxgen.isa.chips import nearest_chip
from ptxgen.ops import launching
from ptxgen.ops.llm import attention, paged

HOPPER, AMPERE, BLACKWELL = "sm_90a", "sm_80", "sm_120a"
ALL = {"window": 70, "softcap": 3.0, "sinks": True, "scale": 0.2}


def with_sinks(options, heads):
    return options | {"sinks": random(3, heads, spread=2)} if options.get("sinks") else options


@pytest.fixture
def small_chip(monkeypatch):
    """With four SMs, a persistent block takes several tiles."""
    for module in attention, paged:
        monkeypatch.setattr(module, "chip_of", lambda device: nearest_chip(device.target).with_sms(4))


def running(**params):
    """Within the block, each launch is its first candidate that has these parameters, of which there must be one."""

    def choose(runner):
        (launch, *_) = (each for each in runner.launch.candidates if params.items() <= each.params.items())
        return launching.runner_for(runner.device, launch)

    return launching.intercepting(choose)


def check_paged(target, heads, page_size, sizes, options, kind=None, order=VLLM, dtype=BF16):
    """`sizes` holds each sequence's queries and keys; or its keys alone, for decode."""
    is_packed, options = isinstance(sizes[0], tuple), with_sinks(options, heads[0])
    counts, lengths = zip(*sizes, strict=True) if is_packed else ([1] * len(sizes), sizes)
    cache, starts = Paged.shuffled(lengths, page_size, *heads[1:], kind, dtype), [0, *accumulate(counts)]
    q = random(0, starts[-1] + 2 * is_packed, heads[0] + 1, heads[2], dtype=dtype, spread=2)[:, 1:]
    given = q, *cache.stored.arrays(order), cache.table, lengths, starts if is_packed else None
    out, lse = ops.paged_attention(*given, **options, **cache.stored.scales, return_lse=True, device=strict(target))
    for number, rows in enumerate(map(slice, starts, starts[1:])):
        assert_sequence(out[rows], lse[rows], q[rows], *cache.sequence(number), **options)
    assert not out[starts[-1] :].any()


def check_contiguous(target, heads, sizes, options, kind=None, dtype=BF16):
    is_prefill, options = isinstance(sizes[0], tuple), with_sinks(options, heads[0])
    counts, lengths = zip(*sizes, strict=True) if is_prefill else ([1] * len(sizes), sizes)
    stored = Stored.random(kind, dtype, len(sizes), heads[1], max(lengths) + 3, heads[2])
    for number, length in enumerate(lengths):
        stored.poison(number, slice(None), slice(length, None))
    q = random(0, len(sizes), heads[0], max(counts), heads[2], dtype=dtype, spread=2).transpose(1, 2)
    caches, more = stored.arrays((1, 3, 0, 2)), options | stored.scales | {"return_lse": True, "device": strict(target)}
    if is_prefill:
        out, lse = ops.fmha_prefill(q, *caches, lengths, counts=counts if len(set(counts)) > 1 else None, **more)
    else:
        out, lse = (x[:, None] for x in ops.fmha_decode(q[:, 0], *caches, lengths, **more))
    for n, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        own = stored.values[:, n, :, :length].transpose(1, 2)
        assert_sequence(out[n, :count], lse[n, :count], q[n, :count], *own, **options)
        assert not out[n, count:].any()


MIXED = [(1, 75), (70, 141), (0, 9), (1, 0), (3, 2), (0, 0), (1, 300)]


@pytest.mark.usefixtures("small_chip")
@pytest.mark.parametrize(
    ("target", "heads", "page_size", "options", "kind", "order", "dtype"),
    [
        (HOPPER, (2, 1, 64), 16, {}, None, FLASHINFER, BF16),
        full(AMPERE, (3, 1, 48), 1, ALL, "nvfp4", VLLM, BF16),
        full(HOPPER, (6, 2, 128), 1, ALL, None, VLLM, F16),
        full(HOPPER, (2, 1, 256), 64, {"window": 33}, None, HEADS_FIRST, BF16),
        full(HOPPER, (2, 2, 80), 4, {}, E4M3, HEADS_FIRST, BF16),
        full(HOPPER, (17, 1, 16), 256, {"sinks": True}, None, VLLM, BF16),
        full(BLACKWELL, (2, 1, 256), 8, {"softcap": 50.0}, None, FLASHINFER, F16),
        full(BLACKWELL, (4, 2, 128), 32, {"window": 1}, "nvfp4", HEADS_FIRST, F16),
        full("sm_89", (2, 1, 96), 2, ALL, E5M2, FLASHINFER, BF16),
    ],
)
def test_a_mixed_batch_attends_to_shuffled_pages(target, heads, page_size, options, kind, order, dtype):
    check_paged(target, heads, page_size, MIXED, options, kind, order, dtype)


@pytest.mark.parametrize(
    ("target", "heads", "page_size", "options", "kind", "dtype", "params"),
    [
        (HOPPER, (4, 1, 128), 16, {"sinks": True}, E4M3, BF16, {"splits": 4}),
        full(HOPPER, (9, 1, 80), 1, ALL | {"window": 500}, None, F16, {"splits": 0}),
        full(HOPPER, (71, 1, 64), 8, {}, None, BF16, {"overlap": False}),
        full(AMPERE, (16, 1, 256), 128, {}, E4M3, F16, {}),
        full(BLACKWELL, (2, 2, 16), 2, {"window": 300}, "nvfp4", BF16, {}),
    ],
)
def test_single_queries_attend_to_shuffled_pages(target, heads, page_size, options, kind, dtype, params):
    with running(**params):
        check_paged(target, heads, page_size, [700, 0, 5], options, kind, dtype=dtype)


@pytest.mark.full
@pytest.mark.usefixtures("small_chip")
def test_a_long_sequence_of_a_large_batch_gets_more_blocks():
    check_paged(AMPERE, (1, 1, 16), 64, [9000, 4096, 1, 0], {})


@pytest.mark.usefixtures("small_chip")
@pytest.mark.parametrize(
    ("heads", "sizes", "options", "dtype", "params"),
    [
        ((2, 1, 128), [(140, 400), (3, 0)], {}, BF16, {"multicast": True, "overlap": True}),
        ((1, 1, 128), [(140, 300)], {}, F16, {"overlap": False}),
        ((2, 1, 64), [(200, 300), (0, 7)], {"causal": False}, F16, {"tile_m": 192, "multicast": True}),
        ((1, 1, 48), [(260, 700), (65, 65)], {"window": 300, "sinks": True}, BF16, {"tile_m": 192}),
        ((1, 1, 192), [(140, 300)], ALL | {"causal": False}, F16, {"multicast": False}),
    ],
)
@pytest.mark.full
def test_each_arrangement_on_wgmma_is_right(heads, sizes, options, dtype, params):
    with running(**params):
        check_contiguous(HOPPER, heads, sizes, options, dtype=dtype)


@pytest.mark.usefixtures("small_chip")
@pytest.mark.parametrize(
    ("target", "sizes", "options", "kind"),
    [
        full(BLACKWELL, [(40, 150), (7, 5)], ALL | {"causal": False}, E4M3),
        full(AMPERE, [300, 0], ALL, None),
        full(AMPERE, [(130, 300), (0, 5)], ALL, None),
        full(HOPPER, [(70, 150)], {}, "nvfp4"),
        full(HOPPER, [300, 17], ALL, "nvfp4"),
        full("sm_89", [300, 17], {"softcap": 50.0}, E5M2),
    ],
)
def test_a_contiguous_cache_takes_the_same_options(target, sizes, options, kind):
    check_contiguous(target, (4, 2, 32), sizes, options, kind)


@pytest.mark.full
@pytest.mark.parametrize(
    ("head", "target", "kind"),
    [(112, AMPERE, "nvfp4"), (144, HOPPER, None), (176, BLACKWELL, E4M3), (240, HOPPER, None)],
)
def test_heads_that_are_no_power_of_two_work(head, target, kind):
    check_paged(target, (2, 1, head), 8, [(35, 140), (1, 70)], {}, kind)


@pytest.mark.parametrize(
    ("target", "is_paged", "window"),
    [full(AMPERE, False, None), (HOPPER, False, 150), full(HOPPER, True, None), full(BLACKWELL, True, 40)],
)
def test_what_is_not_finite_reaches_only_the_queries_that_see_it(target, is_paged, window):
    q, (k, v) = random(0, 200, 1, 32), random(1, 2, 320, 1, 32)
    v[2, 0, 7], v[130, 0, 1], v[200, 0, 2], v[260, 0, 2], v[300, 0, 5] = torch.tensor([1, 1, 1, -1, 0]) * torch.inf
    k[310, 0, 0], more = torch.nan, {"window": window, "device": strict(target)}
    if is_paged:
        out = ops.paged_attention(q, *(x.view(20, 16, 1, 32) for x in (k, v)), [range(20)], [320], [0, 200], **more)
    else:
        (out,) = ops.fmha_prefill(q[None], *(x.transpose(0, 1)[None] for x in (k, v)), **more)
    assert_sequence(out, None, q, k, v, window=window)
    assert out[:, 0, 0].isfinite().tolist() == [True] * 190 + [False] * 10


@pytest.mark.full
@pytest.mark.parametrize("target", [AMPERE, HOPPER])
def test_a_window_skips_the_pages_that_it_hides(target):
    """Reading them is a finding, since nothing initialised them."""
    device, q, (k, v) = strict(target), random(0, 71, 1, 32), random(1, 2, 1024, 1, 32)
    pages, recent = [device.empty((64, 16, 1, 32), "bf16") for _ in "kv"], torch.arange(768, 1024)
    ops.paged_append(k[recent], v[recent], *pages, recent, device=device)
    out = ops.paged_attention(q, *pages, [range(64)] * 2, 1024, [0, 70, 71], window=100, device=device)
    for rows in map(slice, *zip(*pairwise([0, 70, 71]), strict=True)):
        assert_sequence(out[rows], None, q[rows], k, v, window=100)


@pytest.mark.full
@pytest.mark.parametrize("target", [AMPERE, HOPPER])
def test_numbers_out_of_range_on_the_device_touch_nothing_outside(target):
    """A page that does not exist reads as zeros, and lengths and starts are held to the table and to `q`."""
    device, q, stored = strict(target), random(0, 70, 1, 32), random(1, 2, 2, 16, 1, 32)
    table, lengths, starts = (device.array(np.int32(x)) for x in ([[1, 2, -1, 0]] * 2, [-1, 2**30], [0, 1, 2**31 - 1]))
    out = ops.paged_attention(q, *stored, table, lengths, starts, device=device)
    contents = torch.cat([stored[:, 1], torch.zeros(2, 32, 1, 32), stored[:, 0]], dim=1)
    for rows in slice(1), slice(1, 70):
        assert_sequence(out[rows], None, q[rows], *contents)


@pytest.mark.parametrize("size", [1e-30, full(1e28)])
def test_queries_outside_the_range_of_f16_meet_a_quantised_cache(size):
    cache, q = Paged.shuffled([40], 16, 1, 32, E4M3), random(0, 1, 2, 32, spread=size)
    more = {"scale": 0.3 / size, "device": strict("sm_89")}
    out = ops.paged_attention(q, *cache.stored.arrays(), cache.table, [40], **cache.stored.scales, **more)
    assert_sequence(out, None, q, *cache.sequence(0), scale=0.3 / size)
