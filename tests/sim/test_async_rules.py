"""The sanitiser's rules on asynchronous work: each bug is found, and its mended twin passes."""

import re

import numpy as np
import pytest
from attrs import evolve
from support.paths import outside
from support.running import module, run

from ptxgen import Program, Simulator, get_device
from ptxgen.errors import InputError, KernelFault
from ptxgen.runtime.case import Case
from ptxgen.toolchain.ptxas import assemble

BAR, PROXY = "bar.sync 0;", "fence.proxy.async;"
FENCE, COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
WAIT, WAIT_1 = "wgmma.wait_group.sync.aligned 0;", "wgmma.wait_group.sync.aligned 1;"
WRITE = "st.shared.u32 [%s], 0x3C003C00;"
DECLARE = """.reg .b32 %d<8>, %e<4>, %a<4>; .reg .b64 %b; mov.u32 %r1, tile; shr.u32 %r1, %r1, 4; cvt.u64.u32 %b, %r1;
    or.b64 %b, %b, 0x1000080000; setp.eq.u32 %p2, %t, 0;"""
ZEROS = "".join(f"mov.b32 %d{i}, 0; mov.b32 %e{i % 4}, 0; mov.b32 %a{i % 4}, 0x3C003C00;" for i in range(8))
READY = WRITE + PROXY + BAR
USE = "st.global.u32 [%out], %d0;"


def mma(d="d", a="a", n=8):
    accumulator, fragment = (", ".join(f"%{x}{i}" for i in range(count)) for x, count in ((d, n // 2), (a, 4)))
    return f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {{{accumulator}}}, {{{fragment}}}, %b, 1, 1, 1, 0;"


STARTED, FINISH = READY + FENCE + mma() + COMMIT, mma() + COMMIT + WAIT + USE
INIT = f"@%p2 mbarrier.init.shared.b64 [tile+512], 1; {BAR}"
AWAIT = "{ wait: mbarrier.try_wait.parity.shared.b64 %p1, [tile+512], 0; @!%p1 bra wait; }"
LOAD = f"""@%p2 mbarrier.arrive.expect_tx.shared.b64 _, [tile+512], 512;
    @%p2 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile], [%base+512], 512, [tile+512]; {AWAIT}"""
STORE = "@%p2 cp.async.bulk.global.shared::cta.bulk_group [%base+512], [tile], 512; cp.async.bulk.commit_group;"
SOURCE_READ, WRITTEN = "cp.async.bulk.wait_group.read 0;", "cp.async.bulk.wait_group 0;"
COPY = "cp.async.ca.shared.global [%s], [%out], 4;"
SIGNALLED_COPY = f"""@%p2 mbarrier.init.shared.b64 [tile+512], 128; {BAR} {COPY}
    cp.async.mbarrier.arrive.noinc.shared.b64 [tile+512]; {AWAIT}"""

ALWAYS = {
    "accumulator read": (STARTED, WAIT, USE, "reads %d0, which is in the accumulator .* still in flight"),
    "accumulator written": (STARTED, WAIT, "mov.b32 %d1, 0;", "writes %d1, which is in the accumulator"),
    "A written": (STARTED, WAIT, "mov.b32 %a3, 0;", "writes %a3, which is in the A operand"),
    "no commit": (READY + FENCE + mma(), COMMIT, WAIT + USE, "still in flight"),
    "latest group": (STARTED, mma("e") + COMMIT, WAIT_1 + USE, "still in flight"),
    "copy read": (STARTED, WAIT, "mov.b32 %r0, %d0; st.global.u32 [%out], %r0;", "still in flight"),
    "accumulator as A": (STARTED, WAIT, FENCE + mma("e", "d") + COMMIT + WAIT, "reads %d0"),
    "first fence": (READY, FENCE, FINISH, "first wgmma with no wgmma.fence"),
    "fence after a write": (STARTED + WAIT + "mov.b32 %d2, 0;", FENCE, FINISH, "%d2, which it has written since"),
    "fence after a read": (STARTED + WAIT + USE, FENCE, FINISH, "%d0, which it has read since"),
    "fence too early": (f"{READY} {FENCE} add.u32 %r0, %a1, 1; mov.b32 %a1, %r0;", FENCE, FINISH, "%a1, which it has"),
    "another shape": (STARTED, FENCE, mma(n=16) + COMMIT + WAIT, "has written since its last wgmma.fence"),
    "store, wgmma": (WRITE, PROXY, BAR + FENCE + FINISH, "reads shared address .* no proxy fence since"),
    "fence by the reader": (WRITE + BAR, PROXY, FENCE + FINISH, "no proxy fence"),
    "fence before the store": (PROXY + WRITE, PROXY, BAR + FENCE + FINISH, "no proxy fence"),
    "fence by one warp": (f"{WRITE} @%p2 {PROXY}", PROXY, BAR + STORE + SOURCE_READ, r"since thread \(32, 0, 0\)"),
    "fence of global memory": (WRITE + "fence.proxy.async.global;", PROXY, BAR + STORE + SOURCE_READ, "no proxy"),
    "cp.async, wgmma": (f"{COPY} cp.async.wait_all; {BAR}", PROXY, FENCE + FINISH, "no proxy fence"),
    "store, bulk load": (INIT + WRITE, PROXY, BAR + LOAD, "writes shared address .* no proxy fence"),
    "bulk store, load": (
        READY + STORE + SOURCE_READ,
        WRITTEN,
        f"{BAR} ld.global.u32 %d0, [%out+512]; {USE}",
        "reads global address .* without .read",
    ),
}
STRICT = {
    "load, bulk load": (f"{INIT} {READY} ld.shared.u32 %d0, [%s]; {USE}", PROXY, BAR + LOAD, "overwrites .* read it"),
    "signalled cp.async, wgmma": (SIGNALLED_COPY, PROXY, FENCE + FINISH, "no proxy fence"),
    "global store, bulk load": (
        INIT + "st.global.u32 [%out+512], 1; fence.proxy.async.shared::cta;",
        "fence.proxy.async.global;",
        f"{BAR} {LOAD} ld.shared.u32 %d0, [%s]; {USE}",
        "reads global address .* no proxy fence",
    ),
    "constant after the fence": (READY + FENCE + "mov.b32 %d0, 1;", FENCE, FINISH, "written since"),
    "copy in flight": (STARTED, WAIT, f"mov.b32 %r0, %d0; {WAIT} st.global.u32 [%out], %r0;", "still in flight"),
}


def go(sanitize, *parts):
    body = "\n".join([DECLARE, ZEROS, *parts])
    return run(Simulator("sm_90a", sanitize=sanitize), body, threads=128, initial=np.arange(256) + 100)


@pytest.mark.parametrize("name", [*ALWAYS, *STRICT])
def test_a_bug_is_found_and_its_twin_passes(name):
    before, missing, after, finding = (ALWAYS | STRICT)[name]
    go("strict", before, missing, after)
    if name in STRICT:
        go(True, before, after)
    with pytest.raises(KernelFault, match=f"(?s){finding}"):
        go("strict" if name in STRICT else True, before, after)


def test_products_may_share_an_accumulator_or_a_fragment_in_flight():
    reads_a = "st.global.u32 [%out+512], %a0;"
    result = go("strict", STARTED, mma(), mma("e"), COMMIT, reads_a, WAIT, USE)
    assert np.array(result[:128], "u4").view("f4").tolist() == [32] * 128


def test_each_warpgroup_has_its_own_groups():
    both = f"{DECLARE} {ZEROS} {STARTED} setp.lt.u32 %p0, %t, 128; @%p0 {WAIT}"
    sim = Simulator("sm_90a", sanitize="strict")
    run(sim, f"{both} @%p0 {USE} {WAIT}", threads=256)
    with pytest.raises(KernelFault, match=r"Thread \(128, 0, 0\) .* still in flight"):
        run(sim, f"{both} {USE}", threads=256)


@pytest.mark.parametrize(
    ("deleted", "finding"),
    [("fence.proxy", "no proxy fence"), ("wgmma.fence", "no wgmma.fence"), ("wgmma.commit_group", "in flight|still")],
)
def test_deleting_a_fence_from_tritons_gemm_is_found(deleted, finding):
    case = Case.read(outside("cases/triton_bf16_gemm_sm90/case.json"))
    damaged = Program(re.sub(rf"{deleted}\S*;", "", case.program.ptx))
    with pytest.raises(KernelFault, match=finding):
        evolve(case, program=damaged).run(Simulator("sm_90a", sanitize=True))


def test_ptxas_notes_that_it_injected_a_wait_are_among_its_warnings(cli, tmp_path):
    (tmp_path / "k.ptx").write_text(module(DECLARE + ZEROS + STARTED + USE, "sm_90a"))
    assert "C7517" in assemble(Program.read(tmp_path / "k.ptx")).warnings
    assert "C7517" in cli(f"check {tmp_path / 'k.ptx'}").err


def test_the_strict_setting_is_asked_for_by_name(monkeypatch):
    before, _, after, finding = STRICT["load, bulk load"]
    monkeypatch.setenv("PTXGEN_SANITIZE", "strict")
    with pytest.raises(KernelFault, match=finding):
        run(get_device("sim:sm_90a"), DECLARE + before + after, threads=128, initial=np.arange(256))
    with pytest.raises(InputError, match='True, False or "strict"'):
        Simulator(sanitize="stricter")


CLUSTER = "barrier.cluster.arrive; barrier.cluster.wait;"
PEER = """mov.u32 %r1, %cluster_ctarank; setp.eq.u32 %p0, %r1, 0; xor.b32 %r1, %r1, 1;
    mapa.shared::cluster.u32 %r2, %s, %r1;"""
REMOTE_STORE = "st.shared::cluster.u32 [%r2], 1;"
PEERS_MBARRIER = f"mbarrier.init.shared.b64 [tile+512], 1; {CLUSTER}"
MULTICAST = """mbarrier.arrive.expect_tx.shared.b64 _, [tile+512], 16; mov.u16 %h0, 3;
    @%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
    [tile], [%base], 16, [tile+512], %h0;"""


@pytest.mark.parametrize(
    ("before", "missing", "after", "finding"),
    [
        (CLUSTER + REMOTE_STORE, CLUSTER, "", r"block \(., 0, 0\), which may have ended"),
        (CLUSTER, f"@!%p0 bra end; {REMOTE_STORE} end: {CLUSTER} ret;", f"@!%p0 ret; {REMOTE_STORE}", "has ended"),
        ("", CLUSTER, REMOTE_STORE + CLUSTER, "may not have started"),
        (PEERS_MBARRIER + "mbarrier.arrive.shared::cluster.b64 _, [%r2+512];", AWAIT, "", "may have ended"),
        (PEERS_MBARRIER + MULTICAST, AWAIT, f"@!%p0 bra end; {AWAIT} end: ret;", r"block \(1, 0, 0\), which may"),
    ],
    ids=["store", "after the end", "before the start", "arrival", "multicast"],
)
def test_a_block_must_be_running_while_its_peer_reaches_into_it(sim, before, missing, after, finding):
    def launch(body):
        assemble(program := Program(module(PEER + body)))
        sim.load(program).launch(sim.zeros(4, "u32"), grid=2, block=1, cluster=2)

    launch(before + missing + after)
    with pytest.raises(KernelFault, match=finding):
        launch(before + after)


def test_a_copy_that_its_thread_waits_for_is_still_ordered_by_the_mbarrier_that_it_signals():
    copy, wait = DECLARE + SIGNALLED_COPY.split(AWAIT)[0] + "cp.async.wait_all;", AWAIT
    read = "xor.b32 %r1, %s, 128; ld.shared.u32 %r1, [%r1]; st.global.u32 [%out], %r1;"
    device, initial = Simulator("sm_90a", sanitize="strict"), np.arange(128) + 1
    assert run(device, copy + wait + read, 128, initial) == [(thread ^ 32) + 1 for thread in range(128)]
    with pytest.raises(KernelFault, match="That is a race"):
        run(device, copy + read, 128, initial)
