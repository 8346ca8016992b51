import re

import pytest
from support.probes import FIRST_LINE, VARIANTS, instance, probe

from ptxgen.errors import UnsupportedError
from ptxgen.ir.check import problems
from ptxgen.ir.program import Program
from ptxgen.isa.forms import Form
from ptxgen.isa.table import lookup
from ptxgen.isa.targets import TARGETS, Version, get_target
from ptxgen.isa.types import SPECIAL_REGISTERS, raw
from ptxgen.toolchain.ptxas import Rejected, assemble

LINES = [instance(variant) for variant in VARIANTS]
VERSIONS = ["6.3", "6.4", "6.5", "7.0", "7.1", "7.4", "7.5", "7.7", "7.8", "8.0", "8.1", "8.5", "8.6", "8.7", "8.8"]


def refused_by_ptxas(lines, target, version):
    try:
        assemble(Program(probe(lines, target, version)))
    except Rejected as error:
        if not (numbers := re.findall(r"line (\d+); error", error.message)):
            raise
        return {lines[int(number) - FIRST_LINE] for number in numbers}
    return set()


def refused_by_table(lines, target, version):
    found = list(problems(Program(probe(lines, target, version))))
    assert not any(isinstance(error, UnsupportedError) for error in found)
    return {lines[int(error.where.split(":")[1]) - FIRST_LINE] for error in found}


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_table_and_ptxas_agree_on_where_each_form_exists(target):
    refused = refused_by_table(LINES, target, "9.5")
    assert refused == refused_by_ptxas(LINES, target, "9.5")
    assert refused_by_ptxas([line for line in LINES if line not in refused], target, "9.5") == set()


@pytest.mark.parametrize(
    ("target", "version"),
    [
        (name, version)
        for name in ("sm_75", "sm_80", "sm_89", "sm_100a", "sm_120a")
        for version in VERSIONS
        if Version.parse(version) >= get_target(name).ptx
    ],
)
def test_table_and_ptxas_agree_on_the_lowest_version(target, version):
    assert refused_by_table(LINES, target, version) == refused_by_ptxas(LINES, target, version)


NVFP4 = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"
FOUR, TWO = "{%b32_0, %b32_1, %b32_2, %b32_3}", "{%b32_0, %b32_1}"


@pytest.mark.parametrize(
    "line",
    [
        "cvt.rn.f16x2.e2m1x2 %b32_0, %b32_1;",
        "add.u32 %b32_0, %b32_1, %b64_0;",
        "add.u32 %b32_0, %b32_1, 0f3F800000;",
        "add.rn.f32 %b32_0, %b32_1, 1;",
        "add.u32 7, %b32_1, 1;",
        "add.u32 %b32_0, %b32_4, 1;",
        "fma.rn.f32 %b32_0, %b32_1, %b32_2;",
        "@%b32_0 ret;",
        "bra nowhere;",
        "bar.sync 16;",
        "ld.global.b32 %b32_0, [tile];",
        "ld.global.b32 %b16_0, [%b64_0];",
        "cp.async.cg.shared.global [tile], [%b64_0], 8;",
        "cp.async.wait_group %b32_0;",
        f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {TWO}, [tile];",
        f"{NVFP4} {FOUR}, {TWO}, {TWO}, {FOUR}, %b32_0, {{0, 0}}, %b32_0, {{0, 0}};",
        f"{NVFP4} {FOUR}, {FOUR}, {TWO}, {FOUR}, %b32_0, {{1, 0}}, %b32_0, {{0, 0}};",
        f"{NVFP4} {FOUR}, {FOUR}, {TWO}, {FOUR}, %b32_0, {{0, 2}}, %b32_0, {{0, 0}};",
    ],
)
def test_table_and_ptxas_both_refuse_wrong_operands(line):
    assert refused_by_table([line], "sm_120a", "8.7") == {line}
    with pytest.raises(Rejected):
        assemble(Program(probe([line], "sm_120a", "8.7")))


def test_ptxas_knows_every_special_register_at_its_width():
    lines = [f"mov.{type_} %{raw(type_)}_0, {name};" for name, type_ in SPECIAL_REGISTERS.items()]
    assert refused_by_ptxas(lines, "sm_120a", "9.5") == refused_by_table(lines, "sm_120a", "9.5") == set()


def test_a_pattern_expands_to_its_choices():
    assert Form("a|b[.x|y].t").spellings() == ["a.t", "a.x.t", "a.y.t", "b.t", "b.x.t", "b.y.t"]


def test_a_misspelling_is_given_the_nearest_row():
    with pytest.raises(UnsupportedError, match=r"nearest that is: ld\.global\.f32"):
        lookup("ld.globl.f32")
