"""Reading the `.npy` files of a case."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype


def read_npy(path: Path) -> NDArray[Any]:
    """The array exactly as it is stored, which may be one of records."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
            if file.read(1):
                raise ValueError(f"it has more bytes than its shape {array.shape} of {array.dtype} needs")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # The header is Python source, so damage raises whatever Python's parser can.
        cause = str(error)[:200] or type(error).__name__
        raise InputError(f"{path} is not a whole .npy file of numbers, as numpy.save writes it: {cause}") from None
    return array


def read_numbers(path: Path) -> NDArray[Any]:
    """An array of numbers in the machine's byte order. bf16 and fp8 come as unsigned integers."""
    array = read_npy(path)
    if array.dtype.kind == "V" and not array.dtype.names and array.itemsize in (1, 2):
        return array.view(f"u{array.itemsize}")  # What numpy.save makes of bf16 and fp8.
    try:
        return array.astype(as_dtype(array.dtype), copy=False)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
