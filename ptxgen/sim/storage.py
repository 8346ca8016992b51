"""How the simulator holds PTX's types in NumPy arrays."""

from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ptxgen.isa import types

Array = NDArray[Any]
Mask = NDArray[np.bool_]

POISON = 0xFF
"""The byte that fills memory and registers before they are written. It is NaN in every float format that has one."""

_DTYPES: dict[types.Type, Any] = {
    types.pred: np.bool_,
    types.f16: np.float16,
    types.bf16: ml_dtypes.bfloat16,
    types.f32: np.float32,
    types.tf32: np.float32,
    types.f64: np.float64,
    types.b128: "V16",
}
_UNITS = {size: np.dtype(f"u{size}" if size <= 8 else f"V{size}") for size in (1, 2, 4, 8, 16, 32, 128, 1024)}


def numpy_type(type_: types.Type) -> np.dtype[Any]:
    """Return the dtype that holds a PTX type. Packed and narrow types are held as plain bits."""
    return np.dtype(_DTYPES.get(type_) or f"{'i' if type_.kind == 'signed' else 'u'}{type_.bits // 8}")


def numpy_at(
    address: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None = None, owner: object = None
) -> Array:
    """Return an array over memory that NumPy does not own. The array keeps `owner` alive."""
    typestr = f"|V{np.dtype(dtype).itemsize}"
    interface = {"data": (address or 1, False), "shape": shape, "strides": strides, "typestr": typestr, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def unsigned(array: Array) -> Array:
    """Return a view of the same bits as unsigned integers."""
    return array if array.dtype.kind == "b" else array.view(_UNITS[array.itemsize])


def uniform(array: Array) -> Array:
    """Return the single value of a constant array, which NumPy broadcasts for free, or else the array itself."""
    return array[:1] if array.strides == (0,) else array


def units_of(data: Array, size: int) -> Array:
    """View bytes as elements of `size` bytes, so that one index moves a whole access."""
    return data.reshape(-1).view(_UNITS[size])


def bytes_of(values: Array) -> Array:
    """Return an array's bytes, with a row for each entry of its first axis."""
    return np.ascontiguousarray(values).view(np.uint8).reshape(len(values), -1)


def filled(byte: int, dtype: np.dtype[Any], count: int) -> Array:
    one = np.array([byte != 0]) if dtype == np.bool_ else np.full(dtype.itemsize, byte, np.uint8).view(dtype)
    return repeated(one, count)


def repeated(one: Array, count: int) -> Array:
    """Return a view that repeats an array's first value `count` times. `np.broadcast_to` takes ten times as long."""
    return np.ndarray((count,), one.dtype, one[:1].tobytes(), 0, (0,))
