import numpy as np
import pytest
from support.running import apply, module, run

from ptxgen import Program, Simulator, f32
from ptxgen.errors import KernelFault, UnsupportedError
from ptxgen.toolchain.ptxas import assemble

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
        (".reg .v2 .b32 v, w; mov.v2.b32 v, {3, 4}; mov.v2.b32 w, v; sub.u32 %r0, w.r, w.y", -1),
        ("mov.v4.u32 {%r0, %r1, %r2, %r3}, %ntid", 1),
        ("sub.cc.u32 %r1, 5, 3; addc.u32 %r0, 0, 0", 1),
        ("sub.cc.u32 %r1, 3, 5; subc.u32 %r0, 9, 0", 8),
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


def test_fresh_registers_and_memory_are_poisoned():
    sim = Simulator()
    assert run(sim, STORE, threads=1) == run(sim, f"ld.shared.u32 %r0, [%s]; {STORE}", threads=1) == [POISON]
    assert np.isnan(sim.empty(1, "f32").numpy())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("st.global.u32 [%out+4], 0;", r"Thread \(63, 0, 0\) of block \(0, 0, 0\) .* past the end of a buffer of 256"),
        ("ld.global.u32 %r0, [%out+-4];", r"Thread \(0, 0, 0\) .* before the start of a buffer of 256"),
        ("ld.global.v2.u32 {%r0, %r1}, [%out];", r"Thread \(1, 0, 0\) .* not a multiple of 8"),
        ("ld.shared.u32 %r0, [%s+772];", r"Thread \(63, 0, 0\) .* outside the block's shared memory"),
        ("cvt.u64.u32 %out, %s; ld.global.u32 %r0, [%out];", "is a shared address; the state space"),
        ("ld.shared.u32 %r0, [%out];", "is a global address; the state space"),
        ("ld.const.u32 %r0, [%out];", "is a global address; the state space"),
        ("cvta.shared.u64 %out, tile; ld.shared.u32 %r0, [%out];", "generic address of shared memory"),
        ("cvt.u64.u32 %out, %s; ld.u32 %r0, [%out];", "is a shared address; the state space"),
        ("mov.u64 %out, 0; st.u32 [%out], 1;", "nothing is allocated"),
        (".local .b32 x[3]; mov.u64 %out, x; st.local.u32 [%out+12], 1;", "past the end of the variable x of 12"),
        (".local .b32 x[3]; cvta.local.u64 %out, x; st.u32 [%out+2], 1;", "misaligned"),
        (".shared .b32 y[4]; st.shared.u32 [y], 1; st.shared.u32 [%s+776], 1;", "outside the variable tile"),
        ("cvta.param.u64 %out, buffer; st.u32 [%out], 1;", "read-only"),
        ("shfl.sync.idx.b32 %r0, %t, 0, 31, 0xFFFF;", r"Thread \(16, 0, 0\) .* not in its own mask"),
        ("add.u32 %r0, %t, 1; bar.sync %r0;", "names barrier 16"),
        ("mbarrier.arrive.shared.b64 _, [tile];", "uninitialised mbarrier"),
        ("barrier.cluster.wait;", "without having arrived"),
        ("setp.eq.u32 %p0, %t, 40; @%p0 trap;", r"Thread \(40, 0, 0\) .* stops the kernel"),
        ("spin: ld.volatile.global.u32 %r0, [%out]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;", "can never end"),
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


def test_what_cannot_run_is_refused_at_load():
    body = "txq.width.b32 %r0, [%base];"
    with pytest.raises(UnsupportedError, match=f"<ptx>:8: {body[:4]}"):
        Simulator("sm_100a").load(module(body, "sm_100a"))


@pytest.mark.parametrize("sanitize", [False, True])
def test_a_block_may_wait_for_one_in_a_later_batch(sanitize):
    body = """mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r1, 39; @%p0 st.volatile.global.u32 [%base], 7;
        spin: ld.volatile.global.u32 %r0, [%base]; setp.eq.u32 %p1, %r0, 0; @%p1 bra spin;
        red.global.add.u32 [%base+4], %r0;"""
    sim = Simulator(sanitize=sanitize)
    sim.load(module(body)).launch(out := sim.zeros(2, "u32"), grid=40, block=1024)
    assert out.numpy().tolist() == [7, 7 * 40 * 1024]


def test_an_indexed_branch_takes_each_lane_its_own_way(device):
    body = f"""rem.u32 %r1, %t, 3; places: .branchtargets a, b, c; brx.idx %r1, places;
        a: mov.u32 %r0, 10; bra end; b: mov.u32 %r0, 20; bra end; c: mov.u32 %r0, 30; end: {STORE}"""
    assert run(device, body, threads=6) == [10, 20, 30] * 2


@pytest.mark.parametrize(
    ("operation", "step"),
    [
        ("add.u32 %r0, [%out], %t", lambda old, t: old + t),
        ("max.s32 %r0, [%out], %t", max),
        ("xor.b32 %r0, [%out], %t", lambda old, t: old ^ t),
        ("inc.u32 %r0, [%out], 5", lambda old, t: 0 if old >= 5 else old + 1),
        ("dec.u32 %r0, [%out], 5", lambda old, t: 5 if old == 0 or old > 5 else old - 1),
        ("exch.b32 %r0, [%out], %t", lambda old, t: t),
        ("cas.b32 %r0, [%out], %r2, %r3", lambda old, t: t // 9 + 1 if old == t // 9 else old),
    ],
)
@pytest.mark.parametrize("cells", [1, 3, 40])
def test_atomics_take_their_turns_in_the_order_of_the_lanes(sim, operation, step, cells):
    body = f"""mov.u64 %base, %out; rem.u32 %r1, %t, {cells}; sub.u32 %r1, %r1, %t; mad.wide.s32 %out, %r1, 4, %out;
        div.u32 %r2, %t, 9; add.u32 %r3, %r2, 1; atom.global.{operation}; st.global.u32 [%base+256], %r0;"""
    memory, seen = [0] * 64, []
    for t in range(64):
        seen.append(memory[t % cells])
        memory[t % cells] = step(seen[-1], t)
    assert run(sim, body, threads=64, initial=[0] * 128) == memory + seen


def test_module_variables_keep_their_values_between_launches(device):
    head = """.const .u16 table[][2] = {{1, 2}, {3}, {1 << 4, -1}}; .global .f32 count = 0.5;
        .global .u64 pointers[2] = {generic(table) + 8, generic(count)};
        .global .align 8 .u8 split[8] = {0xFF(generic(count)), 0xFF00(generic(count)), 0xFF0000(generic(count)),
            0xFF000000(generic(count)), 0xFF00000000(generic(count)), 0xFF0000000000(generic(count)),
            0xFF000000000000(generic(count)), 0xFF00000000000000(generic(count))}; .visible"""
    body = """ld.global.u64 %out, [pointers]; ld.u32 %r0, [%out]; ld.const.u32 %r1, [table+4];
        ld.global.u64 %out, [split]; atom.add.f32 %r2, [%out], 1.0; cvt.rpi.u32.f32 %r2, %r2;
        st.global.v4.u32 [%base], {%r0, %r1, %r2, 0};"""
    text = module(body, device.target).replace(".visible", head).replace(".const .u16", ".const .align 4 .u16")
    assemble(Program(text))
    function, out = device.load(text), device.empty(4, "u32")
    for count in (1, 2):
        function.launch(out, grid=1, block=1)
        assert out.numpy().tolist() == [0xFFFF0010, 3, count, 0]


def test_endless_recursion_and_a_missing_function_are_named(sim):
    text = module("call again;").replace(".visible", ".func again() { call again; ret; } .visible")
    with pytest.raises(KernelFault, match="more than 256 calls deep"):
        sim.load(text).launch(0, grid=1, block=1)
    with pytest.raises(UnsupportedError, match=r"(?s)<ptx>:8: .*cannot call cudaLaunch, which has no body"):
        sim.load(module("call cudaLaunch;").replace(".visible", ".extern .func cudaLaunch(); .visible"))
