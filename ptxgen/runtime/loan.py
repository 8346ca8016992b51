"""Borrowing the arrays of one piece of work: choosing its stream, and keeping them alive until it has finished."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ptxgen.errors import InputError
from ptxgen.runtime import foreign
from ptxgen.runtime.array import Array
from ptxgen.runtime.backend import HOST
from ptxgen.runtime.foreign import UNORDERED, View

if TYPE_CHECKING:
    from ptxgen.runtime.device import Device


def callers_stream(values: Iterable[object], place: int) -> int | None:
    """Return torch's current stream if a tensor is among the values, or else the first stream that an array names."""
    others = [value for value in values if type(value) not in (Array, int, float)]
    others.sort(key=lambda value: not foreign.is_torch(value))
    for value in others if place != HOST else ():
        if (stream := foreign.stream_of(value)) is not None and foreign.place_of(value) == place:
            return stream
    return None


class Loan:
    def __init__(self, device: "Device", stream: object, values: Iterable[object]) -> None:
        self.device, self._backend = device, device._backend
        chosen = device._thread.stream if stream is None else device._stream_number(stream)
        self.stream = (callers_stream(values, self._backend.place) or 0) if chosen is None else chosen
        self.owners: list[object] = []
        self._borrowed = self._must_hold = False
        self._ordered = {self.stream}

    def look(self, value: object, what: str, *, or_host: bool = False) -> View:
        """Return a view of an array, and order this loan's stream after the work of the array's owner."""
        device = self.device
        if isinstance(value, Array):
            if value.device is not device:
                raise InputError(f"{what} is on another device ({value.device.name}); copy it with device.array(...).")
            self.owners.append(memory := value._memory)
            return View(value.address, value.dtype, value.shape, None, True, self._backend.place, memory)
        if not foreign.is_array(value):
            raise InputError(f"{what} must be an array, not a {type(value).__name__}; pass a device array.")
        try:
            place = foreign.place_of(value)
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
        if place != self._backend.place and not (or_host and place == HOST):
            where = "a host array" if place == HOST else f"on another device (cuda:{place})"
            raise InputError(f"{what} is {where}; copy it to {device.name} with device.array(...).")
        capturing = place != HOST and self._backend.is_capturing(self.stream)
        try:
            view = foreign.view_of(value, UNORDERED if capturing else self.stream)
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
        if view.stream is not None and view.stream not in self._ordered and not capturing:
            self._backend.order(view.stream, self.stream)
            self._ordered.add(view.stream)
        # torch reuses memory in the order of its own stream.
        self._must_hold |= not (foreign.is_torch(value) and view.stream == self.stream)
        self._borrowed = True
        self.owners.append(view.owner)
        return view

    def address(self, value: object, view: View) -> int:
        """Return the address at which a kernel finds an array."""
        if isinstance(value, Array):
            return view.address
        extent = sum((size - 1) * step for size, step in zip(view.shape, view.steps, strict=True)) + view.dtype.itemsize
        address, mapping = self._backend.reach(view.address, extent if view.nbytes else 0, view.writable)
        self.owners.append(mapping)
        return address

    def given(self) -> None:
        """Note that the work has been enqueued, so that its arrays stay alive until it has finished."""
        self.device._gave(self.stream, self.owners, hold=self._must_hold)

    def lasting(self) -> object:
        """Return an object that keeps the arrays alive for work that is enqueued later, on any stream."""
        return self._backend.hold(self.owners) if self._borrowed else self.owners
