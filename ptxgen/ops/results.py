"""The result of a kernel that can write floats, or quantise them as it goes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import float_name
from ptxgen.formats.names import FloatName
from ptxgen.formats.schemes import SCHEMES, Scheme, get_scheme
from ptxgen.kernels.launch import buffer_names
from ptxgen.ops.buffers import has_padding, known_buffers
from ptxgen.ops.call import Call, Shape, classify
from ptxgen.ops.cast import Options, checked, quantize_into
from ptxgen.ops.tensor import QuantizedTensor


class Wanted(NamedTuple):
    """The arguments with which a caller asks for a kind of result."""

    out_dtype: Any = None
    out_scheme: Any = None
    global_scale: Any = None
    absmax: Any = None
    out: Any = None

    def dtype_or(self, usual: Any) -> Any:
        """The result's float type: `out_dtype`, or else that of `out`, or else `usual`."""
        if self.out_dtype is not None:
            return self.out_dtype
        return self.out._dtype if isinstance(self.out, QuantizedTensor) else getattr(self.out, "dtype", usual)


class Result:
    """An operation's result. `stored` is what its kernel writes: the float type, or a scheme that it `can_write`.

    Otherwise it writes f32, and `finish` quantises that. A scale for the whole tensor must be given beforehand.
    """

    def __init__(
        self, call: Call, shape: Shape, usual: Any, wanted: Wanted, can_write: Callable[[Scheme], bool]
    ) -> None:
        dtype = wanted.dtype_or(usual)
        if isinstance(dtype, str) and dtype in SCHEMES:
            raise InputError(f"out_dtype is a float type; for a quantised result give out_scheme={dtype!r}.")
        self._call, self._shape, self._out = call, shape, wanted.out
        self._dtype: FloatName = float_name(dtype, "out_dtype")
        self._scheme = scheme = None if wanted.out_scheme is None else get_scheme(wanted.out_scheme)
        self.stored: str = self._dtype
        if scheme is None:
            for name in ("global_scale", "absmax"):
                if getattr(wanted, name) is not None:
                    raise InputError(f"{name} is that of a quantised result; give out_scheme too, or leave it out.")
            return
        known_buffers(scheme, shape)
        self._options = options = checked(scheme, Options(wanted.global_scale, wanted.absmax))
        needs = scheme.two_level, scheme.granularity == (None, None) and not scheme.two_level
        has_all = (options.global_scale is not None, options.absmax is not None) == needs
        self.stored = scheme.text if has_all and 0 not in shape and can_write(scheme) else "f32"

    def arguments(self, over: Sequence[Any] = ()) -> dict[str, Any]:
        """Allocate the buffers that the kernel writes, by the names of its arguments. `over` is as for `output`."""
        call, scheme = self._call, self._scheme
        if scheme is None:
            self._floats = call.output(self._shape, self.stored, self._out, over=over)
            return {"out": self._floats}
        self._tensor = call.quantized_output(scheme, self._shape, self._dtype, self._out)
        if self.stored == "f32":
            self._floats = call.empty(self._shape, "f32")
            return {"out": self._floats}
        buffers, (global_scale, absmax, _) = list(self._tensor._buffers), self._options
        if has_padding(scheme, self._shape):
            call.device.clear(buffers[1])
        if global_scale is not None:
            call.device._fill(buffers[2], global_scale, 4)
        elif absmax is not None:
            buffers.append(call.filled((1,), "f32", absmax))
        return dict(zip(buffer_names("out"), buffers, strict=False))

    def finish(self) -> Any:
        """What the caller gets, once the kernel has been launched."""
        call = self._call
        if self._scheme is None:
            return call.give(self._floats)
        if self.stored == "f32":
            quantize_into(call, classify("out", self._floats, call.device), self._tensor, self._options)
        return call.give_quantized(self._tensor)
