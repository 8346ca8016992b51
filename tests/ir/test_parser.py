import pytest
from support.paths import outside
from support.running import module

from ptxgen import Program
from ptxgen.errors import InputError, ParseError, UnsupportedError
from ptxgen.ir.check import problems
from ptxgen.ir.parser import parse
from ptxgen.ir.printer import print_module
from ptxgen.kernels import CATALOGUE
from ptxgen.toolchain.ptxas import assemble
from ptxgen.toolchain.sass import disassemble

SAMPLE = """.version 8.0
.target sm_80 // a comment
.address_size 64
.file 1 "a//b.cu"
.const .align 4 .b8 table[4] = {1, 2, 3, 4};
.extern .shared .align 16 .b8 tile[];
.func (.param .b32 result) one() { st.param.b32 [result+0], 1; ret; }
.visible .entry test(.param .u64 .ptr .global .align 1 out) .maxntid 128, 1, 1 {
    .reg .pred p, q; .reg .b32 %r<3>; .reg .b64 %rd1; /* several
    lines */ .reg .f32 x;
    .loc 1 7 3
    ld.param.u64 %rd1, [ out ];
    ld.global .u32 %r0, [%rd1+-4];
    { .param .b32 got; call.uni (got), one, (); ld.param.b32 %r1, [got]; }
    setp.lt.s32 p|q, %r0, -0x10;
    again: .pragma "nounroll";
    @!p mov.f32 x, -1.5e0;
    mov.u32 %r2, tile+8;
    st.global.v2.b32 [%rd1 + 8], { x, %r1 };
}
"""


def reprinted(program):
    return Program(print_module(program.module)[0])


def test_printing_keeps_what_ptxas_makes_of_the_text():
    program = Program(SAMPLE)
    assert reprinted(program).module == program.module
    assert disassemble(assemble(reprinted(program)).cubin) == disassemble(assemble(program).cubin)


@pytest.mark.parametrize("kernel", CATALOGUE.values(), ids=str)
def test_our_own_ptx_is_printed_again_as_it_was_but_for_comments(kernel):
    def code(program):
        return [line for line in program.ptx.splitlines() if line and not line.strip().startswith("//")]

    program = kernel.build("sm_90a" if "wgmma" in kernel.name else "sm_120a")
    assert code(reprinted(program)) == code(program)


def test_other_compilers_ptx_round_trips_and_raises_no_false_alarm():
    programs = [Program.read(path) for path in outside("cases").glob("*/kernel.ptx")]
    assert programs
    for program in programs:
        assert reprinted(program).module == program.module
        assert [error for error in problems(program) if not isinstance(error, UnsupportedError)] == []


@pytest.mark.parametrize(
    "expression",
    ["1 + 2 * 3", "(1 << 4) | 3", "-7 / 2", "~0xF0 & 0xFF", "3 > 2 ? 10 : 20", "!0 + WARP_SZ", "17 % 5 ^ 1", "1 - -1"],
)
@pytest.mark.sweep(3)
def test_a_constant_expression_has_the_value_that_ptxas_gives_it(expression):
    program = Program(module(f"st.global.u32 [%out + 4 * 2], {expression};"))
    assert f"{expression};" not in reprinted(program).ptx
    assert disassemble(assemble(reprinted(program)).cubin) == disassemble(assemble(program).cubin)


def test_a_bom_and_windows_line_endings_change_nothing():
    assert parse("\ufeff" + SAMPLE.replace("\n", "\r\n").replace("    ", "\t")) == parse(SAMPLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r":1:\nExpected '.version', found the end of the file"),
        (module("mov.u32 %r0, 1\nret;"), r":9:\nExpected ';', found 'ret'"),
        (module("mov.u32 %r0, 09;"), ":8:\n09 is not"),
        (module(f"mov.u32 %r0, {'9' * 5000};"), "not a 64-bit integer"),
        (module("{ ret; };"), "Expected an instruction or '}', found ';'"),
        (module("/* ret;"), "never closed"),
        (module("mov.u32 %r0, é;"), "cannot appear in PTX"),
        (module("ret;")[:-1], "found the end of the file"),
        (module("{" * 5000), "nested more than 64 deep"),
        (module(f"mov.u32 %r0, {'(' * 5000}1;"), "nested more than 64 deep"),
        (module("mov.u32 %r0, 1 / 0;"), "divides by zero"),
        (module(".local .b8 x[-1];"), "none of them negative"),
        (module(".local .align 3 .b8 x[1];"), "power of two"),
    ],
    ids=range(13),
)
def test_text_that_is_not_ptx_is_refused_at_its_line(text, message):
    with pytest.raises(ParseError, match=message):
        parse(text)


def test_text_past_the_size_limit_is_refused_unread():
    with pytest.raises(InputError, match="over the limit of 64 MiB"):
        parse("?" * ((64 << 20) + 1))
