"""Comparing and selecting."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Either
from ptxgen.sim.semantics import codec
from ptxgen.sim.semantics.base import Factory, chosen, elements, pure, slot_type, types_of
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, numpy_type

_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_COMBINE = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _test(variant: Variant) -> Callable[[Array, Array], Array]:
    """Return the comparison that an instruction makes. Packed operands are compared element by element."""
    name, type_ = variant.qualifiers[0], types_of(variant)[-1]
    if type_.kind != "float":
        compare = getattr(operator, _UNSIGNED.get(name, name))
        return lambda a, b: compare(elements(a, type_), elements(b, type_))

    def test(a: Array, b: Array) -> Any:
        a, b = codec.decode(a, type_), codec.decode(b, type_)
        if "ftz" in variant.qualifiers:
            a, b = codec.flush(a, type_.element), codec.flush(b, type_.element)
        if name in ("eq", "lt", "le", "gt", "ge", "neu"):  # As NumPy has them.
            return getattr(operator, name[:2])(a, b)
        unordered = np.isnan(a) | np.isnan(b)
        if name in ("nan", "num"):
            return unordered == (name == "nan")
        return np.where(unordered, name.endswith("u"), getattr(operator, name[:2])(a, b))

    return test


def _setp(variant: Variant) -> Compute:
    test, combine = _test(variant), _COMBINE.get(chosen(variant, _COMBINE))
    paired, is_packed = isinstance(variant.results["p"], Either), types_of(variant)[-1].lanes > 1

    def run(a: Array, b: Array, c: Array | None = None) -> Any:
        holds = test(a, b)
        results = [holds[::2], holds[1::2]] if is_packed else [holds, ~holds] if paired else [holds]
        results = [combine(result, c) for result in results] if combine and c is not None else results
        return results if paired else results[0]

    return pure(run)


def _set(variant: Variant) -> Compute:
    test, combine = _test(variant), _COMBINE.get(chosen(variant, _COMBINE))
    result, lanes = slot_type(variant.results["d"]), types_of(variant)[-1].lanes

    def run(a: Array, b: Array, c: Array | None = None) -> Any:
        holds = combine(test(a, b), np.repeat(c, lanes)) if combine and c is not None else test(a, b)
        if result.kind == "float":
            return codec.encode(holds.astype(np.float32), result)
        return (-holds.astype(f"i{result.bits // 8 // lanes}")).view(numpy_type(result))

    return pure(run)


def _slct(variant: Variant) -> Compute:
    type_, flushes = types_of(variant)[-1], "ftz" in variant.qualifiers
    return pure(lambda a, b, c: np.where((codec.flush(c, type_) if flushes else c) >= 0, a, b))


SEMANTICS: dict[str, Factory] = {
    "setp": _setp,
    "set": _set,
    "selp": lambda _: pure(lambda a, b, c: np.where(c, a, b)),
    "slct": _slct,
}
