"""`printf` and traces."""

import ctypes

import numpy as np
import pytest

from ptxgen import Ptr, Simulator, Trace, b16, bf16, e4m3, f16x2, f32, f64, func, kernel, s8, s64, u32
from ptxgen.errors import BuildError, InputError, KernelFault
from ptxgen.toolchain.ptxas import assemble


def build(body, target, block=2):
    @kernel(block=block)
    def sample(k, x: Ptr[f32]):
        body(k, x)

    return sample.build(target)


@pytest.fixture
def printed(device, capfd):
    def printed(body):
        assemble(program := build(body, device.target))
        device.load(program).launch(device.array(np.array([1.5, -2], "f4")), grid=1)
        device.synchronize()
        ctypes.CDLL(None).fflush(None)
        return capfd.readouterr().out

    return printed


def test_each_thread_prints_its_own_values(printed):
    text = printed(lambda k, x: k.printf("%u: %5.2f %d\n", k.tid.x, k.ld(x + k.tid.x), k.tid.x == 1))
    assert text == "0:  1.50 0\n1: -2.00 1\n"


def test_any_width_is_printed_whole(printed):
    @func
    def show(k, x):
        narrow = k.convert(e4m3, k.ld(x))
        values = k.mov(s8, -3), k.mov(s64, -(2**40)), k.mov(b16, 0xBEEF), k.mov(bf16, 0.5), narrow, k.mov(f64, 1e100), 7
        k.printf("%d %d %#x %g %g %e %ld\n", *values, when=k.tid.x == 1)

    assert printed(show) == "-3 -1099511627776 0xbeef 0.5 1.5 1.000000e+100 7\n"


def test_a_format_stays_text(printed):
    text = '"}; trap; /* é \\ 100%%\n'
    assert printed(lambda k, x: k.printf(text, when=k.tid.x == 0)) == text.replace("%%", "%")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda k, x: k.printf("%d %d", 1), "takes 2 values, and was given 1"),
        (lambda k, x: k.printf("%d" * 33, *range(33)), "the limit is 32"),
        (lambda k, x: k.printf("%d", k.ld(x)), "%d cannot print a f32; use %f"),
        (lambda k, x: k.printf("%f", k.tid.x), "use %d"),
        (lambda k, x: k.printf("%f", k.mov(f16x2, 1)), "unpack it"),
        (lambda k, x: k.printf("%s", x), "no %s"),
        (lambda k, x: k.printf("5%"), "write %%"),
        (lambda k, x: k.printf("%n", x), "write %%"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(body, message):
    with pytest.raises(BuildError, match=message):
        build(body, "sm_80")


def count(k, x):
    total = k.var(f32, 0.5, name="total")
    with k.for_(k.tid.y + 10 * k.ctaid.x):
        total += k.ld(x)
    k.ld(x + k.cvt(u32, total))


def test_a_trace_follows_one_thread_up_to_a_fault():
    sim = Simulator(trace=Trace("total", thread=(1, 2), block=1))
    with pytest.raises(KernelFault):
        sim.load(build(count, "sm_80", (2, 3))).launch(sim.array(np.ones(4, "f4")), grid=2)
    assert [entry.value for entry in sim.last_trace] == [0.5 + n for n in range(13)]
    first, second, *_ = sim.last_trace
    assert (first.register, first.bits) == ("%total_0", 0x3F000000)
    assert "total += k.ld(x)" in second.origin.quote()


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        (Trace(["%totl_0"]), "Did you mean '%total_0'"),
        (Trace("total", thread=2), r"traced thread of \(2, 0, 0\) is out of range"),
        (Trace("total", block=(0, 1)), "traced block"),
        (Trace(""), "Name a register"),
    ],
)
def test_a_trace_of_nothing_is_refused(trace, message):
    sim = Simulator(trace=trace)
    with pytest.raises(InputError, match=message):
        sim.load(build(count, "sm_80")).launch(sim.zeros(4, "f32"), grid=1)
