import re

import bench_gemm
import numpy as np
import pytest
from support.products import assert_is_product, varied

from ptxgen import Simulator, ops
from ptxgen.errors import TargetError
from ptxgen.kernels import gemm_nvfp4
from ptxgen.toolchain.ptxas import assemble

CONFIGURATIONS = [(256, 2), (256, 3), (128, 2), (128, 3), (128, 4), (128, 5)]


def check(device, program, m, n, k):
    """Launch as docs/kernels.md says to."""
    random = np.random.default_rng([m, n, k])
    qx, qw = (ops.quantize(varied(random, rows, k), "nvfp4", device=device) for rows in (m, n))
    operands = [device.array(a) for q in (qx, qw) for a in (q.data, q.stored_scales.view("u1"), q.global_scale)]
    out = device.empty((m, n), "f32")
    grid = -(-m // 128) * -(-n // program.manifest.params["tile_n"])
    device.load(program).launch(out, *operands, m, n, k, grid=grid)
    assert_is_product(out.numpy(), qx, qw)


def build(target="sm_120a", **params):
    return gemm_nvfp4.build(target, out_dtype="f32", **params)


@pytest.mark.parametrize(("tile_n", "stages"), CONFIGURATIONS)
def test_each_configuration_is_right_on_ragged_tiles_after_its_stages_wrap(fp4_device, tile_n, stages):
    check(fp4_device, build(fp4_device.target, tile_n=tile_n, stages=stages), 130, 260, 128 * stages + 192)


@pytest.mark.full
@pytest.mark.parametrize(("tile_n", "stages"), CONFIGURATIONS)
def test_each_configuration_is_right_at_every_depth_on_random_shapes(fp4_device, tile_n, stages):
    program, random = build(fp4_device.target, tile_n=tile_n, stages=stages), np.random.default_rng([tile_n, stages])
    for k in range(64, 128 * (2 * stages + 1), 64):
        check(fp4_device, program, int(random.integers(1, 300)), int(random.integers(1, 600)), k)


@pytest.mark.parametrize(("tile_n", "stages"), CONFIGURATIONS)
@pytest.mark.parametrize("out_dtype", ["bf16", "f32"])
def test_no_configuration_spills(tile_n, stages, out_dtype):
    program = gemm_nvfp4.build("sm_120a", tile_n=tile_n, stages=stages, out_dtype=out_dtype)
    assert assemble(program).usage["gemm_nvfp4"].spill_bytes == 0


@pytest.mark.parametrize("tile_n", bench_gemm.TILES)
def test_the_main_loop_is_leaner_than_tritons(tile_n):
    ours = bench_gemm.ours(tile_n).loop
    assert ours.others_per_mma < min(row.loop.others_per_mma for row in bench_gemm.peers(tile_n))
    assert ours.others_per_mma < 0.8
    assert ours.mix["BAR"] * 64 == ours.mmas


@pytest.mark.parametrize("tile_n", [128, 256])
def test_there_is_no_bank_conflict_and_every_sector_is_used(tile_n):
    device = Simulator(profile=True)
    check(device, build(tile_n=tile_n), 128, 256, 512)
    lines = device.last_profile.values()
    assert sum(line.bank_conflicts for line in lines) == 0
    traffic = [line for line in lines if line.spelling.startswith(("cp.async", "st.global"))]
    assert sum(line.sectors_used for line in traffic) == sum(line.sectors_moved for line in traffic) > 0


def test_the_main_instruction_is_the_one_that_triton_witnesses():
    mmas = re.findall(r"(mma\S+) .*(\{\d, \d\}), \S+ (\{\d, \d\});", build().ptx)
    spelling = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"
    assert set(mmas) == {(spelling, "{0, 0}", "{0, 0}")}


def test_too_many_stages_are_refused():
    with pytest.raises(TargetError, match="a block on sm_120a has 101376; use smaller tiles or fewer stages"):
        build(stages=4)
