"""Element types: their PTX types and their NumPy dtypes."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ptxgen.errors import InputError, nearest
from ptxgen.formats.names import FLOAT_NAMES, FloatName
from ptxgen.isa.types import Type, e2m1, tf32, u8

PACKED_FP4 = np.dtype([("e2m1x2", "u1")])
"""Two e2m1 to a byte, the first in the low nibble. NumPy has no such number, so it is a record of one byte."""

_DTYPES: dict[str, np.dtype[Any]] = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "e2m3": np.dtype(ml_dtypes.float6_e2m3fn),
    "e3m2": np.dtype(ml_dtypes.float6_e3m2fn),
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
    "ue8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "e2m1x2": PACKED_FP4,
    "float4_e2m1fn_x2": PACKED_FP4,
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def from_ml_dtypes(dtype: np.dtype[Any]) -> bool:
    """bf16, fp8 and their kin. An `.npy` file cannot name them, so it holds them as unsigned integers."""
    return dtype.type.__module__ == "ml_dtypes"


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """A numeric dtype, from NumPy's, ml_dtypes', torch's or PTX's name for it. A PTX name wins: "u8" has 8 bits."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype in _DTYPES:
        return _DTYPES[dtype]
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        guess = nearest(str(dtype), [known.name for known in _DTYPES.values()]) or "float32"
        raise InputError(f"Unknown dtype {dtype!r}. Did you mean {guess!r}?") from None
    if found.kind not in "biufc" and not from_ml_dtypes(found) and found != PACKED_FP4:
        raise InputError(f"An array of {found} does not hold numbers; use a dtype such as float32 or uint8.")
    return found if found.isnative else found.newbyteorder("=")


def holds(dtype: np.dtype[Any], type_: Type) -> bool:
    """Whether an array of `dtype` can stand behind a `Ptr[type_]`.

    Bit types take any array, and u8 any of narrow floats. Narrow and packed types also take their bits, as integers.
    """
    element = "f32" if type_ is tf32 else str(type_.element)
    if type_.kind == "bits" or (element in _DTYPES and dtype == _DTYPES[element]):
        return type_.element is not e2m1 or type_.lanes == 1
    if type_ is u8:
        return dtype.itemsize == 1 and dtype.kind != "i"
    if type_.lanes == 1 and (type_.bits > 8 or type_.kind != "float"):
        return False
    return dtype.kind in "iu" or (dtype == PACKED_FP4 and type_.element is e2m1)


def dtype_title(dtype: np.dtype[Any]) -> str:
    return "e2m1x2" if dtype == PACKED_FP4 else str(dtype)


def float_name(dtype: DTypeLike, role: str) -> FloatName:
    found = as_dtype(dtype)
    for name in FLOAT_NAMES:
        if found == _DTYPES[name]:
            return name
    raise InputError(f"{role} must be bfloat16, float16 or float32, not {found}; convert it to one of those.")
