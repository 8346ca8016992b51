"""Arithmetic, logic, comparisons and moves: each lane's result depends on its own sources alone."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Either, Value, Values
from ptxgen.isa.types import raw
from ptxgen.sim.semantics.base import Compute, Factory, canonical, last_type
from ptxgen.sim.storage import Array, numpy_type, unsigned


def _elementwise(function: Callable[..., Any]) -> Factory:
    def factory(variant: Variant) -> Compute:
        if variant.qualifiers[-1] == "f32":
            return lambda _, *sources: canonical(function(*sources))
        return lambda _, *sources: function(*sources)

    return factory


def _multiply(variant: Variant) -> Compute:
    """`mul` and `mad`."""
    dtype, mode = last_type(variant), variant.qualifiers[0]
    if dtype.kind == "f":
        return _elementwise(np.multiply)(variant)

    def multiply(_: object, a: Array, b: Array, c: Array | int = 0) -> Any:
        if mode == "lo":
            return a * b + c
        product = a.astype(f"{dtype.kind}{2 * dtype.itemsize}") * b
        return product + c if mode == "wide" else (product >> (8 * dtype.itemsize)).astype(dtype)

    return multiply


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fma(a: Array, b: Array, c: Array) -> Any:
    """The product is exact in f64. Rounding the sum to odd there makes the second rounding, to f32, the right one."""
    product = a.astype(np.float64) * b
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    nudge = (error != 0) & np.isfinite(total) & (unsigned(total) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total).astype(np.float32)


def _extreme(variant: Variant) -> Compute:
    """`min` and `max`. They ignore NaN unless told otherwise, and order -0 below +0."""
    largest = variant.opcode == "max"
    if "NaN" in variant.qualifiers or last_type(variant).kind != "f":
        choose: np.ufunc = np.maximum if largest else np.minimum
    else:
        choose = np.fmax if largest else np.fmin

    def pair(a: Array, b: Array) -> Any:
        tied = unsigned(a) & unsigned(b) if largest else unsigned(a) | unsigned(b)
        return np.where(a == b, tied.view(a.dtype), choose(a, b))

    return _elementwise(lambda *sources: functools.reduce(pair, sources))(variant)


def _shift(shift: np.ufunc) -> Factory:
    """NumPy, like PTX, shifts everything out when the amount reaches the width."""
    return _elementwise(lambda a, amount: shift(a, np.minimum(amount, 8 * a.itemsize).astype(a.dtype)))


def _bit_field(a: Array, start: Array, length: Array) -> Any:
    start, length = (np.minimum(value & 0xFF, 32).astype(np.int64) for value in (start, length))
    field = (a.astype(np.int64) >> start) & ((1 << length) - 1)
    if a.dtype.kind == "i":
        sign = (1 << length) >> 1
        field = (field ^ sign) - sign
    return field.astype(a.dtype)


def _permute(a: Array, b: Array, selectors: Array) -> Any:
    source = a.astype(np.uint64) | b.astype(np.uint64) << 32
    result = np.zeros(len(a), np.uint32)
    for position in range(4):
        selector = selectors >> (4 * position)
        byte = (source >> (8 * (selector & 7))).astype(np.uint32) & 0xFF
        result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << (8 * position)
    return result


def _compare(variant: Variant) -> Compute:
    name = variant.qualifiers[0]

    def compare(a: Array, b: Array) -> Any:
        if a.dtype.kind != "f":
            return getattr(operator, name)(a, b)
        unordered = np.isnan(a) | np.isnan(b)
        if name in ("nan", "num"):
            return unordered == (name == "nan")
        return np.where(unordered, name.endswith("u"), getattr(operator, name[:2])(a, b))

    if isinstance(variant.results["p"], Either):
        return lambda _, a, b: [result := compare(a, b), ~result]
    return lambda _, a, b: compare(a, b)


def _move(variant: Variant) -> Compute:
    result, source = variant.results["d"], variant.sources["a"]
    if isinstance(result, Values):
        part = numpy_type(result.items[0].type)
        return lambda _, a: list(np.ascontiguousarray(a).view(part).reshape(len(a), -1).T.copy())
    assert isinstance(result, Value)
    whole = numpy_type(raw(result.type))
    if isinstance(source, Values):
        return lambda _, parts: np.stack(parts, axis=1).view(whole)[:, 0]
    return lambda _, a: a


SEMANTICS: dict[str, Factory] = {
    "add": _elementwise(np.add),
    "sub": _elementwise(np.subtract),
    "mul": _multiply,
    "mad": _multiply,
    "div": _elementwise(_divide),
    "rem": _elementwise(np.fmod),
    "abs": _elementwise(np.abs),
    "neg": _elementwise(np.negative),
    "min": _extreme,
    "max": _extreme,
    "fma": _elementwise(_fma),
    "rcp": _elementwise(np.reciprocal),
    "sqrt": _elementwise(np.sqrt),
    "ex2": _elementwise(np.exp2),
    "and": _elementwise(np.bitwise_and),
    "or": _elementwise(np.bitwise_or),
    "xor": _elementwise(np.bitwise_xor),
    "not": _elementwise(np.invert),
    "shl": _shift(np.left_shift),
    "shr": _shift(np.right_shift),
    "bfe": _elementwise(_bit_field),
    "prmt": _elementwise(_permute),
    "setp": _compare,
    "selp": lambda variant: lambda _, a, b, c: np.where(c, a, b),
    "mov": _move,
    "cvta": _move,
}
