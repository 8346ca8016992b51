"""The GEMMs on `tcgen05`: pairs, overlapping accumulators, groups, runs of scales and stream-K."""

import pytest
from numpy.testing import assert_array_equal
from support.gemms import check, planned
from support.products import exact_values, operand

from ptxgen import kernels, ops
from ptxgen.errors import InputError, TargetError
from ptxgen.isa.chips import CHIPS
from ptxgen.kernels.gemm.choice import candidates
from ptxgen.kernels.gemm.kernel import gemm_for
from ptxgen.kernels.gemm.options import Operation
from ptxgen.kernels.gemm.plan import Problem
from ptxgen.toolchain.ptxas import assemble
from ptxgen.toolchain.sass import disassemble, main_loop

ROWS_OF_128 = "e4m3,granularity=128"
PAIRS = [
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4"),
    ("mxfp8", "mxfp8_e5m2"),
    ("fp8_token", "fp8_token"),
    ("bf16", "bf16"),
    (ROWS_OF_128, "fp8_block"),
    ("fp8_block", ROWS_OF_128),
]


def blackwell(a, b, target="sm_100a", **params):
    defaults = {"pipeline": "tcgen05", "out_dtype": "bf16", "align": 8, "store": "tma", "cluster_m": 2}
    return planned(target, a, b, **defaults | params)


@pytest.mark.parametrize(("a", "b"), PAIRS)
@pytest.mark.sweep(9)
def test_a_pair_is_right_past_each_edge_with_a_spare_block_after_its_stages_wrap(on, a, b):
    config = (plan := blackwell(a, b, stages=2)).config
    check(on("sm_100a"), plan, 257, config.tile_n + 8, config.tile_k + 32, grid=2)


@pytest.mark.parametrize(
    ("a", "b", "blocks"),
    [("bf16", "bf16", 1), ("nvfp4", "nvfp4", 2), ("mxfp8", "mxfp8", 1), (ROWS_OF_128, "fp8_block", 2)],
)
@pytest.mark.sweep(4)
def test_groups_of_any_size_take_their_own_matrices(on, a, b, blocks):
    plan = blackwell(a, b, tile_n=128, cluster_m=blocks, grouped=True, bias="f32")
    check(on("sm_100a"), plan, 170, 128, 96, batches=4, grid=2, offsets=[3, 3, 140, 160])


@pytest.mark.full
@pytest.mark.parametrize(
    ("a", "b", "params"),
    [
        ("nvfp4", "nvfp4", {"gated": True, "activation": "silu"}),
        ("bf16", "bf16", {"gated": True, "activation": "relu", "tile_n": 96, "cluster_m": 1, "unroll": 2}),
        (ROWS_OF_128, "fp8_block", {"gated": True, "activation": "silu"}),
        ("f16", "f16", {"tile_n": 160, "residual": "f16", "bias": "f16", "out_dtype": "f16"}),
        ("mxfp8", "mxfp8", {"store": "direct", "out_dtype": "f32", "align": 1, "residual": "f32", "cluster_m": 1}),
    ],
)
def test_each_epilogue_is_right_on_another_member_of_the_family(on, a, b, params):
    plan = blackwell(a, b, "sm_110a", **params)
    check(on("sm_110a"), plan, 130, plan.config.tile_n + plan.operation.align, 160, grid=plan.cluster)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "scheme"), [("nvfp4", "mxfp4"), ("bf16", "mxfp8")])
def test_matmul_picks_it_and_quantises_the_result_as_a_cast_would(on, kind, scheme, runners):
    device = on("sm_100a")
    x, w = (operand(kind, rows, 64, seed=rows, device=device) for rows in (140, 160))
    fused = ops.matmul(x, w, out_scheme=scheme, device=device)
    assert runners[-1].launch.params["pipeline"] == "tcgen05"
    cast = ops.quantize(ops.matmul(x, w, out_dtype="f32", device=device), scheme, device=device)
    assert_array_equal(exact_values(fused), exact_values(cast))


@pytest.mark.full
def test_batches_keep_their_own_block_scales(on):
    check(on("sm_103a"), blackwell("nvfp4", "nvfp4", "sm_103a"), 128, 128, 64, batches=3, grid=2)


@pytest.mark.full
@pytest.mark.parametrize(("a", "b"), [("nvfp4", "nvfp4"), ("int8", "int8"), (ROWS_OF_128, "fp8_block")])
def test_stream_k_adds_the_parts_of_a_tile_and_leaves_its_counters_ready(on, a, b):
    plan = blackwell(a, b, cluster_m=1, split=True, tile_n=128 if "fp4" in a else 32)
    check(on("sm_100a"), plan, 9, plan.config.tile_n + 8, 3 * plan.iteration_k, grid=3, split_tiles=2, launches=2)


@pytest.mark.parametrize(
    ("a", "b", "params"),
    [(*pair, {}) for pair in PAIRS]
    + [
        ("nvfp4", "nvfp4", {"cluster_m": 1, "split": True}),
        (ROWS_OF_128, "fp8_block", {"grouped": True, "gated": True}),
    ],
)
@pytest.mark.sweep(11)
def test_no_kernel_spills_and_its_issuing_loop_stays_in_uniform_registers(a, b, params):
    plan = blackwell(a, b, **params)
    assembly = assemble(gemm_for(plan).build("sm_100a", **plan.params))
    (usage,), loop = assembly.usage.values(), main_loop(disassemble(assembly.cubin))
    assert (usage.spill_bytes, assembly.warnings) == (0, "")
    assert loop.mmas == 4 * plan.products
    assert not {"R2UR", "ELECT"} & set(loop.mix)


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4", "mxfp8", "fp8", "bf16", "f16"])
@pytest.mark.sweep(3)
def test_a_large_product_runs_on_persistent_pairs(kind):
    best = candidates(Operation(a=kind, b=kind), Problem(8192, 8192, 8192), CHIPS["b200"])[0]
    config = best.plan.config
    assert (config.pipeline, config.cluster_m, config.tile_n, best.grid) == ("tcgen05", 2, 256, 148)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"tile_m": 64}, "tile_m of 128"),
        ({"tile_n": 192}, "multiple of 128 up to 256"),
        ({"tile_k": 128}, "tile_k is 256"),
        ({"cluster_n": 2}, "cluster_n=1"),
        ({"b": "mxfp8", "pipeline": "tcgen05"}, "cannot multiply"),
        ({"out_dtype": "f32", "store": "tma"}, "16 bits"),
    ],
)
def test_a_choice_that_tcgen05_lacks_is_refused(params, message):
    with pytest.raises(InputError, match=message):
        kernels.gemm_nvfp4.build("sm_100a", **params)


@pytest.mark.parametrize("name", ["gemm_nvfp4", "gemm_mxfp4", "gemm_mxfp8"])
@pytest.mark.parametrize("chip", ["sm_100", "sm_103", "sm_110", "sm_120"])
def test_a_plain_blackwell_target_is_told_the_one_with_block_scaling(name, chip):
    with pytest.raises(TargetError, match=f'for this GPU use target="{chip}[af]"') as refusal:
        getattr(kernels, name).build(chip)
    assert "kind::mx" in getattr(kernels, name).build(refusal.value.message.split('"')[-2]).ptx


def test_an_older_target_is_told_every_family_with_block_scaling():
    with pytest.raises(TargetError, match=r"sm_100.*sm_110.*sm_120"):
        kernels.gemm_nvfp4.build("sm_90a")


def test_a_target_without_tensor_memory_is_refused():
    with pytest.raises(TargetError, match="sm_100"):
        kernels.gemm_bf16.build("sm_120a", pipeline="tcgen05")
