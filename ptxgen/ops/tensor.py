"""A quantised tensor."""

import math
from typing import Any

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats import nvfp4
from ptxgen.formats.elements import as_dtype
from ptxgen.formats.names import FloatName
from ptxgen.layout.scales import interleaved
from ptxgen.ops.homes import IN_TORCH, OnDevice, OnHost, locate
from ptxgen.runtime.device import Device
from ptxgen.runtime.select import get_device


class QuantizedTensor:
    """What `quantize` returns. It lives on a device, and its properties are of the kind that was quantised.

    It is a plain class, which `torch.compile` can see through. While that traces, `_device` may be a name or None.
    """

    def __init__(
        self,
        scheme: str,
        shape: tuple[int, ...],
        dtype: FloatName,
        buffers: tuple[Any, Any, Any],
        home: OnDevice,
        device: Device | str | None,
    ) -> None:
        self.scheme, self.shape = scheme, shape
        self._dtype, self._home, self._device = dtype, home, device
        self._buffers = buffers
        """The data, the interleaved scales and the tensor scale, as the kernels take them."""

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.scheme}, {self.shape}, from {self.dtype}, on {self.device.name})"

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the values before they were quantised."""
        return as_dtype(self._dtype)

    @property
    def device(self) -> Device:
        if not isinstance(self._device, Device):
            self._device = locate(self._buffers[0], self._device)[1]
        return self._device

    @property
    def data(self) -> Any:
        """uint8, `[..., columns / 2]`: two e2m1 to a byte, the even column in the low nibble."""
        return self._home.give(self._buffers[0])

    @property
    def scales(self) -> Any:
        """float8_e4m3fn, `[..., columns / 16]`."""
        rows, groups, device = math.prod(self.shape[:-1]), self.shape[-1] // nvfp4.GROUP, self.device
        offsets = interleaved(rows, groups)(np.arange(rows)[:, None], np.arange(groups))
        stored = device.array(self._buffers[1]).numpy()
        return self._home.from_host(device, stored[offsets].reshape(*self.shape[:-1], groups))

    @property
    def interleaved_scales(self) -> Any:
        """The scales as they are stored, and as cuBLAS and CUTLASS take them: flat and padded."""
        return self._home.give(self._buffers[1])

    @property
    def global_scale(self) -> Any:
        """float32, with no dimensions. A value is `e2m1 * (global_scale * scale)`."""
        return self._home.give(self._buffers[2])

    def to(self, device: Device | str) -> "QuantizedTensor":
        """The same tensor on `device`; a copy, unless it is there already."""
        device, home = get_device(device), self._home
        if device is self.device:
            return self
        if home is IN_TORCH and device._backend.place != self.device._backend.place:
            home = OnHost(self._buffers[0].device)
        data, scales, tensor_scale = self._buffers if home is IN_TORCH else map(device.array, self._buffers)
        return QuantizedTensor(self.scheme, self.shape, self._dtype, (data, scales, tensor_scale), home, device)


def require_quantized(tensor: object, name: str) -> None:
    if not isinstance(tensor, QuantizedTensor):
        raise InputError(f'{name} is a {type(tensor).__name__}; quantise it first: ops.quantize({name}, "nvfp4").')
