"""Converting every float format to NumPy's floats, and back with every rounding."""

from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ptxgen.isa import types
from ptxgen.isa.types import Type
from ptxgen.sim.semantics.base import elements
from ptxgen.sim.storage import Array, numpy_type, unsigned

ROUNDINGS: dict[str, Any] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}

_NARROW: dict[str, Any] = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}


class Grid(NamedTuple):
    """The finite values of a format."""

    mantissa: int
    least_exponent: int
    largest: float


@cache
def grid(element: Type) -> Grid:
    special = {
        types.tf32: Grid(10, -126, (2 - 2.0**-10) * 2.0**127),
        types.ue8m0: Grid(0, -127, 2.0**127),
        types.ue5m3: Grid(3, -14, 1.75 * 2.0**16),
        types.s2f6: Grid(7, 1, 127 / 64),
    }
    if element in special:
        return special[element]
    info = ml_dtypes.finfo(_NARROW.get(str(element)) or numpy_type(element))
    return Grid(int(info.nmant), int(info.minexp), float(info.max))


@cache
def values_of(name: str) -> Array:
    """Return the value of each byte in a format of at most 8 bits. Padding above the code is ignored."""
    codes = np.arange(256, dtype=np.uint8)
    if name == "s2f6":
        return codes.view(np.int8) / np.float32(64)
    if name == "ue4m3":
        return values_of("e4m3")[codes & 0x7F]
    if name == "ue5m3":
        values = np.ldexp((codes & 7) + np.where(codes > 7, 8, 0), np.maximum(codes >> 3, 1).astype(int) - 18)
        return np.where(codes == 255, np.nan, values).astype(np.float32)
    return (codes & (1 << ml_dtypes.finfo(_NARROW[name]).bits) - 1).view(_NARROW[name]).astype(np.float32)


def decode(array: Array, type_: Type) -> Array:
    """Return the values of a register's elements, one after the other, as f32 or f64."""
    element, codes = type_.element, elements(array, type_)
    if element.bits > 8:
        return codes if element.bits >= 32 else codes.astype(np.float32)
    if type_.bits < 8 * type_.lanes:
        codes = np.stack([codes & 15, codes >> 4], axis=1).ravel()
    return values_of(str(element))[codes]


def round_to(values: Array, element: Type, rounding: str) -> Array:
    """Return the values rounded to a format, as f64.

    Overflow gives infinity, unless the rounding is toward zero there.
    """
    mantissa, least, largest = grid(element)
    values = values.astype(np.float64)
    step = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, least) - mantissa)
    rounded = ROUNDINGS[rounding](values / step) * step
    inward = {"rz": True, "rm": values > 0, "rp": values < 0}.get(rounding, False) & np.isfinite(values)
    return np.where(np.abs(rounded) > largest, np.copysign(np.where(inward, largest, np.inf), values), rounded)


def encode(values: Array, type_: Type, rounding: str = "rn", *, saturate: bool = False) -> Array:
    """The inverse of `decode`. NaN becomes the largest positive code, which is a number in fp6 and fp4."""
    element = type_.element
    if element is types.f64:
        return values.astype(np.float64, copy=False)
    if element is types.ue8m0 or element is types.ue5m3:
        values = np.abs(values)
    direct = element in (types.f32, types.f16) or (element is types.bf16 and values.dtype == np.float32)
    if rounding != "rn" or not direct:
        values = round_to(values, element, rounding)
    if saturate:
        values = values.clip(-2 if element is types.s2f6 else -grid(element).largest, grid(element).largest)
    if element.bits > 8:
        codes = canonical(values.astype(numpy_type(element), copy=False))
        codes = (unsigned(codes) & ~np.uint32(0x1FFF)).view(np.float32) if element is types.tf32 else codes
    else:
        codes = _narrow_codes(values, element)
        codes = codes[::2] | codes[1::2] << 4 if type_.bits < 8 * type_.lanes else codes
    return codes if type_.lanes == 1 else np.ascontiguousarray(codes).view(numpy_type(type_))


def _narrow_codes(values: Array, element: Type) -> Array:
    nans = np.isnan(values)
    if element is types.s2f6:
        return np.where(nans, 127, values * 64).astype(np.int8).view(np.uint8)
    if element in (types.ue8m0, types.ue5m3):  # Their codes are in order, and end with NaN.
        return np.searchsorted(values_of(str(element))[:255], values).astype(np.uint8)
    dtype = _NARROW[str(element)]
    nan = np.uint8((1 << (ml_dtypes.finfo(dtype).bits - 1)) - 1)
    return np.where(nans, nan, values.astype(np.float32).astype(dtype).view(np.uint8))


def canonical(values: Array) -> Array:
    """Replace each NaN by the one that a GPU makes, which has every bit set but the sign. A CPU's NaNs vary."""
    nans = np.isnan(values)
    if not nans.any():
        return values
    bits = unsigned(values)
    return np.where(nans, bits.dtype.type(np.iinfo(bits.dtype).max >> 1), bits).view(values.dtype)


def flush(values: Array, element: Type) -> Array:
    """Return the values with each subnormal replaced by a zero of its sign."""
    return np.where(np.abs(values) < 2.0 ** grid(element).least_exponent, values * 0, values)


def clamp(values: Array) -> Array:
    """Apply `.sat`: clamp to [0, 1], with NaN as 0."""
    return np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)


def relu(values: Array) -> Array:
    return np.where(values <= 0, 0, values).astype(values.dtype)
