"""What stands around a kernel's body: device functions, variables, launch bounds, `k.raw` and line info."""

import re

import numpy as np
import pytest
from support.running import apply

from ptxgen import Builder, Ptr, Reg, bf16, f16, f32, f64, func, kernel, s8, u8, u32, u64
from ptxgen.errors import BuildError, InputError, TargetError
from ptxgen.ir.check import problems
from ptxgen.ir.program import Program
from ptxgen.toolchain.ptxas import Rejected, assemble
from ptxgen.toolchain.tools import run_tool


def build(body, target="sm_90a", **options):
    @kernel(**options)
    def sample(k, p: Ptr[f32], i: Reg[u32]):
        body(k, p, i)

    return sample.build(target)


def passes(program):
    assert list(problems(program)) == []
    return assemble(program)


@func
def axpy(k: Builder, a: Reg[f32], x: Ptr[f32], *, twice: bool = False):
    value = k.fma(a, k.ld(x), a)
    return value + value if twice else value


@func
def mixed(k, flag, byte, halves, wide):
    return ~flag, byte, halves[1], wide + 1


def test_a_device_function_is_written_once_for_each_kind_of_call():
    def body(k, p, i):
        tile = k.shared(f32, 4)
        k.st(p, axpy(k, 2.0, p) + axpy(k, k.ld(p), p + i) + axpy(k, 1.0, p, twice=True) + axpy(k, 1.0, tile))
        flag, byte, half, wide = mixed(k, i < 2, k.ld(p.view(s8)), [k.mov(f16, 1), k.mov(bf16, 2)], k.mov(u64, 3))
        assert [x.type for x in (byte, half, wide)] == [s8, bf16, u64]
        k.st(p.view(s8), byte, when=flag)

    program = build(body)
    assert (program.ptx.count(".func"), program.ptx.count("call")) == (4, 5)
    passes(program)


def test_a_device_function_computes_what_its_body_does(device):
    @func
    def halves(k, x, flag, *, limit: int):
        steps = k.var(u8, 0)
        with k.if_(flag):
            steps.set(1)
        return k.min(x >> 1, limit), steps, ~flag

    def twice(k, x):
        first, steps, even = halves(k, x, x % 2 == 1, limit=20)
        return halves(k, first, even, limit=20)[0] + 100 * k.cvt(u32, steps)

    assert apply(device, twice, u32, (u32, [8, 13, 99])).tolist() == [2, 103, 110]


@func
def forever(k, x):
    return forever(k, x)


@func
def leaves_early(k, x):
    k.ret(when=x > 0)
    return x


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda k, p, i: forever(k, i), "calls itself"),
        (lambda k, p, i: leaves_early(k, i), "without its result"),
        (lambda k, p, i: axpy(k, i, p), "Expected f32, not u32"),
        (lambda k, p, i: axpy(k, 1.0, p.view(u8)), r"Expected a Ptr\[f32\]"),
        (lambda k, p, i: axpy(1.0, p), "takes the builder first"),
        (lambda k, p, i: func(lambda k, x: x + i)(k, i), "belongs to another kernel or function"),
        (lambda k, p, i: k.const(f32, [0.0] * 16385), "the limit is 65536"),
        (lambda k, p, i: k.const(u8, [256]), "does not fit u8"),
        (lambda k, p, i: k.const(f32, []), "size of 1 or more"),
        (lambda k, p, i: k.st(k.const(f32, [1]), 0.0), "not one to const memory"),
        (lambda k, p, i: k.ld(k.global_(f32, 4) - 1), "bytes -4 to -1"),
        (lambda k, p, i: k.local(f32, i), "constant size"),
        (lambda k, p, i: k.special("%clok"), "Did you mean '%clock'"),
        (lambda k, p, i: k.raw("add.u32 %0, %1, %2;", i, returns=u32), "it names %0, %1, %2"),
        (lambda k, p, i: k.raw("add.u32 %0"), "it names %0"),
        (lambda k, p, i: k.raw("ret"), "is not PTX"),
        (lambda k, p, i: k.raw("} .entry other { "), "is not PTX"),
    ],
)
def test_a_wrong_use_is_refused(body, message):
    with pytest.raises(BuildError, match=message) as caught:
        build(body)
    assert caught.value.where.startswith(__file__)


def test_variables_of_every_space_assemble_with_their_contents():
    def body(k, p, i):
        table, counter, stack = k.const(f32, [1.5, -2.0]), k.global_(u32, 1), k.local(f32, 8)
        k.st(stack + i, k.ld(table + k.atom("add", counter, 1)))
        anywhere = k.selp(k.cvta(stack), k.cvta(k.global_(f64, [0.25]).view(f32)), i > 2)
        k.st(p, k.ld(anywhere), when=k.isspacep("local", anywhere))
        k.st(k.mapa(k.shared(u32, 1), k.special("%cluster_ctarank") ^ 1), k.clusterid.x)

    cubin = passes(build(body)).cubin
    assert np.array([1.5, -2.0], "f4").tobytes() in cubin
    assert np.array([0.25], "f8").tobytes() in cubin


def crowded(k, p, i):
    values = [k.ld(p + n, sem="volatile") for n in range(100)]
    for n, value in enumerate(reversed(values)):
        k.st(p + n, value, sem="volatile")


def test_launch_bounds_reach_ptxas():
    def registers(**bounds):
        return passes(build(crowded, **bounds)).usage["sample"].registers

    assert registers() > 100
    assert registers(max_registers=40) <= 40
    assert registers(max_threads=1024) <= 64
    assert registers(block=256, min_blocks=8) <= 32
    program = build(crowded, block=32, cluster=(2, 2))
    assert (program.manifest.cluster, bool(passes(program).cubin)) == ((2, 2, 1), True)


@pytest.mark.parametrize(
    ("target", "bounds", "error", "message"),
    [
        ("sm_80", {"cluster": 2}, TargetError, "sm_90 or later"),
        ("sm_90", {"cluster": (4, 4)}, BuildError, "the limit is 8"),
        ("sm_90", {"block": 32, "max_threads": 64}, BuildError, "either block"),
        ("sm_90", {"min_blocks": 2}, BuildError, "give block or max_threads"),
        ("sm_90", {"max_registers": 300}, BuildError, "from 24 to 255"),
        ("sm_90", {"max_regs": 30}, InputError, "Did you mean 'max_registers'"),
        ("sm_90", {"ptx": "8"}, InputError, "Unknown PTX version"),
    ],
)
def test_bad_bounds_are_refused(target, bounds, error, message):
    with pytest.raises(error, match=message):
        build(crowded, target, **bounds)


def test_raw_text_runs_in_a_scope_of_its_own(device):
    def twice(k, x):
        for _ in range(2):
            x, odd = k.raw(
                ".reg .u32 t; bra over; over: mul.lo.u32 t, %2, %3; mov.u32 %0, t; and.b32 %1, t, 1;",
                x,
                3,
                returns=[u32, u32],
            )
        return x + odd

    assert apply(device, twice, u32, (u32, [1, 2])).tolist() == [10, 18]


def test_raw_text_raises_the_version():
    assert build(lambda k, p, i: k.raw("fence.proxy.async;"), "sm_90").manifest.ptx_version == "8.0"
    assert build(lambda k, p, i: k.raw("ret;", ptx="9.0")).manifest.ptx_version == "9.0"


def test_what_ptxas_refuses_is_traced_to_the_python_line():
    def body(k, p, i):
        k.raw("vadd.u32.u32.u33 %0, %1, %1;", i, returns=u32)

    line = body.__code__.co_firstlineno + 1
    for program in (build(body), build(body).with_line_info()):
        quoted = (
            rf"{re.escape(__file__)}:{line}: in kernel 'sample'\n    k\.raw.*\nsample\.ptx:\d+: vadd.*\nptxas error: "
        )
        with pytest.raises(Rejected, match=quoted):
            assemble(program)


@pytest.mark.parametrize(("name", "spelled"), [("a b.py", b"a b.py"), ('x\\é"; .entry.py', b"%C3%A9%22; .entry.py")])
def test_line_info_reaches_the_cubin(name, spelled, tmp_path):
    scope = {}
    exec(compile("def body(k, p, i):\n\n    k.st(p + i, 1.0)\n", str(tmp_path / name), "exec"), scope)
    bare = build(scope["body"])
    program = bare.with_line_info()
    assert ".loc" not in bare.ptx
    assert program.with_line_info() is program
    assert Program(program.ptx).module.entries.keys() == {"sample"}
    (tmp_path / "k.cubin").write_bytes(cubin := passes(program).cubin)
    assert spelled in cubin
    listing = run_tool("nvdisasm", "--print-line-info", "k.cubin", folder=tmp_path).stdout
    assert re.search(r'\.py", line 3\n(.*/\*.*\n)*.*STG', listing)
