import itertools
import re

import numpy as np
import pytest
from support.gemms import check, planned

from ptxgen import Simulator, kernels
from ptxgen.errors import InputError, TargetError
from ptxgen.kernels.gemm.plan import Problem
from ptxgen.kernels.gemm.tiling import Tiling
from ptxgen.toolchain.ptxas import assemble
from ptxgen.toolchain.sass import disassemble, main_loop

USUAL = [
    ("sm_120a", "nvfp4", "nvfp4"),
    ("sm_120a", "mxfp4", "mxfp4"),
    ("sm_120a", "mxfp8", "mxfp8"),
    ("sm_120a", "mxfp8_e5m2", "mxfp4"),
    ("sm_120a", "fp8_token", "fp8_block"),
    ("sm_90a", "bf16", "bf16"),
    ("sm_90a", "fp8", "fp8"),
    ("sm_89", "fp8_token", "fp8_token"),
    ("sm_80", "f16", "f16"),
    ("sm_80", "int8", "int8"),
    ("sm_80", "bf16", "nvfp4"),
]
OTHERS = [
    ("sm_120a", "mxfp4", "mxfp6_e3m2"),
    ("sm_120a", "mxfp6", "mxfp8"),
    ("sm_120a", "bf16", "bf16"),
    ("sm_120a", "int8", "int8"),
    ("sm_120a", "f16", "nvfp4"),
    ("sm_100a", "bf16", "mxfp4"),
    ("sm_90a", "f16", "f16"),
    ("sm_90a", "int8", "int8"),
    ("sm_90a", "e4m3,granularity=128", "fp8_block"),
    ("sm_89", "e5m2,granularity=32", "e4m3,granularity=64x64"),
    ("sm_80", "bf16", "int4"),
    ("sm_80", "bf16", "mxfp8"),
    ("sm_80", "f16", "q2f,granularity=16,scale=f16"),
]


@pytest.mark.parametrize(("target", "a", "b"), USUAL)
def test_the_default_tile_is_right_past_each_edge_after_its_stages_wrap(on, target, a, b):
    options = (plan := planned(target, a, b)).config
    rows = 256 if "block" in b else options.tile_n + 3
    check(on(target), plan, options.tile_m + 1, rows, options.tile_k * (options.stages + 1) + 32, grid=3)


@pytest.mark.parametrize(
    ("target", "kind", "options"),
    [
        ("sm_120a", "nvfp4", {"tile_m": 64, "tile_n": 64}),
        ("sm_90a", "bf16", {"tile_m": 64, "tile_n": 64}),
        ("sm_80", "int8", {"tile_m": 16, "tile_n": 64}),
    ],
)
def test_stream_k_is_right_for_shares_that_straddle_tiles_and_leaves_its_counters_ready(on, target, kind, options):
    plan = planned(target, kind, kind, split=True, **options)
    check(on(target), plan, options["tile_m"] + 1, 200, 5 * plan.iteration_k, grid=4, split_tiles=3, launches=2)


def random_cases(seed, target, a, b):
    random = np.random.default_rng([seed, *f"{target}{a}{b}".encode()])
    sides = itertools.product((8, 16, 32, 64, 128, 256), (32, 64, 128, 256), ("auto", "cp_async", "tma"))
    for tile_m, tile_n, pipeline in (sides[i] for sides in [list(sides)] for i in random.permutation(len(sides))):
        more = {"stages": random.choice([0, 2, 3]).item(), "tile_k": random.choice([0, 0, 64, 128, 256]).item()}
        try:
            more |= {"split": bool(random.integers(2)), "fast_sums": bool(random.integers(2))}
            plan = planned(target, a, b, tile_m=tile_m, tile_n=tile_n, pipeline=pipeline, **more)
        except (InputError, TargetError):
            continue
        m, n = (int(random.choice([1, t - 1, t, t + 1, random.integers(1, 3 * t)])) for t in (tile_m, tile_n))
        unit, trip = max(plan.a.inner_group, plan.b.inner_group, 16), plan.iteration_k
        depth = int(random.choice([unit, trip, trip + unit, unit * random.integers(1, 6 * trip // unit)]))
        batches = (
            1 if plan.a.inner_group or plan.b.inner_group or "x" in b or "block" in b else int(random.integers(1, 3))
        )
        tiles = Tiling.tiles_of(plan, Problem(m, n, depth, batches))
        yield plan, m, n, depth, batches, int(random.integers(1, 8)), more["split"] * int(random.integers(tiles + 1))


@pytest.mark.parametrize(("target", "a", "b"), OTHERS)
@pytest.mark.sweep(3)
def test_the_other_operands_are_right_on_a_random_tile_and_shape(on, target, a, b):
    check(on(target), *next(case for case in random_cases(0, target, a, b) if case[0].config.tile_m <= 32))


@pytest.mark.full
@pytest.mark.parametrize(("target", "a", "b"), USUAL + OTHERS)
def test_every_pair_of_operands_is_right_on_random_tiles_shapes_and_schedules(on, target, a, b):
    for case in itertools.islice(random_cases(1, target, a, b), 12):
        check(on(target), *case)


@pytest.mark.parametrize(("target", "a", "b"), [*USUAL, *(pytest.param(*x, marks=pytest.mark.full) for x in OTHERS)])
@pytest.mark.sweep(2)
def test_there_is_no_bank_conflict_and_every_sector_is_used(target, a, b):
    device, plan = Simulator(target, profile=True), planned(target, a, b, align=8, out_dtype="bf16")
    lines = check(device, plan, plan.config.tile_m, plan.config.tile_n, max(256, plan.iteration_k)).values()
    assert sum(line.bank_conflicts for line in lines) == 0
    traffic = [line for line in lines if line.spelling.startswith(("cp.async.c", "st.global"))]
    assert sum(line.sectors_used for line in traffic) == sum(line.sectors_moved for line in traffic) > 0


@pytest.mark.parametrize("out_dtype", ["bf16", "f32"])
def test_results_leave_in_vectors_of_16_bytes(out_dtype):
    stores = re.findall(r"st\.global\S*", kernels.gemm_nvfp4.build("sm_120a", out_dtype=out_dtype).ptx)
    assert set(stores) == {"st.global.v4.u32"}


@pytest.mark.parametrize(
    ("kernel", "target", "most"),
    [
        (kernels.gemm_nvfp4, "sm_120a", 0.7),
        (kernels.gemm_mxfp4, "sm_120a", 0.65),
        (kernels.gemm_mxfp8, "sm_120a", 0.6),
        (kernels.gemm_bf16, "sm_120a", 0.6),
    ],
)
def test_the_main_loop_is_lean(kernel, target, most):
    assert main_loop(disassemble(assemble(kernel.build(target)).cubin)).others_per_mma < most


@pytest.mark.parametrize(("kernel", "target"), [(kernels.gemm_bf16, "sm_80"), (kernels.gemm_nvfp4, "sm_120a")])
def test_a_step_has_one_barrier_and_loads_its_fragments_among_the_mmas_before(kernel, target):
    loop = main_loop(disassemble(assemble(kernel.build(target, pipeline="cp_async")).cubin))
    assert loop.mix["BAR"] == 1
    assert min(loop.leads) >= 4


def test_the_main_instruction_is_the_one_that_triton_witnesses():
    mmas = re.findall(r"(mma\S+) .*(\{\d, \d\}), \S+ (\{\d, \d\});", kernels.gemm_nvfp4.build("sm_120a").ptx)
    spelling = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"
    assert set(mmas) == {(spelling, "{0, 0}", "{0, 0}")}


@pytest.mark.parametrize("kernel", [kernels.gemm_bf16, kernels.gemm_fp8])
def test_hopper_multiplies_with_wgmma_that_ptxas_does_not_serialise(kernel):
    assembly = assemble(kernel.build("sm_90a"))
    assert not assembly.warnings
    assert all(opcode.endswith("GMMA") for opcode in main_loop(disassemble(assembly.cubin)).mix if "MMA" in opcode)


@pytest.mark.parametrize(("target", "rows"), [("sm_120a", 64), ("sm_90a", 128)])
def test_the_producer_gives_up_all_the_registers_that_the_others_take(target, rows):
    """A GPU would wait for ever for the rest."""
    program = kernels.gemm_bf16.build(target, tile_m=rows, tile_n=64)
    kept, taken = map(int, re.findall(r"setmaxnreg\S+ (\d+)", program.ptx))
    threads, registers = program.manifest.block[0], assemble(program).usage["gemm_bf16"].registers
    assert 128 * kept + (threads - 128) * taken <= threads * registers


def test_the_manifest_gives_the_choices_that_were_made():
    chosen = kernels.gemm_int8.build("sm_80").manifest.params
    assert chosen == planned("sm_80", "int8", "int8", out_dtype="bf16", align=8).params
    assert (chosen["tile_m"], chosen["tile_n"], chosen["pipeline"], chosen["store"]) == (128, 256, "cp_async", "direct")


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        ("sm_120a", {"stages": 8}, TargetError, "a block on sm_120a has 101376; use smaller tiles or fewer stages"),
        ("sm_90a", {}, TargetError, "does not exist on sm_90a"),
        ("sm_120a", {"b": "mxfp4"}, InputError, "No MMA multiplies nvfp4 by mxfp4"),
        ("sm_120a", {"a": "f32"}, InputError, "bf16, f16 or a scheme"),
        ("sm_120a", {"tile_m": 256, "tile_n": 256}, InputError, "no tile of 256x256"),
        ("sm_120a", {"tile_k": 64}, InputError, "at least two MMAs"),
        ("sm_120a", {"out_dtype": "fp8"}, InputError, "groups of 16 or 32"),
        ("sm_120a", {"a": "bf16", "pipeline": "tma"}, InputError, "tma cannot feed"),
    ],
)
def test_an_impossible_gemm_is_refused(target, options, error, message):
    with pytest.raises(error, match=message):
        kernels.gemm_nvfp4.build(target, **options)
