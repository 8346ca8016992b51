import re

import pytest

from ptxgen.errors import InputError
from ptxgen.ir.check import problems
from ptxgen.ir.program import Program
from ptxgen.isa.targets import TARGETS, Version, get_target, target_for_gpu
from ptxgen.toolchain.ptxas import Rejected, assemble
from ptxgen.toolchain.tools import run_tool


def accepted(target, version, gpu=None, body=""):
    try:
        assemble(Program(f".version {version}\n.target {target}\n.address_size 64\n.entry k() {{ {body} ret; }}"), gpu)
    except Rejected:
        return False
    return True


def test_the_targets_are_those_that_ptxas_lists():
    listed = set(re.findall(r"'(sm_\w+)'", run_tool("ptxas", "--help", folder=".").stdout))
    assert {target.name for target in TARGETS} == listed


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_lowest_version_is_the_lowest_that_ptxas_takes(target):
    versions = sorted(map(Version.parse, run_tool("ptxas", "--list-version", folder=".").stdout.split()))
    assert accepted(target, target.ptx)
    assert not accepted(target, versions[versions.index(target.ptx) - 1])


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_static_shared_limit_is_that_of_ptxas(target):
    body = ".shared .b8 s[{}]; st.volatile.shared.b8 [s], 1;"
    assert accepted(target, target.ptx, body=body.format(target.max_static_shared))
    assert not accepted(target, target.ptx, body=body.format(target.max_static_shared + 1))


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.sweep(3)
def test_ptx_runs_where_ptxas_assembles_it(target):
    assert [gpu for gpu in TARGETS if target.runs_on(gpu)] == [gpu for gpu in TARGETS if accepted(target, "9.5", gpu)]


@pytest.mark.parametrize(
    ("sm", "name"), [(70, "None"), (75, "sm_75"), (101, "sm_110a"), (120, "sm_120a"), (122, "sm_121f"), (130, "sm_121")]
)
def test_a_gpu_gets_the_richest_target_that_it_runs(sm, name):
    assert str(target_for_gpu(sm)) == name


TYPED = {
    "sm_120a": "sm120a|SM_120A|12.0a|120a| sm-120a |compute_120a|rtx5090|NVIDIA GeForce RTX 5070 Ti Laptop GPU",
    "sm_120": "12.0|sm120",
    "sm_100f": "10.0f",
    "sm_90a": "h100|NVIDIA H100 80GB HBM3|H20|GH200 480GB",
    "sm_89": "8.9|89|L4|l40s|rtx4070tisuper|NVIDIA RTX 5000 Ada Generation",
    "sm_86": "a10|RTX A6000",
    "sm_80": "NVIDIA A100-SXM4-80GB|a100 40gb",
    "sm_75": "Tesla T4",
}


@pytest.mark.parametrize("name", TYPED)
def test_a_target_may_be_typed_as_people_do(name):
    assert {get_target(typed).name for typed in TYPED[name].split("|")} == {name}


@pytest.mark.parametrize("typed", ["", "12", "1.20", "sm_80a", "sm_70", "v100", "a1000", "rtx5000", "h100,a100", None])
def test_what_is_no_target_is_not_guessed_at(typed):
    with pytest.raises(InputError, match="Name a GPU"):
        get_target(typed)


@pytest.mark.parametrize(("typed", "guess"), [("sm_120aa", "sm_120a"), ("rxt5090", "rtx5090")])
def test_an_unknown_target_is_given_the_nearest(typed, guess):
    with pytest.raises(InputError, match=f"Did you mean '{guess}'"):
        get_target(typed)


def test_ptx_must_spell_its_target_as_ptxas_wants_it():
    with pytest.raises(InputError, match="Did you mean 'sm_80'"):
        _ = Program(".version 7.0\n.target SM80").target


@pytest.mark.parametrize(
    ("suffix", "version", "earlier"), [("", "8.6", "8.5"), ("a", "8.6", "8.5"), ("f", "8.8", "8.7")]
)
def test_sm_101_is_the_old_name_of_sm_110(suffix, version, earlier):
    thor = get_target(f"sm_110{suffix}")
    assert get_target(f"10.1{suffix}") is thor
    for tried in (version, earlier):
        program = Program(f".version {tried}\n.target sm_101{suffix}\n.address_size 64\n.entry k() {{ ret; }}")
        assert program.target is thor
        assert accepted(f"sm_101{suffix}", tried) == (not list(problems(program))) == (tried == version)
