"""One call of an operation: checking its arrays, bringing them to its device, and launching."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, float_name
from ptxgen.formats.names import FloatName
from ptxgen.kernels.llm.limits import require_size
from ptxgen.kernels.llm.setups import Setup
from ptxgen.ops.homes import IN_NUMPY, IN_TORCH, OnDevice, OnHost, describe, locate, on_stream_of
from ptxgen.ops.loading import loaded
from ptxgen.runtime import foreign
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device

U32 = np.dtype(np.uint32)
Shape = tuple[int, ...]


class Given(NamedTuple):
    """An array as the caller gave it."""

    name: str
    value: Any
    home: OnDevice
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def kind(self) -> FloatName:
        return float_name(self.dtype, self.name)

    @property
    def half(self) -> FloatName:
        if self.dtype not in (as_dtype("bf16"), as_dtype("f16")):
            raise InputError(f"{self.name} must be bfloat16 or float16, not {self.dtype}; convert it to one of those.")
        return self.kind

    def with_axes(self, *names: str) -> Shape:
        """Its shape. A first name of "..." stands for any number of axes."""
        if len(self.shape) < len(names) - 1 if names[0] == "..." else len(self.shape) != len(names):
            raise InputError(f"{self.name} must be [{', '.join(names)}], not {self.shape}; reshape it.")
        return self.shape

    def require(self, shape: Shape, dtype: np.dtype[Any]) -> "Given":
        if (self.shape, self.dtype) != (shape, dtype):
            raise InputError(f"{self.name} must be {shape} of {dtype} here, not {self.shape} of {self.dtype}.")
        return self


class Call:
    """It runs where its `first` array is, and its results are of that one's kind."""

    def __init__(self, name: str, first: Any, device: Device | str | None) -> None:
        _, self.device, self.home = locate(first, device)
        self.first = self.given(name, first)

    def given(self, name: str, value: Any) -> Given:
        value, _, home = locate(value, self.device)
        shape, dtype = describe(value)
        return Given(name, value, home, shape, as_dtype(dtype))

    def on_stream(self) -> Any:
        return on_stream_of(self.first.value, self.device)

    def take(self, given: Given | None) -> Any:
        return 0 if given is None else given.home.take(self.device, given.value)

    def empty(self, shape: Shape, dtype: Any) -> Any:
        return self.home.empty(self.device, shape, as_dtype(dtype))

    def integers(self, given: Given, most: int) -> Any:
        """As unsigned ones of the same width. Those on the host are checked; the kernels bound the others."""
        if given.dtype.kind not in "iu" or given.dtype.itemsize < 4:
            raise InputError(f"{given.name} must be integers of 32 or 64 bits, not {given.dtype}.")
        is_on_host = given.home is IN_NUMPY or (given.home.is_torch and given.value.is_cpu)
        if is_on_host and 0 not in given.shape:
            values = np.asarray(given.value)
            for extreme in values.min(), values.max():
                require_size(f"Each of {given.name}", int(extreme), most, 0)
        return given.home.adopt(self.device, given.value, given.shape, np.dtype(f"u{given.dtype.itemsize}"))

    def counts(self, name: str, value: Any, shape: Shape, most: int) -> Any:
        """A u32 for each of `shape`, from one number for all or from an array."""
        if isinstance(value, numbers.Integral):
            self.device._fill(filled := self.empty(shape, U32), require_size(name, value, most, 0), 4)
            return filled
        if (given := self.given(name, value)).shape != shape:
            raise InputError(f"{name} must be one number, or an array of {shape}; not of {given.shape}.")
        words = self.integers(given, most)
        if given.dtype.itemsize == 4:
            return words
        if given.home is not IN_NUMPY and not given.home.is_torch:
            raise InputError(f"On the device, {name} must be int32 or uint32, not {given.dtype}.")
        narrow = given.value.clamp(0, most).int() if given.home.is_torch else given.value.astype(U32)
        return given.home.adopt(self.device, narrow, shape, U32)

    def launch(self, setup: Setup, *arguments: Any) -> None:
        function = loaded(self.device, setup.kernel, **setup.params)
        if 0 not in setup.grid:
            function.launch(*arguments, grid=setup.grid)

    def launch_on(self, changed: Sequence[Given], setup: Setup, before: Sequence[Any], after: Sequence[Any]) -> None:
        """With arrays among the arguments that the kernel changes. One that had to be copied is copied back."""
        for given in changed:
            if isinstance(given.value, np.ndarray) and not given.value.flags.writeable:
                raise InputError(f"{given.name} is changed in place, so it cannot be read-only; pass a copy.")
        taken = list(map(self.take, changed))
        for given, buffer in zip(changed, taken, strict=True):
            if buffer is not given.value and given.home is not IN_TORCH and not isinstance(given.home, OnHost):
                raise InputError(f"{given.name} is changed in place, so it must be on {self.device.name}; move it.")
        self.launch(setup, *before, *taken, *after)
        for given, buffer in zip(changed, taken, strict=True):
            if foreign.is_torch(given.value):
                if isinstance(buffer, Array) or buffer.data_ptr() != given.value.data_ptr():
                    given.value.detach().copy_(given.home.give(buffer))
            elif buffer is not given.value:
                given.value[...] = buffer.numpy()
