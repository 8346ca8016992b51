"""What ptxas makes of the attention kernels."""

import bench_attention
import pytest
from support.llm import full

from ptxgen import kernels
from ptxgen.toolchain.ptxas import assemble

PAGED = {"page_size": 16, "queries": "packed", "skip_decode": True}
ALL = {"windowed": True, "capped": True, "sinks": True, "lse": True}


@pytest.mark.parametrize(
    "params",
    [
        {"multicast": True},
        *map(full, [*bench_attention.PREFILL[1:], {"causal": False}, PAGED | ALL, PAGED | ALL | {"head": 256}]),
    ],
    ids=str,
)
def test_prefill_on_wgmma_neither_spills_nor_is_serialised(params):
    assembly = assemble(kernels.attention_prefill_wgmma.build("sm_90a", **params))
    assert (assembly.usage["attention_prefill_wgmma"].spill_bytes, assembly.warnings) == (0, "")


@pytest.mark.full
def test_a_step_on_wgmma_has_far_fewer_instructions_than_tritons():
    ours, (theirs, _) = bench_attention.ours(head=128), bench_attention.theirs(128)
    assert ours.mix["HGMMA"] == theirs.mix["HGMMA"] == 16
    assert ours.total < 0.75 * theirs.total
