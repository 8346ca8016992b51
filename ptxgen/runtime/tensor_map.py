"""Encoding tensor maps. The driver answers a broken rule with a bare status, so each rule is checked and named here."""

from typing import TYPE_CHECKING, Any

from ptxgen.driver.declarations import Constant
from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, dtype_title, holds
from ptxgen.formats.elements import NAMES
from ptxgen.ir.tensor_map import ANY_FILL, MAX_RANK, PACKED_FP4, PACKED_FP4_NEEDS, MapDescription, require
from ptxgen.isa.needs import HOPPER
from ptxgen.isa.types import TYPES
from ptxgen.runtime import foreign
from ptxgen.runtime.array import Array
from ptxgen.runtime.backend import HOST, Tiling
from ptxgen.runtime.foreign import View
from ptxgen.runtime.loan import Loan

if TYPE_CHECKING:
    from ptxgen.runtime.device import Device

_ELEMENTS = {as_dtype(name): name for name in NAMES if name in TYPES}

_BLACKWELL, _SMALL_BYTES, _LARGE_BIT = (100, 110, 120), 128 << 10, 85
"""On these families the driver can set this bit in the map of a small, strided tensor, and copies then fault now and
then. NVIDIA's release notes for driver 595.71.05 say to clear it, and name no release that does not need that.
"""


class EncodedMap:
    """A kernel's `TensorMap` argument. It keeps its array alive; `bytes` of it gives the 128 bytes.

    `_kind` is the same object for all maps of one device and one description, so that a launch checks them once.
    """

    __slots__ = ("_array", "_kind", "_owners", "_value", "description", "device")

    def __init__(
        self,
        device: "Device",
        encoded: bytes,
        owners: object,
        description: MapDescription | None = None,
        array: object = None,
    ) -> None:
        self.device, self.description, self._kind = device, description, device._kinds[description]
        self._value, self._owners, self._array = encoded, owners, array

    def __bytes__(self) -> bytes:
        return self._value

    def _detached(self) -> "EncodedMap":
        """The same map with no reference to its array, for a cache. A launch with it must pass the array too."""
        return EncodedMap(self.device, self._value, None, self.description)


class BorrowedMap(EncodedMap):
    """A map of another library's array, `_array`, which each launch borrows as it would a pointer's."""

    __slots__ = ()


class TorchMap(BorrowedMap):
    """A map of a torch tensor. Its class tells the fast launch path that the work goes on torch's stream."""

    __slots__ = ()


def borrowed(value: object) -> object:
    """The array that a launch argument stands for, if it is a map of another library's; otherwise the argument."""
    return value._array if isinstance(value, BorrowedMap) else value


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
    """Return a map whose element is the array's dtype.

    `read_as` gives a contiguous array's bytes a dtype and a shape.
    """
    loan, view = _look(device, array)
    if read_as:
        view = _read_as(view, view._replace(dtype=as_dtype(read_as[0]), shape=read_as[1], strides=None))
    rank, size = len(view.shape), view.dtype.itemsize
    require(1 <= rank <= MAX_RANK, f"the array has 1 to {MAX_RANK} axes, not {rank}; reshape it")
    require(size <= 8, f"an element has at most 8 bytes; view {view.dtype} as real numbers")
    require(fill != ANY_FILL, 'fill="any" is for a kernel\'s description; give "zero" or "nan"')
    element = _ELEMENTS.get(view.dtype, f"u{8 * size}")
    description = MapDescription.of(element, box, swizzle, promotion, steps, fill, padded, rank)
    return _map_of(loan, array, view, description)


def encode_described(
    device: "Device",
    array: object,
    description: MapDescription,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
) -> EncodedMap:
    """The map that a kernel describes, over the bytes of a contiguous array of any dtype and shape.

    `shape` counts the description's elements, and `strides` bytes.
    """
    loan, whole = _look(device, array)
    dtype = as_dtype(f"u{TYPES[description.element].bits}")
    view = _read_as(whole, whole._replace(dtype=dtype, shape=shape, strides=strides))
    return _map_of(loan, array, view, description)


def encode_argument(loan: Loan, array: object, view: View, description: MapDescription, what: str) -> bytes:
    """The bytes of the map for an array that a launch was given as the argument `what`."""
    if view.typed and not holds(view.dtype, TYPES[description.element]):
        held = dtype_title(view.dtype)
        raise InputError(f"{what} is a tensor map of {description.element}, but the array holds {held}; convert it.")
    try:
        return _encoded(loan, array, view, description)
    except InputError as error:
        raise InputError(f"{what}: {error}") from None


def require_agreement(made: MapDescription, wanted: MapDescription, what: str) -> None:
    """Refuse a map that would copy other values than the kernel describes. The L2 promotion is only a hint."""
    fields = ["box", "swizzle", "steps", "padded", *["fill"] * (wanted.fill != ANY_FILL)]
    stands_in = made.element in NAMES and holds(as_dtype(made.element), TYPES[wanted.element])
    if not (stands_in and made.bits == wanted.bits):
        fields.insert(0, "element")
    for name in fields:
        if (given := getattr(made, name)) != (described := getattr(wanted, name)):
            raise InputError(
                f"{what} is a tensor map with {name}={described}, but this map has {name}={given}. "
                "Pass the array itself, and the launch makes the right map."
            )


def _look(device: "Device", array: object) -> tuple[Loan, View]:
    HOPPER.require("A tensor map", device.target)
    loan = Loan(device, None, [array])
    return loan, loan.look(array, "The array of a tensor map")


def _extent(view: View) -> int:
    return sum((size - 1) * step for size, step in zip(view.shape, view.steps, strict=True)) + view.dtype.itemsize


def _read_as(whole: View, view: View) -> View:
    extent = _extent(view)
    require(whole.contiguous and extent <= whole.nbytes, f"the array must hold {extent} bytes in a row")
    return view


def _map_of(loan: Loan, array: Any, view: View, description: MapDescription) -> EncodedMap:
    encoded = _encoded(loan, array, view, description)
    if isinstance(array, Array):
        return EncodedMap(loan.device, encoded, loan.owners, description)
    kind = TorchMap if foreign.is_torch(array) else BorrowedMap
    return kind(loan.device, encoded, loan.owners, description, array)


def _encoded(loan: Loan, array: object, view: View, description: MapDescription) -> bytes:
    """Check the driver's rules and encode a map. The array's last axis is counted in the description's elements."""
    rank, alignment = len(description.box), description.alignment
    if description.element == PACKED_FP4:
        PACKED_FP4_NEEDS.require("A tensor map of e2m1x2", loan.device.target)
    require(len(view.shape) == rank, f"the box has {rank} axes, so the array must too, not {view.shape}; reshape it")
    (inner, *strides), row_bytes = view.steps[::-1], view.shape[-1] * view.dtype.itemsize
    width, rest = divmod(8 * row_bytes, description.bits)
    dims = [width, *view.shape[-2::-1]]

    require(not rest, f"a row of {row_bytes} bytes is no whole number of {description.element}")
    require(all(1 <= size <= 1 << 31 for size in dims), f"each axis has 1 to 2^31 elements, which {view.shape} breaks")
    require(inner == view.dtype.itemsize, "the last axis must be contiguous; transpose the array or copy it")
    require(view.address % alignment == 0, f"the array must be aligned to {alignment} bytes; copy it")
    # The stride of an axis of one element is never taken, but the driver checks it all the same.
    strides = [s + -s % alignment if size == 1 else s for s, size in zip(strides, dims[1:], strict=True)]
    require(
        all(0 <= stride < 1 << 40 and stride % alignment == 0 for stride in strides),
        f"the strides must be multiples of {alignment} bytes, from 0 to 2^40, not {strides[::-1]}; pad the rows",
    )
    require(not description.padded or width % 128 == 0, "padded rows come in whole boxes of 128 values")

    element = Constant[f"TENSOR_MAP_DATA_TYPE_{description.data_type}"]
    shape = dims, strides, description.box[::-1], description.steps[::-1]
    tiling = Tiling(loan.address(array, view), element, *shape, *description.codes)
    encoded = loan.device._backend.encode(tiling)
    on_blackwell = loan.device._backend.place != HOST and loan.device.target.family in _BLACKWELL
    if on_blackwell and not view.contiguous and _extent(view) < _SMALL_BYTES:
        return (int.from_bytes(encoded, "little") & ~(1 << _LARGE_BIT)).to_bytes(len(encoded), "little")
    return encoded
