"""An array in a device's memory."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ptxgen.driver.declarations import LEGACY_STREAM
from ptxgen.errors import InputError
from ptxgen.formats.convert import span_of
from ptxgen.formats.dtypes import as_dtype, dtype_title
from ptxgen.runtime import dlpack
from ptxgen.runtime.backend import HOST
from ptxgen.runtime.foreign import UNORDERED, stream_number
from ptxgen.runtime.pool import Block

if TYPE_CHECKING:
    from ptxgen.runtime.device import Device

_ALIGNMENT = 256
"""The alignment of every allocation, in bytes."""


class Array:
    """A C-ordered array in a device's memory, made by `device.array`, `device.zeros` or `device.empty`.

    It has a `shape`, a `dtype`, a size in `nbytes` and its `device`. Its memory is released with the last reference.
    Other libraries can use it in place, through DLPack or `__cuda_array_interface__`.
    """

    __slots__ = ("__weakref__", "_block", "_kind", "_offset", "_value", "device", "dtype", "nbytes", "shape")

    def __init__(
        self, device: "Device", shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int, stream: int | None
    ) -> None:
        self.device, self.shape, self.dtype, self.nbytes = device, shape, dtype, nbytes
        block = device._pool.take(nbytes, stream)
        self._block: Block | None = block
        self._value, self._offset = block.address, 0
        self._kind: object = device._kinds[dtype]

    @property
    def _memory(self) -> Block:
        if self._block is None:
            raise InputError("This array has been closed; keep it open for as long as it is used.")
        return self._block

    @property
    def address(self) -> int:
        """The device address of the first element. Keep the array alive for as long as the address is in use."""
        return self._memory.address + self._offset

    def view(self, dtype: DTypeLike, shape: int | Sequence[int] | None = None, offset: int = 0) -> "Array":
        """Return an array that shares this one's memory from the byte `offset` on, with another dtype and shape.

        Without a `shape`, it is flat and covers all the rest.
        """
        view, element = object.__new__(Array), as_dtype(dtype)
        view.shape = span_of(self.nbytes, offset, element.itemsize, shape)
        view.device, view.dtype, view.nbytes = self.device, element, math.prod(view.shape) * element.itemsize
        view._block, view._value, view._offset = self._memory, self._value + int(offset), self._offset + int(offset)
        view._kind = self.device._kinds[(element, past) if (past := view._offset % _ALIGNMENT) else element]
        return view

    def close(self) -> None:
        """Release the array's memory now. Graphs, prepared launches and other libraries that use it keep it alive."""
        self._block = self._kind = None

    def numpy(self) -> NDArray[Any]:
        """Wait for the device's work so far, and return a copy of the array on the host."""
        host, address, device = np.empty(self.shape, self.dtype), self.address, self.device
        stream = device._waitable(None, "Reading an array")
        device._catch_up(stream)
        if self.nbytes:
            device._copy_now("DtoH", host.ctypes.data, address, self.nbytes, stream, host)
        return host

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InputError("A device array cannot be read without a copy; leave out copy=False.")
        return np.asarray(self.numpy(), dtype)

    def _export(self, consumer: int | None) -> int:
        memory = self._memory
        if consumer is not None:
            self.device._catch_up(consumer)
        memory.exported = True
        return self.device._backend.expose(memory.address) + self._offset

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self.device._backend.place)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        versioned, place = bool(max_version and max_version[0]), self.device._backend.place
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != dlpack.device_of(HOST) or copy is False:
                raise BufferError(f"This array is on {self.device.name}, and can be copied to the host alone.")
            host = self.numpy()
            return dlpack.write(host.ctypes.data, self.dtype, self.shape, HOST, host, versioned=versioned, copied=True)
        array = self.device.array(self) if copy else self
        address = array._export(None if stream == UNORDERED else stream_number(stream or 0))
        return dlpack.write(
            address, self.dtype, self.shape, place, array._memory, versioned=versioned, copied=bool(copy)
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device._backend.place == HOST:
            raise AttributeError("An array of the simulator is in host memory; use DLPack.")
        stream = self.device._stream_number(None)
        return {
            "version": 3,
            "data": (self._export(stream) if self.nbytes else 0, False),
            "shape": self.shape,
            "strides": None,
            "typestr": self.dtype.str if self.dtype.isbuiltin == 1 else f"<V{self.dtype.itemsize}",
            "stream": stream or LEGACY_STREAM,
        }

    def __reduce__(self) -> Any:
        raise InputError("A device array cannot be pickled or copied by `copy`; use its numpy().")

    def __repr__(self) -> str:
        return f"Array({self.shape}, {dtype_title(self.dtype)}, on {self.device.name})"
