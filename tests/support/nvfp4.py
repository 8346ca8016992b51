"""NVFP4 on the host, with none of ptxgen's code."""

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def decode(data, scales):
    """Exact float64 values, without the tensor scale."""
    codes = np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    return E2M1[codes] * np.repeat(scales.astype(np.float64), 16, axis=-1)


def exact_values(q):
    return decode(q.data, q.scales) * float(q.global_scale)


def assert_is_product(y, qx, qw):
    """Each of the K / 64 MMAs rounds the sum once, perhaps toward zero; the tensor scales cost two roundings more."""
    x, w = exact_values(qx), exact_values(qw)
    bound = (x.shape[-1] / 64 + 2) * 2.0**-23 * (np.abs(x) @ np.abs(w).T)
    assert y.shape == bound.shape
    assert (np.abs(y - x @ w.T) <= bound).all()


def varied(random, rows, columns, dtype=np.float32):
    """Magnitudes differ from group to group, so that a misplaced scale shows."""
    sizes = np.repeat(2.0 ** random.uniform(-4, 4, (rows, columns // 16)), 16, axis=1)
    return (random.normal(size=(rows, columns)) * sizes).astype(dtype)
