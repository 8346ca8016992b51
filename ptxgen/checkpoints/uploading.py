"""Streaming stored tensors to a device through pinned memory, so that reading the files overlaps the transfers."""

import itertools
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ptxgen.checkpoints.container import Stored
from ptxgen.ops.homes import ON_DEVICE
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device
from ptxgen.runtime.streams import Event

PIECE_BYTES = 4 << 20
_READERS = 4
"""One thread copies from the page cache at a fraction of a PCIe link's rate."""
_BYTE = np.dtype(np.uint8)


class _Slot(NamedTuple):
    memory: NDArray[np.uint8]
    sent: Event
    """Recorded after the last transfer from `memory`."""


class Uploader:
    """A ring of pinned buffers that threads fill from the files, each while earlier ones are on their way."""

    def __init__(self, device: Device) -> None:
        self._device, self._readers = device, ThreadPoolExecutor(_READERS)
        self._slots = itertools.cycle(
            _Slot(device.pinned(PIECE_BYTES, _BYTE), device.event()) for _ in range(2 * _READERS)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._readers.shutdown(cancel_futures=True)

    def array(self, stored: Stored, dtype: np.dtype[Any] | None = None) -> Array:
        """Return a tensor on the device, rounded to `dtype` if that is given. It is ready in the current stream."""
        (shape, held), reading = stored.described(), deque[tuple[Future[None], _Slot, Array]]()
        array: Array = ON_DEVICE.empty(self._device, shape, dtype := dtype or held)
        for start in range(0, array.nbytes, PIECE_BYTES):
            if len(reading) == _READERS:
                self._send(*reading.popleft())
            (slot := next(self._slots)).sent.synchronize()
            piece = array.view(_BYTE, min(PIECE_BYTES, array.nbytes - start), start)
            values = slot.memory[: piece.nbytes].view(dtype)
            reading.append((self._readers.submit(stored.read_into, values, start // dtype.itemsize), slot, piece))
        for each in reading:
            self._send(*each)
        return array

    def _send(self, read: Future[None], slot: _Slot, piece: Array) -> None:
        read.result()
        self._device.copy(piece, slot.memory[: piece.nbytes])
        slot.sent.record()
