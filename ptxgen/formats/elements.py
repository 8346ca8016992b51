"""Element types: their PTX types and their NumPy dtypes."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ptxgen.errors import InputError, nearest
from ptxgen.formats.names import FLOAT_NAMES, FloatName
from ptxgen.isa.types import Type

_DTYPES: dict[str, np.dtype[Any]] = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def from_ml_dtypes(dtype: np.dtype[Any]) -> bool:
    """bf16, fp8 and their kin. An `.npy` file cannot name them, so it holds them as unsigned integers."""
    return dtype.type.__module__ == "ml_dtypes"


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """A numeric dtype, from NumPy's, ml_dtypes' or PTX's name for it. A PTX name wins: "u8" has 8 bits."""
    if isinstance(dtype, str) and dtype in _DTYPES:
        return _DTYPES[dtype]
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        guess = nearest(str(dtype), [known.name for known in _DTYPES.values()]) or "float32"
        raise InputError(f"Unknown dtype {dtype!r}. Did you mean {guess!r}?") from None
    if found.kind not in "biufc" and not from_ml_dtypes(found):
        raise InputError(f"An array of {found} does not hold numbers; use a dtype such as float32 or uint8.")
    return found if found.isnative else found.newbyteorder("=")


def holds(dtype: np.dtype[Any], type_: Type) -> bool:
    """Whether an array of `dtype` can stand behind a `Ptr[type_]`. Bit types and packed pairs take any array."""
    name = type_.__name__
    return name not in _DTYPES or dtype == _DTYPES[name]


def float_name(dtype: DTypeLike, role: str) -> FloatName:
    found = as_dtype(dtype)
    for name in FLOAT_NAMES:
        if found == _DTYPES[name]:
            return name
    raise InputError(f"{role} must be bfloat16, float16 or float32, not {found}; convert it to one of those.")
