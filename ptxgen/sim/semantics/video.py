"""The video instructions, as the manual's pseudocode defines them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ptxgen.ir.nodes import Operand, Part
from ptxgen.isa.forms import Variant
from ptxgen.sim.semantics.base import chosen, pure, types_of
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array

_Binary = Callable[[Array, Array], Any]

_OPERATIONS: dict[str, _Binary] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vmin": np.minimum,
    "vmax": np.maximum,
    "vavrg": lambda a, b: (a + b + (a + b >= 0)) >> 1,
    "vshl": lambda a, b: (a << b) << 30 >> 30,  # The intermediate result has 34 bits.
    "vshr": np.right_shift,
}
_TESTS: dict[str, _Binary] = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SECONDARY: dict[str, _Binary] = {"add": np.add, "min": np.minimum, "max": np.maximum}


def _place(selector: str) -> tuple[int, int]:
    """The lowest bit and the width of what a scalar selector such as "h1" names."""
    bits = {"": 32, "b": 8, "h": 16}[selector[:1]]
    return int(selector[1:] or 0) * bits, bits


def _field(words: Array, start: int, bits: int, signed: bool) -> Array:
    field = words.astype(np.int64) >> start & (1 << bits) - 1
    return field - (field >> bits - 1 << bits) if signed else field


def _clamped(values: Array, bits: int, signed: bool) -> Array:
    return values.clip(-(signed << bits - 1), (1 << bits - signed) - 1)


def _merged(words: Array, values: Array, start: int, bits: int) -> Array:
    mask = (1 << bits) - 1 << start
    return words.astype(np.int64) & ~mask | values << start & mask


def meaning(variant: Variant, operands: Sequence[Operand]) -> Compute:
    """Return the function that computes one video instruction, with the selectors that its operands carry."""
    parts = [operand if isinstance(operand, Part) else Part("") for operand in operands]
    signs = [False, *(type_.kind == "signed" for type_ in types_of(variant))][-3:]  # vset has no type for its result.
    family = _multiply_add if variant.name == "vmad" else _packed if variant.name[-1] in "24" else _scalar
    function = family(variant, parts, signs)
    return pure(lambda *sources: function(*sources).astype(np.uint32))


def _operation(variant: Variant) -> _Binary:
    if test := chosen(variant, _TESTS):
        return lambda a, b: _TESTS[test](a, b).astype(np.int64)
    operation = _OPERATIONS[variant.name.rstrip("24")]
    if mode := chosen(variant, ("clamp", "wrap")):
        return lambda a, b: operation(a, np.minimum(b, 32) if mode == "clamp" else b & 31)
    return operation


def _scalar(variant: Variant, parts: list[Part], signs: list[bool]) -> Callable[..., Array]:
    operation, secondary = _operation(variant), _SECONDARY.get(chosen(variant, _SECONDARY))
    to, of_a, of_b = (_place(part.selector) for part in parts[:3])

    def run(a: Array, b: Array, *c: Array) -> Any:
        result = operation(_field(a, *of_a, signs[1]), _field(b, *of_b, signs[2]))
        if "sat" in variant.qualifiers:
            result = _clamped(result, to[1], signs[0])
        if secondary:
            return secondary(result, _field(c[0], 0, 32, signs[0]))
        return _merged(c[0], result, *to) if c else result

    return run


def _multiply_add(variant: Variant, parts: list[Part], signs: list[bool]) -> Callable[..., Array]:
    _, first, second, addend = parts
    negates_product = first.negated != second.negated
    signed = signs[1] or signs[2] or negates_product or addend.negated
    shift = int(chosen(variant, ("shr7", "shr15"), "shr0")[3:])

    def run(a: Array, b: Array, c: Array) -> Array:
        # Python's integers, since the sum can take 66 bits.
        product = _field(a, *_place(first.selector), signs[1]).astype(object)
        product *= _field(b, *_place(second.selector), signs[2])
        added = _field(c, 0, 32, signed) * (-1 if addend.negated else 1) + ("po" in variant.qualifiers)
        result = ((-product if negates_product else product) + added) >> shift
        return (_clamped(result, 32, signed) if "sat" in variant.qualifiers else result) & 0xFFFFFFFF

    return run


def _packed(variant: Variant, parts: list[Part], signs: list[bool]) -> Callable[..., Array]:
    operation, lanes = _operation(variant), int(variant.name[-1])
    bits = 32 // lanes
    defaults = range(lanes), range(lanes), range(lanes, 2 * lanes)
    written, of_a, of_b = (
        [int(digit) for digit in reversed(part.selector[1:])] or default
        for part, default in zip(parts, defaults, strict=False)
    )

    def run(a: Array, b: Array, c: Array) -> Array:
        def pick(number: int, signed: bool) -> Array:
            return _field(b if number >= lanes else a, number % lanes * bits, bits, signed)

        for lane in written:
            result = operation(pick(of_a[lane], signs[1]), pick(of_b[lane], signs[2]))
            if "sat" in variant.qualifiers:
                result = _clamped(result, bits, signs[0])
            c = c + result if "add" in variant.qualifiers else _merged(c, result, lane * bits, bits)
        return c

    return run
