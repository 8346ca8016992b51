"""Products in float64, from the bytes of their operands, with none of ptxgen's arithmetic."""

import math

import ml_dtypes
import numpy as np
from support.recipes import codes_of, spread

from ptxgen import ops

DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def varied(random, rows, columns, dtype=np.float32):
    """Magnitudes differ from group to group, so that a misplaced scale shows."""
    sizes = np.repeat(2.0 ** random.uniform(-4, 4, (rows, -(-columns // 16))), 16, axis=1)
    return (random.normal(size=(rows, columns)) * sizes[:, :columns]).astype(dtype)


def operand(kind, *shape, seed=0, device="sim"):
    """An array of a float type, or a tensor in a scheme."""
    random, dtype = np.random.default_rng([seed, *shape]), DTYPES.get(kind, np.float32)
    values = varied(random, math.prod(shape[:-1]), shape[-1], dtype).reshape(shape)
    return values if kind in DTYPES else ops.quantize(values, kind, device=device)


def exact_values(q):
    if not isinstance(q, ops.QuantizedTensor):
        return np.asarray(q).astype(np.float64)
    if 0 in q.shape:
        return np.zeros(q.shape)
    codes = codes_of(q)
    if q.scheme.zero_point:
        codes = codes - spread(q.zero_points.astype(np.float64), q.scheme, codes.shape)
    values = codes * spread(q.scales.astype(np.float64), q.scheme, codes.shape)
    return values.reshape(q.shape) * (1 if q.global_scale is None else float(q.global_scale))


def meets_a_short_adder(q):
    """Whether an operand is fp8 that Ada or Hopper multiplies as it is, in an adder that keeps 13 bits."""
    is_fp8 = isinstance(q, ops.QuantizedTensor) and q.scheme.values.element.name in ("e4m3", "e5m2")
    return is_fp8 and q.scheme.layout != "interleaved" and q.device.target.sm in (89, 90)


def product_and_bound(x, w):
    """Each MMA, of at least 16 products, rounds the sum once, perhaps toward zero; scales cost a few roundings more.

    A short adder truncates each product, and its worst case is too large to find bugs with. It is allowed 8 of its last
    places where signs are mixed, and a quarter of one more for each product where they agree, as in a sum of squares.
    """
    last_place = 2.0**-13 * (meets_a_short_adder(x) and meets_a_short_adder(w))
    x, w = exact_values(x), np.swapaxes(exact_values(w), -1, -2)
    product, magnitude, depth = x @ w, np.abs(x) @ np.abs(w), x.shape[-1]
    truncation = last_place * (8 * magnitude + depth / 4 * np.abs(product))
    return product, (depth / 16 + 8) * 2.0**-23 * magnitude + truncation


def assert_is_product(y, x, w):
    expected, bound = product_and_bound(x, w)
    assert (y.shape, y.dtype) == (bound.shape, np.float32)
    assert (np.abs(y - expected) <= bound).all()
