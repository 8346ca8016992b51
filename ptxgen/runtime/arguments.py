"""Checking one argument of a launch, and turning it into what the launcher packs."""

import contextlib
import math
import numbers
import struct
from typing import Any

import numpy as np

from ptxgen.driver.declarations import TENSOR_MAP_BYTES
from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, dtype_title, holds
from ptxgen.ir.program import TENSOR_MAP
from ptxgen.isa.types import TYPES, Type, b32, b64, bf16, f16, f32, f64, integer_range, raw
from ptxgen.runtime import foreign, tensor_map
from ptxgen.runtime.array import Array
from ptxgen.runtime.backend import HOST
from ptxgen.runtime.loan import Loan
from ptxgen.runtime.signature import Signature
from ptxgen.runtime.tensor_map import BorrowedMap, EncodedMap

_INTEGER_CODES = {8: "B", 16: "H", 32: "I", 64: "Q"}
_INTEGERS = int, bool, np.int32, np.int64, np.uint32, np.uint64
_KEPT_MAPS = 1024
_HOST_ALIGNMENT = 16
"""NumPy aligns arrays to only 16 bytes, so on the simulator a host array with that alignment passes for any."""


class Slot:
    """One parameter of a kernel. `take` checks a value for it, and returns what the launcher packs.

    The kinds of array that have passed are noted, so that later launches can accept their like without checking. A
    value whose class is in `scalars` needs only its range checked, which `struct` does with the format `code`. `maps`
    caches the tensor maps of a described argument by their arrays' addresses and layouts, and holds no array.
    """

    def __init__(self, signature: Signature, position: int) -> None:
        self._argument = argument = signature.arguments[position]
        self._size, self._typed = signature.sizes[position], signature.manifest is not None
        self._what = f"Argument {position} ({argument.name}) of {signature.name}"
        self._type = type_ = TYPES.get(argument.type)
        self.scalars: tuple[type, ...] = ()
        if type_ in (f32, f64):
            self.code, self.scalars = "f" if type_ is f32 else "d", (float, int, np.float32, np.float64)
        elif type_ and type_.bits in _INTEGER_CODES:
            self.code = _INTEGER_CODES[type_.bits].lower() if type_.kind == "signed" else _INTEGER_CODES[type_.bits]
            self.scalars = _INTEGERS if type_.kind in ("signed", "unsigned", "bits") else ()
        else:
            self.code = f"{self._size}s"
        self.own: type = Array if type_ else EncodedMap
        self.tensors: set[type] = set()
        self.kinds: set[object] = set()
        self.mask = argument.alignment - 1
        self.maps: dict[object, bytes] | None = {} if argument.tensor_map else None

    def take(self, value: Any, loan: Loan) -> object:
        what, type_ = self._what, self._type
        if isinstance(value, EncodedMap) and self._size == TENSOR_MAP_BYTES:
            return self._given_map(value, loan)
        if self._argument.tensor_map and not isinstance(value, bytes):
            return self._described_map(value, loan)
        if isinstance(value, bytes) or type_ is None:
            if not isinstance(value, bytes) or len(value) != self._size:
                wanted = "device.tensor_map(...)" if self._argument.type == TENSOR_MAP else "bytes of that length"
                raise InputError(f"{what} takes {self._size} bytes; pass {wanted}.")
            return struct.unpack(f"<{self.code}", value)[0]
        is_number = isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim)
        if foreign.is_array(value) and not (is_number and not self._argument.points_to):
            return self._pointer(value, loan)
        if self._argument.points_to and not isinstance(value, numbers.Integral):
            raise InputError(f"{what} is a pointer; pass a device array, not a {type(value).__name__}.")
        return struct.unpack(f"<{self.code}", pack_scalar(value.item() if is_number else value, type_, what))[0]

    def _given_map(self, value: EncodedMap, loan: Loan) -> bytes:
        if value.device is not loan.device:
            raise InputError(f"{self._what} is a map of another device; make it with this device's tensor_map.")
        if self._argument.tensor_map and value.description:
            tensor_map.require_agreement(value.description, self._argument.tensor_map, self._what)
        if isinstance(value, BorrowedMap):
            loan.look(value._array, self._what)
        self.kinds.add(value._kind)
        loan.owners.append(value)
        return value._value

    def _described_map(self, array: Any, loan: Loan) -> bytes:
        """Encode the tensor map that the kernel describes.

        On a GPU it is cached under the key that `quick` looks up.
        """
        assert self._argument.tensor_map
        assert self.maps is not None
        key: tuple[object, ...]
        view = loan.look(array, self._what)
        if isinstance(array, Array):
            key = array._value, array.shape, array._kind
        elif foreign.is_torch(array) and view.dtype.kind != "c":
            key = array.data_ptr(), array.shape, array.stride(), array.dtype, array.get_device()
        else:
            key = view.address, view.shape, view.strides, view.dtype, view.typed, None
        if (encoded := self.maps.get(key)) is None:
            encoded = tensor_map.encode_argument(loan, array, view, self._argument.tensor_map, self._what)
        if view.place != HOST:
            if len(self.maps) >= _KEPT_MAPS:
                self.maps.clear()
            self.maps[key] = encoded
            self.tensors.update([type(array)] if foreign.is_torch(array) else [])
        return encoded

    def _pointer(self, value: Any, loan: Loan) -> int:
        what, argument = self._what, self._argument
        if argument.type not in ("u64", "b64", "s64") or (self._typed and not argument.points_to):
            raise InputError(f"{what} is a {argument.type} scalar, not a pointer; pass a number.")
        view = loan.look(value, what)
        if view.typed and argument.points_to in TYPES and not holds(view.dtype, TYPES[argument.points_to]):
            held = dtype_title(view.dtype)
            raise InputError(f"{what} points to {argument.points_to}, but the array holds {held}; convert it.")
        if not view.contiguous:
            raise InputError(
                f"{what} is not contiguous: its shape is {view.shape} and its strides are {view.strides} bytes. Copy "
                "it, as with contiguous(); for a kernel that takes strides, pass its address as a number."
            )
        alignment = min(argument.alignment, _HOST_ALIGNMENT) if view.place == HOST else argument.alignment
        if view.address % alignment and view.nbytes:
            raise InputError(
                f"{what} is accessed {argument.alignment} bytes at a time, but the array starts "
                f"{view.address % alignment} past a multiple of {alignment}; copy it, or slice it elsewhere."
            )
        if view.nbytes < argument.least_bytes:
            raise InputError(
                f"{what} must hold at least {argument.least_bytes} bytes, but an array of shape {view.shape} has "
                f"{view.nbytes}; pass a larger one."
            )
        if not argument.least_bytes:
            self._note(value, view)
        return loan.address(value, view)

    def _note(self, value: Any, view: foreign.View) -> None:
        if isinstance(value, Array):
            self.kinds.add(value._kind)
        elif foreign.is_torch(value) and view.place != HOST and view.dtype.kind != "c":
            self.tensors.add(type(value))
            self.kinds.add((value.dtype, view.place))


def pack_scalar(value: object, type_: Type, what: str) -> bytes:
    # Compilers declare a float parameter as plain bits.
    if type_ in (b32, b64) and not isinstance(value, numbers.Integral):
        type_ = f32 if type_ is b32 else f64
    if type_ in (f16, bf16, f32, f64):
        if not isinstance(value, numbers.Real):
            raise InputError(f"{what} must be a number ({type_}), not {value!r}.")
        with np.errstate(over="ignore"), contextlib.suppress(OverflowError):
            rounded = np.array(float(value)).astype(as_dtype(str(type_)))
            if math.isinf(value) or not np.isinf(rounded):
                return rounded.tobytes()
        raise InputError(f"{what} is too large for {type_}: {value!r}.")
    if not isinstance(value, numbers.Integral):
        raise InputError(f"{what} must be a whole number ({type_}), not {value!r}.")
    allowed = integer_range(raw(type_) if type_.kind == "float" else type_)  # A packed pair is given as its bits.
    if int(value) not in allowed:
        raise InputError(f"{what} is {type_}, which holds {allowed[0]} to {allowed[-1]}, not {value}.")
    return (int(value) % (1 << type_.bits)).to_bytes(-(-type_.bits // 8), "little")
