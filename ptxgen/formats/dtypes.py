"""NumPy's dtypes for the element types."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ptxgen.errors import InputError, nearest
from ptxgen.formats.elements import NAMES, Element
from ptxgen.formats.names import FLOAT_NAMES, FloatName
from ptxgen.isa.types import Type, e2m1, tf32, u8

PACKED_FP4 = np.dtype([("e2m1x2", "u1")])
"""Two e2m1 to a byte, the first in the low nibble. NumPy has no such number, so it is a record of one byte."""

_DTYPES: dict[str, np.dtype[Any]] = {
    name: PACKED_FP4 if name == "e2m1x2" else np.dtype(getattr(ml_dtypes, names.numpy, names.numpy))
    for name, names in NAMES.items()
} | {NAMES["e2m1x2"].numpy: PACKED_FP4}


def from_ml_dtypes(dtype: np.dtype[Any]) -> bool:
    """Return whether a dtype is one of ml_dtypes', such as bf16. An `.npy` file holds those as unsigned integers."""
    return dtype.type.__module__ == "ml_dtypes"


def as_dtype(dtype: DTypeLike | Element) -> np.dtype[Any]:
    """Return the numeric dtype for a name of NumPy, ml_dtypes, torch or PTX. PTX's wins: "u8" has 8 bits."""
    if isinstance(dtype, Element):
        dtype = dtype.stored_as
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype in _DTYPES:
        return _DTYPES[dtype]
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        guess = nearest(str(dtype), [known.name for known in _DTYPES.values()])
        way_out = f"Did you mean {guess!r}?" if guess else 'Name one as NumPy or PTX does, such as "float32" or "bf16".'
        raise InputError(f"Unknown dtype {dtype!r}. {way_out}") from None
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
