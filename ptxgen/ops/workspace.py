"""Room for kernels whose blocks leave partial results for the last of them to join."""

from typing import Any

import numpy as np

from ptxgen.ops.homes import OnDevice
from ptxgen.runtime.device import Device

_F32, _U32 = np.dtype(np.float32), np.dtype(np.uint32)


class Workspace:
    """It serves any number of launches that follow each other, since each leaves its counters at zero."""

    def __init__(self, device: Device, home: OnDevice) -> None:
        self._device, self._home = device, home
        self._partials: Any = None
        self._counters: Any = None

    def holding(self, partials: int, counters: int) -> tuple[Any, Any]:
        """At least that many f32, and that many counters."""
        if self._partials is None or self._partials.shape[0] < partials:
            self._partials = self._home.empty(self._device, (partials,), _F32)
        if self._counters is None or self._counters.shape[0] < counters:
            self._counters = self._home.empty(self._device, (counters,), _U32)
            self._device.clear(self._counters)
        return self._partials, self._counters
