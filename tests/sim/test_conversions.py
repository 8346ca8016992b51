"""`cvt` beyond what `k.convert` uses of it."""

import ml_dtypes
import numpy as np
import pytest
from support.running import apply

from ptxgen import b16, f32, s32, u32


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
