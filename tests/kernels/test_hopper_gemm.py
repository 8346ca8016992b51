"""The GEMMs on `wgmma`: clusters, the TMA store, odd widths, block scales and weights that are unpacked."""

import itertools
import re

import numpy as np
import pytest
from support.gemms import check, planned

from ptxgen import Simulator, kernels
from ptxgen.errors import InputError, TargetError
from ptxgen.isa.chips import CHIPS
from ptxgen.isa.targets import Version
from ptxgen.kernels.gemm.choice import candidates
from ptxgen.kernels.gemm.kernel import gemm_for
from ptxgen.kernels.gemm.options import Operation
from ptxgen.kernels.gemm.plan import Problem
from ptxgen.kernels.gemm.tiling import Tiling
from ptxgen.toolchain.ptxas import assemble
from ptxgen.toolchain.sass import disassemble, main_loop

H100, ROWS_OF_128 = CHIPS["h100"], "e4m3,granularity=128"
PAIRS = [
    ("bf16", "bf16"),
    ("f16", "f16"),
    ("int8", "int8"),
    ("fp8", "fp8"),
    ("fp8_token", "fp8_token"),
    (ROWS_OF_128, "fp8_block"),
    ("fp8_block", ROWS_OF_128),
    ("bf16", "nvfp4"),
    ("bf16", "mxfp4"),
    ("f16", "int4"),
    ("bf16", "mxfp8"),
    ("bf16", "fp8_block"),
    ("f16", "int8"),
]


def hopper(a, b, **params):
    return planned("sm_90a", a, b, **{"pipeline": "wgmma", "out_dtype": "bf16", "align": 8, "store": "tma"} | params)


@pytest.mark.parametrize(
    ("a", "b", "params"),
    [
        ("bf16", "bf16", {"tile_m": 64, "tile_n": 112, "cluster_m": 2, "stages": 2, "residual": "bf16"}),
        (ROWS_OF_128, "fp8_block", {"tile_m": 64, "tile_n": 96, "cluster_n": 2, "stages": 2}),
        ("bf16", "nvfp4", {"tile_m": 16, "tile_n": 64, "tile_k": 128, "cluster_n": 2, "stages": 2, "bias": "f32"}),
    ],
)
def test_a_cluster_is_right_past_each_edge_with_a_spare_block_after_its_stages_wrap(on, a, b, params):
    config = (plan := hopper(a, b, **params)).config
    check(on("sm_90a"), plan, 2 * config.tile_m + 1, 2 * config.tile_n + 8, 2 * config.tile_k + 32, grid=4)


def test_runs_are_added_in_two_passes_where_the_tile_leaves_no_room_for_one(on):
    plan = hopper(ROWS_OF_128, "fp8_block", tile_m=64, tile_n=256)
    assert plan.passes == 2
    check(on("sm_90a"), plan, 40, 200, 256)


def test_each_run_of_an_unrolled_iteration_has_its_own_scales(on):
    check(on("sm_90a"), hopper(ROWS_OF_128, "fp8_block", tile_m=64, tile_n=64, unroll=2), 8, 64, 384)


def random_cases(seed, a, b):
    random = np.random.default_rng([seed, *f"{a}{b}".encode()])
    choices = {
        "tile_m": (8, 16, 32, 64, 96, 128, 192, 256),
        "tile_n": (32, 48, 64, 64, 112, 128, 128, 176, 192, 256, 256),
        "tile_k": (0, 0, 32, 64, 128),
        "stages": (0, 2, 3),
        "unroll": (1, 1, 2),
        "cluster_m": (1, 2),
        "cluster_n": (1, 2),
        "store": ("direct", "tma"),
        "out_dtype": ("bf16", "f32"),
        "bias": ("none", "bf16"),
        "residual": ("none", "f32"),
        "activation": ("none", "silu"),
    } | dict.fromkeys(["split", "gated", "grouped"], (False, False, True))
    while True:
        try:
            plan = hopper(a, b, **{name: values[random.integers(len(values))] for name, values in choices.items()})
        except (InputError, TargetError):
            continue
        config, batches = plan.config, int(random.integers(1, 4))
        m, n = int(random.integers(1, 3 * config.tile_m)), 8 * int(random.integers(1, 3 * config.tile_n // 8))
        if batches > 1 and (plan.b.inner_group or "block" in b):
            n += -n % 128
        if batches > 1 and "block" in a and not plan.operation.grouped:
            m += -m % 128
        depth = 32 * int(random.integers(1, 4 * plan.iteration_k // 32))
        tiles, grid = Tiling.tiles_of(plan, Problem(m, n, depth, batches)), plan.cluster * int(random.integers(1, 4))
        offsets = sorted(random.integers(0, m + 1, batches)) if plan.operation.grouped else None
        yield plan, m, n, depth, batches, grid, config.split * int(random.integers(tiles + 1)), 1, offsets


@pytest.mark.full
@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_every_pair_of_operands_is_right_on_random_configurations(on, a, b):
    for case in itertools.islice(random_cases(0, a, b), 6):
        check(on("sm_90a"), *case)


@pytest.mark.parametrize(("a", "b"), [("bf16", "bf16"), ("bf16", "nvfp4")])
@pytest.mark.sweep(2)
def test_the_epilogue_goes_through_stmatrix_without_a_bank_conflict(a, b):
    plan = hopper(a, b, tile_m=64, tile_n=128)
    lines = check(Simulator("sm_90a", profile=True), plan, 64, 128, 128).values()
    assert any(line.spelling.startswith("stmatrix") for line in lines)
    assert not any(line.spelling.startswith("st.global") for line in lines)
    assert sum(line.bank_conflicts for line in lines) == 0


@pytest.mark.parametrize(
    ("a", "b", "shape"),
    [
        ("bf16", "bf16", (8192, 8192, 8192)),
        ("bf16", "bf16", (2048, 6144, 4096)),
        ("bf16", "bf16", (512, 4096, 4096)),
        ("bf16", "bf16", (128, 6144, 4096)),
        (ROWS_OF_128, "fp8_block", (4096, 7168, 4096)),
        (ROWS_OF_128, "fp8_block", (128, 7168, 4096)),
        ("fp8_token", "fp8_token", (8192, 8192, 8192)),
        ("int8", "int8", (8192, 8192, 8192)),
        ("bf16", "nvfp4", (2048, 24576, 4096)),
        ("bf16", "nvfp4", (64, 24576, 4096)),
        ("bf16", "mxfp4", (256, 24576, 4096)),
        ("bf16", "int4", (256, 24576, 4096)),
    ],
)
@pytest.mark.sweep(4)
def test_the_chosen_kernel_has_no_spill_no_added_wait_and_loads_on_cuda_12_4(a, b, shape):
    plan = candidates(Operation(a=a, b=b), Problem(*shape), H100)[0].plan
    assembly = assemble(program := gemm_for(plan).build("sm_90a", **plan.params))
    (usage,) = assembly.usage.values()
    assert (usage.spill_bytes, list(assembly.warnings)) == (0, [])
    assert all(opcode.endswith("GMMA") for opcode in main_loop(disassemble(assembly.cubin)).mix if "MMA" in opcode)
    assert Version(*map(int, re.search(r"\.version (\d+)\.(\d+)", program.ptx).groups())) <= Version(8, 4)


def test_a_large_product_takes_clusters_and_the_tma_store_and_keeps_the_plain_kernel_to_tune_against():
    best, *others = candidates(Operation(), Problem(4096, 4096, 4096), H100)[:8]
    assert (best.plan.cluster, best.plan.config.store, best.plan.config.tile_m * best.plan.config.tile_n) == (
        2,
        "tma",
        128 * 256,
    )
    plain = kernels.gemm_bf16.build("sm_90a").manifest.params
    assert any(other.plan.params | {"split": False} == plain for other in others)


def test_a_width_that_is_no_power_of_two_fills_the_last_wave():
    best = candidates(Operation(), Problem(256, 7168, 4096), H100)[0]
    assert (best.plan.config.tile_m * best.plan.config.tile_n, best.tiles) == (128 * 112, 128)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"cluster_m": 2, "cluster_n": 2}, "A cluster has two blocks"),
        ({"cluster_m": 2, "split": True}, "without clusters"),
        ({"store": "tma", "out_dtype": "f32"}, "results of 16 bits"),
        ({"store": "tma", "pipeline": "cp_async"}, "no clusters and no TMA store"),
        ({"tile_n": 112, "pipeline": "cp_async"}, "no tile of 128x112"),
        ({"tile_m": 256, "tile_n": 256, "pipeline": "wgmma"}, "no tile of 256x256"),
        ({"b": "int2", "pipeline": "wgmma"}, "wgmma cannot feed"),
    ],
)
def test_an_impossible_configuration_is_refused(params, message):
    with pytest.raises(InputError, match=message):
        kernels.gemm_bf16.build("sm_90a", **params)
