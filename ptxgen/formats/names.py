"""The names of the float formats that kernels take as parameters."""

from typing import Literal, get_args

from ptxgen.isa.types import TYPES, Type

FloatName = Literal["bf16", "f16", "f32"]
"""The formats that values are quantised from and restored to."""

FLOAT_NAMES: tuple[FloatName, ...] = get_args(FloatName)


def float_type(name: FloatName) -> Type:
    return TYPES[name]
