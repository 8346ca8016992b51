"""The casts that the library's kernels do by default, in NumPy, for the self-test to compare with."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxgen.formats import Scheme, to_numpy
from ptxgen.layout.scales import ATOM, atom_count, interleaved

Array = NDArray[Any]


def maxima(scheme: Scheme, x: Array) -> Array:
    largest = np.abs(x.astype(np.float32))
    for axis, size in enumerate(scheme.granularity):
        largest = np.maximum.reduceat(largest, np.arange(0, x.shape[axis], size or x.shape[axis]), axis)
    return largest


def stored(scheme: Scheme, scales: Array) -> Array:
    if scheme.layout == "plain":
        return scales
    result = np.zeros(atom_count(*scales.shape) * ATOM.size, np.uint8)
    result[interleaved(*scales.shape)(*np.indices(scales.shape, sparse=True))] = scales.view(np.uint8)
    return result


def quantized(scheme: Scheme, x: Array) -> tuple[Array, Array]:
    """Return the data bytes and the stored scales of `x`, for the recipes "finite", "floor" and "tilekernels"."""
    largest, top = maxima(scheme, x), np.float32(scheme.values.top)
    if scheme.two_level:
        outer = largest.max() / (448 * top)
        scales = (largest / top / outer).clip(2.0**-6, 448).astype(to_numpy(scheme.scale))
        factors = 1 / outer / scales.astype(np.float32)
    elif scheme.scale == "ue8m0":
        factors = np.exp2(np.floor(np.log2(top)) - np.floor(np.log2(largest.astype(np.float64)))).astype(np.float32)
        scales = (1 / factors).astype(to_numpy(scheme.scale))
    else:
        scales, factors = largest / top, top / largest
    values = x.astype(np.float32) * np.repeat(factors, scheme.granularity[1] or 1, axis=1)
    codes = values.clip(-top, top).astype(to_numpy(scheme.values.element)).view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4 if scheme.store == "pairs" else codes, stored(scheme, scales)


def restored(scheme: Scheme, data: Array, scales: Array) -> Array:
    codes = np.stack([data & 15, data >> 4], -1).reshape(len(data), -1) if scheme.store == "pairs" else data
    values = codes.view(to_numpy(scheme.values.element)).astype(np.float64)
    return values * np.repeat(scales.astype(np.float64), scheme.granularity[1] or 1, axis=1)
