import pytest
from support.running import run

from ptxgen import Ptr, Simulator, f16, f32, kernel


def profile(body):
    device = Simulator(profile=True)
    run(device, body, initial=[0] * 256)
    return device.last_profile[9]


@pytest.mark.parametrize(
    ("stride", "load", "conflicts"),
    [
        (0, "u32 %r0", 0),
        (4, "u32 %r0", 0),
        (8, "u32 %r0", 1),
        (32, "u32 %r0", 7),
        (16, "v4.u32 {%r0, %r2, %r3, %r4}", 0),
        (32, "v4.u32 {%r0, %r2, %r3, %r4}", 4),
    ],
)
def test_bank_conflicts_follow_the_stride(stride, load, conflicts):
    counts = profile(f"mov.u32 %r1, tile; mad.lo.u32 %r1, %t, {stride}, %r1;\nld.shared.{load}, [%r1];")
    assert (counts.warps, counts.bank_conflicts) == (1, conflicts)


@pytest.mark.parametrize(("stride", "used", "moved"), [(0, 0.125, 1), (4, 4, 4), (32, 4, 32)])
def test_sectors_follow_the_stride(stride, used, moved):
    counts = profile(f"mad.wide.u32 %out, %t, {stride}, %base;\nld.global.u32 %r0, [%out];")
    assert (counts.sectors_used, counts.sectors_moved) == (used, moved)


@pytest.mark.parametrize(("pitch", "conflicts"), [(64, 28), (72, 0)])
def test_a_padded_tile_frees_ldmatrix_of_conflicts_and_lines_name_their_source(pitch, conflicts):
    @kernel(block=48)
    def sample(k, out: Ptr[f32]):
        with k.if_(k.tid.x < 32), k.for_(3):
            k.ldmatrix(k.shared(f16, 32 * pitch) + k.tid.x * pitch, 4)

    sim = Simulator(profile=True)
    sim.load(sample.build("sm_80")).launch(sim.empty(1, "f32"), grid=2)
    by_opcode = {counts.spelling.split(".")[0]: counts for counts in sim.last_profile.values()}
    counts = by_opcode["ldmatrix"]
    assert (counts.warps, counts.threads, counts.bank_conflicts) == (6, 192, 6 * conflicts)
    assert "k.ldmatrix" in counts.origin.quote()
    assert (by_opcode["ret"].warps, by_opcode["ret"].threads) == (4, 96)
