"""A mistake is refused at the author's line, with what would work."""

import traceback

import pytest

from ptxgen import Ptr, Reg, f32, kernel, s32, u8, u32, u64
from ptxgen.errors import BuildError, TargetError


def build(body, target="sm_120a"):
    @kernel
    def faulty(k, p: Ptr[f32], x: Reg[f32], i: Reg[u32]):
        body(k, p, x, i)

    return faulty.build(target)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda k, p, x, i: x + i, r"Expected f32, not u32. Convert it with k.cvt\(f32, x\)"),
        (lambda k, p, x, i: i + k.mov(u64, 1), "Expected u32, not u64"),
        (lambda k, p, x, i: i < k.mov(s32, 1), r"x.view\(u32\)"),
        (lambda k, p, x, i: i + (2**32 + 5), "does not fit u32"),
        (lambda k, p, x, i: i > -1, "does not fit u32"),
        (lambda k, p, x, i: i * 0.5, "not a whole number"),
        (lambda k, p, x, i: i / 2, "use //"),
        (lambda k, p, x, i: i % 0, "divides by the constant 0"),
        (lambda k, p, x, i: x * 1e39, "too large for f32"),
        (lambda k, p, x, i: x & 1, r"x.view\(b32\)"),
        (lambda k, p, x, i: k.ld(p.view(u8)) + 1, "no arithmetic on u8"),
        (lambda k, p, x, i: k.mov("f32", 1.0), "Expected a PTX type"),
        (lambda k, p, x, i: 1 if i < 4 else 2, "with k.if_"),
        (lambda k, p, x, i: range(i), "with k.for_"),
        (lambda k, p, x, i: k.var(f32), "needs a type and a first value"),
        (lambda k, p, x, i: k.var(x, name="a; ret"), "cannot name a variable"),
        (lambda k, p, x, i: k.if_(True).__enter__(), "takes a comparison"),
        (lambda k, p, x, i: k.else_().__enter__(), "directly after"),
        (lambda k, p, x, i: k.for_(0, 4, 0).__enter__(), "cannot be 0"),
        (lambda k, p, x, i: k.break_(), "must be inside"),
        (lambda k, p, x, i: k.ret(when=i), "guard of ret must be pred, not u32"),
        (lambda k, p, x, i: p[i], r"k.ld\(ptr \+ i\)"),
        (lambda k, p, x, i: p + x, "integer register"),
        (lambda k, p, x, i: k.st(p, i), "Expected f32, not u32"),
        (lambda k, p, x, i: k.st(i, x), "Expected a pointer"),
        (lambda k, p, x, i: k.ld(p, vec=3), "vec must be 1, 2 or 4"),
        (lambda k, p, x, i: k.ld(p, vec=1, out=[x]), "made with k.var"),
        (lambda k, p, x, i: k.ldmatrix(p, 4), "pointer to shared memory, not to global"),
        (lambda k, p, x, i: k.cvt("e2m1x2", x), "must be f16x2 or bf16x2, not f32"),
        (lambda k, p, x, i: k.cvt("f33", x), "f32 converts to .*f16"),
    ],
)
def test_a_mistake_is_refused_in_the_authors_file(body, message):
    with pytest.raises(BuildError, match=message) as caught:
        build(body)
    assert caught.value.where.startswith(f"{__file__}:")
    assert " in kernel 'faulty'\n" in caught.value.where


def test_an_error_quotes_the_line_and_shows_none_of_our_frames_below_it():
    def body(k, p, x, i):
        k.cvt("e2m1x2", x, x)

    with pytest.raises(TargetError) as caught:
        build(body, "sm_120")
    assert caught.value.render() == (
        f"{__file__}:{body.__code__.co_firstlineno + 1}: in kernel 'faulty'\n"
        '    k.cvt("e2m1x2", x, x)\n'
        "TargetError: cvt.rn.satfinite.e2m1x2.f32 does not exist on sm_120.\n"
        'It needs an "a" or "f" target of the sm_100, sm_110 or sm_120 family; for this GPU use target="sm_120a".\n'
        "k.convert takes floats from one format to another on every target."
    )
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][-3:] == ["build", "faulty", "body"]


def test_a_rebound_name_cannot_leave_its_block():
    def body(k, p, x, i):
        with k.if_(i < 2):
            x = x + 1
        k.st(p, x)

    with pytest.raises(BuildError, match=r"(?s)k.st\(p, x\).*which has ended.*k.var"):
        build(body)


def test_a_value_cannot_leave_its_kernel():
    kept = []
    build(lambda k, p, x, i: kept.append(x))
    with pytest.raises(BuildError, match="another kernel"):
        build(lambda k, p, x, i: k.st(p, kept[0]))
    with pytest.raises(BuildError, match="another kernel"):
        build(lambda k, p, x, i: kept[0] + 1)


def test_static_shared_memory_past_48_kib_is_told_to_be_dynamic():
    with pytest.raises(TargetError, match="pass dynamic=True"):
        build(lambda k, p, x, i: k.shared(u8, 49153), "sm_80")
    assert build(lambda k, p, x, i: k.shared(u8, 49153, dynamic=True), "sm_80").manifest.dynamic_shared == 49153
