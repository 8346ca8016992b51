"""Array kinds: ours, NumPy's and torch's. A `home` allocates an operation's buffers and converts its results."""

import math
import sys
from functools import cache, partial
from typing import Any

import numpy as np

from ptxgen.errors import InputError
from ptxgen.runtime import foreign
from ptxgen.runtime.array import Array
from ptxgen.runtime.backend import HOST
from ptxgen.runtime.device import Device
from ptxgen.runtime.select import get_device, requested_name

ALIGNMENT = 16
"""The alignment in bytes that the library's kernels require of an array."""


def _new_array(device: Device, shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> Array:
    array = Array(device, shape, dtype, nbytes, stream := device._local.thread.stream or 0)
    if stream:
        device._pool.keep_for_capture(array._memory, stream)
    return array


class OnDevice:
    """Buffers and results are `Array`s."""

    is_torch = False

    def is_usable(self, device: Device, x: Any) -> bool:
        """Whether a kernel can use `x` in place."""
        return x.device is device if isinstance(x, Array) else foreign.place_of(x) == device._backend.place

    def take(self, device: Device, x: Any) -> Any:
        """`x` as a kernel can read it: in place, unless it is elsewhere or a view that must be copied."""
        return x if self.is_usable(device, x) else device.array(x)

    def empty(self, device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """Allocate a buffer that will first be used on the current stream."""
        array = _new_array(*(described := (device, shape, dtype, math.prod(shape) * dtype.itemsize)))
        device._local.thread.note("empty", array, partial(_new_array, *described))
        return array

    def stream(self, device: Device) -> int:
        """The stream that work on these buffers goes to."""
        return device._local.thread.stream or 0

    def settle(self, device: Device) -> None:
        """Called after a result has been made that stays on the device."""

    def give(self, buffer: Any) -> Any:
        return buffer

    def adopt(self, device: Device, x: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """Return the bytes of `x` as a buffer of that shape and dtype, copied to the device if need be."""
        return (x if isinstance(x, Array) and x.device is device else device.array(x)).view(dtype, shape)


class OnHost(OnDevice):
    """Results are copied back, to NumPy or to a device of torch."""

    def __init__(self, torch_device: Any = None) -> None:
        self.torch_device, self.is_torch = torch_device, torch_device is not None

    def is_usable(self, device: Device, x: Any) -> bool:
        if isinstance(x, np.ndarray) and device._backend.place == HOST:
            return x.flags.c_contiguous and x.dtype.isnative and not x.ctypes.data % ALIGNMENT
        return isinstance(x, Array) and x.device is device

    def settle(self, device: Device) -> None:
        """A caller on the host knows nothing of streams, so the result must be ready for any."""
        if not device._backend.is_capturing(stream := device._stream_number(None)):
            device._wait(stream)

    def give(self, buffer: Any) -> Any:
        return to_torch(buffer.numpy()).to(self.torch_device) if self.is_torch else buffer.numpy()


class InTorch(OnDevice):
    """Buffers and results are torch's own tensors, so that its allocator, streams and graphs know of them."""

    is_torch = True

    def is_usable(self, device: Device, x: Any) -> bool:
        return x.is_contiguous() and not x.is_neg() and not x.data_ptr() % ALIGNMENT

    def take(self, device: Device, x: Any) -> Any:
        x = x.detach().resolve_neg().contiguous()
        return x.clone() if x.data_ptr() % ALIGNMENT else x

    def empty(self, device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        make = partial(sys.modules["torch"].empty, shape, dtype=_torch_dtype(dtype), device=_torch_device(device))
        device._local.thread.note("empty", tensor := make(), make)
        return tensor

    def stream(self, device: Device) -> int:
        if device._local.thread.stream is None and (place := device._backend.place) != HOST:
            return foreign.torch_stream(place)()
        return super().stream(device)

    def adopt(self, device: Device, x: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        x = x if foreign.is_torch(x) else to_torch(device.array(x).numpy())
        return self.take(device, x.to(_torch_device(device))).view(_torch_dtype(dtype)).reshape(shape)


ON_DEVICE, IN_NUMPY, IN_TORCH = OnDevice(), OnHost(), InTorch()


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], "float4_e2m1fn_x2" if dtype.names else dtype.name)


def _torch_device(device: Device) -> Any:
    return sys.modules["torch"].device("cpu" if device._backend.place == HOST else device.name)


def to_torch(values: np.ndarray[Any, Any]) -> Any:
    return sys.modules["torch"].from_numpy(values.view(f"i{values.itemsize}")).view(_torch_dtype(values.dtype))


def locate(x: Any, device: Device | str | None) -> tuple[Any, Device, OnDevice]:
    """Return the input as an array, the device that is to run the operation, and the array kind of its results."""
    if isinstance(x, Array):
        return x, x.device if device is None else get_device(device), ON_DEVICE
    try:
        place = foreign.place_of(x) if foreign.is_array(x) else HOST
        if place == HOST and not foreign.is_torch(x):
            x = foreign.to_numpy(x)
    except InputError as error:
        raise InputError(f"The input is not an array that ptxgen can read. {error}") from None
    if device is None and place != HOST:
        device = f"cuda:{place}"
    elif device is None and foreign.is_torch(x):
        device = requested_name(None) or "sim"
    chosen = get_device(device)
    if foreign.is_torch(x):
        return x, chosen, IN_TORCH if chosen._backend.place == place else OnHost(x.device)
    return x, chosen, IN_NUMPY if place == HOST else ON_DEVICE


def describe(x: Any) -> tuple[tuple[int, ...], Any]:
    """Return an array's shape and NumPy dtype."""
    if isinstance(x, Array | np.ndarray):
        return x.shape, x.dtype
    view = foreign.view_of(x.resolve_neg() if foreign.is_torch(x) else x, foreign.UNORDERED)
    return view.shape, view.dtype


def extent_of(x: Any) -> tuple[int, int]:
    """The addresses of an array's lowest byte, and of the one after its highest."""
    if isinstance(x, Array):
        return x.address, x.address + x.nbytes
    view = foreign.view_of(x.resolve_neg() if foreign.is_torch(x) else x, foreign.UNORDERED)
    spans = [(size - 1) * step for size, step in zip(view.shape, view.steps, strict=True)]
    low, high = sum(min(0, span) for span in spans), sum(max(0, span) for span in spans) + view.dtype.itemsize
    return (view.address + low, view.address + high) if view.nbytes else (0, 0)
