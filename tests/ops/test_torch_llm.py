"""A language model's operations as torch's own."""

import pytest
import torch
from support.llm import BF16, F16, random

from ptxgen import ops

ops.register_with_torch()


def halve(k, x, factor):
    return x * factor


def block(ids, table, weight, k_cache, v_cache, frequencies):
    x = ops.embedding(ids, table)
    qkv, total = ops.rmsnorm(x, weight, residual=ops.elementwise(halve, x, 0.5))
    q = ops.rope_cache(qkv, k_cache, v_cache, frequencies, 1)
    mixed, last = ops.fmha_prefill(q, k_cache, v_cache, 4), ops.fmha_decode(q[:, 0], k_cache, v_cache, [2])
    gated = ops.swiglu(total, out_scheme="nvfp4", global_scale=0.01)
    return mixed, last, ops.dequantize(gated), ops.argmax(total), ops.sample(last, seed=3, step=2, top_k=5)


def arguments(dtype=BF16):
    ids, (k_cache, v_cache) = torch.tensor([[3, 1, 4]]), (random(n, 1, 1, 6, 64, dtype=dtype) for n in (2, 3))
    return (
        ids,
        random(0, 5, 192, dtype=dtype),
        random(1, 192, dtype=dtype),
        k_cache,
        v_cache,
        torch.rand(32, generator=torch.Generator().manual_seed(0)),
    )


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_they_compile_as_one_graph_that_fills_the_cache(compiler):
    torch._dynamo.reset()
    ours, theirs = arguments(), arguments()
    results = torch.compile(block, fullgraph=True, backend=compiler)(*ours)
    torch.testing.assert_close([results, ours], [block(*theirs), theirs], rtol=0, atol=0)
    assert not torch.equal(ours[3], arguments()[3])
    shapes = block(*(x.to("meta") for x in ours))
    assert [(x.shape, x.dtype) for x in shapes] == [(x.shape, x.dtype) for x in results]


@pytest.mark.full
def test_each_passes_torchs_own_checks():
    ids, table, weight, k, v, frequencies = arguments()
    q, one = random(5, 1, 3, 1, 64), torch.ones(1, dtype=torch.int32)
    cases = {
        "embedding": (ids, table),
        "rmsnorm": (table, weight, 1e-6, table, BF16, None, None, None),
        "swiglu": (table, None, F16, None, None, None),
        "rope_cache": (table[None], k, v, frequencies, one, None, None, 1e-6),
        "fmha_prefill": (q, k, v, None, one, True, None, False),
        "fmha_decode": (q[0, :1], k, v, one, 0.5),
        "argmax": (table,),
        "sample": (table[:1], one, 1, 1.0, 3, 0.9),
    }
    for name, given in cases.items():
        assert set(torch.library.opcheck(getattr(torch.ops.ptxgen, name), given).values()) == {"SUCCESS"}
