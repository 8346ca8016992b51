"""What mypy makes of the builder, and that the generated files are current."""

import re
import subprocess
import sys

import generate
import pytest
from support.paths import ROOT

HEAD = """from typing import assert_type
from ptxgen import *
def body(k: Builder, p: Ptr[f32], x: Reg[f32], i: Reg[u32], w: Reg[b32], pair: Reg[e2m1x2], h: Reg[f16x2]) -> None:
"""
RIGHT = [
    "assert_type(x * x + 1.0, Reg[f32])",
    "assert_type(i < 4, Reg[pred])",
    "assert_type(k.fma(x, x, 1.0, rounding='rz', ftz=True), Reg[f32])",
    "assert_type(k.fma(h, h, h, relu=True), Reg[f16x2])",
    "assert_type(k.cvt(e4m3x2, x, x), Reg[e4m3x2])",
    "assert_type(k.cvt('f16x2', pair), Reg[f16x2])",
    "assert_type(k.cvt(s32, x), Reg[s32])",
    "assert_type(k.convert(bf16x2, pair), Reg[bf16x2])",
    "assert_type(k.ld(p, cache='cg'), Reg[f32])",
    "assert_type(k.ld(p, vec=2), tuple[Reg[f32], Reg[f32]])",
    "assert_type(k.atom('add', p, x, scope='gpu'), Reg[f32])",
    "assert_type(k.shfl('bfly', x, 1), Reg[f32])",
    "assert_type(k.mul_wide(i, i), Reg[u64])",
    "a0, a1, a2, a3 = k.ldmatrix(p, 4)",
    "d0, d1, d2, d3 = k.mma('m16n8k16', (w, w, w, w), (w, w), (x, x, x, x), types=('f16', 'f16'))",
    "k.mma('m16n8k16', k.ldmatrix(p, 4), k.ldmatrix(p, 2), k.vars(f32, 4, 0.0), types=('bf16', 'bf16'))",
    "d = k.vars(f32, 4, 0.0); d[0] += x; assert_type(d[0], Var[f32])",
    "k.st(p, (x, x, x, x), when=i < 4)",
    "k.cp_async(p, p, 8, cache='ca')",
]
WRONG = [
    "x + i",
    "k.fma(x, x, i)",
    "k.fma(x, x)",
    "k.fma(x, x, x, rounding='rx')",
    "k.fma(x, x, x, relu=True)",
    "k.cvt(f16x2, i)",
    "k.cvt('f33', x)",
    "k.convert(f32, i)",
    "k.ld(p, cache='gc')",
    "k.ld(p, vec=3)",
    "k.st(p, i)",
    "k.st(p, (x, x, x))",
    "k.st(p, x, when=i)",
    "k.lld(p)",
    "b0, b1 = k.ldmatrix(p, 4)",
    "k.mma('m16n8k16', (w, w), (w, w), (x, x, x, x), types=('f16', 'f16'))",
    "k.mma('m16n16k16', (w, w, w, w), (w, w), (x, x, x, x), types=('f16', 'f16'))",
    "k.cp_async(p, p, 8, cache='cg')",
]


@pytest.fixture(scope="module")
def refused(tmp_path_factory):
    path, lines = tmp_path_factory.mktemp("typing") / "sample.py", RIGHT + WRONG
    path.write_text(HEAD + "".join(f"    {line}\n" for line in lines))
    done = subprocess.run([sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True)
    errors = re.findall(r"sample\.py:(\d+): error: (.*)", done.stdout)
    return {lines[int(number) - HEAD.count("\n") - 1]: why for number, why in errors}


@pytest.mark.parametrize("line", RIGHT)
def test_mypy_takes_a_right_call(line, refused):
    assert refused.get(line) is None


@pytest.mark.parametrize("line", WRONG)
def test_mypy_rejects_a_wrong_type_qualifier_or_count(line, refused):
    assert line in refused


def test_the_stub_and_the_reference_are_current():
    files = generate.generated()
    assert [path.name for path, text in files.items() if path.read_text() != text] == [], "run `make generate`"
    assert set((ROOT / "isa").iterdir()) <= files.keys()
