"""Damaged PTX is parsed, checked, printed and run. Only our own errors may come of it."""

import random
import re

import pytest
from support.running import module

from ptxgen import Program, Simulator
from ptxgen.errors import PtxgenError
from ptxgen.ir.check import problems
from ptxgen.ir.printer import print_module

HEAD = """.const .u32 table[][2] = {{1, 2}, {3}}; .global .u64 pointer = generic(table) + 4;
.func (.param .b32 result) twice(.reg .b32 x) { add.u32 x, x, x; st.param.b32 [result], x; ret; } .visible"""
BODIES = [
    """.local .b32 own[2]; .param .b32 got; st.local.u32 [own+4], %t; ld.global.u64 %base, [pointer];
    ld.u32 %r0, [%base]; call (got), twice, (%r0); ld.param.b32 %r1, [got]; atom.global.add.u32 %r2, [%out], %r1;""",
    """mov.u32 %r0, 0; again: st.shared.u32 [%s], %r0; bar.sync 0; shfl.sync.bfly.b32 %r1|%p1, %r0, 1, 31, -1;
    add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 3; @%p0 bra again;
    ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r2}, [tile];
    mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%r3, %r4}, {%r2}, {%r1}, {0, 0}; st.global.u32 [%out], %r3;""",
    """setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [tile+512], 1; bar.sync 0;
    @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [tile+512], 256;
    @%p0 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile], [%base], 256, [tile+512];
    wait: mbarrier.try_wait.parity.shared.b64 %p1, [tile+512], 0; @!%p1 bra wait; ld.shared.f32 %r0, [%s];
    cvt.rn.satfinite.e4m3x2.f32 %h0, %r0, 1.5; st.global.b16 [%out], %h0;""",
]
TEXTS = [module(body).replace(".visible", HEAD) for body in BODIES]
ODD = "0 -1 4294967296 99999999999 _ { } [ ] , ; ( ) ! | < = + 1.5 WARP_SZ %tid .b128 .pred .v4 .extern .texref".split()


@pytest.mark.parametrize("runs", [600, pytest.param(20_000, marks=pytest.mark.full)])
def test_damaged_ptx_raises_only_our_errors(runs):
    rng, outcomes = random.Random(runs), set()
    for _ in range(runs):
        words = re.findall(r"\s*(?:\.?[\w%:]+|\S)", rng.choice(TEXTS))
        for at in rng.sample(range(len(words)), rng.choice([1, 1, 2])):
            alike = [word for word in words if word.strip()[:1] == words[at].strip()[:1]]
            words[at] = rng.choice([rng.choice(alike), rng.choice(words), f" {rng.choice(ODD)}", ""])
        program, sim = Program("".join(words)), Simulator(sanitize=rng.random() < 0.5, max_steps=500)
        try:
            list(problems(program))
            assert Program(print_module(program.module)[0]).module == program.module
            sim.load(program).launch(sim.zeros(64, "u32"), grid=1, block=64)
            outcomes.add("ran")
        except PtxgenError as error:
            outcomes.add(type(error).__name__)
    assert outcomes >= {"ran", "ParseError", "BuildError", "SpellingError", "KernelFault"}
