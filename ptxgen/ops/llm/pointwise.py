"""A caller's function, applied to each element."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import float_name
from ptxgen.kernels.llm import launches
from ptxgen.kernels.llm.elementwise import SCALAR, Elementwise, Function
from ptxgen.ops import tracing
from ptxgen.ops.call import Call
from ptxgen.ops.results import Wanted
from ptxgen.ops.tracing import DType, Tensor, is_traced, torch_op
from ptxgen.runtime.device import Device

_kernel_of = lru_cache(maxsize=256)(Elementwise)
_TRACED: list[Function] = []
"""The functions that have been traced. A graph names one by its place here."""


def elementwise(
    function: Function, *operands: Any, out_dtype: Any = None, out: Any = None, device: Device | str | None = None
) -> Any:
    """Apply `function(k, *values)` to each element of arrays of one shape, and return the results.

    An operand may also be a number. The function is called while its kernel is built, with the builder and an f32
    register for each operand. The result has the first array's dtype, or `out_dtype`.
    """
    wanted = Wanted(out_dtype, out=out)
    if not any(map(is_traced, operands)):
        return run_elementwise(function, operands, wanted, device)
    arrays = [x.detach() if hasattr(x, "detach") else None for x in operands]
    scalars = [0.0 if hasattr(x, "detach") else float(x) for x in operands]
    dtype = tracing.torch_dtype(wanted.dtype_or(next(x.dtype for x in arrays if x is not None)))
    return tracing.into(out, tracing.trace("elementwise", device, _place_of(function), arrays, scalars, dtype))


def run_elementwise(function: Function, operands: Sequence[Any], wanted: Wanted, device: Device | str | None) -> Any:
    places = [place for place, x in enumerate(operands) if not isinstance(x, numbers.Real)]
    if not callable(function) or not places:
        raise InputError("elementwise takes a function, and then its operands, of which at least one is an array.")
    first = (call := Call(f"Operand {places[0]}", operands[places[0]], device)).first
    arrays = {places[0]: first} | {place: call.given(f"Operand {place}", operands[place]) for place in places[1:]}
    for given in arrays.values():
        if given.shape != first.shape:
            raise InputError(f"{given.name} is {given.shape}, and the first array {first.shape}; broadcast them first.")
    kinds = ",".join(arrays[place].floats if place in arrays else SCALAR for place in range(len(operands)))
    dtype = float_name(wanted.dtype_or(first.dtype), "out_dtype")
    launch = launches.elementwise(_kernel_of(function), math.prod(first.shape), kinds, dtype)
    with call:
        result = call.output(first.shape, dtype, wanted.out, over=[*arrays.values()])
        call.run(launch, out=result, **{f"x{place}": arrays.get(place) or float(x) for place, x in enumerate(operands)})
        return call.give(result)


@tracing.at_trace_time
def _place_of(function: Function) -> int:
    if function not in _TRACED:
        _TRACED.append(function)
    return _TRACED.index(function)


def _fake_elementwise(arrays: list[Any], out_dtype: Any, **_: Any) -> Any:
    first = next(array for array in arrays if array is not None)
    return first.new_empty(first.shape, dtype=out_dtype)


@torch_op("elementwise", _fake_elementwise)
def _elementwise(
    function: int, arrays: list[Tensor | None], numbers: list[float], out_dtype: DType, on: str | None = None
) -> Tensor:
    if not 0 <= function < len(_TRACED):
        raise InputError("This graph's elementwise function belongs to another process; trace it again in this one.")
    operands = [number if array is None else array for array, number in zip(arrays, numbers, strict=True)]
    return run_elementwise(_TRACED[function], operands, Wanted(out_dtype), on)
