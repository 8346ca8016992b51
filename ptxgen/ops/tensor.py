"""A quantised tensor."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from attrs import evolve, field, frozen
from numpy.typing import NDArray

from ptxgen.errors import InputError
from ptxgen.formats import nvfp4
from ptxgen.layout.scales import interleaved
from ptxgen.ops.host import Host
from ptxgen.runtime.device import Array, Device
from ptxgen.runtime.select import get_device


@frozen(eq=False)
class QuantizedTensor:
    """What `quantize` returns. It lives on a device; its properties are copies, of the kind that was quantised."""

    scheme: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """That of the values before they were quantised."""
    _buffers: tuple[Array, Array, Array] = field(repr=False)
    """The data, the interleaved scales and the tensor scale, as the kernels take them."""
    _host: Host = field(repr=False)

    @property
    def device(self) -> Device:
        return self._buffers[0].device

    @property
    def data(self) -> Any:
        """uint8, `[..., columns / 2]`: two e2m1 to a byte, the even column in the low nibble."""
        return self._host.give(self._buffers[0].numpy())

    @property
    def scales(self) -> Any:
        """float8_e4m3fn, `[..., columns / 16]`."""
        groups = self.shape[-1] // nvfp4.GROUP
        offsets = interleaved(self._rows, groups)(np.arange(self._rows)[:, None], np.arange(groups))
        return self._host.give(self._stored_scales()[offsets].reshape(*self.shape[:-1], groups))

    @property
    def interleaved_scales(self) -> Any:
        """The scales as they are stored, and as cuBLAS and CUTLASS take them: flat and padded."""
        return self._host.give(self._stored_scales())

    @property
    def global_scale(self) -> Any:
        """float32, with no dimensions. A value is `e2m1 * (global_scale * scale)`."""
        return self._host.give(self._buffers[2].numpy())

    def to(self, device: Device | str) -> "QuantizedTensor":
        """The same tensor on `device`; a copy, unless it is there already."""
        device = get_device(device)
        if device is self.device:
            return self
        data, scales, tensor_scale = map(device.array, self._buffers)
        return evolve(self, buffers=(data, scales, tensor_scale))

    @property
    def _rows(self) -> int:
        return math.prod(self.shape[:-1])

    def _stored_scales(self) -> NDArray[Any]:
        return self._buffers[1].numpy().view(ml_dtypes.float8_e4m3fn)


def placed(tensor: object, name: str, device: Device | str | None) -> QuantizedTensor:
    """An operand on `device`, or by default where it is."""
    if not isinstance(tensor, QuantizedTensor):
        raise InputError(f'{name} is a {type(tensor).__name__}; quantise it first: ops.quantize({name}, "nvfp4").')
    return tensor if device is None else tensor.to(device)
