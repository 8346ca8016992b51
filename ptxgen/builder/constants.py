"""Python numbers as PTX constants."""

import math
import numbers
import struct

from ptxgen.errors import BuildError
from ptxgen.ir.nodes import Float
from ptxgen.isa.types import TYPES, Type, bf16, f16, f32, f64, integer_range

_RANGES = {type_: integer_range(type_) for type_ in TYPES.values() if type_.kind not in ("float", "packed")}
_LAYOUTS: dict[Type, str] = {f16: "<e", f32: "<f", f64: "<d"}


def constant(value: object, type_: Type) -> int | Float:
    """Return a number as a PTX constant of that type. A packed type gets it in every lane.

    A number that the type cannot hold is refused, never wrapped.
    """
    if type(value) is int and value in _RANGES.get(type_, ()):
        return value
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise BuildError(f"Expected a {type_} register or a number, not a {type(value).__name__}.")
    if type_ is f32 or type_ is f64:
        return Float(_float_bits(value, type_), type_.bits)
    if type_ not in _RANGES:
        element = type_.element
        if element.kind == "float" and element not in (f16, bf16, f32):
            raise BuildError(f"PTX has no {type_} constants; make one with k.convert, or view the bits of a k.mov.")
        lane = bits_of(value, element)
        return sum(lane << (element.bits * i) for i in range(type_.lanes))
    if not isinstance(value, numbers.Integral):
        raise BuildError(f"{value} is not a whole number, so it is no {type_}; convert the register with k.cvt first.")
    allowed = _RANGES[type_]
    if int(value) not in allowed:
        raise BuildError(f"{value} does not fit {type_}, which holds {allowed[0]} to {allowed[-1]}; use another type.")
    return int(value)


def bits_of(value: object, type_: Type) -> int:
    """Return the bits of a number as memory holds it in that type."""
    if type_ in (f16, bf16) and isinstance(value, numbers.Real):
        return _float_bits(value, type_)
    found = constant(value, type_)
    return found.bits if isinstance(found, Float) else found % (1 << type_.bits)


def _float_bits(value: "float | numbers.Real", type_: Type) -> int:
    try:
        number = float(value)
        if number != number:  # The sign of a computed NaN depends on the host.
            return (1 << (type_.bits - 1)) - 1
        if type_ is not bf16:
            return int.from_bytes(struct.pack(_LAYOUTS[type_], number), "little")
        if math.isfinite(number):  # Rounded once, which a detour through f32 would not do.
            step = 2.0 ** (max(math.frexp(number)[1], -125) - 8)
            number = math.copysign(round(number / step) * step, number)
        return int.from_bytes(struct.pack("<f", number), "little") >> 16
    except (OverflowError, struct.error):
        raise BuildError(f"{value} is too large for {type_}; write math.inf for infinity.") from None
