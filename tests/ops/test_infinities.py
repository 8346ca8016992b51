"""Quantising values that are not finite."""

import numpy as np
import pytest
from support.recipes import codes_of

from ptxgen import ops

SCALED = ["scale=f32", "scale=bf16", "scale=f16", "scale=ue4m3", "recipe=compressed-tensors"]
SCALED += [f"scale=ue8m0,recipe={name}" for name in ("floor", "up", "compressed-tensors")]
SCALED += [f"scale=ue4m3,two_level=1,recipe={name}" for name in ("finite", "torchao", "compressed-tensors")]


@pytest.mark.parametrize("scaled", [*SCALED, "recipe=tilekernels", "recipe=tilekernels-pow2"])
@pytest.mark.parametrize("value", ["q8s", "q4f", "q2s", "e2m1", "e3m2", "e4m3"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.sweep(37)
def test_an_infinity_never_changes_its_sign_or_becomes_zero(dtype, value, scaled):
    value = "e2m1" if "tilekernels" in scaled else value
    x = np.tile(np.float32([1, -1, 0, 3]), (3, 8))
    x[:, 0], x[2, 1] = (np.inf, -np.inf, np.inf), np.nan
    q = ops.quantize(x[: 2 if "two_level" in scaled else 3].astype(dtype), f"{value},granularity=32,{scaled}")
    restored, codes = ops.dequantize(q)[:2, 0] * [1, -1], codes_of(q)[:2, 0]
    assert ((restored > 100) | np.isnan(restored)).all()
    if q.scheme.values.is_integer:
        assert codes.tolist() == [q.scheme.values.highest, q.scheme.values.lowest]
        assert (codes_of(q)[2:, 0] > 0).all()
