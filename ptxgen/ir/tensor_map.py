"""The description of a tensor map without its array, as a manifest holds it, and the rules that it must keep."""

import numbers
from collections.abc import Sequence
from typing import Any

from attrs import frozen

from ptxgen.errors import InputError, unknown
from ptxgen.isa.needs import since
from ptxgen.isa.types import TYPES

MAX_RANK = 5
SWIZZLES = 0, 32, 64, 128
L2_PROMOTIONS = 0, 64, 128, 256
FILLS = "zero", "nan"
"""The choices of fill. As for the swizzle and the L2 promotion, a choice's position is the driver's code for it."""
ANY_FILL = "any"
"""Describes a map whose fill the kernel leaves to its caller. A launch that makes the map fills with zeros."""

PACKED_FP4 = "e2m1x2"
PACKED_FP4_NEEDS = since("8.6", 100)
_FLOATS = {"f16": "FLOAT16", "bf16": "BFLOAT16", "f32": "FLOAT32", "tf32": "FLOAT32", "f64": "FLOAT64"}
_DATA_TYPES = _FLOATS | {"s32": "INT32", "s64": "INT64"}


def require(condition: object, rule: str) -> None:
    if not condition:
        raise InputError(f"In a tensor map, {rule}.")


@frozen
class MapDescription:
    """How tensor copies read an array. Axes are in NumPy's order; a box of e2m1x2 counts 4-bit values."""

    element: str
    box: tuple[int, ...]
    swizzle: int
    l2_promotion: int
    steps: tuple[int, ...]
    fill: str
    padded: bool

    @classmethod
    def of(
        cls,
        element: str,
        box: object,
        swizzle: object = 0,
        l2_promotion: object = 0,
        steps: object = None,
        fill: object = "zero",
        padded: object = False,
        rank: int | None = None,
    ) -> "MapDescription":
        """Return the description for a user's values, or raise an error that names the broken rule.

        `rank` defaults to the number of the box's axes.
        """
        require(element in TYPES, f"an element is one of PTX's types, not {element!r}")
        require(8 <= TYPES[element].bits <= 64, f"an element has 1 to 8 bytes, which {element} does not")
        if rank is None:
            rank = len(box) if isinstance(box, Sequence) else 1
            require(1 <= rank <= MAX_RANK, f"the box has 1 to {MAX_RANK} axes, not {rank}")
        description = cls(
            element,
            _counts("box", box, rank, 256),
            SWIZZLES[_position("swizzle", swizzle, SWIZZLES)],
            L2_PROMOTIONS[_position("l2_promotion", l2_promotion, L2_PROMOTIONS)],
            _counts("steps", [1] * rank if steps is None else steps, rank, 8),
            (*FILLS, ANY_FILL)[_position("fill", fill, (*FILLS, ANY_FILL))],
            bool(padded),
        )
        description._check()
        return description

    def _check(self) -> None:
        element, swizzle, padded = self.element, self.swizzle, self.padded
        row_bits = self.box[-1] * (8 if padded else self.bits)
        require(not padded or element == PACKED_FP4, f"padded=True is for e2m1x2, not for {element}")
        require(self.steps[-1] == 1, "the last axis takes no step; make its step 1")
        require(row_bits % 128 == 0, f"a row of the box must be a multiple of 16 bytes, not {row_bits / 8:g}")
        require(not swizzle or row_bits <= 8 * swizzle, f"a row of {row_bits // 8} bytes is wider than the swizzle")
        require(not padded or self.box[-1] == 128, "padded rows come in whole boxes of 128 values")
        require(not padded or swizzle in (0, 128), "padded rows take a swizzle of 0 or 128")
        require(self.fill != "nan" or element in _FLOATS, f'fill="nan" needs floats of 16 bits or more, not {element}')

    @property
    def bits(self) -> int:
        """The size in global memory of one of the values that the box counts."""
        return 4 if self.element == PACKED_FP4 else TYPES[self.element].bits

    @property
    def alignment(self) -> int:
        """The bytes that the array's address and strides must be multiples of."""
        return 32 if self.padded else 16

    @property
    def data_type(self) -> str:
        """The element's name in cuda.h, after `CU_TENSOR_MAP_DATA_TYPE_`."""
        if self.element == PACKED_FP4:
            return f"16U4_ALIGN{16 if self.padded else 8}B"
        return _DATA_TYPES.get(self.element, f"UINT{self.bits}")

    @property
    def codes(self) -> tuple[int, int, int]:
        """The driver's codes for the swizzle, the fill and the L2 promotion."""
        return SWIZZLES.index(self.swizzle), int(self.fill == "nan"), L2_PROMOTIONS.index(self.l2_promotion)


def _position(name: str, value: object, choices: Sequence[object]) -> int:
    if not isinstance(value, numbers.Integral | str) or value not in choices:
        raise unknown(name, value, choices)
    return choices.index(value)


def _counts(name: str, given: object, rank: int, most: int) -> tuple[int, ...]:
    counts: list[Any] = list(given) if isinstance(given, Sequence) else [given]
    whole = all(isinstance(count, numbers.Integral) and 1 <= int(count) <= most for count in counts)
    require(whole and len(counts) == rank, f"{name} has a number from 1 to {most} for each of {rank} axes, not {given}")
    return tuple(map(int, counts))
