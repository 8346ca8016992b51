"""Floating-point arithmetic, on scalars and packed lanes of every format."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.types import f32, f64
from ptxgen.sim.semantics import codec, exact
from ptxgen.sim.semantics.base import Factory, chosen, pure, slot_type, types_of
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, unsigned

_Operation = Callable[..., Array]
OUT_OF_BOUNDS = 0x7FF7
"""The NaN that a tensor copy reads past an array's edges."""


def _arithmetic(choose: Callable[[Variant, str], _Operation]) -> Factory:
    """Return the semantics of float arithmetic.

    `choose` gives the operation on decoded values, whose result must be exact, rounded to odd, or rounded as asked.
    """

    def factory(variant: Variant) -> Compute:
        words, rounding = set(variant.qualifiers), chosen(variant, codec.ROUNDINGS, "rn")
        operation, result = choose(variant, rounding), slot_type(variant.results["d"])
        sources = [slot_type(slot) for slot in variant.sources.values()]
        if words <= {"rn", "f32", "approx", "full", "NaN"}:
            return pure(lambda *values: codec.canonical(operation(*values).astype(np.float32, copy=False)))

        def run(*arrays: Array) -> Array:
            values = [codec.decode(array, type_) for array, type_ in zip(arrays, sources, strict=True)]
            if "ftz" in words:
                values = [codec.flush(value, result.element) for value in values]
            outcome = operation(*values)
            if "oob" in words:
                marks = [np.ascontiguousarray(array).view(np.uint16) == OUT_OF_BOUNDS for array in arrays[:2]]
                outcome = np.where(marks[0] | marks[1], 0, outcome)
            if "ftz" in words:
                outcome = codec.flush(codec.round_to(outcome, result.element, rounding), result.element)
            outcome = codec.clamp(outcome) if "sat" in words else codec.relu(outcome) if "relu" in words else outcome
            return codec.encode(outcome, result, rounding, saturate="satfinite" in words)

        return pure(run)

    return factory


def _is(variant: Variant, element: type) -> bool:
    return types_of(variant)[0].element is element


def _basic(name: str, function: _Operation) -> Callable[[Variant, str], _Operation]:
    def choose(variant: Variant, rounding: str) -> _Operation:
        if rounding == "rn" and (_is(variant, f32) or _is(variant, f64)):
            return function
        if _is(variant, f64):
            return functools.partial(exact.directed, name, rounding)
        if name == "add":
            return lambda a, b: exact.odd_sum(a, b, rounding)
        return lambda *values: function(*(value.astype(np.float64) for value in values))  # f64 has bits to spare.

    return choose


def _subtract(variant: Variant, rounding: str) -> _Operation:
    add = _basic("add", np.add)(variant, rounding)
    return np.subtract if add is np.add else lambda a, b: add(a, -b)


def _reciprocal(variant: Variant, rounding: str) -> _Operation:
    divide = _basic("div", np.divide)(variant, rounding)
    return lambda a: divide(np.ones_like(a), a)


def _fma(variant: Variant, rounding: str) -> _Operation:
    if _is(variant, f64):
        return functools.partial(exact.fma, rounding)
    return lambda a, b, c: exact.odd_sum(a.astype(np.float64) * b, c, rounding)


def extreme_of_two(name: str, words: tuple[str, ...] = ()) -> _Operation:
    """Return `min` or `max`. They ignore NaN unless `words` has "NaN", and order -0 below +0."""
    largest = name == "max"

    def pair(a: Array, b: Array) -> Any:
        picked = (np.maximum if largest else np.minimum)(a, b)
        if (ties := a == b).any():
            tied = unsigned(a) & unsigned(b) if largest else unsigned(a) | unsigned(b)
            picked = np.where(ties, tied.view(a.dtype), picked)
        if "NaN" in words or not np.isnan(picked).any():
            return picked
        return np.where(np.isnan(a), b, np.where(np.isnan(b), a, picked))

    return pair


def _extreme(variant: Variant, _: str) -> _Operation:
    pair, words = extreme_of_two(variant.name, variant.qualifiers), variant.qualifiers

    def extreme(*values: Array) -> Any:
        result = functools.reduce(pair, map(np.abs, values) if "abs" in words else values)
        return (
            np.where(np.signbit(values[0]) ^ np.signbit(values[1]), -result, result) if "xorsign" in words else result
        )

    return extreme


def _function(function: _Operation) -> Factory:
    return _arithmetic(
        lambda variant, _: (
            (lambda a: function(2 * np.pi * a.astype(np.float64))) if "2pi" in variant.qualifiers else function
        )
    )


def _testp(variant: Variant) -> Compute:
    def normal(a: Array) -> Any:  # PTX counts zero as normal.
        return np.isfinite(a) & ((a == 0) | (np.abs(a) >= np.finfo(a.dtype).tiny))

    tests: dict[str, Callable[..., Any]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        "normal": normal,
        "subnormal": lambda a: np.isfinite(a) & ~normal(a),
    }
    return pure(tests[variant.qualifiers[0]])


SEMANTICS: dict[str, Factory] = {
    "add": _arithmetic(_basic("add", np.add)),
    "sub": _arithmetic(_subtract),
    "mul": _arithmetic(_basic("mul", np.multiply)),
    "div": _arithmetic(_basic("div", np.divide)),
    "sqrt": _arithmetic(_basic("sqrt", np.sqrt)),
    "rcp": _arithmetic(_reciprocal),
    "fma": _arithmetic(_fma),
    "mad": _arithmetic(_fma),
    "min": _arithmetic(_extreme),
    "max": _arithmetic(_extreme),
    "abs": _function(np.abs),
    "neg": _function(np.negative),
    "rsqrt": _function(lambda a: 1 / np.sqrt(a.astype(np.float64))),
    "sin": _function(np.sin),
    "cos": _function(np.cos),
    "lg2": _function(np.log2),
    "ex2": _function(np.exp2),
    "tanh": _function(np.tanh),
    "copysign": lambda _: pure(lambda a, b: np.copysign(b, a)),
    "testp": _testp,
}
