"""Operations as `torch.ops.ptxgen`, which is how `torch.compile`, `torch.export` and meta tensors see them.

An operation's module declares its operator with `@torch_op`, and calls it with `trace` when `is_traced` says so.
torch is imported only once it has been imported by the caller.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar, get_type_hints

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import float_name
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.ops.buffers import buffers_of, value_shape
from ptxgen.ops.homes import IN_TORCH, locate, to_torch
from ptxgen.ops.replays import replayed
from ptxgen.ops.tensor import QuantizedTensor, allow_in_torch_load
from ptxgen.runtime.device import Device

Tensor = Any
DType = Any
"""In the annotations of an operator, which must be postponed, these two stand for `torch.Tensor` and `torch.dtype`."""

_F = TypeVar("_F", bound=Callable[..., Any])
_TORCH_NAMES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
_SHORT_NAMES: dict[str, Any] = {
    key: name for name, long in _TORCH_NAMES.items() for key in (name, long, f"torch.{long}")
}


class _Operator(NamedTuple):
    name: str
    function: Callable[..., Any]
    fake: Callable[..., Any]
    mutates: Sequence[str]


_PENDING: list[_Operator] = []


def torch_op(name: str, fake: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[_F], _F]:
    """Declare a function as `torch.ops.ptxgen.NAME`. Its schema is inferred from its annotations.

    Its last parameter is `on`, the name of the device. `fake` takes the same arguments, all by name, and returns empty
    tensors of the results' shapes.
    """

    def declare(function: _F) -> _F:
        _PENDING.append(_Operator(name, function, fake, mutates))
        return function

    return declare


def at_trace_time(function: _F) -> _F:
    """Have `torch.compile` call a function as it traces, and keep the result as a constant.

    This is `torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@at_trace_time
def register() -> bool:
    """Define the operators that have been declared so far."""
    allow_in_torch_load()
    while _PENDING:
        _define(*_PENDING.pop())
    return True


def _define(name: str, function: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str]) -> None:
    import torch

    hints = get_type_hints(function, localns={"Tensor": torch.Tensor, "DType": torch.dtype})
    hints["return"] = None if hints["return"] is type(None) else hints["return"]
    # torch cannot infer the type of an optional list of tensors.
    lists = {key: list[torch.Tensor] for key, hint in hints.items() if hint == list[torch.Tensor] | None}
    function.__annotations__, signature = hints | lists, inspect.signature(function)
    schema = torch.library.infer_schema(function, mutates_args=mutates) if lists else None
    for key in lists:
        schema = schema and schema.replace(f"Tensor[] {key}=", f"Tensor[]? {key}=")
    operator = torch.library.custom_op(f"ptxgen::{name}", replayed(function), mutates_args=mutates, schema=schema)

    @wraps(fake)
    def shapes(*arguments: Any, **named: Any) -> Any:
        (bound := signature.bind(*arguments, **named)).apply_defaults()
        return fake(**bound.arguments)

    def without_gradients(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*(output if isinstance(output, list) else [output]))

    operator.register_fake(shapes)
    if not mutates:
        operator.register_autograd(lambda ctx, *_: None, setup_context=without_gradients)


def is_traced(x: Any) -> bool:
    """Whether torch must see an operation on `x`, an array or a quantised tensor, as one of its own."""
    if isinstance(x, QuantizedTensor):
        return x._home is IN_TORCH and is_traced(x._buffers[0])
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return False
    return bool(
        torch.compiler.is_compiling()
        or x.is_meta
        or type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def trace(name: str, device: Device | str | None, *arguments: Any) -> Any:
    """Call `torch.ops.ptxgen.NAME`."""
    import torch

    register()
    return getattr(torch.ops.ptxgen, name)(*map(_plain, arguments), device_name(device))


def into(out: Any, result: Any) -> Any:
    """A traced result, copied into the caller's `out` if there is one. The compiler may then elide the copy."""
    if out is None:
        return result
    if isinstance(out, QuantizedTensor) != isinstance(result, QuantizedTensor):
        raise InputError(f"out must be a {type(result).__name__} here, not a {type(out).__name__}.")
    if isinstance(out, QuantizedTensor) and scheme_text(out._scheme) != scheme_text(result._scheme):
        raise InputError(f"out must be in {result._scheme} here, not in {out._scheme}.")
    for target, source in zip(parts(out)[0], parts(result)[0], strict=True):
        if target.shape != source.shape or target.dtype != source.dtype:
            raise InputError(
                f"out must be {source.shape} of {source.dtype} here, not {target.shape} of {target.dtype}."
            )
        target.copy_(source)
    return out


@at_trace_time
def scheme_text(text: str) -> str:
    """A scheme's text in its one spelling."""
    return get_scheme(text).text


def text_of(scheme: Scheme | str | None) -> str | None:
    return scheme.text if isinstance(scheme, Scheme) else scheme


def device_name(device: Device | str | None) -> str | None:
    return device.name if isinstance(device, Device) else device


def short_name(dtype: Any) -> Any:
    """A float type's name in PTX. The usual spellings come first, since `torch.compile` cannot trace NumPy's."""
    return _SHORT_NAMES[str(dtype)] if str(dtype) in _SHORT_NAMES else float_name(dtype, "out_dtype")


def torch_dtype(dtype: Any) -> Any:
    import torch

    return getattr(torch, _TORCH_NAMES[short_name(dtype)])


def counts(like: Any, value: Any, shape: Sequence[int]) -> Any:
    """One number for all, or a list, as a tensor of int32."""
    import torch

    if value is None or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, int):
        return like.new_full(shape, value, dtype=torch.int32)
    return like.new_tensor(value, dtype=torch.int32)


def parts(operand: Any) -> tuple[list[Any], str]:
    """An operand as an operator takes it: its tensors, and its scheme, which is empty for an array."""
    if not isinstance(operand, QuantizedTensor):
        return [_plain(operand)], ""
    if operand._home is IN_TORCH:
        return list(operand._buffers), operand._scheme
    _share_with_torch(operand)
    return list(operand._tensors), operand._scheme


@at_trace_time
def _share_with_torch(operand: QuantizedTensor) -> bool:
    """Fill `_tensors` outside the trace. The compiler then holds its graph to this very tensor."""
    return bool(operand._tensors)


def _plain(value: Any) -> Any:
    """An argument as an operator takes it: an array as a tensor without a gradient, and anything else as it is."""
    import torch

    if isinstance(value, np.ndarray):
        return torch.as_tensor(value) if torch.compiler.is_compiling() else to_torch(np.array(value, order="C"))
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


def from_parts(buffers: list[Any], scheme: str, on: str | None) -> Any:
    """Within an operator, the operand that `parts` took apart."""
    if not scheme:
        return buffers[0]
    shape, (_, device, home) = shape_of(buffers, scheme), locate(buffers[0], on)
    return QuantizedTensor(scheme, shape, "f32", tuple(home.take(device, buffer) for buffer in buffers), home, device)


def shape_of(buffers: list[Any], text: str) -> tuple[int, ...]:
    """The shape of the values that an operand's tensors stand for."""
    if not text:
        return tuple(buffers[0].shape)
    shape = value_shape(scheme := get_scheme(text), tuple(buffers[0].shape) if buffers else ())
    wanted = [(sizes, getattr(sys.modules["torch"], name)) for sizes, name in buffers_of(scheme, shape)]
    found = [(tuple(buffer.shape), buffer.dtype) for buffer in buffers]
    for_each_matrix = [*wanted[:2], *((shape[:-2] + sizes, dtype) for sizes, dtype in wanted[2:])]
    if found not in (wanted, for_each_matrix):
        raise InputError(f"A tensor of {shape} in {scheme} has the buffers {wanted}; pass what quantize gave.")
    return shape


def tensors_of(result: Any) -> list[Any]:
    """What an operator returns for an array or a quantised tensor."""
    return list(map(result._home.give, result._buffers)) if isinstance(result, QuantizedTensor) else [result]


def empty_tensors(like: Any, shape: Sequence[int], dtype: Any, scheme: str | None) -> list[Any]:
    """The same, for a fake."""
    if not scheme:
        return [like.new_empty(shape, dtype=torch_dtype(dtype))]
    wanted = buffers_of(get_scheme(scheme), tuple(shape))
    return [like.new_empty(sizes, dtype=getattr(sys.modules["torch"], name)) for sizes, name in wanted]


def result_of(tensors: list[Any], shape: Sequence[int], dtype: Any, scheme: str | None, device: Any) -> Any:
    """The array or the quantised tensor that an operator's tensors make up."""
    if scheme is None:
        return tensors[0]
    return QuantizedTensor(scheme, tuple(shape), short_name(dtype), tuple(tensors), IN_TORCH, device_name(device))
