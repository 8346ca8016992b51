"""The sizes that the kernels take, which both a build and the host check."""

import numbers
from typing import Any, Literal

from ptxgen.builder.convert.formats import FORMATS
from ptxgen.errors import InputError
from ptxgen.isa.types import f32

Half = Literal["bf16", "f16"]
Align = Literal[1, 2, 4, 8]
"""A number of elements that every row starts at a multiple of."""

MAX_POSITIONS = 2**24
"""An f32 holds every position."""
MAX_GRID_SIDE = 65535
"""Along y and z."""


def require_size(name: str, value: Any, most: int, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
    return int(value)


def require_number(name: str, value: Any, least: float = 0, most: float = FORMATS[f32].largest) -> float:
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise InputError(f"{name} must be a number from {least:.3g} to {most:.3g}, not {value!r}.")
    return float(value)


def group_of(heads: int, kv_heads: int) -> int:
    """How many query heads share a head of keys and values."""
    if require_size("heads", heads, 4096) % require_size("kv_heads", kv_heads, 4096):
        raise InputError(f"{heads} query heads cannot share {kv_heads} heads of keys evenly; give a multiple of those.")
    return heads // kv_heads
