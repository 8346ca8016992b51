"""Checking the Python values of a call against a variant's operands."""

import numbers
from collections.abc import Mapping
from typing import Any

from ptxgen.builder.calls.parameters import inputs
from ptxgen.builder.calls.vocabulary import accumulates
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg, Var, how_to_get
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Memory, Slot, Tensor, Value, Values
from ptxgen.isa.types import Type, is_integer, raw


class Mismatch(Exception):
    """An operand that is not what its slot takes. `progress` ranks the variants by how far a call fits them."""

    operand = ""
    progress: tuple[int, int] = (0, 0)

    def __init__(self, wanted: str, given: str, depth: int = 0, advice: str = "") -> None:
        self.wanted, self.given, self.depth, self.advice = wanted, given, depth, advice


class Fit:
    """A call that fits a variant. `types` holds what each type variable stands for in it.

    A bit type in the spelling takes any type of its width, and the result keeps that type.
    """

    def __init__(self, variant: Variant, values: Mapping[str, Any], declared: bool) -> None:
        self.variant = variant
        self.types: dict[str, Type] = {}
        self.liberties = 0
        """The number of operands whose type or space is more specific than the spelling's. The fewest wins."""
        self._declared = declared
        self._stored: set[str] = set()
        for position, (name, slot) in enumerate(inputs(variant).items()):
            try:
                self._check(slot, values[name], assigned=accumulates(variant.name) and name in variant.results)
                if name == "src_size" and isinstance(values[name], int) and values[name] > values["size"]:
                    raise Mismatch(f"at most the size, {values['size']}", str(values[name]), 3)
            except Mismatch as mismatch:
                mismatch.operand, mismatch.progress = name, (position, mismatch.depth)
                raise

    def type_of(self, slot: Value) -> Type:
        return self.types.get(slot.variable or "", slot.type)

    def _check(self, slot: Slot, value: Any, assigned: bool) -> None:
        if isinstance(slot, Memory):
            self._pointer(slot, value)
        elif isinstance(slot, Tensor):
            if not is_list(value) or len(value) != 2 or not isinstance(value[0], Ptr):
                raise Mismatch("(a pointer to a tensor map, its coordinates)", describe(value))
            self._check(slot.coordinates, value[1], False)
        elif isinstance(slot, Values):
            items = value if is_list(value) else [value]
            if len(items) != len(slot.items):
                raise Mismatch(f"{len(slot.items)} registers", str(len(items)), 1)
            if assigned and not all(isinstance(item, Var) for item in items):
                raise Mismatch("variables, made with k.vars", "other values, which are immutable", 2)
            for item, part in zip(slot.items, items, strict=True):
                self._value(item, part)
        else:
            assert isinstance(slot, Value)
            if is_list(value) and len(value) != 1:
                raise Mismatch("1 register", str(len(value)), 1)
            self._value(slot, value[0] if is_list(value) else value)

    def _pointer(self, slot: Memory, value: Any) -> None:
        if not isinstance(value, Ptr):
            raise Mismatch("a pointer", describe(value), 0, "One comes from a Ptr argument or from k.shared.")
        if value.space != slot.space:
            if (value.space, slot.space) != ("shared", "shared::cluster"):
                advice = "k.cvta makes a pointer generic." * (slot.space == "generic")
                raise Mismatch(f"a pointer to {slot.space} memory", f"one to {value.space} memory", 1, advice)
            self.liberties += 1
        if slot.holds:
            if slot.holds.type not in (value.element, raw(value.element)):
                raise Mismatch(f"a Ptr[{slot.holds.type}]", f"a Ptr[{value.element}]", 2, "See ptr.view.")
            self._bind(slot.holds, value.element)
            self._stored.add("T")

    def _bind(self, slot: Value, type_: Type) -> None:
        self.liberties += type_ is not slot.type
        if slot.variable:
            self.types[slot.variable] = type_

    def _value(self, slot: Value, value: Any) -> None:
        wanted = self.type_of(slot)
        if not isinstance(value, Reg):
            if not isinstance(value, numbers.Real):
                raise Mismatch(str(wanted), describe(value), 2)
            if slot.constant_only and (refusal := slot.refusal(value)):
                raise Mismatch(refusal.removeprefix("must be ").rpartition(", not")[0], str(value), 3)
            return
        given = value.type
        if slot.constant_only:
            raise Mismatch("a constant", "a register", 2)
        if slot.variable in self.types:
            # Memory of a bit type takes any value of its width, and any memory takes plain bits.
            fits = given is wanted or (slot.variable in self._stored and (raw(given) is wanted or given is raw(wanted)))
        elif slot.variable and not (self._declared and given is raw(wanted)):
            if fits := wanted in (given, raw(given)):
                self._bind(slot, given)
        else:
            fits = wanted in (given, raw(given)) or given is raw(wanted)
            fits |= slot.or_wider and is_integer(given) and is_integer(wanted) and given.bits > wanted.bits
        if not fits:
            raise Mismatch(str(wanted), str(given), 2, how_to_get(wanted, given))


def is_list(value: object) -> bool:
    return isinstance(value, (list, tuple))


def describe(value: object) -> str:
    if isinstance(value, Reg):
        return str(value.type)
    return "a pointer" if isinstance(value, Ptr) else repr(value) if len(repr(value)) < 40 else type(value).__name__
