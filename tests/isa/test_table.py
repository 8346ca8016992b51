"""The table against ptxas, in both directions. `make test-full` probes every spelling, and `make test` a sample."""

import random
import re
from functools import cache

import pytest
from support.probes import FIRST_LINE, FORMS, every_variant, instance, operands, probe, ptxas_verdicts, sample

from ptxgen.errors import SpellingError, UnsupportedError
from ptxgen.ir.check import problems
from ptxgen.ir.program import Program
from ptxgen.isa.forms import Form, role
from ptxgen.isa.rows import FAMILIES
from ptxgen.isa.rows.uncovered import TOLERATED, is_uncovered
from ptxgen.isa.special import SPECIAL_REGISTERS
from ptxgen.isa.table import find, lookup
from ptxgen.isa.targets import TARGETS, VERSIONS, get_target
from ptxgen.isa.types import raw
from ptxgen.toolchain.ptxas import Rejected, assemble

RICHEST = [get_target(name) for name in ("sm_107a", "sm_120a", "sm_103a", "sm_90a", "sm_110a")]
"""Every form exists on one of these."""


@cache
def lines_and_needs(whole):
    """Some lines fit several rows, and exist where any of them does."""
    found = {}
    for form in FORMS:
        for variant in every_variant(form) if whole else sample(form, extra=2):
            line = instance(variant)
            found[line] = found[line] | variant.needs if line in found else variant.needs
    return found


def disagreements(table, target, version):
    refused = ptxas_verdicts(list(table), target, version)
    allowed = {line for line, needs in table.items() if needs.met_by(target) and needs.floors[target] <= version}
    return {line: refused.get(line, "ptxas takes it") for line in table if (line in allowed) == (line in refused)}


def refused_by_table(lines, target, version="9.5"):
    found = list(problems(Program(probe(lines, target, version))))
    assert not any(isinstance(error, UnsupportedError) for error in found)
    return {lines[int(error.where.split(":")[1]) - FIRST_LINE] for error in found}


WHOLE = [pytest.param(False, id="sample"), pytest.param(True, id="whole", marks=pytest.mark.full)]


@pytest.mark.parametrize("whole", WHOLE)
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_table_and_ptxas_agree_on_where_each_spelling_exists(target, whole):
    assert disagreements(lines_and_needs(whole), target, VERSIONS[-1]) == {}


@pytest.mark.parametrize("whole", WHOLE)
@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.sweep(3)
def test_table_and_ptxas_agree_on_the_lowest_version(target, whole):
    """Each line is tried at its floor and at the version before."""
    versions = [version for version in VERSIONS if version >= target.ptx]
    by_version = {version: {} for version in versions}
    for line, needs in lines_and_needs(whole).items():
        if needs.met_by(target):
            at = versions.index(max(needs.floors[target], target.ptx))
            for version in versions[max(at - 1, 0) : at + 1]:
                by_version[version][line] = needs
    for version, table in by_version.items():
        assert disagreements(table, target, version) == {}, version


@pytest.mark.parametrize("target", ["sm_75", "sm_120a"])
def test_checking_the_text_of_a_line_finds_the_needs_of_its_row(target):
    table = lines_and_needs(False)
    missing = {line for line, needs in table.items() if not needs.met_by(get_target(target))}
    assert refused_by_table(list(table), target) == missing


def by_richest_target(pairs):
    found = {}
    for variant, item in pairs:
        found.setdefault(next(filter(variant.needs.met_by, RICHEST)), []).append(item)
    return found.items()


def test_qualifiers_may_come_in_the_orders_that_ptxas_takes():
    def shuffled(variant):
        words = rng.sample(variant.qualifiers, len(variant.qualifiers))
        ranked = {kind: iter([q for q in variant.qualifiers if role(q) == kind]) for kind in map(role, words)}
        return ".".join([variant.name, *(next(ranked[role(word)]) if role(word) else word for word in words)])

    rng = random.Random(0)
    variants = [variant for form in FORMS for variant in sample(form)]
    for target, lines in by_richest_target((v, f"{shuffled(v)} {', '.join(operands(v))};") for v in variants):
        refused = refused_by_table(lines, target)
        assert refused == ptxas_verdicts(lines, target).keys()
        assert all(line.startswith(("div.", "createpolicy.")) for line in refused)


@pytest.mark.parametrize("per_form", [20, pytest.param(400, marks=pytest.mark.full)])
def test_ptxas_refuses_the_near_misses_that_the_table_refuses(per_form):
    """A spelling loses a qualifier, or gets one of its family's, besides or instead."""
    rng, misses = random.Random(0), []
    for family in FAMILIES:
        words = sorted({word for form in family.forms for word in form.words})
        for variants in map(sample, family.forms):
            for variant in rng.choices(variants, k=per_form if words else 0):
                changed, at = list(variant.qualifiers), rng.randint(0, len(variant.qualifiers))
                changed[at : at + rng.randint(0, 1)] = rng.sample(words, rng.random() < 0.8)
                spelling = ".".join([variant.name, *changed])
                known = is_uncovered(spelling) or any(re.match(pattern, spelling) for pattern in TOLERATED.values())
                repeats = len(changed) - len(set(changed)) > len(variant.qualifiers) - len(set(variant.qualifiers))
                if not (find(spelling) or known or repeats):
                    misses.append((variant, f"{spelling} {', '.join(operands(variant))};"))
    assert len(misses) > 100 * per_form
    for target, lines in by_richest_target(misses):
        assert set(lines) - ptxas_verdicts(sorted(set(lines)), target).keys() == set()


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_table_and_ptxas_agree_on_the_special_registers(target):
    table = {f"mov.{t} %{raw(t)}_0, {name};": needs for name, (t, needs) in SPECIAL_REGISTERS.items()}
    for version in [v for v in VERSIONS if v >= target.ptx] if target.sm in (75, 80, 90) else VERSIONS[-1:]:
        found = disagreements(table, target, version)
        assert [why for why in found.values() if ".minperctamemory directive required" not in why] == [], version


NVFP4 = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"
FOUR, TWO = "{%b32_0, %b32_1, %b32_2, %b32_3}", "{%b32_0, %b32_1}"


@pytest.mark.parametrize(
    "line",
    [
        "cvt.rn.f16x2.e2m1x2 %b32_0, %b32_1;",
        "add.u32 %b32_0, %b32_1, %b64_0;",
        "add.u32 %b32_0, %b32_1, 0f3F800000;",
        "add.rn.f32 %b32_0, %b32_1, 1;",
        "add.u32 %b32_0, %tid.x, 1;",
        "add.u32 7, %b32_1, 1;",
        "add.u32 %b32_0, %b32_128, 1;",
        "fma.rn.f32 %b32_0, %b32_1, %b32_2;",
        "@%b32_0 ret;",
        "bra nowhere;",
        "call nothing, (%b32_0);",
        "bar.sync 16;",
        "ld.global.b32 %b32_0, [tile];",
        "ld.global.b32 %b16_0, [%b64_0];",
        "cp.async.cg.shared.global [tile], [%b64_0], 8;",
        "cp.async.wait_group %b32_0;",
        f"cp.async.bulk.prefetch.tensor.3d.L2.global [%b64_0, {TWO}];",
        f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {TWO}, [tile];",
        f"{NVFP4} {FOUR}, {TWO}, {TWO}, {FOUR}, %b32_0, {{0, 0}}, %b32_0, {{0, 0}};",
        f"{NVFP4} {FOUR}, {FOUR}, {TWO}, {FOUR}, %b32_0, {{1, 0}}, %b32_0, {{0, 0}};",
        f"{NVFP4} {FOUR}, {FOUR}, {TWO}, {FOUR}, %b32_0, {{0, 2}}, %b32_0, {{0, 0}};",
    ],
)
def test_table_and_ptxas_both_refuse_wrong_operands(line):
    assert refused_by_table([line], "sm_120a") == {line}
    with pytest.raises(Rejected):
        assemble(Program(probe([line], "sm_120a")))


def test_table_and_ptxas_agree_on_every_selector_of_an_mma():
    lines = []
    for variant in (sample(form)[0] for form in FORMS if "select" in form.operands and form.names[0][:3] == "mma"):
        for position, name in enumerate(variant.slots):
            pairs = [f"{{{byte}, {thread}}}" for byte in range(5) for thread in range(5)]
            for text in map(str, range(5)) if name == "selector" else pairs if name.startswith("select_") else ():
                texts = operands(variant)
                lines.append(f"{variant.spelling} {', '.join([*texts[:position], text, *texts[position + 1 :]])};")
    refused = refused_by_table(lines, "sm_120a")
    assert 0 < len(refused) < len(lines)
    theirs = ptxas_verdicts(lines, "sm_120a").keys()
    assert theirs <= refused
    assert all("selectors" in lookup(line.split()[0])[0].form.note for line in refused - theirs)


def test_some_words_of_a_name_may_stand_among_its_qualifiers():
    lines = []
    for variant in (sample(form)[-1] for form in FORMS):
        start, _, last = variant.name.rpartition(".")
        if start and variant.qualifiers and variant.needs.met_by(RICHEST[0]):
            lines.append(f"{'.'.join([start, *variant.qualifiers, last])} {', '.join(operands(variant))};")
    taken = [line for line in lines if find(line.split()[0])]
    assert {line.split(".")[0] for line in taken} == {"mma", "tcgen05", "mbarrier", "barrier"}
    assert ptxas_verdicts(taken, RICHEST[0]) == {}


def test_a_pattern_expands_to_its_choices():
    spellings = [variant.spelling for variant in every_variant(Form("a|b [.x|y].t"))]
    assert spellings == ["a.t", "a.x.t", "a.y.t", "b.t", "b.x.t", "b.y.t"]


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("ld.globl.f32", "ld.global.f32"),
        ("cvt.rn.e4m3x2.f32", "cvt.rn.satfinite.e4m3x2.f32"),
        ("fmaa.rn.f32", "fma.rn.f32"),
        ("cp.async.comit_group", "cp.async.commit_group"),
    ],
)
def test_a_misspelling_is_given_the_nearest_row(wrong, right):
    with pytest.raises(SpellingError, match=f"The nearest is {re.escape(right)}\\.$"):
        lookup(wrong)
