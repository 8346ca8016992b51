"""A quantised tensor."""

import copy
import math
import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, dtype_title, float_name, from_ml_dtypes
from ptxgen.formats.names import FloatName
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.kernels.cast.plan import relayout_launch
from ptxgen.ops import pickling, stacks
from ptxgen.ops.buffers import buffers_of, has_padding, value_shape
from ptxgen.ops.homes import IN_TORCH, OnDevice, OnHost, describe, locate
from ptxgen.ops.launching import run
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device
from ptxgen.runtime.select import get_device


class QuantizedTensor:
    """Quantised values with their scales, on one device, as `quantize` returns them.

    Its properties are arrays of the kind that was quantised: NumPy's, torch's or `Array`s. It can be copied, pickled
    and saved with `torch.save`.
    """

    # `torch.compile` traces this class, so the scheme is kept as text, and `_device` may be a name or None meanwhile.

    def __init__(
        self,
        scheme: str,
        shape: tuple[int, ...],
        dtype: FloatName,
        buffers: tuple[Any, ...],
        home: OnDevice,
        device: Device | str | None,
    ) -> None:
        self._scheme, self.shape, self._buffers = scheme, shape, buffers
        self._dtype, self._home, self._device = dtype, home, device

    @classmethod
    def from_parts(
        cls,
        scheme: Scheme | str,
        data: Any,
        scales: Any,
        global_scale: Any = None,
        *,
        dtype: Any = "bfloat16",
        device: Device | str | None = None,
    ) -> "QuantizedTensor":
        """Wrap arrays that were quantised elsewhere. `scales` are as the scheme stores them; integers stand for bits.

        With zero points, that is `[..., rows, 2 * groups]`: each group's scale, and then its zero point.
        For a stack of matrices, `global_scale` is one number, or an array with the stack's leading axes.
        """
        scheme, (data, device, home) = get_scheme(scheme), locate(data, device)
        if scheme.two_level != (global_scale is not None):
            raise InputError(f"{scheme} takes {'a' if scheme.two_level else 'no'} global_scale.")
        scheme = scheme.but(recipe="finite") if scheme.two_level else scheme
        shape, buffers = value_shape(scheme, describe(data)[0]), []
        outer = np.float32(global_scale) if isinstance(global_scale, int | float | np.number) else global_scale
        parts = {"data": data, "scales": scales, "global_scale": outer}
        for (name, part), (sizes, wanted) in zip(parts.items(), buffers_of(scheme, shape), strict=False):
            given_sizes, given = describe(part := locate(part, device)[0])
            if name == "global_scale" and math.prod(given_sizes) != 1:
                sizes = shape[:-2]
            same_type = given == as_dtype(wanted) or (
                given.kind in "iuV" and not from_ml_dtypes(given) and wanted != "float32"
            )
            alike = given_sizes == sizes or (len(sizes) < 2 and math.prod(given_sizes) == math.prod(sizes))
            if not (alike and same_type and given.itemsize == as_dtype(wanted).itemsize):
                raise InputError(
                    f"For {shape} values in {scheme}, {name} must be {sizes} of {wanted}, not {given_sizes} of "
                    f'{dtype_title(given)}. For scales as they are read, add ",layout=plain" to the scheme.'
                )
            buffers.append(home.adopt(device, part, sizes, as_dtype(wanted)))
        return cls(scheme.text, shape, float_name(dtype, "dtype"), tuple(buffers), home, device)

    @staticmethod
    def stack(tensors: "Iterable[QuantizedTensor]") -> "QuantizedTensor":
        """Join tensors of one shape and scheme along a new first axis, as a mixture's experts are. No value changes.

        Each matrix keeps its own tensor scale. Where that is its only scale, as in "fp8", the result has it once for
        each row. Interleaved scales become plain ones unless a matrix has a multiple of 128 rows.
        """
        listed = list(tensors) if isinstance(tensors, Iterable) else []
        if not listed:
            raise InputError("stack takes a list of one or more quantised tensors.")
        for position, tensor in enumerate(listed):
            require_quantized(tensor, f"tensors[{position}]")
        return stacks.stack(listed)

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> "QuantizedTensor":
        """Take matrices or rows, by numbers and slices along any axis but the last. It may share this one's memory."""
        return stacks.index(self, key)

    def __copy__(self) -> "QuantizedTensor":
        return QuantizedTensor(self._scheme, self.shape, self._dtype, self._buffers, self._home, self._device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedTensor":
        other, in_torch = copy.copy(self), self._home is IN_TORCH
        other._buffers = (
            copy.deepcopy(self._buffers, memo) if in_torch else tuple(map(self.device.array, self._buffers))
        )
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Plain values and torch's tensors alone, which is what `torch.load` accepts by default."""
        allow_in_torch_load()
        described = {"scheme": self._scheme, "shape": tuple(self.shape), "dtype": self._dtype}
        return described | pickling.saved(self._buffers, self._home, self.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._scheme, self.shape, self._dtype = state["scheme"], state["shape"], state["dtype"]
        self._buffers, self._home, self._device = pickling.restored(state)

    @cached_property
    def _tensors(self) -> tuple[Any, ...]:
        """The buffers as torch's tensors over the same memory, for tracing a tensor that torch did not make."""
        return tuple(map(sys.modules["torch"].from_dlpack, self._buffers))

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.scheme}, {self.shape}, from {self.dtype}, on {self.device.name})"

    @property
    def scheme(self) -> Scheme:
        """The format of the elements and of the scales."""
        return get_scheme(self._scheme)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that the values had before they were quantised."""
        return as_dtype(self._dtype)

    @property
    def device(self) -> Device:
        """The device that holds the buffers."""
        if not isinstance(self._device, Device):
            self._device = locate(self._buffers[0], self._device)[1]
        return self._device

    @property
    def data(self) -> Any:
        """The quantised elements, packed as the scheme stores them."""
        return self._home.give(self._buffers[0])

    @property
    def scales(self) -> Any:
        """The scales as `[..., rows, groups]`, whatever layout they are stored in."""
        stored = self.with_layout("plain").stored_scales
        return _every_other(stored, 0) if self.scheme.zero_point else stored

    @property
    def zero_points(self) -> Any:
        """Whole numbers with the shape and the dtype of `scales`; None unless the scheme has zero points."""
        return _every_other(self.stored_scales, 1) if self.scheme.zero_point else None

    @property
    def stored_scales(self) -> Any:
        """The scales in the scheme's own layout, with any padding."""
        return self._home.give(self._buffers[1])

    @property
    def global_scale(self) -> Any:
        """The float32 tensor scale: one, or one for each matrix of a stack. None unless the scheme has two levels."""
        return self._home.give(stacks.tensor_scales(self)) if len(self._buffers) == 3 else None

    @property
    def _scale_stride(self) -> int:
        """How many f32 lie from one matrix's tensor scale to the next one's: 0 where all matrices share one."""
        if len(self._buffers) < 3 or not self._buffers[2].shape:
            return 0
        own = buffers_of(self.scheme, self.shape)[2][0]
        return (
            math.prod(own) if len(self.shape) > 2 and tuple(self._buffers[2].shape) == (*self.shape[:-2], *own) else 0
        )

    def with_layout(self, layout: str, *, packed_scales: bool = False) -> "QuantizedTensor":
        """Return a tensor that shares this one's data, with its scales in another layout."""
        scheme, device = self.scheme, self.device
        if (other := scheme.but(layout=layout, packed_scales=packed_scales)) == scheme:
            return self
        sizes, dtype = buffers_of(other, self.shape)[1]
        moved = self._home.empty(device, sizes, as_dtype(dtype))
        if has_padding(other, self.shape):
            device.clear(moved)
        run(device, relayout_launch(scheme, other, self.shape), {"out": moved, "scales": self._buffers[1]})
        self._home.settle(device)
        buffers = self._buffers[0], moved, *self._buffers[2:]
        return QuantizedTensor(other.text, self.shape, self._dtype, buffers, self._home, device)

    def to(self, device: Device | str) -> "QuantizedTensor":
        """Return a copy on `device`, or this tensor if it is there already."""
        device, home = get_device(device), self._home
        if device is self.device:
            return self
        if home is IN_TORCH and device._backend.place != self.device._backend.place:
            home = OnHost(self._buffers[0].device)
        buffers = self._buffers if home is IN_TORCH else tuple(map(device.array, self._buffers))
        return QuantizedTensor(self._scheme, self.shape, self._dtype, buffers, home, device)


def _every_other(stored: Any, first: int) -> Any:
    if isinstance(stored, Array):
        return stored.device.array(stored.numpy()[..., first::2])
    return stored[..., first::2]


def allow_in_torch_load() -> None:
    if torch := sys.modules.get("torch"):
        torch.serialization.add_safe_globals([QuantizedTensor])


def require_quantized(tensor: object, name: str) -> None:
    if not isinstance(tensor, QuantizedTensor):
        raise InputError(f'{name} is a {type(tensor).__name__}; quantise it first: ops.quantize({name}, "nvfp4").')
