"""Valid PTX that compilers seldom write. ptxas assembles each kernel here, and the answers are worked out by hand."""

import numpy as np
import pytest
from support.probes import ptxas_verdicts
from support.running import apply, module, run

from ptxgen import Program, s32, u32
from ptxgen.errors import BuildError
from ptxgen.ir.check import problems
from ptxgen.ir.printer import print_module
from ptxgen.toolchain.ptxas import assemble


def launch(sim, text, words=1, threads=1):
    assemble(program := Program(text))
    assert Program(print_module(program.module)[0]).module == program.module
    sim.load(program).launch(buffer := sim.zeros(words, "u32"), grid=1, block=threads)
    return buffer.numpy().tolist()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("st.u32 [tile+4], 41; atom.add.u32 %r1, [tile+4], 1; ld.shared.u32 %r0, [tile+4];", 42),
        (".local .u32 own[2]; st.local.u32 [own+4], 7; ld.u32 %r0, [own+4];", 7),
        (".local .u32 own[4]; st.local.u32 own[2], 9; mov.u64 %out, own[1]; ld.local.u32 %r0, [%out+4];", 9),
        ("mov.f32 %r0, -(1.5 + 0.5) * 2.0;", 0xC0800000),
        ("mov.u32 %r0, 1.5 > 1.0 ? 3 : 4;", 3),
        ('#line 9 "a.cu"\nmov.u32 %r0, 5;', 5),
        ("ld.global.u32 %r0, [second+4];", 3),
        (".reg .v2 .u32 %v; mov.v2.u32 %v, {6, 7}; call (%v), swap, (%v); mad.lo.u32 %r0, %v.x, 10, %v.y;", 76),
        (
            "st.shared.v8.u8 [tile], {%t, %t, %t, %t, 1, 2, 3, 4}; ld.shared.v8.s8 {%r1, %r2, %r3, %r4, %r5, %r6, %r7, "
            "%r8}, [tile]; ld.shared.u32 %r0, [tile+4]; add.u32 %r0, %r0, %r8;",
            0x04030205,
        ),
    ],
    ids=range(9),
)
def test_it_is_accepted_and_computes_what_the_manual_says(sim, body, expected):
    head = """.global .u32 first = 1, second[2] = {2, 3};
    .func (.reg .v2 .u32 to) swap(.reg .v2 .u32 from) { mov.v2.u32 to, {from.y, from.x}; ret; } .visible"""
    text = module(f"{body}\nst.global.u32 [%base], %r0;").replace(".visible", head)
    assert launch(sim, text) == [expected]


OLD = """setp.lt.u32 %p0, %t, 4; @!%p0 bra end; setp.ne.u32 %p1, %t, 1; vote.ballot.b32 %r0, %p1;
shfl.bfly.b32 %r1, %t, 1, 31; mad.lo.u32 %r0, %r1, 16, %r0; st.global.u32 [%out], %r0; end: ret;"""


@pytest.mark.parametrize(("version", "target"), [("6.3", "sm_75"), ("8.8", "sm_60")])
def test_vote_and_shfl_without_sync_act_on_the_active_lanes(sim, version, target):
    assert launch(sim, module(OLD, target).replace("8.8", version), 5, 32) == [0x1D, 0x0D, 0x3D, 0x2D, 0]


def test_vote_without_sync_is_refused_where_it_was_removed():
    assert "write vote.sync" in next(problems(Program(module(OLD, "sm_75")))).message


A, B, C = 0x80FF7F01, 0x0102FE80, 0x11223344
VIDEO = {
    "vadd.u32.u32.u32 d, a.b2, b.h0": 0xFF + 0xFE80,
    "vadd.s32.s32.u32.sat d.b1, a.b1, b.b0, c": 0x11227F44,
    "vsub.u32.u32.u32.sat d, b, a": 0,
    "vsub.s32.s32.s32.sat d, a, b": 0x80000000,
    "vabsdiff.u32.s32.u32.add d, a.b3, b.b0, c": C + 256,
    "vmin.s32.s32.s32.max d, a.h1, b.h0, -40000": -0x7F01,
    "vmax.u32.u32.s32 d.h1, a.b0, b.b1, c": 0x00013344,
    "vshl.u32.u32.u32.wrap d, a.b1, 36": 0x7F0,
    "vshr.s32.s32.u32.clamp d, a, b.b0": -1,
    "vset.s32.u32.lt.add d, a, b, c": C + 1,
    "vmad.s32.s32.u32 d, -a.b2, b.b0, c": C + 128,
    "vmad.s32.s32.s32.sat d, a, b, -c": 0x80000000,
    "vmad.u32.u32.u32.po.shr7 d, a.b2, b.b1, c": (255 * 254 + C + 1) >> 7,
    "vadd4.u32.u32.u32.sat d, a, b, c": 0x81FFFF81,
    "vsub4.s32.s32.s32.sat d.b31, a, b, c": 0x80227F44,
    "vavrg4.s32.s32.s32 d, a, b, c": 0xC0013FC0,
    "vabsdiff4.u32.u32.u32.add d, a, b, c": C + 127 + 253 + 127 + 127,
    "vmin4.u32.u32.u32 d, a.b0123, b.b0000, c": 0x01010101,
    "vmax2.s32.s32.s32 d.h0, a.h01, b.h23, c": 0x11220102,
    "vset2.u32.s32.gt d, a, b, c": 0x00010001,
    "vset4.s32.s32.le.add d.b320, a, b, c": C + 2,
}


def test_video_instructions_give_the_results_of_the_manual(sim):
    lines = [f"{line}; st.global.u32 [%base+{4 * i}], d;" for i, line in enumerate(VIDEO)]
    body = f".reg .b32 a, b, c, d; mov.b32 a, {A}; mov.b32 b, {B}; mov.b32 c, {C}; {' '.join(lines)}"
    found = run(sim, body, 1, [0] * len(VIDEO))
    assert dict(zip(VIDEO, found, strict=True)) == {line: value % 2**32 for line, value in VIDEO.items()}


def test_table_and_ptxas_agree_on_selectors_and_minus_signs():
    rng, lines = np.random.default_rng(0), set()
    spellings = [line.split()[0] for line in VIDEO]
    selectors = ["", "", "", "", *".b0 .b4 .h1 .h2 .h10 .h01 .h32 .b20 .b3210 .b7654".split()]
    for _ in range(700):
        spelling, count = rng.choice(spellings), rng.choice([3, 4, 4])
        signs = ["", *rng.choice(["", "", "-"] if "vmad" in spelling else [""], 3)]
        operands = [f"{signs[i]}%b32_{i}{rng.choice(selectors) * (i < 3)}" for i in range(count)]
        lines.add(f"{spelling} {', '.join(operands)};")
    theirs = ptxas_verdicts(lines := sorted(lines), "sm_80")
    ours = {line for line in lines if list(problems(Program(module(f".reg .b32 %b32_<4>; {line}"))))}
    assert ours == theirs.keys()
    assert len(lines) - len(ours) > 30


def test_the_builder_writes_selectors(sim):
    def function(k, a, b):
        return k.vmad(a, b, k.vadd(a, b, to=s32, asel="b1", bsel="b0"), to=s32, asel="b2", bsel="b0", negate="a")

    assert apply(sim, function, s32, (s32, [A - 2**32]), (u32, [B])).tolist() == [128 + 127 + 128]
    with pytest.raises(BuildError, match="takes b0 to b3, h0 or h1, not b4"):
        apply(sim, lambda k, a: k.vadd(a, a, to=u32, asel="b4"), u32, (u32, [1]))
