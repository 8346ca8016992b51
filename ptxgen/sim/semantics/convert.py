"""`cvt`."""

from typing import Any

import ml_dtypes
import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.types import TYPES
from ptxgen.sim.semantics.base import Compute, canonical
from ptxgen.sim.storage import Array, numpy_type, unsigned

FLOATS: dict[str, Any] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def bit_width(name: str) -> int:
    return int(ml_dtypes.finfo(FLOATS[name]).bits)


def values_of(name: str) -> Array:
    """The value of each code of a format of at most 8 bits."""
    return np.arange(1 << bit_width(name), dtype=np.uint8).view(FLOATS[name]).astype(np.float32)


def cvt(variant: Variant) -> Compute:
    *options, to, source = variant.qualifiers
    if source.endswith("x2"):
        widen, width = values_of(source[:-2]), bit_width(source[:-2])
        return lambda _, a: _pack(to[:-2], options, widen[a >> width], widen[a & (len(widen) - 1)])
    if to.endswith("x2"):
        return lambda _, a, b: _pack(to[:-2], options, a, b)
    dtype = numpy_type(TYPES[to])
    rounding = _TO_INTEGER.get(options[0]) if options else None
    if TYPES[to].kind == "float":
        return lambda _, a: canonical((rounding(a) if rounding else a).astype(dtype))
    if rounding:
        limits = np.iinfo(dtype)
        return lambda _, a: np.nan_to_num(rounding(a).astype(np.float64).clip(limits.min, limits.max)).astype(dtype)
    return lambda _, a: a.astype(dtype)


def _pack(name: str, options: list[str], high: Array, low: Array) -> Array:
    width = bit_width(name)
    word = np.dtype(f"u{width // 4}")
    upper, lower = (_round(name, options, values).astype(word) for values in (high, low))
    return upper << width | lower


def _round(name: str, options: list[str], values: Array) -> Array:
    """Codes, to nearest even. NaN becomes the largest positive code, which e2m1, having no NaN, reads as 6."""
    nans = np.isnan(values)
    if "relu" in options:
        values = np.where(values > 0, values, np.float32(0))
    if "satfinite" in options:
        largest = np.float32(ml_dtypes.finfo(FLOATS[name]).max)
        values = values.clip(-largest, largest)
    codes = unsigned(values.astype(FLOATS[name]))
    return np.where(nans, codes.dtype.type((1 << (bit_width(name) - 1)) - 1), codes)
