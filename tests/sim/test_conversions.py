"""`cvt` against NVIDIA's own host implementation."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from support.native import gxx
from support.running import apply

from ptxgen import b8, b16, b32, f32, s32, u32

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>
#define NARROW(name, code) extern "C" void to_##name(unsigned *out, const float *x, int n) { \\
    for (int i = 0; i < n; i++) { float2 v = {x[i], x[n - 1 - i]}; out[i] = code; } }
#define WIDEN(name, code) extern "C" void from_##name(unsigned *out, const unsigned *x, int n) { \\
    for (int i = 0; i < n; i++) out[i] = words(code); }
template <class Pair> unsigned words(Pair p) { return p.x | unsigned(p.y) << 16; }
NARROW(e2m1x2, __nv_cvt_float2_to_fp4x2(v, __NV_E2M1, cudaRoundNearest))
NARROW(e4m3x2, __nv_cvt_float2_to_fp8x2(v, __NV_SATFINITE, __NV_E4M3))
NARROW(e5m2x2, __nv_cvt_float2_to_fp8x2(v, __NV_SATFINITE, __NV_E5M2))
NARROW(f16x2, words(__half2_raw(__float22half2_rn(v))))
NARROW(bf16x2, words(__nv_bfloat162_raw(__float22bfloat162_rn(v))))
WIDEN(e2m1x2, __nv_cvt_fp4x2_to_halfraw2(x[i], __NV_E2M1))
WIDEN(e4m3x2, __nv_cvt_fp8x2_to_halfraw2(x[i], __NV_E4M3))
WIDEN(e5m2x2, __nv_cvt_fp8x2_to_halfraw2(x[i], __NV_E5M2))
"""
PAIRS = {"e2m1x2": b8, "e4m3x2": b16, "e5m2x2": b16, "f16x2": b32, "bf16x2": b32}


@pytest.fixture(scope="module")
def nvidia(tmp_path_factory):
    path = tmp_path_factory.mktemp("cvt") / "reference.so"
    gxx("-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-x", "c++", "-", "-o", path, source=SOURCE)

    def call(name, values):
        out = np.empty(len(values), np.uint32)
        ctypes.CDLL(str(path))[name](out.ctypes, values.ctypes, len(values))
        return out

    return call


@pytest.mark.parametrize("pair", PAIRS)
def test_narrowing_equals_nvidias_at_every_rounding_boundary(fp4_device, nvidia, pair):
    # Every bf16 and f16, which include each narrower format's ties; their own ties; and the neighbours of all those.
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32).view(np.uint32)
    bits = np.concatenate([upper, upper + 0x8000, halves, halves + 0x1000])
    x = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    ours = apply(fp4_device, lambda k, low, high: k.cvt(pair, high, low), PAIRS[pair], (f32, x), (f32, x[::-1]))
    np.testing.assert_array_equal(ours, nvidia(f"to_{pair}", x))


@pytest.mark.parametrize("pair", ["e2m1x2", "e4m3x2", "e5m2x2"])
def test_widening_equals_nvidias_for_every_pair(fp4_device, nvidia, pair):
    codes = np.arange(1 << PAIRS[pair].bits, dtype=np.uint32)
    ours = apply(fp4_device, lambda k, x: k.cvt("f16x2", x, source=pair), b32, (PAIRS[pair], codes))
    np.testing.assert_array_equal(ours, nvidia(f"from_{pair}", codes))


def test_relu_clears_negative_values(fp4_device):
    codes = apply(fp4_device, lambda k, x: k.cvt("e4m3x2", 0.0, x, relu=True), b16, (f32, [-2, -np.inf, 1.5]))
    assert codes.astype(np.uint8).view(ml_dtypes.float8_e4m3fn).tolist() == [0, 0, 1.5]


@pytest.mark.parametrize(
    ("type_", "rounding", "expected"),
    [
        (s32, None, [2, -2, 3, 2**31 - 1, -(2**31), 0]),
        (s32, "rni", [2, -2, 4, 2**31 - 1, -(2**31), 0]),
        (s32, "rmi", [2, -3, 3, 2**31 - 1, -(2**31), 0]),
        (u32, "rpi", [3, 0, 4, 2**32 - 1, 0, 0]),
    ],
)
def test_floats_saturate_into_integers(device, type_, rounding, expected):
    x = [2.5, -2.5, 3.5, 1e20, -np.inf, np.nan]
    assert apply(device, lambda k, x: k.cvt(type_, x, rounding=rounding), type_, (f32, x)).tolist() == expected
