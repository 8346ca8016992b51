"""A language model's kernels on each kind of array, their grids, and their cost."""

import bench_llm
import numpy as np
import pytest
import torch
from support.llm import F16, random

from ptxgen import ops
from ptxgen.diagnostics.workloads import attention, llm
from ptxgen.isa.chips import get_chip
from ptxgen.kernels import CATALOGUE
from ptxgen.runtime.array import Array
from ptxgen.toolchain.ptxas import assemble

WORKLOADS = {name: each for name, each in (llm.WORKLOADS | attention.WORKLOADS).items() if "wgmma" not in name}


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_declared_grid_is_the_records_for_one_sequence(name):
    kernel, chip = CATALOGUE[name], get_chip("rtx5090")
    shape = (1, 9000) if name.startswith(("argmax", "sample")) else WORKLOADS[name].to_try
    launch = WORKLOADS[name].make(chip, kernel.defaults, *shape).launch
    assert launch.build(chip.target).manifest.grid.evaluate(launch.arguments) == [*launch.grid, 1, 1][:3]


def test_each_kind_of_array_gives_its_own_kind(backend):
    def chain(ids, table, weight, cache, **where):
        x = ops.rmsnorm(ops.embedding(ids, table, **where), weight, **where)
        return ops.argmax(ops.fmha_decode(ops.swiglu(x, **where), cache, cache, 2, **where), **where)

    given = (
        torch.tensor([[3, 1]]),
        random(0, 5, 128, dtype=F16),
        random(1, 128, dtype=F16),
        random(2, 1, 1, 3, 64, dtype=F16),
    )
    expected = chain(*given, device=backend)
    on_host, on_device = chain(*(x.numpy() for x in given), device=backend), chain(*map(backend.array, given))
    assert (type(expected), type(on_host), type(on_device)) == (torch.Tensor, np.ndarray, Array)
    assert expected.tolist() == on_host.tolist() == on_device.numpy().tolist()


def each_case(usual):
    cases = bench_llm.ATTENTION + bench_llm.ROWS
    return [pytest.param(case, id=case.title, marks=[pytest.mark.full] * (case.title not in usual)) for case in cases]


@pytest.mark.parametrize("case", each_case(["Prefill, head 128", "Decode, head 128", "RMS norm"]))
def test_no_bank_conflicts_and_each_key_and_value_is_read_once(case):
    seen = bench_llm.traffic(case, keys=200)
    queries = 128 * (case.kernel == "fmha_prefill")
    assert (seen.bank_conflicts, seen.copied) == (0, (2 * 200 + queries) * case.head * 2)


@pytest.mark.full
@pytest.mark.parametrize("case", each_case([]))
def test_fewer_instructions_than_triton_for_the_same_result(case):
    assert bench_llm.agree(case)
    assert bench_llm.ours(case, "sm_120a").usual < bench_llm.theirs(case, "sm_120a").usual


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_120a"])
def test_no_variant_spills_at_the_shapes_of_qwen3_8b(target):
    variants = [(name, {}) for name in WORKLOADS] + [("fmha_decode", {"head": 64}), ("sample", {"dtype": "bf16"})]
    variants += [("rmsnorm", {"add": True, "out_dtype": to}) for to in ("bf16", "nvfp4", "fp8_token")]
    variants += [("swiglu", {"out_dtype": to}) for to in ("nvfp4", "mxfp8", "fp8")]
    variants += [
        ("fmha_prefill", {"head": head, "tile_m": rows, "ragged": True}) for head in (64, 128) for rows in (64, 128)
    ]
    spills = [assemble(CATALOGUE[name].build(target, **params)).usage[name].spill_bytes for name, params in variants]
    assert spills == [0] * len(variants)
