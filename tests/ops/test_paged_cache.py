"""Filling a paged cache, the fused decode step, and attention on each kind of array."""

import numpy as np
import pytest
import torch
from support.attention import E4M3, E5M2, FLASHINFER, HEADS_FIRST, Paged, Stored, assert_sequence, strict
from support.llm import BF16, F16, full, random

from ptxgen import get_device, ops
from ptxgen.errors import InputError


def as_bytes(x):
    return x.contiguous().view(torch.uint8)


@pytest.mark.parametrize(
    ("target", "kind", "head", "slot_type"),
    [
        ("sm_90a", None, 48, torch.int64),
        ("sm_80", "nvfp4", 16, torch.int32),
        full("sm_120a", "nvfp4", 256, torch.int64),
        full("sm_80", E4M3, 64, torch.int32),
        full("sm_89", E5M2, 80, torch.int32),
    ],
)
def test_append_writes_its_slots_as_quantize_would_and_nothing_else(target, kind, head, slot_type):
    stored, new = Stored.random(kind, BF16, 3, 4, 9, head), random(0, 5, 3, 9, head).transpose(0, 1)[1:]
    far = 2**32 + 1 if slot_type == torch.int64 else 2**31 - 1
    pages, slots = stored.arrays(HEADS_FIRST), torch.tensor([11, -1, 2, 12, far], dtype=slot_type)
    expected = [as_bytes(plane).flatten(1, 2).clone() for plane in stored.planes]
    ops.paged_append(*new, *pages, slots, **stored.scales, device=strict(target))
    for side, (rows, scale) in enumerate(zip(new, stored.scales.values() or (1, 1), strict=True)):
        if kind == "nvfp4":
            quantized = ops.quantize(rows, "nvfp4", global_scale=float(scale))
            written, found = [quantized.data, quantized.scales], pages[side]
        else:
            written, found = [(rows.float() / scale).to(kind or BF16)], [pages[side]]
        for before, part, after in zip(expected, written, found, strict=True):
            before[side, [11, 2]] = as_bytes(part)[[0, 2]]
            assert torch.equal(as_bytes(after).flatten(0, 1), before[side])


@pytest.mark.parametrize(
    ("target", "dtype", "heads", "positions", "norm", "options"),
    [
        ("sm_90a", BF16, (4, 1, 128), [0, 256], True, {}),
        full("sm_80", F16, (6, 2, 80), [300, 127, 5], False, {"window": 200}),
        full("sm_120a", BF16, (9, 1, 16), [520], True, {"softcap": 4.0, "sinks": random(5, 9)}),
        full("sm_90a", F16, (2, 2, 256), [64], True, {"scale": 0.1}),
    ],
)
def test_rope_decode_is_rope_cache_and_then_attention(target, dtype, heads, positions, norm, options):
    (heads, kv_heads, head), batch, device = heads, len(positions), strict(target)
    qkv, frequencies = random(0, batch, (heads + 2 * kv_heads) * head, dtype=dtype), torch.rand(head // 2)
    fused = random(1, 2, batch, kv_heads, max(positions) + 2, head, dtype=dtype)
    weights = dict(zip(["q_weight", "k_weight"], random(2, 2, head, dtype=dtype), strict=True)) if norm else {}
    apart = fused.clone()
    out = ops.rope_decode(qkv, *fused, frequencies, positions, **weights, **options, device=device)
    q = ops.rope_cache(qkv[:, None], *apart, frequencies, positions, **weights, device=device)
    assert torch.equal(fused, apart)
    for n, position in enumerate(positions):
        assert_sequence(out[n, None], None, q[n], *apart[:, n, :, : position + 1].transpose(1, 2), **options)


CACHE, Q = Paged.shuffled([20, 3], 4, 1, 16, dtype=F16), random(0, 4, 2, 16, dtype=F16)
(K, V), TABLE, LENGTHS, STARTS = CACHE.stored.arrays(FLASHINFER), CACHE.table, [20, 3], [0, 3, 4]


def test_a_captured_step_follows_the_arrays_on_the_device(backend):
    new, eager = random(4, 2, 2, 1, 16, dtype=F16), [x.clone() for x in (K, V)]
    table, lengths = torch.cat([TABLE[:, :5], TABLE[:, :1]], dim=1), np.int32(LENGTHS)
    arrays = map(backend.array, (Q, *eager, table, lengths, np.int32(STARTS), *new, np.int64([-1, -1])))
    q, *cache, lengths, starts, k, v, slots = arrays
    out = backend.empty(Q.shape, "f16")

    def step():
        ops.paged_append(k, v, *cache[:2], slots)
        ops.paged_attention(q, *cache, lengths, starts, out=out)

    step()
    with backend.capture() as graph:
        step()
    for array, values in (lengths, np.int32([19, 4])), (starts, np.int32([0, 1, 4])):
        backend.copy(array, values)
    backend.copy(slots, np.int64([-1, TABLE[1, 0] * 4 + 3]))
    graph.launch()
    ours = torch.from_numpy(out.numpy())
    assert_sequence(ours[:1], None, Q[:1], *CACHE.sequence(0)[:, :19])
    assert_sequence(ours[1:], None, Q[1:], *torch.cat([CACHE.sequence(1), new[:, 1:]], dim=1))


class Foreign:
    """A view of GPU memory as CuPy shows one."""

    def __init__(self, array, view):
        strides, address = tuple(2 * step for step in view.stride()), array.address + 2 * view.storage_offset()
        self.array, shown = array, {"data": (address, False), "shape": tuple(view.shape), "strides": strides}
        self.__cuda_array_interface__ = {"version": 3, "typestr": "<f2", **shown}


def test_strided_views_of_each_kind_are_used_in_place(gpu):
    expected, both = ops.paged_attention(Q[2:], K, V, TABLE, LENGTHS), torch.stack([K, V], dim=1)
    on_gpu = gpu.array(both)
    for device, (k, v) in (None, both.numpy().swapaxes(0, 1)), (gpu, [Foreign(on_gpu, both[:, n]) for n in range(2)]):
        ours = ops.paged_attention(Q[2:].numpy(), k, v, TABLE.numpy(), LENGTHS, device=device)
        assert np.array_equal(ours, expected.numpy())
        ops.paged_append(*np.full((2, 1, 1, 16), 7, "f2"), k, v, [5], device=device)
    assert (both[1, :, 1] == 7).all()
    assert (on_gpu.numpy()[1, :, 1] == 7).all()


@pytest.mark.parametrize("scheme", ["nvfp4", full("fp8")])
def test_a_quantised_tensor_serves_as_a_cache(scheme):
    k, v = (ops.quantize(x, scheme) for x in random(1, 2, 1, 1, 9, 16, dtype=F16))
    restored = (ops.dequantize(x, out_dtype="f32")[0].transpose(0, 1) for x in (k, v))
    assert_sequence(ops.fmha_decode(Q[:1], k, v), None, Q[:1], *restored)


def served(q, k_pages, v_pages, table, lengths, starts, sinks):
    ops.paged_append(q[:1, :1], q[1:2, :1], k_pages, v_pages, table[0, :1] * 4, k_scale=0.5)
    out, lse = ops.paged_attention(q, k_pages, v_pages, table, lengths, starts, k_scale=0.5, return_lse=True)
    cache, frequencies = q[None, None, :, 0].clone(), sinks.repeat(4)
    step = ops.rope_decode(q[:2].view(1, -1), cache, cache.clone(), frequencies, 2, window=2)
    return out, lse, step, cache, ops.fmha_prefill(q[None], cache, cache, window=2, sinks=sinks)


@pytest.mark.full
def test_torch_compiles_the_operations_whole():
    def run(function):
        pages = (x.nan_to_num().to(E4M3) for x in (K, V))
        return function(Q, *pages, TABLE, torch.tensor(LENGTHS), torch.tensor(STARTS), torch.tensor([0.5, 1]))

    compiled = torch.compile(served, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(compiled), run(served), rtol=0, atol=0)


def attend(q=Q, k=K, v=V, table=TABLE, lengths=LENGTHS, starts=STARTS, **options):
    return ops.paged_attention(q, k, v, table, lengths, starts, **options)


CODES = torch.zeros(7, 4, 1, 8, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attend(k=K[:, :3], v=V[:, :3]), "page size must be a power of two, not 3"),
        (lambda: attend(k=K.repeat(1, 1, 1, 2)[..., ::2]), "last axis of k_pages must be contiguous"),
        (lambda: attend(v=V.to(E4M3)), "v_pages must be .* of float16"),
        (lambda: attend(k=CODES, v=CODES), "View fp8 as its own dtype"),
        (lambda: attend(k=(CODES, CODES), v=(CODES, CODES)), r"block scales of k_pages must be \(7, 4, 1, 1\)"),
        (lambda: attend(k=(CODES, CODES[..., :1])), "give block scales with both"),
        (lambda: attend(k=ops.quantize(K.nan_to_num(), "int8")), "is in NVFP4, or in fp8 with one f32 scale"),
        (lambda: attend(k_scale=2.0), "are for a cache in fp8 or NVFP4"),
        (lambda: attend(k=K.to(E4M3), v=V.to(E4M3), v_scale=torch.ones(2)), "a number or one float32"),
        (lambda: attend(starts=None), "4 tokens for 2 sequences"),
        (lambda: attend(starts=[0, 4]), "query_starts has 3 entries"),
        (lambda: attend(starts=[0, 3, 2]), "begins with 0 and never falls"),
        (lambda: attend(starts=[0, 3, 5]), "Each of query_starts must be a whole number from 0 to 4"),
        (lambda: attend(lengths=[25, 3]), "Each of lengths must be a whole number from 0 to 24"),
        (lambda: attend(table=TABLE.float()), "block_table must be integers"),
        (lambda: attend(window=0), "window must be a whole number from 1"),
        (lambda: attend(softcap=-1.0), "softcap must be a number from"),
        (lambda: attend(sinks=torch.ones(3)), r"sinks must be \(2,\)"),
        (lambda: ops.paged_append(Q, Q, K, V, [0] * 4), "k has 2 heads, but k_pages has 1"),
        (lambda: ops.paged_append(Q[:, :1], Q[:, :1], K, V, [0]), r"slots must be \(4,\)"),
        (lambda: ops.rope_decode(Q[:2].view(1, -1), *[Q[None, None, :, 0]] * 2, torch.ones(8), 4), "from 0 to 3"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_empty_batches_and_caches_give_zeros():
    assert attend(q=Q[:0], starts=[0, 0, 0]).shape == (0, 2, 16)
    assert not attend(table=TABLE[:0], lengths=np.int32([]), starts=[0]).any()
    assert not attend(k=K[:0], v=V[:0], table=TABLE[:, :0], lengths=0).any()


@pytest.mark.full
def test_repeated_calls_on_a_hopper_gpu_follow_their_arrays(driver):
    """The third is replayed, with tensor maps of other arrays."""
    driver.state.sm[0] = 90
    gpu = get_device("cuda")
    for seed in range(3):
        q, k, v = random(seed, 3, 70, 1, 16, dtype=F16)
        out = ops.fmha_prefill(*map(gpu.array, (q[None], k.view(1, 1, 70, 16), v.view(1, 1, 70, 16))))
        assert_sequence(torch.from_numpy(out.numpy()[0]), None, q, k, v)
    assert {launch.name for launch in driver.launches} == {"attention_prefill_wgmma"}
