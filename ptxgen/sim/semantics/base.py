"""The shape of an instruction's meaning."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.types import TYPES
from ptxgen.sim.storage import Array, numpy_type, unsigned

Compute = Callable[..., Any]
"""Takes the batch and an array for each source, typed as the table says; a vector is a list of arrays."""

Factory = Callable[[Variant], Compute]


def last_type(variant: Variant) -> np.dtype[Any]:
    return numpy_type(TYPES[variant.qualifiers[-1]])


def canonical(values: Array) -> Array:
    """A GPU makes one NaN, with every bit set but the sign; a CPU's NaNs vary."""
    nans = np.isnan(values)
    if not nans.any():
        return values
    bits = unsigned(values)
    return np.where(nans, bits.dtype.type(np.iinfo(bits.dtype).max >> 1), bits).view(values.dtype)
