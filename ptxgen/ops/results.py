"""The result of a kernel that can write floats or quantise them as it goes."""

from typing import Any, NamedTuple

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, float_name
from ptxgen.formats.names import FloatName
from ptxgen.formats.schemes import SCHEMES, Scheme
from ptxgen.kernels.gemm.arguments import OUT_NAMES
from ptxgen.kernels.quantized_store import is_local
from ptxgen.ops.buffers import has_padding, known_buffers
from ptxgen.ops.cast import Options, checked, run_quantize
from ptxgen.ops.homes import OnDevice
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime.device import Device


class Result(NamedTuple):
    """The kernel writes `stored`: the dtype, the scheme, or f32 for `quantize` where scales need more than it sees."""

    shape: tuple[int, ...]
    dtype: FloatName
    scheme: Scheme | None
    stored: str

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: Any, scheme: Scheme | None, global_scale: Any) -> "Result":
        if isinstance(dtype, str) and dtype in SCHEMES:
            raise InputError(f"out_dtype is a float type; for a quantised result give out_scheme={dtype!r}.")
        name = float_name(dtype, "out_dtype")
        if scheme is None:
            if global_scale is not None:
                raise InputError("global_scale is that of a quantised result; give out_scheme too, or leave it out.")
            return cls(shape, name, None, name)
        known_buffers(scheme, shape)
        at_once = is_local(scheme) and scheme.two_level == (global_scale is not None) and 0 not in shape
        return cls(
            shape, name, scheme, scheme.text if at_once and shape[-1] % (scheme.granularity[1] or 1) == 0 else "f32"
        )

    def buffers(self, device: Device, home: OnDevice, options: Options) -> dict[str, Any]:
        """By the names of the kernel's arguments."""
        if self.scheme is None:
            return {"out": home.empty(device, self.shape, as_dtype(self.stored))}
        bits = checked(self.scheme, options).global_scale
        if self.stored == "f32":
            return {"out": home.empty(device, self.shape, as_dtype("f32"))}
        made = [home.empty(device, sizes, as_dtype(dtype)) for sizes, dtype in known_buffers(self.scheme, self.shape)]
        if has_padding(self.scheme, self.shape):
            device.clear(made[1])
        if bits is not None:
            device._fill(made[2], bits, 4)
        return dict(zip(OUT_NAMES, made, strict=False))

    def finish(self, buffers: dict[str, Any], device: Device, home: OnDevice, options: Options) -> Any:
        """What the caller gets, once the kernel has been launched."""
        if self.scheme is None:
            return home.give(buffers["out"])
        parts = tuple(buffers.values())
        if self.stored == "f32":
            parts = run_quantize(buffers["out"], self.scheme, options, device)._buffers
        home.settle(device)
        return QuantizedTensor(self.scheme.text, self.shape, self.dtype, parts, home, device)
