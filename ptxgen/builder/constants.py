"""Python numbers as PTX constants."""

import math
import numbers
import struct

from ptxgen.errors import BuildError
from ptxgen.ir.nodes import Float
from ptxgen.isa.types import Type, f32, f64, integer_range


def constant(value: object, type_: Type) -> int | Float:
    """A number that the type cannot hold is refused, never wrapped."""
    if type_ in (f32, f64) and isinstance(value, numbers.Real):
        try:
            packed = struct.pack("<f" if type_ is f32 else "<d", value)
        except (OverflowError, struct.error):
            raise BuildError(f"{value} is too large for {type_}; write math.inf for infinity.") from None
        # The sign of a computed NaN depends on the host.
        bits = (1 << (type_.bits - 1)) - 1 if math.isnan(value) else int.from_bytes(packed, "little")
        return Float(bits, type_.bits)
    if not isinstance(value, numbers.Real):
        raise BuildError(f"Expected a {type_} register or a number, not a {type(value).__name__}.")
    if type_.kind == "float":
        raise BuildError(f'PTX has no {type_} constants; convert an f32 one: k.cvt("{type_}", k.mov(f32, {value})).')
    if not isinstance(value, numbers.Integral):
        raise BuildError(f"{value} is not a whole number, so it is no {type_}; convert the register with k.cvt first.")
    allowed = integer_range(type_)
    if int(value) not in allowed:
        raise BuildError(f"{value} does not fit {type_}, which holds {allowed[0]} to {allowed[-1]}; use another type.")
    return int(value)
