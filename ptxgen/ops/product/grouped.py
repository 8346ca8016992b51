"""The grouped matrix product of a mixture of experts."""

from __future__ import annotations

from typing import Any

from ptxgen.formats.schemes import Scheme
from ptxgen.kernels.activations import Activation
from ptxgen.ops import tracing
from ptxgen.ops.call import no_array
from ptxgen.ops.product.dispatch import Epilogue, grouped_shape, run_matmul
from ptxgen.ops.replays import replayed
from ptxgen.ops.results import Wanted
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.ops.tracing import DType, Tensor, is_traced, torch_op
from ptxgen.runtime.device import Device


@replayed
def grouped_matmul(
    x: Any,
    w: Any,
    offsets: Any,
    *,
    bias: Any = None,
    activation: Activation = "none",
    up: Any = None,
    residual: Any = None,
    alpha: float = 1.0,
    out_dtype: Any = None,
    out_scheme: Scheme | str | None = None,
    global_scale: float | None = None,
    tune: bool = False,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Multiply each expert's rows by its own weights: `[rows, K]` by `[experts, N, K]` gives `[rows, N]`.

    The rows of `x` are sorted by expert, and `offsets` holds the row at which each expert's end, as for
    `torch._grouped_mm`. An expert may have no rows. Nothing is read back from the device, so the call can be captured
    in a graph. Rows of the result from `offsets[-1]` on are unspecified.

    The operands and the options are those of `matmul`, but `bias` is `[experts, N]`. With `up`, a second stack like
    `w`, the activated product is multiplied by `alpha * x @ up[expert].T`.
    """
    if offsets is None:
        raise no_array("offsets", offsets, quantized=False)
    wanted = Wanted(out_dtype, out_scheme, global_scale, None, out)
    if not is_traced(x):
        return run_matmul(x, w, Epilogue(bias, activation, residual, alpha, up, offsets=offsets), wanted, tune, device)
    own_dtype, own_device = (x._dtype, x._device) if isinstance(x, QuantizedTensor) else (x.dtype, None)
    dtype, scheme = tracing.torch_dtype(wanted.dtype_or(own_dtype)), tracing.text_of(out_scheme)
    device, gate = own_device if device is None else device, (None, "") if up is None else tracing.parts(up)
    operands, finish = (*tracing.parts(x), *tracing.parts(w), offsets), (bias, activation, residual, alpha)
    tensors = tracing.trace("grouped_matmul", device, *operands, dtype, *finish, scheme, global_scale, *gate, tune)
    return tracing.into(out, tracing.result_of(tensors, (x.shape[0], w.shape[1]), dtype, scheme, device))


def _fake(
    x: list[Any], x_scheme: str, w: list[Any], w_scheme: str, out_dtype: Any, out_scheme: str | None, **_: Any
) -> list[Any]:
    shape = grouped_shape(tracing.shape_of(x, x_scheme), tracing.shape_of(w, w_scheme))
    return tracing.empty_tensors(x[0], shape, out_dtype, out_scheme)


@torch_op("grouped_matmul", _fake)
def _operator(
    x: list[Tensor],
    x_scheme: str,
    w: list[Tensor],
    w_scheme: str,
    offsets: Tensor,
    out_dtype: DType,
    bias: Tensor | None = None,
    activation: str = "none",
    residual: Tensor | None = None,
    alpha: float = 1.0,
    out_scheme: str | None = None,
    global_scale: float | None = None,
    up: list[Tensor] | None = None,
    up_scheme: str = "",
    tune: bool = False,
    on: str | None = None,
) -> list[Tensor]:
    gate = tracing.from_parts(up, up_scheme, on) if up else None
    epilogue = Epilogue(bias, activation, residual, alpha, gate, offsets=offsets)
    operands = tracing.from_parts(x, x_scheme, on), tracing.from_parts(w, w_scheme, on)
    return tracing.tensors_of(run_matmul(*operands, epilogue, Wanted(out_dtype, out_scheme, global_scale), tune, on))
