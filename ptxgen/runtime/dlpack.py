"""DLPack 1.x: reading a capsule, and making one."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from enum import IntEnum
from typing import Any

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype
from ptxgen.formats.elements import NAMES, Code
from ptxgen.runtime.backend import HOST
from ptxgen.sim.storage import numpy_at

VERSION = 1, 3
READ_ONLY, IS_COPIED, PADDED = 1, 2, 4


class DeviceType(IntEnum):
    """Named as in dlpack.h, after `kDL`."""

    CPU = 1
    CUDA = 2
    CUDAHost = 3
    CUDAManaged = 13


class DLDevice(ctypes.Structure):
    _fields_ = (("device_type", c_int32), ("device_id", c_int32))


class DLDataType(ctypes.Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", DLDevice),
        ("ndim", c_int32),
        ("dtype", DLDataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("dl_tensor", DLTensor),
    )


_DTYPES: dict[tuple[int, int, int], np.dtype[Any]] = {
    **{names.dlpack: as_dtype(name) for name, names in NAMES.items()},
    **{(Code.Complex, bits, 1): np.dtype(f"complex{bits}") for bits in (64, 128)},
}
_TYPES = {dtype: key for key, dtype in _DTYPES.items()}

_name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def device_of(place: int) -> tuple[int, int]:
    return (int(DeviceType.CPU), 0) if place == HOST else (int(DeviceType.CUDA), place)


def place_of(device_type: int, device_id: int) -> int:
    if device_type in (DeviceType.CUDA, DeviceType.CUDAManaged):
        return device_id
    if device_type in (DeviceType.CPU, DeviceType.CUDAHost):
        return HOST
    raise InputError(f"It is on DLPack's device type {device_type}; move it to the CPU or to an NVIDIA GPU.")


def _open(capsule: object) -> tuple[DLTensor, DLManagedTensorVersioned | None]:
    name = _name_of(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return DLTensor.from_address(_pointer_of(capsule, name)), None
    if name != b"dltensor_versioned":
        raise InputError("Its __dlpack__ did not give a fresh DLPack capsule.")
    managed = DLManagedTensorVersioned.from_address(_pointer_of(capsule, name))
    if managed.version[0] != VERSION[0]:
        raise InputError(f"It speaks DLPack {managed.version[0]}, and ptxgen {VERSION[0]}; upgrade ptxgen.")
    return managed.dl_tensor, managed


def read(capsule: object) -> tuple[int, np.dtype[Any], tuple[int, ...], tuple[int, ...] | None, bool]:
    """Return a capsule's address, dtype, shape, strides in bytes and writability, valid while it lives."""
    tensor, managed = _open(capsule)
    key, flags = (tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes), managed.flags if managed else 0
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.ndim and tensor.strides else None
    if key == (Code.Float4_e2m1fn, 4, 1) and not flags & PADDED:  # Packed, but counted singly.
        *outer, inner = strides or (1,)
        if not shape or shape[-1] % 2 or inner != 1 or any(stride % 2 for stride in outer):
            raise InputError("Its rows of fp4 do not fill whole bytes; pad them.")
        key, shape = (Code.Float4_e2m1fn, 4, 2), (*shape[:-1], shape[-1] // 2)
        strides = strides and (*(stride // 2 for stride in outer), 1)
    if key not in _DTYPES or (key[1] == 6 and not flags & PADDED):
        raise InputError(f"Its DLPack type (code, bits, lanes) is {key}, which has no dtype; view it as uint8.")
    dtype = _DTYPES[key]
    strides = strides and tuple(stride * dtype.itemsize for stride in strides)
    return (tensor.data or 0) + tensor.byte_offset, dtype, shape, strides, not flags & READ_ONLY


def write(
    address: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    place: int,
    owner: object,
    *,
    versioned: bool,
    copied: bool,
) -> object:
    """Return a capsule for an array.

    NumPy makes it without touching the memory, because NumPy's deleter is written in C and so is safe to call at any
    time.
    """
    padded = dtype in _TYPES and _TYPES[dtype][1] * _TYPES[dtype][2] < 8
    if dtype not in _TYPES or (padded and not versioned):
        raise BufferError(f"This version of DLPack has no type for {dtype}.")
    plain = numpy_at(address, "c16" if dtype.itemsize == 16 else f"u{dtype.itemsize}", shape, None, owner)
    capsule = plain.__dlpack__(max_version=VERSION if versioned else None)
    tensor, managed = _open(capsule)
    tensor.device, tensor.dtype = DLDevice(*device_of(place)), DLDataType(*_TYPES[dtype])
    if managed and padded:
        managed.version[1], managed.flags = max(managed.version[1], 1), managed.flags | PADDED
    if managed and copied:
        managed.flags |= IS_COPIED
    return capsule
