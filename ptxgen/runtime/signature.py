"""What a kernel's text and manifest say about launching it, and the checks that follow from that."""

import math
import numbers
import struct

from ptxgen.errors import InputError
from ptxgen.ir import nodes
from ptxgen.ir.program import Argument, Program
from ptxgen.isa.targets import Dim3, Dims, Target, as_dim3
from ptxgen.isa.types import TYPES, integer_range

_FLOAT_FORMATS = {"f16": "<e", "f32": "<f", "f64": "<d"}


class Signature:
    def __init__(self, program: Program, entry: nodes.Function, target: Target) -> None:
        manifest = program.manifest
        self.name = entry.name
        self.params = entry.params
        self.typed = manifest is not None
        """Whether pointers can be told from 64-bit scalars."""
        self.arguments = manifest.arguments if manifest else tuple(Argument(p.name, p.type) for p in entry.params)
        self._target = target
        self._tuning = dict(entry.tuning)
        self._dynamic_shared = manifest.dynamic_shared if manifest else 0
        _, self._static_shared = nodes.lay_out(program.shared_variables(entry))

    def check_count(self, count: int) -> None:
        if count != len(self.arguments):
            names = ", ".join(argument.name for argument in self.arguments)
            raise InputError(f"{self.name} takes {len(self.arguments)} arguments ({names}); it was given {count}.")

    def grid(self, grid: Dims) -> Dim3:
        return as_dim3("grid", grid, 0, self._target.max_grid)

    def block(self, block: Dims | None) -> Dim3:
        required = self._tuning.get("reqntid")
        if block is None and required is None:
            raise InputError(f"{self.name} does not fix its block size; give one, such as block=128.")
        threads = as_dim3("block", required or () if block is None else block, 1, self._target.max_block)
        if required and threads != as_dim3("block", required, 1, self._target.max_block):
            raise InputError(f"{self.name} must be launched with a block of {required}, not {threads}.")
        limit = min(self._target.max_threads, math.prod(self._tuning.get("maxntid") or [self._target.max_threads]))
        if math.prod(threads) > limit:
            raise InputError(f"A block of {threads} has {math.prod(threads)} threads; {self.name} allows {limit}.")
        return threads

    def shared(self, shared: int | None) -> int:
        dynamic = self._dynamic_shared if shared is None else shared
        least, most = self._dynamic_shared, self._target.max_shared - self._static_shared
        if not isinstance(dynamic, numbers.Integral) or not least <= dynamic <= most:
            raise InputError(
                f"{self.name} takes {least} to {most} bytes of dynamic shared memory on {self._target}, not {dynamic!r}."
            )
        return int(dynamic)


def pack_scalar(value: object, param: nodes.Variable, what: str) -> bytes:
    """A number, or the raw bytes of any parameter."""
    if isinstance(value, bytes) or param.dims or param.type not in TYPES:
        if not isinstance(value, bytes) or len(value) != param.nbytes:
            raise InputError(f"{what} takes {param.nbytes} bytes; pass a bytes object of that length.")
        return value
    type_ = TYPES[param.type]
    # Compilers declare a float parameter as plain bits.
    floating = type_.kind == "float" or (type_.kind == "bits" and not isinstance(value, numbers.Integral))
    if floating and isinstance(value, numbers.Real) and (layout := _FLOAT_FORMATS.get(f"f{type_.bits}")):
        try:
            return struct.pack(layout, value)
        except (OverflowError, struct.error):
            raise InputError(f"{what} is too large for f{type_.bits}: {value!r}.") from None
    allowed = integer_range(type_)
    if floating or not isinstance(value, numbers.Integral):
        raise InputError(f"{what} must be a {'number' if floating else 'whole number'} ({type_}), not {value!r}.")
    if int(value) not in allowed:
        raise InputError(f"{what} is {type_}, which holds {allowed[0]} to {allowed[-1]}, not {value}.")
    return (int(value) % (1 << type_.bits)).to_bytes(param.nbytes, "little")
