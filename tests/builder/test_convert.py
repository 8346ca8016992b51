"""`k.convert`, native and in software, against NVIDIA's host implementation."""

import bench_convert
import numpy as np
import pytest
from nvidia_conversions import BITS
from support.conversions import CONVERSIONS, inputs, nvidia, pack

import ptxgen
from ptxgen import TARGETS, Ptr, bf16x2, e2m1, e2m1x2, e2m1x8, e4m3, e4m3x2, e4m3x4, f16x2, f32, kernel
from ptxgen.builder.convert.bits import vector, word_of
from ptxgen.errors import BuildError, NoGpuError
from ptxgen.isa.targets import get_target
from ptxgen.isa.types import TYPES
from ptxgen.toolchain.ptxas import assemble

DISTINCT = ["sm_75", "sm_80", "sm_89", "sm_120a"]
"""Between them, they take every path."""


def check(device, target, source, to, rounding, count, lanes=None, *, also_assemble=False):
    """Each thread converts `count` elements, from and to registers of at most `lanes`."""
    narrow, wide = (vector(TYPES[n], min(lanes or count, word_of(TYPES[n]).lanes)) for n in (source, to))

    @kernel(block=128)
    def convert(k, out: Ptr, x: Ptr):
        thread = k.ctaid.x * 128 + k.tid.x
        x = x.view(narrow) + thread * (count // narrow.lanes)
        out = out.view(wide) + thread * (count // wide.lanes)
        values = [k.ld(x + i) for i in range(count // narrow.lanes)]
        for i, result in enumerate(k.convert(wide, values, rounding=rounding)):
            k.st(out + i, result)

    codes = inputs(source, to)
    codes = codes[: len(codes) // (128 * count) * 128 * count]
    expected = pack(nvidia(source, to, rounding, codes), min(BITS[to], wide.bits) if wide.lanes > 1 else wide.bits)
    x, out = device.array(pack(codes, narrow.bits // narrow.lanes)), device.empty(len(expected), expected.dtype)
    program = convert.build(target)
    if also_assemble:
        assemble(program)
    device.load(program).launch(out, x, grid=len(codes) // count // 128)
    np.testing.assert_array_equal(out.numpy(), expected, f"{count} elements of {source} to {to} on {target}")


@pytest.mark.parametrize("target", DISTINCT)
@pytest.mark.parametrize(("source", "to", "rounding"), CONVERSIONS)
@pytest.mark.sweep(4)
def test_a_conversion_equals_nvidias_singly_in_pairs_and_in_words(source, to, rounding, target):
    for count in (1, 2, 8):
        check(ptxgen.Simulator(target), target, source, to, rounding, count)


@pytest.mark.full
@pytest.mark.parametrize("target", [*DISTINCT, "sm_90a", "sm_100f", "sm_120"])
@pytest.mark.parametrize(("source", "to", "rounding"), CONVERSIONS)
def test_every_grouping_assembles_and_equals_nvidias(source, to, rounding, target):
    for count, lanes in [(1, 1), (2, 2), (3, 1), (4, 4), (6, 2), (8, 1), (8, 8)]:
        check(ptxgen.Simulator(target), target, source, to, rounding, count, lanes, also_assemble=True)


def test_on_a_gpu_each_path_equals_nvidias():
    try:
        gpu = ptxgen.get_device("cuda")
    except NoGpuError:
        pytest.skip("there is no GPU")
    for target in {gpu.target, *(t for t in map(get_target, DISTINCT) if t.runs_on(gpu.target))}:
        for conversion in CONVERSIONS:
            for count in (1, 2, 8):
                check(gpu, target, *conversion, count)


@pytest.mark.parametrize(
    ("target", "counts"),
    [
        ("sm_80", (8,)),
        *(pytest.param(t, (1, 2, 8), marks=pytest.mark.full) for t in ("sm_75", "sm_80", "sm_89", "sm_90", "sm_120")),
    ],
)
def test_each_fallback_takes_fewer_instructions_than_nvccs(target, counts):
    rows = list(bench_convert.measure(target, counts))
    assert len(rows) >= 24
    assert [(case, ours, theirs) for case, ours, theirs in rows if not 0 < ours < theirs] == []


def build(body, target="sm_80", **options):
    @kernel(**options)
    def sample(k, x: Ptr):
        body(k, x)

    return sample.build(target)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_manifest_names_the_fallbacks_and_they_have_no_branch(target):
    def body(k, x):
        (word,) = k.convert(e2m1x8, [k.ld(x.view(f32) + i) for i in range(8)])
        k.st(x.view(e4m3x4), k.convert(e4m3x4, word))

    program = build(body, target)
    has_fp4 = target.sm >= 100 and target.suffix != ""
    assert program.manifest.fallbacks == (() if has_fp4 else ("f32 to e2m1", "e2m1 to e4m3"))
    assert ("cvt.rn.satfinite.e2m1x2.f32" in program.ptx) == has_fp4
    assert "bra" not in program.ptx
    assemble(program)


def test_a_fixed_version_keeps_newer_instructions_out():
    def body(k, x):
        k.st(x.view(bf16x2), k.convert(bf16x2, k.ld(x.view(e2m1x2))))

    assert "cvt.rn.bf16x2.e2m1x2" in build(body, "sm_120a").ptx
    older = build(body, "sm_120a", ptx="8.7")
    assert (older.manifest.ptx_version, older.manifest.fallbacks) == ("8.7", ())
    assemble(older)


def test_a_register_gives_a_register_or_a_tuple_and_a_list_a_list():
    def body(k, x):
        assert k.convert(f16x2, k.ld(x.view(e4m3x2))).type is f16x2
        assert [half.type for half in k.convert(f16x2, k.ld(x.view(e2m1x8)))] == [f16x2] * 4
        assert isinstance(k.convert(e4m3, [k.mov(f32, 1.0)]), list)

    build(body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda k, x: k.convert(e4m3x4, [k.mov(f32, 0)] * 3), "holds 4 elements, which 3 do not fill"),
        (lambda k, x: k.convert(f32, k.ld(x)), "not b8; say what its bits are"),
        (lambda k, x: k.convert(e2m1, k.mov(f32, 0), rounding="rz"), "with rn, not 'rz'"),
        (lambda k, x: k.convert(e4m3x2, [k.mov(f32, 0), k.ld(x.view(e4m3))]), "Expected f32, not e4m3"),
        (lambda k, x: k.convert(e4m3x2, []), "Expected a register"),
    ],
)
def test_a_wrong_call_is_refused(body, message):
    with pytest.raises(BuildError, match=message):
        build(body)
