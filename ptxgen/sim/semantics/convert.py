"""`cvt`."""

from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.types import Type, bf16, f32, f64, is_integer
from ptxgen.sim.semantics import codec, exact
from ptxgen.sim.semantics.base import Factory, chosen, pure, types_of
from ptxgen.sim.semantics.integers import saturated
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, numpy_type, unsigned

_WHOLE = {f"{name}i": rounding for name, rounding in codec.ROUNDINGS.items()}


def _cvt(variant: Variant) -> Compute:
    (to, source), words = types_of(variant), variant.qualifiers
    if is_integer(to) and is_integer(source):
        dtype = numpy_type(to)
        return pure(lambda a: saturated(a, dtype) if "sat" in words else a.astype(dtype))
    if (to, source) == (f32, bf16) and "ftz" not in words:  # A shift, which keeps a NaN's bits.
        return pure(lambda a: (unsigned(a).astype(np.uint32) << 16).view(np.float32))
    rounding, whole = chosen(variant, codec.ROUNDINGS, "rn"), _WHOLE.get(chosen(variant, _WHOLE))
    flushes = source is f32 and ("ftz" in words or "scaled::n1::ue8m0" in words)

    def run(*arrays: Any) -> Array:
        given = dict(zip(variant.sources, arrays, strict=True))
        if is_integer(source):
            values = _as_float(given["a"], to, rounding)
        else:
            parts = [given["a"], given["b"]] if "b" in given else given["a"]
            values = codec.decode(np.stack(parts[::-1], axis=1).ravel() if isinstance(parts, list) else parts, source)
        values = codec.flush(values, f32) if flushes else values
        values = whole(values) if whole else values
        if is_integer(to):
            return _as_integer(values, to, source)
        if "scale" in given:
            scales = codec.values_of("ue8m0")[np.ascontiguousarray(given["scale"]).view(np.uint8)].astype(np.float64)
            scales = np.repeat(scales, len(values) // len(scales))
            values = values * scales if to.element is bf16 else values / scales
        if "random" in given:
            values = _stochastic(values, given["random"], to.element)
        if "ftz" in words and to is f32:
            values = codec.flush(codec.round_to(values, f32, rounding), f32)
        values = codec.clamp(values) if "sat" in words else codec.relu(values) if "relu" in words else values
        if "pzo" in words:
            values = codec.round_to(values, to.element, rounding) + 0.0
        return codec.encode(values, to, rounding, saturate="satfinite" in words)

    return pure(run)


def _as_float(a: Array, to: Type, rounding: str) -> Array:
    """Return integers as f64 values that round to the type `to` as the integers would."""
    if a.itemsize < 8:
        return a.astype(np.float64)
    high, low = (a >> 32).astype(np.float64) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64)
    if to is not f64:
        return exact.odd_sum(high, low, "rn")
    return high + low if rounding == "rn" else exact.directed("add", rounding, high, low) + 0.0


def _as_integer(values: Array, to: Type, source: Type) -> Array:
    dtype, values = numpy_type(to), values.astype(np.float64)
    limits = np.iinfo(dtype)
    result = np.where(values >= limits.max, dtype.type(limits.max), np.maximum(values, limits.min).astype(dtype))
    nan = np.array(1 << (to.bits - 1) if 64 in (to.bits, source.bits) else 0, f"u{dtype.itemsize}").view(dtype)
    return np.where(np.isnan(values), nan, result)


def _stochastic(values: Array, random: Array, element: Type) -> Array:
    """Round stochastically: the random bits are added to the dropped bits, and a carry rounds away from zero."""
    mantissa, least, _ = codec.grid(element)
    bits = 32 * len(random) // len(values)  # Of four elements, each is given a byte; the manual does not say how.
    span = 1 << min(bits, codec.grid(f32).mantissa - mantissa)
    fraction = (np.ascontiguousarray(random).view(f"u{bits // 8}").astype(np.int64) % span) / span
    step = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, least) - mantissa)
    return np.copysign(np.floor(np.abs(values) / step + fraction) * step, values)


def _pack(variant: Variant) -> Compute:
    name = variant.qualifiers[1]
    width = int(name[1:])
    low = -(1 << (width - 1)) if name[0] == "s" else 0

    def run(a: Array, b: Array, c: Any = 0) -> Any:
        upper, lower = (unsigned(x.clip(low, low + (1 << width) - 1)) & ((1 << width) - 1) for x in (a, b))
        return c << (2 * width) | upper << width | lower

    return pure(run)


SEMANTICS: dict[str, Factory] = {"cvt": _cvt, "cvt.pack": _pack}
