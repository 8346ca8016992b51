"""Reading other libraries' arrays and streams in place. None of those libraries is imported from here."""

import math
import operator
import sys
from collections.abc import Callable
from ctypes import byref, c_int
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ptxgen.driver.declarations import LEGACY_STREAM, Constant
from ptxgen.driver.library import load_driver
from ptxgen.errors import DriverError, InputError
from ptxgen.formats.dtypes import as_dtype
from ptxgen.runtime import dlpack
from ptxgen.runtime.backend import HOST
from ptxgen.sim.storage import numpy_at

UNORDERED = -1
"""Passed in place of a stream, it asks an array's owner not to order any work."""


class View(NamedTuple):
    """An array's memory, which is valid while `owner` lives."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """The strides in bytes, or None for C order."""
    writable: bool
    place: int
    owner: object
    stream: int | None = None
    """A stream whose work must finish before the array is used."""
    typed: bool = True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def steps(self) -> tuple[int, ...]:
        """Return the strides, with those of empty arrays and of axes of length 1 replaced by C order's."""
        dense = [self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        given = zip(self.strides if self.strides and self.nbytes else dense, dense, self.shape, strict=True)
        return tuple(stride if size > 1 else usual for stride, usual, size in given)

    @property
    def contiguous(self) -> bool:
        return self.strides is None or self.steps == self._replace(strides=None).steps


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def torch_stream(ordinal: int) -> Callable[[], int]:
    """Return a function that gives the handle of torch's current stream on a GPU."""
    torch = sys.modules["torch"]
    if quick := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return partial(quick, ordinal)
    return lambda: torch.cuda.current_stream(ordinal).cuda_stream


def stream_number(stream: Any) -> int:
    """Return the number of a stream that is given as a handle, or as a stream of torch, CuPy or cuda.core."""
    if protocol := getattr(stream, "__cuda_stream__", None):
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    try:
        number = operator.index(handle)
    except TypeError:
        number = -1
    if not 0 <= number < 1 << 64 or isinstance(handle, bool):
        raise InputError(
            f"A stream comes from device.stream(), torch, CuPy or cuda.core, or is a handle; not {stream!r}."
        )
    return 0 if number == LEGACY_STREAM else number


def _interface(value: object) -> dict[str, Any] | None:
    try:
        return getattr(value, "__cuda_array_interface__", None)
    except (TypeError, ValueError, RuntimeError):  # It may have no name for its dtype.
        return None


def stream_of(value: Any) -> int | None:
    """Return the stream that an array's library is working on, or None if it does not say."""
    if is_torch(value):
        return torch_stream(value.get_device())() if value.is_cuda else None
    stream = (_interface(value) or {}).get("stream")
    return None if stream is None else stream_number(stream)


def place_of(value: Any) -> int:
    if is_torch(value):
        return _torch_place(value)
    if hasattr(value, "__dlpack_device__"):
        return dlpack.place_of(*value.__dlpack_device__())
    return _from_interface(value, interface).place if (interface := _interface(value)) else HOST


def _torch_place(tensor: Any) -> int:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise InputError(f"It is on torch's device {tensor.device}; move it to the CPU or to an NVIDIA GPU.")
    return tensor.get_device() if tensor.is_cuda else HOST


def view_of(value: Any, stream: int) -> View:
    """Return a view of another library's array. With DLPack, its owner makes `stream` wait for its pending work."""
    if isinstance(value, np.ndarray):  # Its own DLPack refuses bf16 and fp8.
        if not value.dtype.isnative:
            raise InputError("Its bytes are in the wrong order; convert it with astype.")
        dtype = as_dtype(value.dtype)
        return View(value.ctypes.data, dtype, value.shape, value.strides, value.flags.writeable, HOST, value)
    try:
        if is_torch(value):
            return _from_torch(value)
        if hasattr(value, "__dlpack__"):
            return _from_dlpack(value, stream)
    except InputError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if is_torch(value) or not _interface(value):
            raise InputError(f"It cannot be read as a dense array: {error}") from None
    return _from_interface(value, _interface(value) or {})


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """Return host values as a NumPy array, without a copy where possible."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        try:
            return np.asarray(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"This cannot be read as an array: {error}") from None
    view = view_of(value.resolve_neg().resolve_conj() if is_torch(value) else value, 0)
    if not view.nbytes:
        return np.empty(view.shape, view.dtype)
    return numpy_at(view.address, view.dtype, view.shape, view.strides, view.owner)


def _from_torch(tensor: Any) -> View:
    """View a tensor directly. That is quicker than DLPack, which also refuses parameters and other GPUs' tensors."""
    if tensor.is_neg() or tensor.is_conj():
        raise InputError("Its signs are not applied yet; call resolve_neg() or resolve_conj().")
    place, dtype = _torch_place(tensor), as_dtype(tensor.dtype)
    strides = None if tensor.is_contiguous() else tuple(stride * dtype.itemsize for stride in tensor.stride())
    if not (address := tensor.data_ptr()) and tensor.numel():
        raise InputError("It has no memory of its own; pass a plain tensor.")
    return View(address, dtype, tuple(tensor.shape), strides, True, place, tensor, stream_of(tensor))


def _from_dlpack(value: Any, stream: int) -> View:
    place = place_of(value)
    consumer = None if place == HOST else stream or LEGACY_STREAM
    try:
        capsule = value.__dlpack__(stream=consumer, max_version=dlpack.VERSION)
    except TypeError:  # From before DLPack 1.0.
        capsule = value.__dlpack__(stream=consumer)
    bare_bytes = isinstance(value, getattr(sys.modules.get("cuda.core"), "Buffer", ()))
    return View(*dlpack.read(capsule), place, capsule, None, not bare_bytes)


def _from_interface(value: object, interface: dict[str, Any]) -> View:
    if not {"data", "shape", "typestr"} <= interface.keys() or interface.get("mask") is not None:
        raise InputError("Its __cuda_array_interface__ is masked or incomplete; pass a plain array.")
    (address, read_only), typestr, ordinal = interface["data"], interface["typestr"], c_int()
    dtype = as_dtype(getattr(value, "dtype", "bf16") if typestr[1:2] == "V" else np.dtype(typestr))
    if typestr[0] == ">" or dtype.itemsize != np.dtype(typestr).itemsize:
        raise InputError(f"Its typestr {typestr!r} is not a number that a GPU has; convert it.")
    try:
        if address:
            attribute = Constant.POINTER_ATTRIBUTE_DEVICE_ORDINAL
            load_driver().call("cuPointerGetAttribute", byref(ordinal), attribute, address)
    except DriverError:
        raise InputError(f"Its address {address:#x} is not in any GPU's memory; has it been freed?") from None
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    return View(
        address, dtype, shape, strides and tuple(strides), not read_only, ordinal.value, value, stream_of(value)
    )
