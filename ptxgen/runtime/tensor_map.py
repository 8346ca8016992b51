"""Tensor maps. The driver answers a broken rule with a bare status, so each rule is checked and named here."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ptxgen.driver.declarations import Constant
from ptxgen.errors import InputError, unknown
from ptxgen.formats.dtypes import PACKED_FP4, as_dtype, dtype_title
from ptxgen.isa.needs import HOPPER, since
from ptxgen.runtime.backend import Tiling
from ptxgen.runtime.foreign import View
from ptxgen.runtime.loan import Loan

if TYPE_CHECKING:
    from ptxgen.runtime.device import Device

_SWIZZLES = {size: Constant[f"TENSOR_MAP_SWIZZLE_{f'{size}B' if size else 'NONE'}"] for size in (0, 32, 64, 128)}
_PROMOTIONS = {n: Constant[f"TENSOR_MAP_L2_PROMOTION_{f'L2_{n}B' if n else 'NONE'}"] for n in (0, 64, 128, 256)}
_FILLS = {
    "zero": Constant.TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    "nan": Constant.TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA,
}


class EncodedMap:
    """A kernel's `TensorMap` argument. It keeps its array alive; `bytes` of it gives the 128 bytes."""

    __slots__ = ("_kind", "_owners", "_value")

    def __init__(self, device: "Device", encoded: bytes, owners: object) -> None:
        self._kind, self._value, self._owners = device, encoded, owners

    def __bytes__(self) -> bytes:
        return self._value


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise InputError(f"In a tensor map, {rule}.")


def _choice(name: str, value: Any, choices: dict[Any, Constant]) -> int:
    if value not in list(choices):
        raise unknown(name, value, choices)
    return choices[value]


def _counts(name: str, given: Any, rank: int, most: int) -> list[int]:
    counts = list(given) if isinstance(given, Sequence) else [given]
    whole = all(isinstance(count, numbers.Integral) and 1 <= int(count) <= most for count in counts)
    _require(
        whole and len(counts) == rank, f"{name} has a number from 1 to {most} for each of {rank} axes, not {given}"
    )
    return [int(count) for count in reversed(counts)]


def _element(view: View, padded: bool) -> int:
    if view.dtype == PACKED_FP4:
        return Constant[f"TENSOR_MAP_DATA_TYPE_16U4_ALIGN{16 if padded else 8}B"]
    _require(not padded, f"padded=True is for e2m1x2, not for {view.dtype}")
    name = f"TENSOR_MAP_DATA_TYPE_{view.dtype.name.upper()}"
    _require(view.dtype.itemsize <= 8, f"an element has at most 8 bytes; view {view.dtype} as real numbers")
    return Constant[name if name in Constant.__members__ else f"TENSOR_MAP_DATA_TYPE_UINT{8 * view.dtype.itemsize}"]


def encode(
    device: "Device",
    array: object,
    box: object,
    swizzle: int,
    steps: object = None,
    fill: str = "zero",
    promotion: int = 0,
    padded: bool = False,
    read_as: tuple[str, tuple[int, ...]] | None = None,
) -> EncodedMap:
    """`read_as` is a dtype and a shape to give the bytes of a contiguous array."""
    HOPPER.require("A tensor map", device.target)
    loan = Loan(device, None, [array])
    view = loan.look(array, "The array of a tensor map")
    if read_as:
        whole, view = view, view._replace(dtype=as_dtype(read_as[0]), shape=read_as[1], strides=None)
        _require(whole.contiguous and view.nbytes <= whole.nbytes, f"the array must hold {view.nbytes} bytes in a row")
    rank, packed, alignment = len(view.shape), view.dtype == PACKED_FP4, 32 if padded else 16
    if packed:
        since("8.6", 100).require("A tensor map of e2m1x2", device.target)
    _require(1 <= rank <= 5, f"the array has 1 to 5 axes, not {rank}; reshape it")
    dims, (inner, *strides) = [view.shape[-1] << packed, *view.shape[-2::-1]], view.steps[::-1]
    boxes, strode = _counts("box", box, rank, 256), _counts("steps", [1] * rank if steps is None else steps, rank, 8)
    codes = _choice("swizzle", swizzle, _SWIZZLES), _choice("fill", fill, _FILLS)
    element, row_bits = _element(view, padded), boxes[0] * (4 if packed and not padded else 8 * view.dtype.itemsize)

    _require(all(1 <= size <= 1 << 31 for size in dims), f"each axis has 1 to 2^31 elements, which {view.shape} breaks")
    _require(inner == view.dtype.itemsize, "the last axis must be contiguous; transpose the array or copy it")
    _require(strode[0] == 1, "the last axis takes no step; make its step 1")
    _require(view.address % alignment == 0, f"the array must be aligned to {alignment} bytes; copy it")
    _require(
        all(0 <= stride < 1 << 40 and stride % alignment == 0 for stride in strides),
        f"the strides must be multiples of {alignment} bytes, from 0 to 2^40, not {strides[::-1]}; pad the rows",
    )
    _require(row_bits % 128 == 0, f"a row of the box must be a multiple of 16 bytes, not {row_bits / 8:g}")
    _require(not swizzle or row_bits <= 8 * swizzle, f"a row of {row_bits // 8} bytes is wider than the swizzle")
    _require(not padded or (dims[0] % 128, boxes[0]) == (0, 128), "padded rows come in whole boxes of 128 values")
    _require(not padded or swizzle in (0, 128), "padded rows take a swizzle of 0 or 128")
    is_float = Constant.TENSOR_MAP_DATA_TYPE_FLOAT16 <= element <= Constant.TENSOR_MAP_DATA_TYPE_BFLOAT16
    _require(fill != "nan" or is_float, f'fill="nan" needs floats of 16 bits or more, not {dtype_title(view.dtype)}')

    promoted = _choice("l2_promotion", promotion, _PROMOTIONS)
    tiling = Tiling(loan.address(array, view), element, dims, strides, boxes, strode, *codes, promoted)
    return EncodedMap(device, device._backend.encode(tiling), loan.lasting())
