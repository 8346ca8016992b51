"""Sums and products that are rounded once."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from ptxgen.sim.storage import Array, unsigned

_SPLITTER = 2.0**27 + 1


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def to_odd(total: Array, error: Array) -> Array:
    """Round to odd: set the last bit of each inexact f64, so that rounding it to any narrower format is still right."""
    nudge = (error != 0) & np.isfinite(total) & (unsigned(total) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total) if nudge.any() else total


def odd_sum(a: Array, b: Array, rounding: str) -> Array:
    """Return `a + b` in f64, rounded to odd. A sum that cancels is -0 when rounding down."""
    if rounding == "rm":
        return -odd_sum(-a, -b, "rp")
    return to_odd(*two_sum(a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)))


def fma(rounding: str, a: Array, b: Array, c: Array) -> Array:
    """Return `a * b + c` on f64, rounded once."""
    return _fma_to_nearest(a, b, c) if rounding == "rn" else directed("fma", rounding, a, b, c)


def _fma_to_nearest(a: Array, b: Array, c: Array) -> Array:
    """Return an f64 `fma` by Boldo and Melquiond's method, or with fractions where that could over- or underflow."""
    (a_high, a_low), (b_high, b_low), product = _split(a), _split(b), a * b
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, rest = two_sum(c, product)
    result = total + to_odd(*two_sum(rest, error))
    magnitudes = np.abs([a, b, c])
    if (odd := ((magnitudes > 1e100) | (magnitudes < 1e-100)).any(axis=0) | np.isnan(result)).any():
        result[odd] = directed("fma", "rn", a[odd], b[odd], c[odd])
    return result


def _split(x: Array) -> tuple[Array, Array]:
    high = x * _SPLITTER - (x * _SPLITTER - x)
    return high, x - high


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
}


def directed(name: str, rounding: str, *sources: Array) -> Array:
    """Run an operation on f64 in any rounding, one lane at a time."""
    if rounding == "rm" and name in ("add", "fma"):  # So that a sum that cancels is -0.
        return -directed(name, "rp", -sources[0], *sources[1:-1], -sources[-1])
    result = np.sqrt(*sources) if name == "sqrt" else _OPERATIONS[name](*sources)
    ordinary = np.isfinite(sources).all(axis=0) & (sources[name == "div"] != 0)
    if name == "fma":
        finite_product = np.isfinite(sources[:2]).all(axis=0)
        result = np.where(finite_product & np.isinf(sources[2]), sources[2], result)
        ordinary &= sources[1] != 0
    for lane in np.flatnonzero(ordinary & ((sources[0] > 0) | (name != "sqrt"))):
        exact = [Fraction(source[lane]) for source in sources]
        if name == "sqrt":
            result[lane] = _settle(result[lane], exact[0] - Fraction(result[lane]) ** 2, rounding)
        elif value := _OPERATIONS[name](*exact):
            result[lane] = _round(value, rounding)
    return result


def _round(value: Fraction, rounding: str) -> float:
    try:
        return _settle(float(value), value - Fraction(float(value)), rounding)
    except OverflowError:
        return _settle(math.inf if value > 0 else -math.inf, -value, rounding)


def _settle(nearest: float, error: Fraction, rounding: str) -> float:
    """Return a directed rounding, from the nearest f64 and the side of it on which the true value lies."""
    direction = {"rn": 0, "rp": 1, "rm": -1, "rz": -1 if nearest > 0 else 1 if nearest < 0 else 0}[rounding]
    return math.nextafter(nearest, direction * math.inf) if direction * error > 0 else nearest
