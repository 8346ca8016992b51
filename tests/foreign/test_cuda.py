"""`kernels.cu`, compiled by nvcc, against NumPy."""

import math
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.launching import Empty, launch
from support.native import nvcc

from ptxgen import Program, Simulator
from ptxgen.errors import KernelFault
from ptxgen.ir.check import problems
from ptxgen.ir.printer import print_module

SOURCE = Path(__file__).with_name("kernels.cu")


@cache
def compiled(target, *options):
    return nvcc(SOURCE, f"-arch={target}", *options)


@pytest.fixture
def run(each_device):
    def run(name, *arguments, grid=1, block=64, options=(), **shape):
        function = each_device.load(compiled(each_device.target, *options), name)
        return launch(each_device, function, *arguments, grid=grid, block=block, **shape)

    return run


def integers(rng, *shape, top=1000, dtype=np.int32):
    return rng.integers(-top, top, shape).astype(dtype)


def zeros(count, dtype=np.int32):
    return np.zeros(count, dtype)


@pytest.mark.sweep(4)
def test_the_ptx_round_trips_and_passes_the_table(each_device):
    program = compiled(each_device.target)
    assert Program(print_module(program.module)[0]).module == program.module
    assert list(problems(program)) == []


def test_tree_sum(run, rng):
    x = integers(rng, 1000)
    assert run("tree_sum", zeros(1), x, 1000, grid=8, block=128, shared=512) == x.sum()


def test_digit_sums(run, rng):
    x = integers(rng, 3, 128, top=2**31 - 1) >> np.arange(128, dtype=np.int32) % 31
    expected = [sum(int(digit) for v in row for digit in np.base_repr(abs(v), 7)) for row in x]
    assert run("digit_sums", Empty(3, "s32"), x, grid=3, block=128).tolist() == expected


def test_last_block_sum(run, rng):
    x = integers(rng, 1100, 32)
    assert run("last_block_sum", Empty(1, "s32"), Empty(1100, "s32"), x, grid=1100, block=32) == x.sum()


def test_tile_max(run, rng):
    x = rng.normal(size=(16, 8)).astype("f4")
    assert_array_equal(run("tile_max", Empty(16, "f32"), x, grid=2), x.max(axis=1))


def test_cas_max(run, rng):
    x = rng.normal(size=(64, 3)).astype("f4")
    assert_array_equal(run("cas_max", np.full(3, -9, "f4"), x, grid=3), x.max(axis=0))


def test_locked_sum(run, rng):
    x = integers(rng, 192)
    assert run("locked_sum", zeros(1), zeros(1), x, grid=3) == x[::8].sum()


def test_cub_scan(run, rng):
    x = integers(rng, 2, 192)
    assert_array_equal(run("cub_scan", Empty(x.shape, "s32"), x, grid=2, block=96), x.cumsum(axis=1))


def test_chained_scan(run, rng):
    x = integers(rng, 20 * 32)
    assert_array_equal(run("chained_scan", Empty(640, "s32"), zeros(20), x, grid=20, block=32), x[::-1].cumsum()[::-1])


def test_compact(run, rng):
    x = integers(rng, 128)
    assert sorted(run("compact", Empty(np.sum(x > 0), "s32"), zeros(1), x, grid=2)) == sorted(x[x > 0])


def test_bitonic_sort(run, rng):
    x = rng.normal(size=(2, 128)).astype("f4")
    assert_array_equal(run("bitonic_sort", x, grid=2, block=128), np.sort(x))


def test_radix_sort(run, rng):
    x = integers(rng, 2, 192, top=2**31)
    assert_array_equal(run("radix_sort", x, grid=2), np.sort(x))


def test_insertion_sort(run, rng):
    x = integers(rng, 40, 13, dtype=np.int16)
    assert_array_equal(run("insertion_sort", x, 13, block=40), np.sort(x))


def test_histogram(run, rng):
    x = rng.geometric(0.2, 3000).astype(np.uint8)
    assert_array_equal(run("histogram", zeros(256, "u8"), x, 3000, grid=3), np.bincount(x, minlength=256))


def test_match_histogram(run, rng):
    x = rng.integers(0, 20, (4, 32), np.int32)
    warps = np.bincount(np.concatenate([np.unique(warp) for warp in x]))
    assert_array_equal(run("match_histogram", zeros((20, 2), "f2"), x, grid=2).T, [np.bincount(x.ravel()), warps])


def test_votes(run, rng):
    x = np.stack([integers(rng, 64) + 2000, np.arange(1, 129, 2, dtype=np.int32)])
    out, odd = run("votes", Empty((2, 64, 4), "s32"), x, grid=2), x & 1
    assert out[:, 0, :2].tolist() == [[odd[0].sum(), 0], [64, 3]]
    assert_array_equal(out[:, ::32, 2].ravel(), np.packbits(odd, bitorder="little").view(np.int32))
    assert_array_equal(out[..., 3], np.where(odd, x, -x)[:, np.arange(64) ^ 1] + odd)


def test_softmax(run, rng):
    x = rng.normal(0, 20, (5, 77)).astype("f4")
    weights = np.exp(x.astype("f8") - x.max(axis=1, keepdims=True))
    out = run("softmax", Empty(x.shape, "f32"), x, 77, grid=5, block=32)
    assert_allclose(out, weights / weights.sum(axis=1, keepdims=True), rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize(("name", "dtype"), [("float_math", np.float32), ("double_math", np.float64)])
@pytest.mark.sweep(3)
def test_the_maths_library(run, rng, name, dtype):
    x = (rng.normal(size=64) * 10.0 ** rng.integers(-3, 12, 64)).astype(dtype).astype("f8")
    columns = [np.sin(x), np.tan(x), np.log1p(abs(x)), list(map(math.erf, x)), abs(x) ** float(dtype(0.3))]
    columns += [np.arctan2(x, 2), np.cbrt(x), np.fmod(x, 3), np.tanh(x), np.rint(x)]
    assert_allclose(run(name, Empty((64, 10), dtype), x.astype(dtype)).T, columns, rtol=5 * np.finfo(dtype).eps)


def test_divide(run, rng):
    def toward_zero(x, y):
        return (x - np.fmod(x, y)) // y

    a, b = (integers(rng, 64, top=2**63 - 1, dtype=np.int64) >> rng.integers(0, 60, 64) | 1 for _ in range(2))
    columns = [toward_zero(a, b), np.fmod(a, b), (a.view("u8") // 1000003).view("i8"), toward_zero(a, -37)]
    columns += [toward_zero(a.astype("i4"), b.astype("i2")), a.astype("u4") % b.astype("u1")]
    assert_array_equal(run("divide", Empty((64, 6), "s64"), a, b).T, columns)


def test_wide_product(run, rng):
    a, m = rng.integers(1, 2**64, (2, 32), np.uint64)
    expected = [[(x * x + y) >> 64, x * x % y] for x, y in zip(a.tolist(), m.tolist(), strict=True)]
    assert run("wide_product", Empty((32, 2), "u64"), a, m, block=32).tolist() == expected


def test_byte_tricks(run, rng):
    a, b = rng.integers(0, 2**32, (2, 64), np.uint32)
    x, y = (v.view("u1").reshape(-1, 4).astype(int) for v in (a, b))
    columns = [
        [int(f"{v:032b}"[::-1], 2) for v in a],
        (b.astype("u8") << 32 | a) << (b & 31) >> 32,
        np.hstack([x, y])[:, [4, 3, 1, 6]] @ 256 ** np.arange(4),
        (x * y).sum(axis=1) + 5,
        np.minimum(x + y, 255) @ 256 ** np.arange(4),
        np.maximum(a.view("i2"), b.view("i2")).view("u4"),
        np.maximum(a, b) - np.minimum(a, b) + 1,
        (a & 0xFFFFFF) * (b & 0xFFFFFF),
    ]
    assert_array_equal(run("byte_tricks", Empty((64, 8), "u32"), a, b).T, columns)


def test_half_axpy(run, rng):
    x, y = rng.normal(size=(64, 2)).astype("f2"), rng.normal(size=(64, 2)).astype(ml_dtypes.bfloat16)
    fused = (x.astype("f8") * x[:, ::-1] + (y * y).astype("f4").astype("f2")).astype("f2")
    assert_array_equal(run("half_axpy", Empty((64, 2), "f16"), x, y), np.maximum(fused, abs(x)))


def test_recursion(run):
    assert run("recursion", Empty(40, "s32"), block=40).tolist() == [
        math.comb(t % 5 + t // 8, t % 5) for t in range(40)
    ]


def test_structures(run):
    def expected(t):
        weight, steps = 0.5, [1, 2, 3, 4, 5]
        for i in (t, t + 4):
            steps[i % 5] += 7
            weight *= steps[(i + 1) % 5]
        return weight + steps[t % 5]

    start = np.array((7, 0.5, [1, 2, 3, 4, 5]), np.dtype([("tag", "i1"), ("weight", "f8"), ("steps", "5i2")], True))
    assert run("structures", Empty(10, "f64"), start.tobytes(), block=10).tolist() == list(map(expected, range(10)))


def test_indirect_calls(run):
    t = np.arange(64)
    assert_array_equal(run("indirect_calls", Empty(64, "s32")), np.where(t % 2, t * t, 3 * t) * np.where(t & 2, 2, -1))


def test_interpreter(run, rng):
    def expected(v, code):
        for i, op in enumerate(code[: [*code, 7].index(7)]):
            v = [v + 3, v * 5, v ^ v >> 2, -v, int(v / 3), int(math.fmod(v, 11)), abs(v), v, v - i, v | 8, v][op]
        return v

    code = rng.integers(0, 11, (64, 9), np.uint8)
    assert run("interpreter", Empty(64, "s32"), code, 9).tolist() == list(map(expected, range(64), code.tolist()))


def test_spaces(run, rng):
    x, t, taps = integers(rng, 64, dtype="f4"), np.arange(64), np.array([[1, 2, 1], [-1, 0.5, 0]])
    expected = np.choose(t % 4, [x, 2 * x[::-1] + 100, x + 1001 + t // 4 % 2, taps[t // 4 % 2, t % 3]]) + 20
    assert_array_equal(run("spaces", Empty(64, "f32"), x), expected)


def test_transpose_in_three_dimensions(run, rng):
    x = rng.normal(size=(2, 16, 24)).astype("f4")
    out = run("transpose", Empty((2, 24, 16), "f32"), x, grid=(3, 2), block=(8, 8, 2))
    assert_array_equal(out, x[::-1].swapaxes(1, 2))


def test_early_return(run, rng):
    x = integers(rng, 45)
    assert_array_equal(run("early_return", Empty(45, "s32"), x, 45, block=128), x[::-1])


@pytest.mark.parametrize(("name", "width"), [("named_barriers", 32), ("pipeline", 64), ("barrier_copy", 64)])
def test_staging_through_shared_memory(run, rng, name, width):
    x = integers(rng, 5, width)
    assert_array_equal(run(name, Empty(width, "s32"), x, 5), x.sum(axis=0)[::-1])


def test_cluster_rotate(each_device, run, rng):
    if each_device.target.sm < 90:
        pytest.skip("clusters need sm_90")
    x = integers(rng, 2, 2, 3, 2, 32)  # Cluster and block along y, then along x.
    ranked = x.transpose(0, 2, 1, 3, 4).reshape(2, 3, 4, 32)
    expected = np.roll(ranked, -1, axis=2) + np.array([128, 0, 0, 0])[:, None]
    out = run("cluster_rotate", Empty(x.shape, "s32"), x, grid=(6, 4), block=32)
    assert_array_equal(out.transpose(0, 2, 1, 3, 4).reshape(ranked.shape), expected)


@pytest.mark.parametrize(
    ("name", "inputs", "sums", "m", "n"),
    [
        ("f16", "f2", "f2", 32, 8),
        ("bf16", ml_dtypes.bfloat16, "f4", 16, 16),
        ("tf32", "f4", "f4", 16, 16),
        ("s8", "i1", "i4", 8, 32),
        ("f64", "f8", "f8", 8, 8),
    ],
)
def test_wmma(run, rng, name, inputs, sums, m, n):
    a, b, c = integers(rng, m, 32, top=4), integers(rng, 32, 32, top=4), integers(rng, n, m, top=9)
    out = run(f"wmma_{name}", c.astype(sums), a.astype(inputs), b.astype(inputs), block=32)
    assert_array_equal(out, -(c + (a @ b[:, :n]).T))


def test_malloc_printf_and_assert(capsys):
    sim = Simulator("sm_80", sanitize=True)
    heap = sim.load(compiled(sim.target), "heap")
    assert launch(sim, heap, Empty(6, "s32"), 6, grid=1, block=6).tolist() == [0, 0, 1, 1, 4, 4]
    assert capsys.readouterr().out == "even   0|0.25  |10000000000|a%\nodd  -1|1.25  |10000000000|b%\n"
    with pytest.raises(KernelFault, match=r"Thread \(5, 0, 0\) .* fails the assertion `T < limit` at .*kernels\.cu:"):
        launch(sim, heap, Empty(6, "s32"), 5, grid=1, block=6)


@pytest.mark.parametrize("options", ["-G", "-lineinfo -use_fast_math"])
@pytest.mark.sweep(2)
def test_debug_builds_run_too(options, rng):
    program, sim = compiled("sm_90", *options.split()), Simulator("sm_90", sanitize=True)
    assert ".loc" in program.ptx
    assert Program(print_module(program.module)[0]).module == program.module
    x = integers(rng, 192)
    assert_array_equal(launch(sim, sim.load(program, "radix_sort"), x, grid=1, block=64), np.sort(x))
    assert launch(sim, sim.load(program, "indirect_calls"), Empty(4, "s32"), grid=1, block=4).tolist() == [
        0,
        -1,
        12,
        18,
    ]
