import random
import re

import pytest

from ptxgen import Program, Ptr, f32, kernel
from ptxgen.ir.diff.report import compare
from ptxgen.kernels import quantize_nvfp4

TEXT = """.version 7.0
.target sm_80
.address_size 64
.const .b32 table[2] = {1, 2};
.func (.reg .b32 %result) twice(.reg .b32 %arg) { add.u32 %result, %arg, %arg; ret; }
.visible .entry k(.param .u64 out, .param .u32 n) .reqntid 32 .pragma "nounroll";
{
    .reg .b32 %r<6>; .reg .b64 %rd<2>; .reg .pred %p<2>; .reg .v2 .b32 %v;
    .local .b32 spill;
    ld.param.u64 %rd0, [out];
    ld.param.u32 %r0, [n];
    mov.u32 %r1, %tid.x;
$L_top:
    setp.lt.u32 %p0, %r1, %r0;
    @!%p0 bra $L_end;
    sub.u32 %r2, %r0, %r1;
    { .reg .b32 %r2; mov.u32 %r2, 7; }
    { .local .b32 spill; } st.local.u32 [spill], %r2;
    call (%r3), twice, (%r2);
    mov.u32 %v.x, %r3;
    st.global.v2.u32 [%rd0+4], %v;
    add.u32 %r1, %r1, 32;
    bra $L_top;
$L_end:
    ret;
}
"""


def changes(old, new):
    difference = compare(Program(old), Program(new))
    return difference and [" ".join(line.split()) for line in difference.patch[2:] if line[0] in "+-"]


def renumbered(ptx, seed=0):
    """With the numbers of the registers shuffled, and the labels renamed."""
    numbers = random.Random(seed).sample(range(5000), 5000)
    ptx = re.sub(r"(%(?:r|rd|rs|rb|f|p))<\d+>", r"\1<5000>", ptx).replace("$L", "$other")
    return re.sub(r"(%(?:r|rd|rs|rb|f|p))(\d+)", lambda found: f"{found[1]}{numbers[int(found[2])]}", ptx)


@pytest.mark.parametrize(
    "other",
    [
        TEXT.replace("%r<", "%x<")
        .replace("%r0", "%x0")
        .replace("%r1", "%x1")
        .replace("%r2", "%x2")
        .replace("%r3", "%x5"),
        renumbered(TEXT).replace("%arg", "a").replace("%v", "%w"),
        "\ufeff" + TEXT.replace("\n", " // note\r\n").replace(", ", " ,/* */\t"),
        TEXT.replace("    ret;", "$L_unused:\n.loc 1 2 3\nret;") + '.file 1 "a.py"\n.section .debug_str { .b8 0 }',
        TEXT.replace("%r1, 32", "%r1, 0x20"),
    ],
    ids=["prefix", "numbers", "comments", "debugging", "hex"],
)
def test_names_comments_spacing_and_line_info_are_no_change(other):
    assert changes(TEXT, other) is None


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        (".version 7.0", ".version 7.1", "+.version 7.1"),
        ("sm_80", "sm_80, debug", "+.target sm_80, debug"),
        ("{1, 2}", "{1, 3}", "3"),
        (".param .u32 n", ".param .s32 n", "+ .param .s32 n"),
        (".entry k", ".entry j", ".entry j"),
        (".reqntid 32", ".reqntid 64", "+.reqntid 64"),
        (' .pragma "nounroll";', "", '-.pragma "nounroll";'),
        ("%tid.x", "%tid.y", "+ mov.u32 %r1, %tid.y;"),
        ("@!%p0", "@%p0", "+ @%p0 bra $L_end;"),
        ("bra $L_top", "bra $L_end", "+ bra $L_end;"),
        ("%r2, %r0, %r1", "%r2, %r1, %r0", "+ sub.u32 %r2, %r1, %r0;"),
        ("add.u32 %r1, %r1", "add.u32 %r4, %r1", "+ add.u32 %r4, %r1, 32;"),
        ("%rd0+4", "%rd0+8", "%rd0+8"),
        ("%v.x", "%v.y", "%v.y"),
        ("{ .reg .b32 %r2; mov", "{ mov", "+ mov.u32 %r2, 7;"),
        ("} st.local.u32 [spill], %r2;", "st.local.u32 [spill], %r2; }", "+ st.local.u32 [spill], %r2;"),
        (".reg .b64 %rd", ".reg .u64 %rd", "%rd0 is .u64"),
        ("%r<6>", "%r<3>", "+ mov.u32 %v.x, %r3;"),
        ("$L_top:\n    setp.lt.u32 %p0, %r1, %r0;", "setp.lt.u32 %p0, %r1, %r0;\n$L_top:", "+"),
    ],
)
def test_a_real_change_is_shown_in_a_few_lines(old, new, shown):
    assert TEXT.count(old) == 1
    lines = changes(TEXT, TEXT.replace(old, new))
    assert shown in "\n".join(lines)
    assert len(lines) <= 4


@kernel
def ladder(k, x: Ptr[f32], *, extra: int = -1):
    values = [k.ld(x + n) for n in range(40)]
    for n, value in enumerate(values):
        value = value * 2.0 if n == extra else value
        k.st(x + n, value * 2.0 + value)


@pytest.mark.parametrize("extra", [0, 17, 39])
def test_an_instruction_put_between_a_value_and_its_users_is_one_line_among_many_of_its_shape(extra):
    before, after = ladder.build("sm_80"), ladder.build("sm_80", extra=extra)
    for old, new, sign in [(before, after, "+"), (after, before, "-")]:
        (line,) = changes(old.ptx, new.ptx)
        assert line.startswith(f"{sign} mul.rn.f32")
    assert compare(before, after).render().splitlines()[-3:] == [
        "Lines: 1 added, 0 removed",
        "Instructions: 163 -> 164 (+1 mul.rn.f32)",
        "PTX registers: 122 -> 123 (+1 .b32)",
    ]


@pytest.fixture(scope="module")
def real():
    lines = quantize_nvfp4.build("sm_120a").ptx.split("\n")
    return lines, [n for n, line in enumerate(lines) if re.fullmatch(r" +[\w.]+ %\w+, %r\d+, %r\d+;", line)]


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.full) for n in range(6, 100))])
def test_edits_of_a_renumbered_library_kernel_show_just_the_edited_lines(real, seed):
    lines, places = real
    n = random.Random(seed).choice(places)
    spelling, result, a, b = re.findall(r"[%\w.]+", lines[n])

    def with_line(text):
        return changes("\n".join(lines), renumbered("\n".join([*lines[:n], text, *lines[n + 1 :]]), seed))

    fresh = result.rstrip("0123456789") + "4999"
    assert [line[0] for line in with_line(f"{spelling} {fresh}, {a}, {b};\n{lines[n]}")] == ["+"]
    assert [line[0] for line in with_line(f"{spelling} {result}, {a}, %r4999;")] == ["-", "+"]


def test_a_long_patch_is_cut_but_summed_whole():
    old, new = (Program(TEXT.replace("    ret;\n", f"bar.sync {n};\n" * 3000)) for n in (0, 1))
    lines = compare(old, new).render(most=10).splitlines()
    assert lines[10:12] == ["... and 5996 more lines", "Lines: 3000 added, 3000 removed"]
