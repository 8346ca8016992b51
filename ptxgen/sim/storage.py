"""How the simulator holds PTX types, and global memory."""

import itertools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ptxgen.isa import types

Array = NDArray[Any]
Mask = NDArray[np.bool_]

POISON = 0xFF
"""Fills what nothing has written yet. It reads as NaN in every float format that has one."""

_DTYPES: dict[types.Type, Any] = {
    types.pred: np.bool_,
    types.f16: np.float16,
    types.bf16: ml_dtypes.bfloat16,
    types.f32: np.float32,
    types.tf32: np.float32,
    types.f64: np.float64,
    types.b128: np.complex128,  # Only its size matters.
}


def numpy_type(type_: types.Type) -> np.dtype[Any]:
    """Packed and narrow types are plain bits."""
    return np.dtype(_DTYPES.get(type_) or f"{'i' if type_.kind == 'signed' else 'u'}{type_.bits // 8}")


def unsigned(array: Array) -> Array:
    """The same bits."""
    return array if array.dtype.kind in "ubc" else array.view(f"u{array.itemsize}")


def uniform(array: Array) -> Array:
    """A constant's one value, which NumPy spreads for free, or else the array."""
    return array[:1] if array.strides == (0,) else array


def rows_of(data: Array, size: int) -> Array:
    """Bytes as elements of `size` bytes, so that one index moves a whole access."""
    return data[: len(data) // size * size].view(f"V{size}")


class GlobalMemory:
    """Allocations lie far apart and addresses are never reused, so a stray or stale address hits nothing."""

    _WINDOW_BITS = 40

    def __init__(self) -> None:
        self._allocations: dict[int, Array] = {}
        self._windows = itertools.count(1)

    def allocate(self, size: int) -> int:
        window = next(self._windows)
        self._allocations[window] = np.full(size, POISON, np.uint8)
        return window << self._WINDOW_BITS

    def free(self, address: int) -> None:
        del self._allocations[address >> self._WINDOW_BITS]

    def bytes_at(self, address: int) -> Array:
        """The allocation that starts at `address`."""
        return self._allocations[address >> self._WINDOW_BITS]

    def split(self, addresses: Array) -> Iterator[tuple[Array | slice, Array | None, Array]]:
        """For each allocation among `addresses`: which of them, its bytes (None if there is none) and their offsets."""
        windows = addresses >> np.uint64(self._WINDOW_BITS)
        offsets = (addresses & np.uint64((1 << self._WINDOW_BITS) - 1)).view(np.int64)
        if len(windows) and (windows == windows[0]).all():
            yield slice(None), self._allocations.get(int(windows[0])), offsets
        else:
            for window in np.unique(windows):
                which = np.flatnonzero(windows == window)
                yield which, self._allocations.get(int(window)), offsets[which]
