"""NVFP4 on the host, with none of ptxgen's code."""

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def decode(data, scales):
    """Exact float64 values, without the tensor scale."""
    codes = np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    return E2M1[codes] * np.repeat(scales.astype(np.float64), 16, axis=-1)
