"""Each bug is found, and its mended twin passes."""

import re

import numpy as np
import pytest
from support.launching import Empty, launch
from support.products import varied
from support.running import module, run

from ptxgen import Program, Ptr, Reg, f16, f32, kernel, ops, u32
from ptxgen.errors import KernelFault
from ptxgen.kernels import gemm_nvfp4


def neighbour(distance):
    return f"mov.u32 %r1, tile; xor.b32 %r2, %t, {distance}; mad.lo.u32 %r1, %r2, 4, %r1; ld.shared.u32 %r0, [%r1];"


USE = "add.u32 %r0, %r0, 1; st.global.u32 [%out], %r0;"
WRITE, WRITE_AGAIN = "st.shared.u32 [%s], %t;", "st.shared.u32 [%s], %s;"
READ_OTHER, READ_OWN = neighbour(32), "ld.shared.u32 %r0, [%s];"
COPY = "cp.async.ca.shared.global [%s], [%out], 4;"
BAR, COMMIT, WAIT = "bar.sync 0;", "cp.async.commit_group;", "cp.async.wait_group 0;"
LAST_WRITES = "setp.eq.u32 %p0, %t, 63; @%p0 st.shared.u32 [tile], 1;"
LOW = "setp.lt.u32 %p0, %t, 16;"
NEXT_GLOBAL = "xor.b32 %r2, %t, 32; mad.wide.u32 %base, %r2, 4, %base; ld.global.u32 %r0, [%base];"
MBARRIER = f"setp.eq.u32 %p2, %t, 0; @%p2 mbarrier.init.shared.b64 [tile+512], 64; {BAR}"
ARRIVE = "mbarrier.arrive.shared.b64 _, [tile+512];"
AWAIT = "wait: mbarrier.try_wait.parity.shared.b64 %p1, [tile+512], 0; @!%p1 bra wait;"
BULK = """@%p2 mbarrier.expect_tx.shared.b64 [tile+512], 256;
    @%p2 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile], [%base+256], 256, [tile+512];"""
BULK_OUT = """setp.eq.u32 %p2, %t, 0; @%p2 cp.async.bulk.global.shared::cta.bulk_group [%base+256], [tile], 256;
    cp.async.bulk.commit_group;"""
PROXY, SOURCE_READ = "fence.proxy.async;", "cp.async.bulk.wait_group.read 0;"
MMA = "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%r0, %r1}, {%t}, {%t}, {0, 0};"


@pytest.mark.parametrize(
    ("before", "missing", "after", "finding"),
    [
        (WRITE, BAR, READ_OTHER + USE, r"reads .* thread \(32, 0, 0\) of block \(0, 0, 0\) wrote.*a barrier"),
        (WRITE, "bar.warp.sync -1;", neighbour(1) + USE, "bar.warp.sync between"),
        (WRITE + "bar.warp.sync -1;", BAR, READ_OTHER + USE, "a race"),
        (WRITE + BAR + READ_OTHER, BAR, WRITE_AGAIN + USE, "overwrites without waiting"),
        (f"{WRITE} {BAR} ld.shared.u32 %r0, [tile];", BAR, LAST_WRITES + USE, "overwrites without waiting"),
        ("st.shared.u32 [tile], 0;", BAR, LAST_WRITES, "also wrote"),
        (f"{WRITE} {BAR} red.shared.add.u32 [tile], 1;", BAR, f"ld.shared.u32 %r0, [tile]; {USE}", "a race"),
        (WRITE + BAR + READ_OTHER, BAR, COPY + USE, "overwrites without waiting"),
        (COPY + COMMIT, WAIT, READ_OWN + USE, "is still copying to"),
        (COPY, COMMIT, WAIT + READ_OWN + USE, "is still copying to"),
        (COPY + COMMIT, WAIT, WRITE_AGAIN, "writes .* is still copying to"),
        (COPY + COMMIT + BAR + WAIT, BAR, READ_OTHER + USE, "That is a race"),
        (f"{WRITE} shr.u32 %r3, %t, 5; add.u32 %r3, %r3, 1; bar.sync %r3, 32;", BAR, READ_OTHER + USE, "a race"),
        ("st.global.u32 [%out], 7;", BAR, f"{NEXT_GLOBAL} st.global.u32 [%out+256], %r0;", "reads global address"),
        (NEXT_GLOBAL, BAR, USE, "reads global address .* overwrites"),
        (MBARRIER + WRITE + ARRIVE, AWAIT, READ_OTHER + USE, "a race"),
        (MBARRIER.replace(BAR, ""), BAR, ARRIVE, "a race"),
        (MBARRIER + BULK + ARRIVE + BAR, AWAIT, READ_OTHER + USE, "is still copying to"),
        (f"{MBARRIER} {BULK} {ARRIVE} @!%p2 bra on; {AWAIT} on:", BAR, READ_OTHER + USE, "a race"),
        (MBARRIER + BULK, ARRIVE, AWAIT, "can never end: a deadlock"),
        (WRITE + PROXY + BAR + BULK_OUT, SOURCE_READ, BAR + WRITE_AGAIN, "still reading it"),
        (WRITE + PROXY + BAR + BULK_OUT + SOURCE_READ, BAR, WRITE_AGAIN, "was still reading"),
        ("", "mov.u32 %r0, 1;", USE, "reads %r0, which is uninitialised"),
        (f"{LOW} @%p0 mov.u32 %r0, 1;", "@!%p0 mov.u32 %r0, 2;", USE, r"Thread \(16, 0, 0\) .* reads %r0"),
        ("", "mov.u32 %r0, 1;", "setp.eq.u32 %p0, %r0, 7; @%p0 ret;", "reads %r0"),
        ("", "mov.u32 %r0, 1;", f"max.f32 %r0, %r0, 1.0; {USE}", "reads %r0"),
        ("", "mov.u32 %r0, 1;", "red.global.add.u32 [%base], %r0;", "reads %r0"),
        ("", "mov.u32 %r0, 0;", "and.b32 %r0, %r0, 4; add.u32 %r0, %r0, %s; st.shared.u32 [%r0], 1;", "reads %r0"),
        ("", "mov.u32 %r3, 1;", f"st.shared.u32 [%s], %r3; {BAR} {READ_OTHER} {USE}", "reads %r3"),
        ("", WRITE, READ_OWN + USE, "reads shared address 0x400, which is uninitialised"),
        ("", WRITE + BAR, "red.shared.add.u32 [tile], 1;", "uninitialised"),
        (".local .b32 x;", "st.local.u32 [x], 1;", f"ld.local.u32 %r0, [x]; {USE}", "reads local address"),
        (f"{LOW} @!%p0 ret; shfl.sync.down.b32 %r0, %t, 1, 31, 0xFFFF;", "min.u32 %r0, %t, 1;", USE, "takes no part"),
        (LOW, "setp.ne.u32 %p0, %t, 99;", f"@%p0 {BAR} mov.u32 %r0, 1; {USE}", "divergent barrier"),
        (LOW, "setp.ne.u32 %p0, %t, 99;", f"@!%p0 bra on; {BAR} on: mov.u32 %r0, 1; {USE}", "divergent barrier"),
        (LOW, "setp.ne.u32 %p0, %t, 99;", f"@!%p0 bra on; {BAR} on: ret;", "divergent barrier"),
        (LOW, "setp.lt.u32 %p0, %t, 32;", f"@%p0 bra on; {BAR} ret; on: {BAR} ret;", "wait elsewhere"),
        (LOW, "setp.lt.u32 %p0, %t, 32;", f"@%p0 {MMA}", "part of its warp"),
        (LOW, "setp.lt.u32 %p0, %t, 32;", f"@%p0 {MMA} {BAR}", "part of its warp"),
    ],
    ids=lambda _: "",
)
def test_a_bug_is_found_and_its_twin_passes(sim, before, missing, after, finding):
    initial = np.arange(128) + 100
    run(sim, f"{before}\n{missing}\n{after}", threads=64, initial=initial)
    with pytest.raises(KernelFault, match=f"(?s){finding}"):
        run(sim, f"{before}\n{after}", threads=64, initial=initial)


@pytest.mark.parametrize(
    "body",
    [
        f"st.shared.u32 [tile], 7; ld.shared.u32 %r0, [tile]; {USE}",
        f"{WRITE} {READ_OTHER} {WRITE_AGAIN} mov.u32 %r0, 6; {USE}",
        f"{COPY} {READ_OWN} setp.eq.u32 %p0, %t, 99; selp.u32 %r0, %r0, 7, %p0; {WAIT} st.global.u32 [%out], %r0;",
        f"mov.u16 %h0, 7; mov.b32 %r0, {{%h0, %h1}}; prmt.b32 %r0, %r0, %r5, 0x1110; {USE}",
        f"shl.b32 %r0, %r4, 16; add.u32 %r0, %r0, 6; st.shared.u32 [%s], %r0; ld.shared.u16 %r0, [%s]; {USE}",
        f"{LOW} @!%p0 bra end; {BAR} mov.u32 %r0, 6; {USE} end: ret;",
    ],
    ids=["one value", "racing read dropped", "early read dropped", "packed", "through memory", "early return"],
)
def test_what_does_not_change_the_result_is_no_finding(sim, body):
    assert run(sim, body, threads=64)[0] in (7, 8)


def test_unlike_values_stored_to_one_address_race(sim):
    for space, address in [("shared", "tile"), ("global", "%base")]:
        with pytest.raises(KernelFault, match="also writes, with another value"):
            run(sim, f"st.{space}.u32 [{address}], %t;", threads=64)


@pytest.mark.parametrize("blocks", [2, 2000], ids=["one batch", "two"])
def test_blocks_race_unless_a_fence_and_an_atomic_order_them(sim, blocks):
    def go(fence):
        body = f"""mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r1, 0; setp.eq.u32 %p1, %r1, {blocks - 1};
            @%p0 st.global.u32 [%base], 5; {fence} @%p0 red.global.add.u32 [%base+4], 1; @!%p1 ret;
            spin: ld.acquire.gpu.global.u32 %r0, [%base+4]; setp.eq.u32 %p2, %r0, 0; @%p2 bra spin;
            ld.global.u32 %r0, [%base]; st.global.u32 [%base+8], %r0;"""
        return launch(sim, sim.load(module(body)), np.zeros(3, "u4"), grid=blocks, block=1).tolist()

    assert go("fence.acq_rel.gpu;") == [5, 1, 5]
    for fence in ("", "fence.acq_rel.cta;"):
        with pytest.raises(KernelFault, match=rf"(?s)block \({blocks - 1}, 0, 0\) reads.*block \(0, 0, 0\) wrote"):
            go(fence)


def test_global_memory_is_defined_by_the_launch_that_writes_it(sim):
    copy, half = sim.load(module("ld.global.u32 %r0, [%out]; st.global.u32 [%out+128], %r0;")), sim.empty(64, "u32")
    sim.load(module("st.global.u32 [%out], %t;")).launch(half, grid=1, block=20)
    copy.launch(half, grid=1, block=20)
    with pytest.raises(KernelFault, match=r"Thread \(20, 0, 0\) .* reads global address 0x\w+50, which is uninit"):
        copy.launch(half, grid=1, block=32)


def test_rows_of_an_mma_that_are_never_stored_may_be_undefined(sim):
    @kernel(block=32)
    def product(k, out: Ptr[f32], *, stored: int):
        tile, lane = k.shared(f16, 16 * 8), k.tid.x
        k.st(tile + lane * 2, [k.mov(f16, 1.0)] * 2)  # The upper 8 rows alone.
        a = k.ldmatrix(tile + lane % 16 * 8, 2)
        k.st(out + lane, k.mma("m16n8k8", a, a[:1], [0.0] * 4, types=("f16", "f16"))[stored])

    assert (launch(sim, sim.load(product.build("sm_80", stored=1)), Empty(32, "f32"), grid=1) == 8).all()
    with pytest.raises(KernelFault, match="reads shared address 0x480, which is uninitialised"):
        launch(sim, sim.load(product.build("sm_80", stored=2)), Empty(32, "f32"), grid=1)


def test_a_race_names_both_sides_in_python_and_in_ptx(sim):
    @kernel(block=64)
    def reverse(k, x: Ptr[u32]):
        tile = k.shared(u32, 64)
        k.st(tile + k.tid.x, k.ld(x + k.tid.x))
        mirrored = k.ld(tile + (63 - k.tid.x))
        k.st(x + k.tid.x, mirrored)

    with pytest.raises(KernelFault) as caught:
        launch(sim, sim.load(reverse.build("sm_80")), np.arange(64, dtype="u4"), grid=1)
    text = re.sub(r" %.*| \[%.*|(?<=:)\d+", "", str(caught.value).replace(__file__, "file.py"))
    assert text.splitlines() == [
        "file.py:: in kernel 'reverse'",
        "    mirrored = k.ld(tile + (63 - k.tid.x))",
        "reverse.ptx:: ld.shared.u32",
        "Thread (0, 0, 0) of block (0, 0, 0) reads shared address 0x4fc, "
        "which thread (63, 0, 0) of block (0, 0, 0) wrote.",
        "That is a race: put a barrier between the two.",
        "The write:",
        "file.py:: in kernel 'reverse'",
        "    k.st(tile + k.tid.x, k.ld(x + k.tid.x))",
        "reverse.ptx:: st.shared.u32",
        "The value matters at:",
        "file.py:: in kernel 'reverse'",
        "    k.st(x + k.tid.x, mirrored)",
        "reverse.ptx:: st.global.u32",
    ]


@pytest.mark.parametrize(
    ("access", "good", "bad", "finding"),
    [
        (lambda k, x, i: k.ld(x + i, vec=4), 4, 1, "misaligned"),
        (lambda k, x, i: k.st(x + i, 1.0), 63, 64, "past the end of a buffer of 256 bytes"),
        (lambda k, x, i: k.st(k.shared(f32, 128) + 4 * i, 1.0), 31, 40, "outside the block's shared memory"),
        (lambda k, x, i: k.ld(k.const(f32, [1, 2]) + i), 1, 2, "past the end of the variable"),
    ],
)
def test_an_offset_known_only_at_run_time_is_checked_then(sim, access, good, bad, finding):
    @kernel(block=1)
    def sample(k, x: Ptr[f32], i: Reg[u32]):
        access(k, x, i)

    function = sim.load(sample.build("sm_80"))
    function.launch(sim.zeros(64, "f32"), good, grid=1)
    with pytest.raises(KernelFault, match=f"(?s){re.escape(__file__)}:.*{finding}"):
        function.launch(sim.zeros(64, "f32"), bad, grid=1)


@pytest.mark.parametrize(("tile", "stages"), [(64, 2), pytest.param(128, 3, marks=pytest.mark.full)])
def test_deleting_any_barrier_commit_or_wait_from_the_gemm_is_found(sim, tile, stages):
    """One block takes two tiles, the second on the heels of the first."""
    rng, depth = np.random.default_rng(0), 128 * (stages + 2)
    a, b = (ops.quantize(varied(rng, rows, depth), "nvfp4", device=sim) for rows in (tile, 2 * tile))
    program = gemm_nvfp4.build("sm_120a", tile_m=tile, tile_n=tile, stages=stages, pipeline="cp_async")
    lines, shared = program.ptx.splitlines(), program.manifest.dynamic_shared

    def go(text):
        arguments = Empty((tile, 2 * tile), "bf16"), *a._buffers, *b._buffers, tile, 2 * tile, depth, 1, 1.0
        launch(sim, sim.load(Program(text)), *arguments, grid=1, shared=shared)

    go(program.ptx)
    needed = [n for n, line in enumerate(lines) if re.match(r"\s*(bar\.sync|cp\.async\.(wait|commit))", line)]
    assert len(needed) == 7 + stages
    for number in needed:
        with pytest.raises(KernelFault, match=r"race|still copying"):
            go("\n".join(lines[:number] + lines[number + 1 :]))
