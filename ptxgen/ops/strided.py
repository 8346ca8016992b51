"""Passing a strided view to a kernel that takes strides, without a copy."""

import math
from typing import Any, NamedTuple

import numpy as np

from ptxgen.ops.call import Call, Given
from ptxgen.ops.homes import ALIGNMENT, IN_NUMPY, IN_TORCH, ON_DEVICE
from ptxgen.runtime import foreign
from ptxgen.runtime.array import Array
from ptxgen.runtime.backend import HOST


class Strided(NamedTuple):
    array: Any
    """The array with its own shape, for a tensor map."""
    span: Any
    """A contiguous array from its first element to its last, for a pointer."""
    strides: tuple[int, ...]
    """In bytes, of each axis but the last."""
    align: int
    """The largest power of two, up to 16, that every row starts at a multiple of."""


class _Span:
    """The memory of another library's view on a GPU, as one axis."""

    def __init__(self, view: foreign.View, length: int) -> None:
        self._owner, self.dtype = view.owner, view.dtype
        typestr = view.dtype.str if view.dtype.isbuiltin == 1 else f"<V{view.dtype.itemsize}"
        data, stream = (view.address, not view.writable), None if view.stream is None else view.stream or 1
        self.__cuda_array_interface__ = {"data": data, "shape": (length,), "typestr": typestr, "stream": stream}


def _view_in_place(call: Call, given: Given) -> foreign.View | None:
    """The view of an array that the device can reach where it is; None for others, and for those in C order."""
    value, place = given.value, call.device._backend.place
    if given.home is IN_TORCH:
        is_reached = not (value.is_contiguous() or value.is_neg())
    elif given.home is IN_NUMPY:
        is_reached = place == HOST and value.dtype.isnative
    else:
        is_reached = given.home is ON_DEVICE and not isinstance(value, Array) and foreign.place_of(value) == place
    view = foreign.view_of(value, given.home.stream(call.device)) if is_reached else None
    return None if view is None or view.contiguous else view


def strided(call: Call, given: Given, *, align: int = 1, wide: tuple[int, ...] = (), changed: bool = False) -> Strided:
    """Return an array as a kernel can use it: in place if its rows are contiguous, and otherwise a copy in C order.

    Rows must start at multiples of `align` bytes, and strides fit in 32 bits but for the `wide` axes. With `changed`,
    a copy is copied back when the call ends.
    """
    size, value, view = given.dtype.itemsize, given.value, _view_in_place(call, given)
    if view is not None:
        *strides, last = view.steps
        fits = all(0 <= stride < 1 << (64 if axis in wide else 32) for axis, stride in enumerate(strides))
        if fits and last == size and (found := math.gcd(ALIGNMENT, view.address, *strides)) >= align:
            if changed:
                call._require_writable(given)
            length = sum((count - 1) * step for count, step in zip(view.shape, view.steps, strict=True)) // size + 1
            if given.home is IN_TORCH:
                span = value.detach().as_strided((length,), (1,))
            elif given.home is IN_NUMPY:
                span = np.lib.stride_tricks.as_strided(value.view(f"u{size}"), (length,), (size,)).view(value.dtype)
            else:
                span = _Span(view, length)
            return Strided(value, span, tuple(strides), found)
        if given.home is ON_DEVICE:
            return _dense(given, value)  # It cannot be copied here, and the launch says why.
    return _dense(given, call.changed(given) if changed else given.buffers()[0])


def _dense(given: Given, buffer: Any) -> Strided:
    strides = tuple(given.dtype.itemsize * math.prod(given.shape[axis:]) for axis in range(1, len(given.shape)))
    return Strided(buffer, buffer, strides, math.gcd(ALIGNMENT, strides[-1]))
