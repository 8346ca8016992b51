"""Turning the constants in PTX text into bits."""

import numpy as np

from ptxgen.ir.nodes import Float
from ptxgen.isa import types


def constant_bits(constant: int | Float, type_: types.Type) -> int:
    if isinstance(constant, int):
        return int(constant != 0) if type_ is types.pred else constant % (1 << type_.bits)
    if constant.width == type_.bits:
        return constant.bits
    value, size = np.array(constant.bits, f"u{constant.width // 8}"), min(8, max(2, type_.bits // 8))
    with np.errstate(all="ignore"):
        return int(value.view(f"f{value.itemsize}").astype(f"f{size}").view(f"u{size}")) % (1 << type_.bits)
