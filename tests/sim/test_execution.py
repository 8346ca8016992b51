import numpy as np
import pytest
from support.running import apply, module, run

from ptxgen import Simulator, f32
from ptxgen.errors import KernelFault, UnsupportedError

POISON = 2**32 - 1
STORE = "st.global.u32 [%out], %r0;"


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("div.s32 %r0, -7, 2", -3),
        ("rem.s32 %r0, -7, 2", -1),
        ("mul.hi.s32 %r0, -2, 0x40000000", -1),
        ("mul.hi.u32 %r0, -2, 0x40000000", 0x3FFFFFFF),
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, -8, 300", -1),
        ("shr.u32 %r0, -8, 32", 0),
        ("bfe.u32 %r0, 0xF0000000, 28, 8", 15),
        ("bfe.s32 %r0, 0xF0000000, 28, 8", -1),
        ("bfe.s32 %r0, 0x60, 4, 3", -2),
        ("bfe.s32 %r0, -1, 4, 0", 0),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8740", 0xFF774480),
        ("max.f32 %r0, 0f80000000, 0f00000000", 0),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x80000000),
        ("max.f32 %r0, 0f7FC00000, 1.0", 0x3F800000),
        ("sub.f32 %r0, 0f7F800000, 0f7F800000", 0x7FFFFFFF),
        ("add.u32 %r0, 010, 0b11U", 11),
        ("mov.b32 %r1, 0x80; cvt.s32.s8 %r0, %r1", -128),
        ("st.shared.u8 [tile], 0x80; ld.shared.s8 %r0, [tile]", -128),
        ("mov.b32 %r0, 1; { .reg .b32 %r0; mov.b32 %r0, 2; } mov.b32 %r1, 0", 1),
        ("setp.lt.s32 %p0|%p1, -1, 0; selp.b32 %r0, 3, 4, !%p1", 3),
    ],
)
def test_an_instruction_at_its_edge_does_what_the_manual_says(device, instruction, expected):
    assert run(device, f"{instruction}; {STORE}", threads=1) == [expected % 2**32]


def test_fma_rounds_once(device):
    # The exact sum lies a hair under a tie, and rounding it to f64 first would land on the tie.
    a, b, c = 1 + 2.0**-23, 1 - 2.0**-23, 2.0**24 + 2
    assert np.float32(a * b + c) == c + 2
    assert apply(device, lambda k, *x: k.fma(*x), f32, (f32, [a]), (f32, [b]), (f32, [c])) == c


@pytest.mark.parametrize(
    ("shuffle", "source"),
    [
        ("up.b32 %r0, %t, 3, 0", lambda t: t - 3 if t % 32 >= 3 else t),
        ("down.b32 %r0, %t, 3, 31", lambda t: t + 3 if t % 32 < 29 else t),
        ("bfly.b32 %r0, %t, 5, 31", lambda t: t ^ 5),
        ("idx.b32 %r0, %t, 2, 0x181F", lambda t: t // 8 * 8 + 2),
    ],
)
def test_shuffles_stay_within_their_warp_or_segment(device, shuffle, source):
    assert run(device, f"shfl.sync.{shuffle}, -1; {STORE}", threads=64) == [source(t) for t in range(64)]


def test_ldmatrix_trans_deals_out_columns(device):
    body = f"""ld.global.u32 %r0, [%out]; st.shared.u32 [%s], %r0; bar.sync 0;
        mov.u32 %r1, tile; and.b32 %r2, %t, 7; mad.lo.u32 %r1, %r2, 16, %r1;
        ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {{%r0}}, [%r1]; {STORE}"""
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    assert run(device, body, initial=matrix.view(np.uint32).ravel()) == matrix.T.copy().view(np.uint32).ravel().tolist()


def test_a_warp_reconverges_for_a_shuffle_even_when_one_side_comes_later_in_the_text(device):
    body = f"""setp.lt.u32 %p0, %t, 16; mov.u32 %r1, 1; @%p0 bra late;
        join: shfl.sync.bfly.b32 %r0, %r1, 16, 31, -1; {STORE} ret;
        late: mov.u32 %r1, 2; bra join;"""
    assert run(device, body) == [1] * 16 + [2] * 16


def test_a_spinning_warp_does_not_starve_the_one_that_it_waits_for():
    body = f"""setp.ge.u32 %p0, %t, 32; @%p0 bra signal;
        spin: ld.global.u32 %r0, [%base+128]; setp.eq.u32 %p1, %r0, 0; @%p1 bra spin; {STORE} ret;
        signal: st.global.u32 [%out], 5;"""
    assert run(Simulator(max_steps=10_000), body, threads=64) == [5] * 64


def test_a_barrier_waits_for_neither_exited_threads_nor_those_beyond_its_count(sim):
    body = f"""setp.ge.u32 %p0, %t, 70; @%p0 ret; bar.sync 0;
        setp.lt.u32 %p0, %t, 64; @%p0 bar.sync 1, 64; bar.sync 0; mov.u32 %r0, 1; {STORE}"""
    assert run(sim, body, threads=100) == [1] * 70 + [0] * 30


def test_blocks_see_their_own_coordinates_across_batches(sim):
    body = f"""mov.u32 %r1, %ctaid.x; mov.u32 %r2, %ctaid.y; mov.u32 %r3, %ctaid.z;
        mad.lo.u32 %r0, %r3, 11, %r2; mad.lo.u32 %r0, %r0, 13, %r1; mad.wide.u32 %out, %r0, 4, %base; {STORE}"""
    out = sim.empty(13 * 11 * 9, "u32")
    sim.load(module(body)).launch(out, grid=(13, 11, 9), block=1)
    assert out.numpy().tolist() == list(range(13 * 11 * 9))


def test_a_copy_lands_at_the_wait_for_its_group_and_no_sooner():
    copy = "cp.async.ca.shared.global [%s+{}], [%out], 4{}; cp.async.commit_group;"
    start = f"st.shared.u32 [%s+128], 1; {copy.format(0, ', 3')} {copy.format(128, '')} cp.async.wait_group 1;"

    def read(rest):
        return run(Simulator(), f"{start} {rest} {STORE}", threads=1, initial=[0x44332211])

    assert read("ld.shared.u32 %r0, [%s];") == [0x332211]
    assert read("ld.shared.u32 %r0, [%s+128];") == [POISON]
    assert read("cp.async.wait_all; ld.shared.u32 %r0, [%s+128];") == [0x44332211]


def test_fresh_registers_and_memory_are_poisoned(sim):
    assert run(sim, STORE, threads=1) == run(sim, f"ld.shared.u32 %r0, [%s]; {STORE}", threads=1) == [POISON]
    assert np.isnan(sim.empty(1, "f32").numpy())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("st.global.u32 [%out+4], 0;", r"Thread \(63, 0, 0\) of block \(0, 0, 0\) .* past the end of a buffer of 256"),
        ("ld.global.u32 %r0, [%out+-4];", r"Thread \(0, 0, 0\) .* nothing is allocated"),
        ("ld.global.v2.u32 {%r0, %r1}, [%out];", r"Thread \(1, 0, 0\) .* not a multiple of 8"),
        ("ld.shared.u32 %r0, [%s+772];", r"Thread \(63, 0, 0\) .* outside the block's 1024 bytes"),
        ("cvt.u64.u32 %out, %s; ld.global.u32 %r0, [%out];", "nothing is allocated"),
        ("ld.param.u64 %out, [buffer+8];", "param address"),
        ("shr.u32 %r0, %t, 5; bar.sync %r0;", "deadlock"),
        (
            "setp.lt.u32 %p0, %t, 16; @%p0 ret; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile];",
            "part of its warp",
        ),
        ("again: bra again;", "still running after 1,000 instructions"),
    ],
)
def test_a_fault_names_its_thread_and_line(body, message):
    with pytest.raises(KernelFault, match=message) as caught:
        run(Simulator(max_steps=1000), body, threads=64)
    assert caught.value.where.startswith("<ptx>:8: ")


@pytest.mark.parametrize(
    "body", ["mov.u32 %r0, %clock;", "vadd.u32.u32.u32 %r0, %t, %t;", ".local .b32 x; mov.u64 %out, x;"]
)
def test_what_cannot_run_is_refused_at_load(sim, body):
    with pytest.raises(UnsupportedError, match="<ptx>:8: "):
        sim.load(module(body))
