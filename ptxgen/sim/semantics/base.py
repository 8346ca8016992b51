"""Types and helpers for writing an instruction's semantics."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ptxgen.errors import UnsupportedError
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Either, Memory, Slot, Value, Values
from ptxgen.isa.types import TYPES, Type
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, numpy_type

Factory = Callable[[Variant], Compute]


def pure(function: Callable[..., Any]) -> Compute:
    """Return the semantics of an instruction whose result in each lane depends on that lane's sources alone."""
    return lambda _, *sources: function(*sources)


def by_name(variant: Variant, function: Callable[..., Any]) -> Compute:
    """Return semantics that call `function` with the batch, and each source by its name. Cache policies are ignored."""
    names = list(variant.sources)
    return lambda batch, *sources: function(
        batch, **{n: s for n, s in zip(names, sources, strict=True) if n != "policy"}
    )


def nothing(_: Variant) -> Compute:
    return lambda batch, *sources: None


def space_of(variant: Variant, operand: str) -> str:
    slot = variant.sources[operand]
    assert isinstance(slot, Memory)
    return slot.space


def types_of(variant: Variant) -> list[Type]:
    return [TYPES[qualifier] for qualifier in variant.qualifiers if qualifier in TYPES]


def last_type(variant: Variant) -> np.dtype[Any]:
    return numpy_type(types_of(variant)[-1])


def slot_type(slot: Slot) -> Type:
    first = slot.items[0] if isinstance(slot, Values | Either) else slot
    assert isinstance(first, Value)
    return first.type


def chosen(variant: Variant, words: Any, default: str = "") -> str:
    """Return the one of `words` that the spelling has, or else `default`."""
    return next((qualifier for qualifier in variant.qualifiers if qualifier in words), default)


def elements(array: Array, type_: Type) -> Array:
    """Return the elements of a packed register, one after the other."""
    return np.ascontiguousarray(array).view(numpy_type(type_.element)) if type_.lanes > 1 else array


def refuse(variant: Variant, why: str = "") -> NoReturn:
    raise UnsupportedError(f"The simulator cannot run {variant.spelling}{f': {why}' if why else ''}.")
