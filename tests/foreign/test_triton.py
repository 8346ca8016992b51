"""`triton_kernels.py` against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from foreign import triton_kernels as kernels
from numpy.testing import assert_allclose, assert_array_equal
from support.launching import Empty
from support.nvfp4 import decode
from support.triton_build import run_triton
from triton_gemm import Config, compiled

from ptxgen import Program
from ptxgen.ir.check import problems
from ptxgen.ir.printer import print_module

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.fixture
def run(each_device):
    def run(function, *arguments, expect="", **options):
        result, program = run_triton(each_device, function, *arguments, **options)
        assert Program(print_module(program.module)[0]).module == program.module
        assert list(problems(program)) == []
        assert expect in program.ptx
        return result

    return run


def small(rng, *shape, dtype=np.float32):
    """Whole numbers, so that any order of summing is exact."""
    return rng.integers(-3, 4, shape).astype(dtype)


def test_masked_add(run, rng):
    x, y = rng.normal(size=(2, 1000)).astype(BF16)
    assert_array_equal(run(kernels.masked_add, Empty(1000, BF16), x, y, 1000, block=256, grid=(4,)), x + y)


def test_scale_in_place(run, rng):
    x = small(rng, 48)
    assert_array_equal(run(kernels.scale_in_place, x, block=16, grid=(3,)), 3 * x)


def test_column_sums(run, rng):
    x = small(rng, 70, 64)
    assert_array_equal(run(kernels.column_sums, np.zeros(64, "f4"), x, 70, columns=64, grid=(3,)), x.sum(axis=0))


def test_argmax(run, rng):
    x = rng.normal(size=(3, 512)).astype("f2")
    assert_array_equal(run(kernels.argmax, Empty(3, "s32"), x, n=512, grid=(3,)), x.argmax(axis=1))


def test_layer_norm(run, rng):
    x = rng.normal(3, 2, (3, 300)).astype("f2")
    centred = x.astype("f8") - x.astype("f8").mean(axis=1, keepdims=True)
    out = run(kernels.layer_norm, Empty(x.shape, "f32"), x, 300, block=512, grid=(3,))
    assert_allclose(out, centred / centred.std(axis=1, keepdims=True), atol=1e-5)


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def test_softmax(run, rng):
    x = rng.normal(0, 5, (3, 200)).astype("f4")
    assert_allclose(run(kernels.softmax, Empty(x.shape, "f32"), x, 200, block=256, grid=(3,)), softmax(x), rtol=1e-5)


def test_scan(run, rng):
    x = small(rng, 16, 64, dtype=np.int32)
    expected = x.cumsum(axis=0)[:, ::-1].cumsum(axis=1)[:, ::-1]
    assert_array_equal(run(kernels.scan, Empty(x.shape, "s32"), x, rows=16, columns=64), expected)


@pytest.mark.sweep(3)
def test_sort(run, rng):
    x = rng.normal(size=256).astype("f4")
    assert_array_equal(run(kernels.sort, Empty(256, "f32"), x, n=256), np.sort(x))


def test_histogram(run, rng):
    x = rng.integers(0, 64, 1024, np.int32)
    assert_array_equal(run(kernels.histogram, Empty(64, "s32"), x, n=1024, bins=64), np.bincount(x))


def test_divide(run, rng):
    a, b = rng.integers(-(2**40), 2**40, 128), rng.integers(-500, 500, 128) | 1
    expected = (a - np.fmod(a, b)) // b * 1000 + np.fmod(a, b) + (a - np.fmod(a, 7)) // 7
    assert_array_equal(run(kernels.divide, Empty(128, "s64"), a, b, n=128), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
def test_transpose(run, rng, dtype):
    x = rng.integers(-100, 100, (64, 64)).astype(dtype)
    assert_array_equal(run(kernels.transpose, Empty(x.shape, dtype), x, n=64), x.T)


def test_locked_add(run, rng):
    x = small(rng, 5, 256)
    out = run(kernels.locked_add, np.zeros(256, "f4"), np.zeros(1, "i4"), x, n=256, grid=(5,))
    assert_array_equal(out, x.sum(axis=0))


def test_attention(run, rng):
    q, k, v = rng.normal(0, 0.5, (3, 100, 32)).astype("f2")
    expected = softmax(np.where(np.tri(100), q.astype("f8") @ k.T.astype("f8"), -np.inf)) @ v
    out = run(kernels.attention, Empty(q.shape, "f32"), q, k, v, 100, head=32, grid=(2,), expect="mma")
    assert_allclose(out, expected, atol=1e-3)


def check_matmul(run, rng, types, along_k, m=64, n=32, k=32, **options):
    a, b = small(rng, m, 4 * k, dtype=types[0]), small(rng, 4 * k, n, dtype=types[1])
    stored = a if along_k & 1 else a.T, b.T if along_k & 2 else b
    out = run(kernels.matmul, Empty((m, n), types[2]), *stored, 4 * k, m=m, n=n, k=k, along_k=along_k, **options)
    assert_array_equal(out, a.astype("f8") @ b.astype("f8"))


TYPES = {
    "f16": ("f2", "f2", "f4"),
    "f16 sums": ("f2", "f2", "f2"),
    "bf16": (BF16, BF16, "f4"),
    "tf32": ("f4", "f4", "f4"),
    "f64": ("f8", "f8", "f8"),
    "s8": ("i1", "i1", "i4"),
    "fp8": (E4M3, E5M2, "f4"),
}


@pytest.mark.parametrize("along_k", [3, *(pytest.param(bits, marks=pytest.mark.full) for bits in range(3))])
@pytest.mark.parametrize("name", TYPES)
@pytest.mark.sweep(3)
def test_matmul_in_every_type(each_device, run, rng, name, along_k):
    if name == "fp8" and each_device.target.sm < 89:
        pytest.skip("Triton has no e4m3 before sm_89")
    check_matmul(run, rng, TYPES[name], along_k, expect="mma" * (name != "f64" or each_device.target.sm in (80, 90)))


@pytest.mark.parametrize("along_k", [0, 3])
@pytest.mark.parametrize(("m", "n", "k"), [(64, 8, 16), (64, 16, 16), (128, 32, 32), (128, 128, 64), (64, 64, 128)])
@pytest.mark.sweep(3)
def test_matmul_in_every_swizzle_of_wgmma(each_device, run, rng, m, n, k, along_k):
    if each_device.target.sm != 90:
        pytest.skip("wgmma needs sm_90a")
    check_matmul(run, rng, TYPES["f16"], along_k, m, n, k, warps=m // 16, expect="wgmma")


@pytest.mark.parametrize(
    ("a_type", "b_type", "group"), [("e2m1", "e2m1", 32), ("e4m3", "e5m2", 32), ("e4m3", "e2m1", 32)]
)
def test_scaled_matmul(each_device, run, rng, a_type, b_type, group):
    if each_device.target.family != 120:
        pytest.skip("block scaling needs the sm_120 family")

    def operand(name):
        values, scales = small(rng, 128, 128), rng.integers(125, 129, (128, 128 // group), np.uint8)
        codes = values.astype({"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": E4M3, "e5m2": E5M2}[name]).view(np.uint8)
        codes = codes[:, ::2] | codes[:, 1::2] << 4 if name == "e2m1" else codes
        return values * np.repeat(2.0 ** (scales - 127.0), group, axis=1), codes, scales

    (a, *left), (b, *right) = operand(a_type), operand(b_type)
    out = run(kernels.scaled_matmul, Empty((128, 128), "f32"), *left, *right, a_type=a_type, b_type=b_type, group=group)
    assert_array_equal(out, a @ b.T)


def test_nvfp4_matmul(fp4_device, rng):
    m, n, k = 256, 128, 384
    a, b = (rng.integers(0, 256, (rows, k // 2), np.uint8) for rows in (m, n))
    sa, sb = (rng.choice([0.5, 1, 1.5, 2], (rows, k // 16)).astype(E4M3) for rows in (m, n))
    out = fp4_device.empty((m, n), "f32")
    function = fp4_device.load(compiled("nvfp4", 120, Config(tile_n=128, interleaved=False))[0])
    function.launch(out, *map(fp4_device.array, (a, sa, b, sb)), n, k // 128, 0, 0, grid=(2, 1), shared=65536)
    assert_array_equal(out.numpy(), decode(a, sa) @ decode(b, sb).T)


@pytest.mark.parametrize(("k", "specialise"), [(16, False), (32, False), (64, False), (64, True)])
@pytest.mark.sweep(3)
def test_descriptor_matmul(each_device, run, rng, k, specialise):
    if each_device.target.sm < 90 and (k, specialise) != (32, False):
        pytest.skip("without TMA these differ only in their tiles")
    a, b = small(rng, 150, 328, dtype="f2"), small(rng, 328, 72, dtype="f2")
    expect = "cp.async.bulk.tensor" * (each_device.target.sm >= 90)
    arguments = Empty((150, 72), "f16"), a, b, 150, 72, 328
    out = run(kernels.descriptor_matmul, *arguments, k=k, specialise=specialise, grid=(2, 2), expect=expect)
    assert_array_equal(out, a.astype("f4") @ b.astype("f4"))


def test_descriptor_sum(run, rng):
    x = small(rng, 3, 10, 28)
    assert_array_equal(run(kernels.descriptor_sum, np.ones((10, 28), "f4"), x, 10, 28, grid=(3,)), 1 + x.sum(axis=0))
