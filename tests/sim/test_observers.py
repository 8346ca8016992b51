import pytest
from support.running import run

from ptxgen import Simulator
from ptxgen.errors import KernelFault

WRITE = "st.shared.u32 [%s], %t;"
READ_OTHER = "mov.u32 %r1, tile; xor.b32 %r2, %t, 32; mad.lo.u32 %r1, %r2, 4, %r1; ld.shared.u32 %r0, [%r1];"
READ_OWN = "ld.shared.u32 %r0, [%s];"
COPY = "cp.async.ca.shared.global [%s], [%out], 4;"
BAR, COMMIT, WAIT = "bar.sync 0;", "cp.async.commit_group;", "cp.async.wait_group 0;"
LAST_WRITES = "setp.eq.u32 %p0, %t, 63; @%p0 st.shared.u32 [tile], 1;"


@pytest.mark.parametrize(
    ("before", "missing", "after", "finding"),
    [
        (WRITE, BAR, READ_OTHER, r"reads .* thread \(32, 0, 0\) of block \(0, 0, 0\) wrote at PTX line 8"),
        (READ_OTHER, BAR, WRITE, "writes .* read at PTX line 8"),
        ("ld.shared.u32 %r0, [tile];", BAR, LAST_WRITES, "writes .* read at PTX line 8"),
        ("st.shared.u32 [tile], 0;", BAR, LAST_WRITES, "writes .* wrote at PTX line 8"),
        (READ_OTHER, BAR, COPY, "writes .* read at PTX line 8"),
        (COPY + COMMIT, WAIT, READ_OWN, "is still copying to"),
        (COPY, COMMIT, WAIT + READ_OWN, "is still copying to"),
        (COPY + COMMIT + BAR + WAIT, BAR, READ_OTHER, "That is a race"),
    ],
)
def test_the_sanitiser_finds_a_hazard_and_passes_its_mended_twin(sim, before, missing, after, finding):
    run(sim, f"{before}\n{missing}\n{after}", threads=64)
    with pytest.raises(KernelFault, match=finding):
        run(sim, f"{before}\n{after}", threads=64)


def test_threads_may_store_one_value_to_one_address_but_not_two(sim):
    run(sim, "st.shared.u32 [tile], 7;", threads=64)
    with pytest.raises(KernelFault, match="race"):
        run(sim, "st.shared.u32 [tile], %t;", threads=64)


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


@pytest.mark.parametrize(("stride", "used", "moved"), [(0, 4, 32), (4, 128, 128), (32, 128, 1024)])
def test_sectors_follow_the_stride(stride, used, moved):
    counts = profile(f"mad.wide.u32 %out, %t, {stride}, %base;\nld.global.u32 %r0, [%out];")
    assert (counts.bytes_used, counts.bytes_moved) == (used, moved)
