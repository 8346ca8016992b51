import os
import subprocess
import sys
from typing import Literal

import pytest

from ptxgen import Ptr, Reg, bf16, f16, f32, kernel, u32
from ptxgen.errors import BuildError, InputError, KernelFault
from ptxgen.toolchain.ptxas import assemble


@kernel(block=lambda width, **_: (width, 2))
def add(k, out: Ptr[f32], *, width: Literal[32, 64] = 32, value: float, note: str = "", pair: bool = False):
    """Store a value."""
    k.comment(note)
    k.st(out + k.tid.x, value)
    if pair:
        k.cvt("e4m3x2", value, value)


def test_the_version_is_the_lowest_that_works():
    assert ".version 7.8\n" in add.build("sm_89", value=1).ptx
    assert ".version 8.1\n" in add.build("sm_89", value=1, pair=True).ptx


def test_the_manifest_says_how_to_launch():
    manifest = add.build("sm_80", width=64, value=2).manifest
    assert (manifest.entry, manifest.target, manifest.block) == ("add", "sm_80", (64, 2, 1))
    assert manifest.params == {"width": 64, "value": 2.0, "note": "", "pair": False}


@pytest.mark.parametrize("text", ["a\ntrap;", "a\rtrap;", "a\u2028trap;", "*/ trap; /*", "\\", "é\0\x1b\t😀"])
def test_text_stays_inside_its_comment(text):
    program = add.build("sm_80", value=1, note=text)
    assert program.module == add.build("sm_80", value=1).module
    assert assemble(program).cubin == assemble(add.build("sm_80", value=1, note="x")).cubin


def test_output_does_not_depend_on_the_hash_seed_or_the_folder(tmp_path):
    def generate(seed, folder):
        command = [sys.executable, "-m", "ptxgen", "gen", "gemm_nvfp4", "--target", "sm_120a"]
        return subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed}, cwd=folder)

    assert generate("1", tmp_path) == generate("2", ".")


def test_a_fault_in_the_simulator_names_the_python_line(sim):
    with pytest.raises(
        KernelFault, match=r"in kernel 'add'\n    k.st\(out \+ k.tid.x, value\)\nadd.ptx:\d+: st.global"
    ):
        sim.load(add.build("sm_80", value=1)).launch(sim.empty(31, "f32"), grid=1)


@pytest.mark.parametrize("half", [f16, bf16], ids=str)
def test_a_half_precision_argument_arrives(device, half):
    @kernel(block=1)
    def widen(k, out: Ptr[f32], x: Reg[half]):
        k.st(out, k.cvt(f32, x))

    out = device.empty((), "f32")
    for value in (1.5, 2):
        device.load(widen.build(device.target)).launch(out, value, grid=1)
        assert out.numpy() == value


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "no default for value"),
        ({"value": 1, "widht": 32}, "Did you mean 'width'"),
        ({"value": 1, "width": 48}, "Choose from: 32, 64"),
        ({"value": "1"}, "value must be a number"),
        ({"value": 1, "pair": 1}, "pair must be true or false"),
    ],
)
def test_a_bad_parameter_is_refused(params, message):
    with pytest.raises(InputError, match=message):
        add.build("sm_80", **params)


def unannotated(k, x): ...
def no_builder(*, n: int = 1): ...
def größe(k): ...
def returns(k, x: Reg[u32]):
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unannotated, "Annotate the argument x"),
        (no_builder, "must take the builder first"),
        (größe, "cannot name a kernel"),
        (returns, "store it with k.st"),
    ],
)
def test_a_bad_signature_is_refused_at_its_definition(function, message):
    with pytest.raises(BuildError, match=message) as caught:
        kernel(function).build("sm_80")
    assert caught.value.where.startswith(f"{__file__}:{function.__code__.co_firstlineno}:")
