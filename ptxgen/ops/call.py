"""One call of an operation: classifying its arrays, choosing its stream, launching, and handing back its results."""

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, float_name
from ptxgen.formats.names import FloatName
from ptxgen.formats.schemes import Scheme
from ptxgen.kernels.cast.plan import require_within_limits
from ptxgen.kernels.launch import Launch, buffer_names
from ptxgen.kernels.llm.limits import require_size
from ptxgen.ops import launching
from ptxgen.ops.buffers import known_buffers
from ptxgen.ops.homes import IN_NUMPY, IN_TORCH, ON_DEVICE, OnDevice, OnHost, describe, extent_of, locate
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime import foreign
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device
from ptxgen.runtime.loan import callers_stream
from ptxgen.runtime.streams import Stream

U32 = np.dtype(np.uint32)
Shape = tuple[int, ...]


class Given(NamedTuple):
    """An array or a quantised tensor as the caller gave it. `classify` makes it, for every operation."""

    name: str
    value: Any
    device: Device
    home: OnDevice
    shape: Shape
    dtype: np.dtype[Any]
    """Of a quantised tensor, the dtype that its values had."""
    scheme: str = ""
    """Empty for an array."""

    @property
    def floats(self) -> FloatName:
        """The float type that its values have, or had."""
        return float_name(self.dtype, self.name)

    @property
    def kind(self) -> str:
        """Its scheme, or else its float type."""
        return self.scheme or self.floats

    @property
    def half(self) -> FloatName:
        """Its float type, which must be of 16 bits."""
        if self.dtype not in (as_dtype("bf16"), as_dtype("f16")):
            raise InputError(f"{self.name} must be bfloat16 or float16, not {self.dtype}; convert it to one of those.")
        return self.floats

    @property
    def is_on_host(self) -> bool:
        """Whether an array's values can be read without waiting for a device."""
        return self.home is IN_NUMPY or (self.home.is_torch and self.value.is_cpu)

    @property
    def parts(self) -> tuple[Any, ...]:
        """The arrays that it is stored in."""
        return self.value._buffers if self.scheme else (self.value,)

    def buffers(self) -> tuple[Any, ...]:
        """Those arrays as a kernel can read them."""
        return self.value._buffers if self.scheme else (self.home.take(self.device, self.value),)

    def with_axes(self, *names: str) -> Shape:
        """Its shape, which must have these axes. A first name of "..." stands for any number of them."""
        if len(self.shape) < len(names) - 1 if names[0] == "..." else len(self.shape) != len(names):
            raise InputError(f"{self.name} must be [{', '.join(names)}], not {self.shape}; reshape it.")
        return self.shape

    def require(self, shape: Shape, dtype: np.dtype[Any]) -> "Given":
        if (self.shape, self.dtype) != (shape, dtype):
            raise InputError(f"{self.name} must be {shape} of {dtype} here, not {self.shape} of {self.dtype}.")
        return self


def classify(name: str, value: Any, device: Device | str | None, *, quantized: bool = False) -> Given:
    """Tell what kind of array `value` is, and where an operation on it runs. `quantized` admits quantised tensors."""
    if isinstance(value, QuantizedTensor):
        if not quantized:
            raise InputError(f"{name} must be an array here, not a quantised tensor; restore it with ops.dequantize.")
        value = value if device is None or value._device is device else value.to(device)
        return Given(name, value, value.device, value._home, value.shape, value.dtype, value._scheme)
    is_number = isinstance(value, numbers.Number | np.generic) and not isinstance(value, bool)
    if not (foreign.is_array(value) or hasattr(value, "__len__") or is_number):
        raise no_array(name, value, quantized)
    value, device, home = locate(value, device)
    shape, dtype = describe(value)
    return Given(name, value, device, home, shape, dtype)


def no_array(name: str, value: object, quantized: bool = True) -> InputError:
    wanted, way_out = "an array" + " or a quantised tensor" * quantized, "; pass its .weight" * hasattr(value, "weight")
    return InputError(f"{name} must be {wanted}, not a {type(value).__name__}{way_out}.")


class Call:
    """An operation runs where its `first` array is, and its results are arrays of that one's kind.

    Classify the inputs with `given`, and then allocate and launch within `with call:`. That puts all the work on the
    caller's stream, and at its end copies back any array that a kernel could not change in place.
    """

    def __init__(self, name: str, first: Any, device: Device | str | None, *, quantized: bool = False) -> None:
        self.first = classify(name, first, device, quantized=quantized)
        self.device, self.home, self._inputs = self.first.device, self.first.home, [self.first]
        self._copies: list[Callable[[], None]] = []
        self._outs: dict[int, Any] = {}
        self._stream: Stream | None = None

    def given(self, name: str, value: Any, *, quantized: bool = False) -> Given:
        self._inputs.append(found := classify(name, value, self.device, quantized=quantized))
        return found

    def __enter__(self) -> Self:
        """Adopt the stream of the inputs' library, unless one of ours is current."""
        device, homes = self.device, {given.home for given in self._inputs}
        if device._thread.stream is not None or homes == {IN_TORCH}:  # Each launch on a tensor finds torch's stream.
            return self
        if theirs := callers_stream([part for given in self._inputs for part in given.parts], device._backend.place):
            if ON_DEVICE in homes and 0 in device._pool.busy and not device._backend.is_capturing(theirs):
                device._backend.order(0, theirs)
            self._stream = device.stream(theirs).__enter__()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            for copy in () if error else self._copies:
                copy()
        finally:
            if stream := self._stream:
                stream.__exit__()
        if stream and self.home is not IN_TORCH and not self.device._backend.is_capturing(stream.handle):
            self.device._backend.order(stream.handle, 0)  # Our own arrays are next used on the default stream.

    def run(self, launch: Launch, /, **arguments: Any) -> None:
        """Launch a record. A `Given` stands for its buffers, and an argument of None is left to the record."""
        launching.run(self.device, launch, named_buffers(arguments), self.home)

    def empty(self, shape: Shape, dtype: Any) -> Any:
        return self.home.empty(self.device, shape, as_dtype(dtype))

    def filled(self, shape: Shape, dtype: Any, bits: int) -> Any:
        """A buffer of a 32-bit type, each element of which has these bits."""
        self.device._fill(buffer := self.empty(shape, dtype), bits, 4)
        return buffer

    def changed(self, given: Given) -> Any:
        """The buffer of an array that a kernel changes. One that had to be copied is copied back afterwards."""
        self._require_writable(given)
        if (buffer := given.buffers()[0]) is not given.value:
            self._copies.append(partial(self._copy, given, buffer))
        return buffer

    def output(self, shape: Shape, dtype: Any, out: Any = None, *, name: str = "out", over: Sequence[Any] = ()) -> Any:
        """The buffer for a result: a new one, or the caller's `out`. Hand it back with `give`.

        Where the kernel cannot write `out` directly, or `out` overlaps an input, it writes a new buffer that is then
        copied. `over` holds the inputs that this kernel can safely replace, element for element.
        """
        if out is None:
            return self.empty(shape, dtype)
        if not foreign.is_array(out):
            raise no_array(name, out, quantized=False)
        buffer = self._into(classify(name, out, self.device).require(shape, as_dtype(dtype)), over)
        self._outs[id(buffer)] = out
        return buffer

    def give(self, buffer: Any) -> Any:
        """What the caller gets for a buffer from `output`."""
        return self._outs[id(buffer)] if id(buffer) in self._outs else self.home.give(buffer)

    def quantized_output(self, scheme: Scheme, shape: Shape, dtype: FloatName, out: Any = None) -> QuantizedTensor:
        """A tensor whose buffers a kernel is to fill; as for `output`. Hand it back with `give_quantized`."""
        wanted = known_buffers(scheme, shape)
        require_within_limits(scheme, shape)  # Before gigabytes are allocated for it.
        if out is None:
            buffers = [self.empty(*each) for each in wanted]
        elif not isinstance(out, QuantizedTensor):
            raise InputError(f"out must be a QuantizedTensor of {shape} in {scheme}, not a {type(out).__name__}.")
        elif (out.scheme, out.shape, out.device) != (scheme, shape, self.device):
            raise InputError(f"out must be a QuantizedTensor of {shape} in {scheme} on {self.device.name}, not {out}.")
        elif out._scale_stride:
            raise InputError("out has a tensor scale for each matrix, but the result has one for all; leave out `out`.")
        else:
            buffers = [self._into(classify("out", part, self.device), ()) for part in out._buffers]
        made = QuantizedTensor(scheme.text, shape, dtype, tuple(buffers), self.home, self.device)
        if out is not None:
            self._outs[id(made)] = out
        return made

    def give_quantized(self, tensor: QuantizedTensor) -> QuantizedTensor:
        self._copies.append(partial(self.home.settle, self.device))
        given: QuantizedTensor = self._outs.get(id(tensor), tensor)
        return given

    def _into(self, out: Given, over: Sequence[Any]) -> Any:
        self._require_writable(out)
        if out.home.is_usable(self.device, out.value) and not self._overlaps(out, over):
            return out.home.take(self.device, out.value)
        self._copies.append(partial(self._copy, out, buffer := out.home.empty(self.device, out.shape, out.dtype)))
        return buffer

    def _overlaps(self, out: Given, over: Sequence[Any]) -> bool:
        start, end = extent_of(out.value)
        for given in self._inputs:
            is_alike = any(given is each for each in over) and (given.shape, given.dtype) == (out.shape, out.dtype)
            for low, high in map(extent_of, given.parts):
                if low < end and start < high and not (is_alike and (low, high) == (start, end)):
                    return True
        return False

    def _require_writable(self, given: Given) -> None:
        value = given.value
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            raise InputError(f"{given.name} is changed in place, so it cannot be read-only; pass a copy.")
        if given.home is ON_DEVICE and not given.home.is_usable(self.device, value):
            raise InputError(f"{given.name} is changed in place, so it must be on {self.device.name}; move it.")

    def _copy(self, given: Given, buffer: Any) -> None:
        value = given.value
        self.device._thread.note("copy")
        if isinstance(given.home, OnHost) and not given.home.is_torch:
            value[...] = buffer.numpy()
        elif not given.home.is_torch:
            self.device.copy(value, buffer)
        elif isinstance(buffer, Array) or buffer.data_ptr() != value.data_ptr():
            value.detach().copy_(given.home.give(buffer))

    def integers(self, given: Given, most: int) -> Any:
        """A buffer of unsigned integers of the same width. Those on the host are checked; kernels bound the others."""
        if given.dtype.kind not in "iu" or given.dtype.itemsize < 4:
            raise InputError(f"{given.name} must be integers of 32 or 64 bits, not {given.dtype}.")
        if given.is_on_host and 0 not in given.shape:
            values = np.asarray(given.value)
            for extreme in values.min(), values.max():
                require_size(f"Each of {given.name}", int(extreme), most, 0)
        return given.home.adopt(self.device, given.value, given.shape, np.dtype(f"u{given.dtype.itemsize}"))

    def counts(self, name: str, value: Any, shape: Shape, most: int) -> Any:
        """A buffer of `shape` u32, from one number for all or from an array."""
        if isinstance(value, numbers.Integral):
            return self.filled(shape, U32, require_size(name, value, most, 0))
        if (given := self.given(name, value)).shape != shape:
            raise InputError(f"{name} must be one number, or an array of {shape}; not of {given.shape}.")
        words = self.integers(given, most)
        if given.dtype.itemsize == 4:
            return words
        if given.home is not IN_NUMPY and not given.home.is_torch:
            raise InputError(f"On the device, {name} must be int32 or uint32, not {given.dtype}.")
        narrow = given.value.clamp(0, most).int() if given.home.is_torch else given.value.astype(U32)
        return given.home.adopt(self.device, narrow, shape, U32)


def named_buffers(arguments: dict[str, Any]) -> dict[str, Any]:
    """A launch's arguments, with each `Given` and quantised tensor replaced by its buffers, and each None left out."""
    named: dict[str, Any] = {}
    for name, value in arguments.items():
        if type(value) is Given:
            named.update(zip(buffer_names(name), value.buffers(), strict=False))
        elif type(value) is QuantizedTensor:
            named.update(zip(buffer_names(name), value._buffers, strict=False))
        elif value is not None:
            named[name] = value
    return named
