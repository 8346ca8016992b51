"""Integer arithmetic."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.sim.batch import Batch
from ptxgen.sim.semantics.base import Factory, elements, pure, slot_type, types_of
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, numpy_type, unsigned


def saturated(values: Array, dtype: np.dtype[Any]) -> Array:
    own, limits = np.iinfo(values.dtype), np.iinfo(dtype)
    return values.clip(max(own.min, limits.min), min(own.max, limits.max)).astype(dtype)


def _lanewise(function: Callable[..., Any]) -> Factory:
    def factory(variant: Variant) -> Compute:
        type_, words = types_of(variant)[-1], variant.qualifiers
        if len(words) == 1 and type_.lanes == 1:
            return pure(function)

        def run(*sources: Array) -> Array:
            result = function(*(elements(source, type_).astype(np.int64) for source in sources))
            result, dtype = np.maximum(result, 0) if "relu" in words else result, numpy_type(type_.element)
            return (saturated(result, dtype) if "sat" in words else result.astype(dtype)).view(numpy_type(type_))

        return pure(run)

    return factory


def _carry(batch: Batch) -> Array:
    return np.zeros(batch.size, np.bool_)


def _with_carry(variant: Variant, subtract: bool) -> Callable[[Batch, Array, Array], Array]:
    """A sum or difference that may read and set the carry flag.

    A difference is `a + ~b + 1`, so it sets the flag where there is no borrow. The manual says the opposite, but this
    is what ptxas makes, and what nvcc's 128-bit division relies on.
    """
    reads, sets = variant.name.partition(".")[0].endswith("c"), "cc" in variant.qualifiers

    def run(batch: Batch, a: Array, b: Array) -> Array:
        flags, left, right = batch.unit(_carry), unsigned(a), unsigned(b)
        partial = left + (~right if subtract else right)
        total = partial + (flags if reads else subtract)
        if sets:
            np.copyto(flags, (partial < left) | (total < partial), where=batch.active_mask())
        return total.view(a.dtype)

    return run


def _sum(function: np.ufunc) -> Factory:
    def factory(variant: Variant) -> Compute:
        if "cc" in variant.qualifiers or variant.name.endswith("c"):
            return _with_carry(variant, function is np.subtract)
        return _lanewise(function)(variant)

    return factory


def _wide(a: Array, b: Array) -> Any:
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b


def _high(a: Array, b: Array) -> Any:
    if a.itemsize < 8:
        return (_wide(a, b) >> (8 * a.itemsize)).astype(a.dtype)
    (a1, a0), (b1, b0) = (np.divmod(unsigned(x), np.uint64(1 << 32)) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = (a1 * b1 + (middle >> 32) + ((a0 * b1 + (middle & 0xFFFFFFFF)) >> 32)).view(a.dtype)
    return high - np.where(a < 0, b, 0) - np.where(b < 0, a, 0) if a.dtype.kind == "i" else high


def _multiply(variant: Variant) -> Compute:
    """`mul`, `mad` and `madc`, and their forms on 24 bits."""
    opcode, half = variant.name.split(".")

    def narrow(a: Array, b: Array) -> Any:
        return (_wide(a << 8 >> 8, b << 8 >> 8) >> (16 if half == "hi" else 0)).astype(a.dtype)

    products: dict[str, Callable[[Array, Array], Any]] = {"lo": np.multiply, "hi": _high, "wide": _wide}
    product = narrow if opcode.endswith("24") else products[half]
    if opcode.startswith("mul"):
        return pure(product)
    if "sat" in variant.qualifiers:
        return pure(lambda a, b, c: saturated(product(a, b).astype(np.int64) + c, c.dtype))
    if opcode == "madc" or "cc" in variant.qualifiers:
        add = _with_carry(variant, subtract=False)
        return lambda batch, a, b, c: add(batch, product(a, b), c)
    return lambda _, a, b, c: product(a, b) + c


def _carryless(variant: Variant) -> Compute:
    def run(a: Array, b: Array, c: Array) -> Array:
        for bit in range(64):
            c = c ^ (a << bit if variant.name.endswith("lo") else a >> (64 - bit)) * ((b >> bit) & 1)
        return c

    return pure(run)


def _divide(a: Array, b: Array) -> Any:
    return a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b


def _dot(variant: Variant) -> Compute:
    width = 1 if variant.name == "dp4a" else 2
    part = {"dp4a": slice(None), "dp2a.lo": slice(0, 2), "dp2a.hi": slice(2, 4)}[variant.name]
    dtype = numpy_type(slot_type(variant.results["d"]))

    def parts(word: Array, size: int) -> Array:
        return np.ascontiguousarray(word).view(f"{word.dtype.kind}{size}").reshape(len(word), -1).astype(np.int64)

    return pure(lambda a, b, c: ((parts(a, width) * parts(b, 1)[:, part]).sum(axis=1) + c).astype(dtype))


SEMANTICS: dict[str, Factory] = {
    **dict.fromkeys(["add", "addc"], _sum(np.add)),
    **dict.fromkeys(["sub", "subc"], _sum(np.subtract)),
    **{f"{name}.{half}": _multiply for name in ("mul", "mad", "madc", "mul24", "mad24") for half in ("lo", "hi")},
    **dict.fromkeys(["mul.wide", "mad.wide"], _multiply),
    **dict.fromkeys(["clmad.lo", "clmad.hi"], _carryless),
    **dict.fromkeys(["dp4a", "dp2a.lo", "dp2a.hi"], _dot),
    "div": _lanewise(_divide),
    "rem": _lanewise(np.fmod),
    "abs": _lanewise(np.abs),
    "neg": _lanewise(np.negative),
    "min": _lanewise(np.minimum),
    "max": _lanewise(np.maximum),
    "sad": _lanewise(lambda a, b, c: c + np.where(a < b, b - a, a - b)),
}
