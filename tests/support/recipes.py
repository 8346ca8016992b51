"""Quantising on the host, in plain NumPy, with none of ptxgen's kernels."""

import ml_dtypes
import numpy as np

from ptxgen import formats


def spread(scales, scheme, shape):
    """Each value's own scale."""
    matrix = scales.reshape(-1, scales.shape[-1])
    rows, columns = (np.arange(size) // (block or size) for size, block in zip(shape, scheme.granularity, strict=True))
    return matrix[rows[:, None], columns]


def maxima(x, scheme):
    starts = (np.arange(0, size, block or size) for size, block in zip(x.shape, scheme.granularity, strict=True))
    return np.maximum.reduceat(np.maximum.reduceat(np.abs(x), next(starts), 0), next(starts), 1)


def codes_of(q):
    """The value of each code, as a matrix."""
    scheme, data = q.scheme, np.asarray(q.data)
    data = data.reshape(-1, data.shape[-1])
    bits, words = scheme.values.bits, data.view(f"u{data.itemsize}").astype(np.int64)
    fields = np.stack([words >> (bits * place) & (1 << bits) - 1 for place in range(scheme.per_element)], scheme.axis)
    fields = fields.reshape(-1, q.shape[-1])
    if scheme.values.is_integer:
        return ((fields ^ 1 << bits - 1) - (1 << bits - 1)).astype(np.float32)
    return fields.astype(np.uint8).view(formats.to_numpy(formats.element_type(scheme))).astype(np.float32)


def reference(x, scheme):
    """The codes' values, the scales and the tensor's scale, by the recipes "divide", "floor", "up" and "finite"."""
    x, kind, dtype = x.astype(np.float32).reshape(-1, x.shape[-1]), scheme.values, formats.to_numpy(scheme.scale)
    largest, top, limits, outer = maxima(x, scheme), np.float32(kind.top), ml_dtypes.finfo(dtype), np.float32(1)
    if scheme.scale == "ue8m0":
        with np.errstate(divide="ignore"):
            if scheme.recipe == "up":
                exponent = np.ceil(np.log2(largest.astype(float) / kind.highest))
            else:
                exponent = np.floor(np.log2(largest.astype(float))) - np.floor(np.log2(kind.highest))
        scales = np.exp2(exponent.clip(-127)).astype(np.float32)
        scaled = x / spread(
            np.where(scales > 2.0**-127, scales, 1 if scheme.recipe == "up" else 2.0**-126), scheme, x.shape
        )
    elif scheme.two_level:
        outer = largest.max() / (np.float32(limits.max) * top)
        scales = (
            (largest / top / outer).clip(np.float32(limits.tiny), np.float32(limits.max)).astype(dtype).astype("f4")
        )
        scaled = x * spread(1 / outer / scales, scheme, x.shape)
    else:
        scales = (largest / top).clip(0, np.float32(limits.max)).astype(dtype).astype(np.float32)
        scales[scales == 0] = limits.eps
        scaled = x / spread(scales, scheme, x.shape)
    scaled = scaled.clip(kind.lowest, kind.highest)
    rounded = np.rint(scaled) + 0 if kind.is_integer else scaled.astype(formats.to_numpy(kind.element))
    return rounded.astype(np.float32), scales, outer


def assert_same_bits(ours, theirs):
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours), np.signbit(theirs))
