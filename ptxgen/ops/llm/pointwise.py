"""A caller's function, applied to each element."""

import math
import numbers
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import float_name
from ptxgen.kernels.llm import setups
from ptxgen.kernels.llm.elementwise import SCALAR, Elementwise, Function
from ptxgen.ops.homes import is_traced
from ptxgen.ops.llm.call import Call
from ptxgen.runtime.device import Device

_kernel_of = lru_cache(maxsize=256)(Elementwise)


def elementwise(function: Function, *operands: Any, out_dtype: Any = None, device: Device | str | None = None) -> Any:
    """`function(k, *values)` for each element of arrays of one shape. An operand may also be a number.

    The function runs when its kernel is built, on registers of f32. The result has the first array's dtype.
    """
    if any(map(is_traced, operands)):
        from ptxgen.ops import torch_llm

        return torch_llm.trace_elementwise(function, operands, out_dtype, device)
    return run_elementwise(function, operands, out_dtype, device)


def run_elementwise(function: Function, operands: Sequence[Any], out_dtype: Any, device: Device | str | None) -> Any:
    places = [place for place, x in enumerate(operands) if not isinstance(x, numbers.Real)]
    if not callable(function) or not places:
        raise InputError("elementwise takes a function, and then its operands, of which at least one is an array.")
    first = (call := Call(f"Operand {places[0]}", operands[places[0]], device)).first
    arrays = {place: call.given(f"Operand {place}", operands[place]) for place in places}
    for given in arrays.values():
        if given.shape != first.shape:
            raise InputError(f"{given.name} is {given.shape}, and the first array {first.shape}; broadcast them first.")
    kinds = ",".join(arrays[place].kind if place in arrays else SCALAR for place in range(len(operands)))
    dtype, count = first.kind if out_dtype is None else float_name(out_dtype, "out_dtype"), math.prod(first.shape)
    setup = setups.elementwise(_kernel_of(function), count, kinds, dtype)
    with call.on_stream():
        values = [call.take(arrays[place]) if place in arrays else float(x) for place, x in enumerate(operands)]
        call.launch(setup, out := call.empty(first.shape, dtype), *values, count)
        return call.home.give(out)
