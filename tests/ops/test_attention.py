"""The cache and attention, against torch."""

import numpy as np
import pytest
import torch
from support.llm import BF16, F16, SLACK, assert_within, attention, full, random, rms_norm, rounding, simulator

from ptxgen import ops
from ptxgen.errors import InputError
from ptxgen.isa.chips import get_chip
from ptxgen.kernels import fmha_decode
from ptxgen.kernels.attention import launches as attention_launches
from ptxgen.kernels.attention.options import Options
from ptxgen.kernels.llm import launches
from ptxgen.ops.launching import Workspace, run


def frequencies_of(head):
    return 1e6 ** -(torch.arange(0, head, 2) / head)


def rotated(x, positions):
    """As transformers does it, but in f64."""
    angles = (positions[..., None, None].double() * frequencies_of(x.shape[-1]).double()).repeat(1, 1, 1, 2)
    low, high = x.chunk(2, dim=-1)
    size = (low.abs() + high.abs()).repeat(1, 1, 1, 2)
    return x * angles.cos() + torch.cat([-high, low], dim=-1) * angles.sin(), SLACK * size


@pytest.mark.parametrize(
    ("target", "dtype", "head", "tokens", "norm"),
    [
        ("sm_120a", BF16, 128, 17, True),
        ("sm_80", F16, 64, 1, False),
        full("sm_80", F16, 96, 18, True),
        full("sm_90", BF16, 16, 5, True),
        full("sm_80", BF16, 32, 40, True),
        full("sm_90", F16, 256, 3, True),
    ],
)
def test_rope_cache_rotates_and_appends_and_touches_nothing_else(target, dtype, head, tokens, norm):
    qkv, before = random(0, 2, tokens, 7, head, dtype=dtype), random(1, 2, 2, 2, tokens + 9, head, dtype=dtype)
    weights = dict(zip(["q_weight", "k_weight"], random(2, 2, head, dtype=dtype), strict=True)) if norm else {}
    caches, starts = before.clone(), [9, 2]
    qkv = qkv[:, :, :6]
    q = ops.rope_cache(qkv.flatten(2), *caches, frequencies_of(head), starts, **weights, device=simulator(target))
    parts, positions = qkv.double().chunk(3, dim=2), torch.tensor(starts)[:, None] + torch.arange(tokens)
    own_q, own_k = map(rms_norm, parts, weights.values()) if norm else parts[:2]
    assert_within(q, *rotated(own_q, positions))
    new = torch.stack([caches[:, n, :, start : start + tokens] for n, start in enumerate(starts)], 1).transpose(2, 3)
    assert_within(new[0], *rotated(own_k, positions))
    assert torch.equal(new[1], qkv[:, :, 4:])
    for n, start in enumerate(starts):
        caches[:, n, :, start : start + tokens] = before[:, n, :, start : start + tokens]
    assert torch.equal(caches, before)


@pytest.mark.parametrize("start", [2, 131071, 2**24 - 4, 2**32 - 2])
def test_angles_are_exact_at_far_positions_and_nothing_goes_past_the_capacity(device, start):
    qkv, caches = random(0, 1, 4, 3, 64, dtype=F16), device.zeros((3, 4, 64), "f16")
    arrays = map(device.array, (qkv, frequencies_of(64), np.array([start], np.uint32)))
    launch, q, (source, frequencies, positions) = (
        attention_launches.rope_cache(4, 1, 1, 64, 4, dtype="f16"),
        device.empty((1, 4, 1, 64), "f16"),
        arrays,
    )
    k_cache, v_cache = (caches.view("f16", (4, 64), offset) for offset in (0, 512))
    given = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "qkv": source, "frequencies": frequencies}
    run(device, launch, given | {"positions": positions})
    written = caches.numpy().any(axis=2).tolist()
    assert written == [[False, False, start == 2, start == 2]] * 2 + [[False] * 4]
    if start < 2**24:
        assert_within(torch.from_numpy(q.numpy()), *rotated(qkv[:, :, :1].double(), start + torch.arange(4)[None]))


def test_a_cache_that_had_to_be_copied_is_copied_back(backend):
    qkv, frequencies = random(0, 1, 2, 192, dtype=F16), frequencies_of(64)
    plain, strided, host = (
        torch.zeros(2, 1, 1, 4, 64, dtype=F16),
        torch.zeros(2, 1, 1, 4, 128, dtype=F16)[..., ::2],
        np.zeros((2, 1, 1, 4, 64), "f2"),
    )
    for caches in plain, strided, host:
        ops.rope_cache(qkv, *caches, frequencies, 1, device=backend)
    assert torch.equal(plain[1, 0, 0, 1:3], qkv[0, :, 128:])
    assert torch.equal(plain, strided)
    assert torch.equal(plain, torch.from_numpy(host))


def inputs(dtype, tokens, heads, kv_heads, head, lengths, spread=2.0):
    """The caches hold NaN past each length."""
    q = random(0, len(lengths), tokens, heads, head, dtype=dtype, spread=spread)
    caches = random(1, 2, len(lengths), kv_heads, max(lengths) + 3, head, dtype=dtype)
    for number, length in enumerate(lengths):
        caches[:, number, :, length:] = torch.nan
    return q, *caches


@pytest.mark.parametrize(
    ("target", "dtype", "heads", "tokens", "lengths", "counts", "causal"),
    [
        ("sm_120a", BF16, (2, 1, 128), 130, [130, 200], None, True),
        ("sm_80", F16, (6, 2, 64), 1, [1, 65, 0], None, True),
        ("sm_89", BF16, (1, 1, 64), 70, [70, 3, 129, 20, 9], [70, 3, 65, 30, 0], True),
        ("sm_90", F16, (1, 1, 128), 33, [1, 64, 150], [33, 2, 17], False),
        full("sm_80", BF16, (32, 8, 128), 32, [32], None, True),
        *(
            full(target, dtype, (2, 1, head), 300, [300, 513, 63], [300, 257, 64], causal)
            for target, dtype in [("sm_80", BF16), ("sm_120a", F16)]
            for head in (64, 128)
            for causal in (True, False)
        ),
    ],
)
def test_prefill_is_torchs_attention(target, dtype, heads, tokens, lengths, counts, causal):
    q, k, v = inputs(dtype, tokens, *heads, lengths)
    ours = ops.fmha_prefill(q, k, v, lengths, counts=counts, causal=causal, device=simulator(target))
    assert_within(ours, *attention(q, k, v, lengths, counts or [tokens] * len(lengths), causal))


def test_a_static_kernel_has_its_sizes_built_in(device):
    q, (k, v) = random(0, 2, 5, 1, 64), random(1, 2, 2, 1, 70, 64)
    ours = ops.fmha_prefill(q, k, v, static=True, scale=0.3, device=device)
    assert_within(ours, *attention(q, k, v, [70, 70], [5, 5], True, 0.3))


@pytest.mark.parametrize(
    ("target", "dtype", "heads", "lengths"),
    [
        ("sm_120a", BF16, (4, 1, 128), [1, 128, 129, 1100, 0]),
        ("sm_80", F16, (9, 3, 64), [17, 300]),
        ("sm_90", BF16, (13, 1, 64), [70, 300]),
        full("sm_89", F16, (16, 1, 128), [5, 700]),
        full("sm_80", BF16, (2, 2, 64), [63, 64, 65, 9000]),
        full("sm_120a", BF16, (32, 8, 128), [4097]),
    ],
)
def test_decode_is_torchs_attention(target, dtype, heads, lengths):
    q, k, v = inputs(dtype, 1, *heads, lengths)
    ours = ops.fmha_decode(q[:, 0], k, v, lengths, device=simulator(target))
    assert_within(ours[:, None], *attention(q, k, v, lengths, [1] * len(lengths), False))


@pytest.mark.parametrize("name", ["fmha_prefill", "fmha_decode"])
@pytest.mark.parametrize(("dtype", "sizes"), [(F16, [30, 1e3, 6e4]), (BF16, [1e4, 1e9, 1e18])])
def test_very_large_logits_choose_the_best_keys_alike(device, name, dtype, sizes):
    """Every logit is huge and negative, or huge and positive. Three keys in different steps tie for the best."""
    signed = torch.tensor([[size, -size] for size in sizes]).flatten()
    q, k = torch.zeros(6, 1, 1, 64, dtype=dtype), torch.zeros(6, 1, 200, 64, dtype=dtype)
    levels, best = torch.linspace(0.5, 0.7, 200).repeat(6, 1), [70, 150, 199]
    levels[0::2, best], levels[1::2, best] = 0.93, 0.21
    q[:, 0, 0, 3], k[:, 0, :, 3], v = signed, levels * signed.abs()[:, None], random(0, 6, 1, 200, 64, dtype=dtype)
    ours = getattr(ops, name)(q if name == "fmha_prefill" else q[:, 0], k, v, device=device)
    chosen = v[:, 0, best].double()
    assert_within(ours.reshape(6, 64), chosen.mean(1), (rounding(dtype) + SLACK) * chosen.abs().mean(1))


@pytest.mark.parametrize("name", ["fmha_prefill", "fmha_decode"])
@pytest.mark.parametrize("slope", [0.03, 0.3])
def test_a_maximum_that_keeps_growing_is_followed(device, name, slope, monkeypatch):
    """The gentle slope stays within the headroom for a step, and the steep one passes it at each."""
    monkeypatch.setattr(ops.llm.attention, "chip_of", lambda _: get_chip("a100").with_sms(1))
    q, k, v = inputs(F16, 1, 1, 1, 64, [400], spread=0.5)
    q[..., 0], k[..., 0] = 8, slope * torch.arange(403)
    ours = getattr(ops, name)(q if name == "fmha_prefill" else q[:, 0], k, v, 400, device=device)
    assert_within(ours.reshape(q.shape), *attention(q, k, v, [400], [1], False))


def test_one_graph_decodes_at_every_position_from_a_cache_that_nothing_initialised(backend):
    prompt, total, capacity, sizes = 255, 258, 300, (2, 1, 64)
    qkv, frequencies = random(0, 1, total, 256), backend.array(frequencies_of(64))
    k, v, q, out = (backend.empty(shape, "bf16") for shape in [(1, 1, capacity, 64)] * 2 + [(1, 1, 2, 64)] * 2)
    ops.rope_cache(backend.array(qkv[:, :prompt]), k, v, frequencies)
    rope, decode, choose = (
        attention_launches.rope_cache(1, *sizes, capacity),
        attention_launches.as_given(
            fmha_decode, Options(heads=2, kv_heads=1, head=64), 1, 1, capacity, get_chip("a100")
        ),
        launches.argmax(1, 128, "bf16", advance=1),
    )
    counters = (workspace := Workspace(backend)).holding(decode.partials, decode.counters)["counters"]
    position, token, row = (
        backend.array(np.array([prompt], np.uint32)),
        backend.empty(1, "u32"),
        backend.empty(256, "bf16"),
    )
    given = {"q": q, "k_cache": k, "v_cache": v, "qkv": row, "frequencies": frequencies, "positions": position}
    with backend.capture() as graph, workspace:
        run(backend, rope, given)
        run(backend, decode, given | {"out": out, "lengths": position, "added": 1})
        run(backend, choose, {"tokens": token, "logits": out, "positions": position})
    caches = torch.zeros(2, 1, 1, total, 64, dtype=BF16)
    exact, bound = attention(ops.rope_cache(qkv, *caches, frequencies_of(64)), *caches, [total], [total], True)
    for step in range(prompt, total):
        backend.copy(row, qkv[0, step])
        graph.launch()
        ours = torch.from_numpy(out.numpy().astype(np.float32)).to(BF16)
        assert_within(ours[0, 0], exact[0, step], bound[0, step])
        assert (position.numpy()[0], token.numpy()[0]) == (step + 1, ours.argmax())
    assert not counters.numpy().any()


def test_a_length_on_the_device_is_held_to_the_capacity(device):
    q, (k, v), far = random(0, 1, 1, 1, 64), random(1, 2, 1, 1, 5, 64), device.array(np.array([-1], np.int32))
    expected = attention(q, k, v, [5], [1], True)
    assert_within(ops.fmha_prefill(q, k, v, far, counts=far, device=device), *expected)
    assert_within(ops.fmha_decode(q[0], k, v, far, device=device)[None], *expected)


Q, K, QKV, TURNS = random(0, 1, 2, 4, 64), random(1, 1, 2, 8, 64), random(2, 1, 2, 512), frequencies_of(64)
LOCKED = np.broadcast_to(np.float16(0), K.shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.fmha_prefill(Q[0], K, K), r"q must be \[batch, tokens, heads, head\]"),
        (lambda: ops.fmha_prefill(Q, K, K[:, :, :4]), r"v_cache must be \(1, 2, 8, 64\)"),
        (lambda: ops.fmha_prefill(Q, K.half(), K), "k_cache must be .* of bfloat16"),
        (lambda: ops.fmha_prefill(Q[:, :, :3], K, K), "3 query heads cannot share 2"),
        (lambda: ops.fmha_prefill(Q[..., :40], K[..., :40], K[..., :40]), "multiple of 16 up to 256, not 40. Pad the"),
        (
            lambda: ops.fmha_decode(*(x.repeat(1, 1, 1, 8)[at] for x, at in [(Q, (0, slice(1))), (K, ...), (K, ...)])),
            r"not 512\.$",
        ),
        (lambda: ops.fmha_prefill(Q, K, K, [9]), "Each of lengths must be a whole number from 0 to 8, not 9"),
        (lambda: ops.fmha_prefill(Q, K, K, [1, 2]), r"lengths must be one number, or an array of \(1,\)"),
        (lambda: ops.fmha_prefill(Q, K, K, counts=3), "counts must be a whole number from 0 to 2"),
        (lambda: ops.fmha_prefill(Q, K, K, 4, static=True), "leave out lengths, or static"),
        (lambda: ops.fmha_decode(Q[:, 0], K, K, scale=0), "scale must be a number from"),
        (lambda: ops.fmha_decode(Q[:, 0], K, K, [1.5]), "lengths must be integers"),
        (lambda: ops.fmha_decode(random(0, 1, 34, 64), K, K), "up to 16 heads for each of keys, not 17"),
        (
            lambda: attention_launches.decode(Options(), 1, 2**24 + 1, get_chip("a100")),
            "capacity must be a whole number from 0 to 16777216",
        ),
        (lambda: ops.rope_cache(QKV, K, K, TURNS, 7), "positions must be a whole number from 0 to 6"),
        (lambda: ops.rope_cache(QKV, K[:, :, :1], K[:, :, :1], TURNS), "2 tokens do not fit in a cache for 1"),
        (lambda: ops.rope_cache(QKV[..., :256], K, K, TURNS), r"\(heads \+ 4\) \* 64 values, not 256"),
        (lambda: ops.rope_cache(QKV, K, K, TURNS.double()), r"frequencies must be \(32,\) of float32"),
        (lambda: ops.rope_cache(QKV, K, K, TURNS, q_weight=Q[0, 0, 0]), "both q_weight and k_weight"),
        (lambda: ops.rope_cache(QKV.half(), LOCKED, LOCKED, TURNS), "k_cache is changed in place"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
