"""Layouts and swizzles, in CuTe's terms. They are pure values that map numbers, arrays or registers alike."""

from ptxgen.layout.algebra import (
    blocked_product,
    coalesce,
    complement,
    composition,
    left_inverse,
    logical_divide,
    logical_product,
    raked_product,
    right_inverse,
    zipped_divide,
    zipped_product,
)
from ptxgen.layout.layout import Layout
from ptxgen.layout.swizzle import Swizzle, SwizzledLayout

__all__ = [
    "Layout",
    "Swizzle",
    "SwizzledLayout",
    "blocked_product",
    "coalesce",
    "complement",
    "composition",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "raked_product",
    "right_inverse",
    "zipped_divide",
    "zipped_product",
]
