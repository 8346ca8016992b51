"""The quick way through an operation on a GPU: repeating what an earlier call with like arguments did.

Checks and planning follow from shapes, types and options alone. So the second call with the same ones keeps a journal
of its allocations, fills and launches, and later calls run a function that is written from that journal. A call that
copies, waits or passes an array that the journal cannot account for is never replayed.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from ptxgen.formats.schemes import Scheme
from ptxgen.ops.homes import IN_TORCH, ON_DEVICE, OnHost
from ptxgen.ops.replay_writer import Replay, is_diverted, write_replay
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime import foreign
from ptxgen.runtime.array import Array
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.device import Device
from ptxgen.runtime.select import get_device

_F = TypeVar("_F", bound=Callable[..., Any])
_KEPT = 4096
_OPTIONS = {type(None), bool, int, str, type, Scheme, Gpu}
"""The classes of argument that stand for themselves in a key. `_admit` adds dtypes as it meets them."""
_TENSORS: set[type] = set()
_REPLAYS: dict[tuple[Any, ...], Replay | bool] = {}
"""By key: a replay, True after a first call, or False if such calls cannot be replayed."""


def forget() -> None:
    """Drop every replay, because another kernel has been chosen for some problem."""
    _REPLAYS.clear()


def replayed(operation: _F) -> _F:
    """Give an operation the quick way. It must read no array's values on the host, and launch only through records."""
    modules = sys.modules

    @wraps(operation)
    def quick(*arguments: Any, **options: Any) -> Any:
        torch = modules.get("torch")
        if torch and (torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()):
            return operation(*arguments, **options)
        key: list[Any] = [operation, *options]
        arrays: list[Any] = []
        addresses: list[int] = []
        given = (*arguments, *options.values()) if options else arguments
        try:
            is_described = _describe(given, key, arrays, addresses)
        except RuntimeError:  # A tensor with no memory of its own.
            is_described = False
        if not (is_described and arrays):
            return operation(*arguments, **options)
        replay = _REPLAYS.get(whole := (*key, *map(addresses.index, addresses)))
        if replay is True:
            return _record(whole, lambda: operation(*arguments, **options), given, arrays, addresses)
        if replay and (result := replay(given, arrays, addresses)) is not None:
            return result
        if replay is None:
            if len(_REPLAYS) >= _KEPT:
                forget()
            _REPLAYS[whole] = True
        return operation(*arguments, **options)

    return cast(_F, quick)


def _describe(values: Any, key: list[Any], arrays: list[Any], addresses: list[int]) -> bool:
    """Add to `key` all that an operation's plan may depend on, and list the arrays. False for a call that has none."""
    for value in values:
        class_ = type(value)
        if class_ in _TENSORS:
            place, address = value.get_device(), value.data_ptr()
            if place < 0 or address & 15 or value.is_neg() or not value.is_contiguous():
                return False
            key += value.shape, value.dtype, place
            arrays.append(value)
            addresses.append(address)
        elif class_ is Array:
            key += value.shape, value._kind
            arrays.append(value)
            addresses.append(value._value)
        elif class_ in _OPTIONS:
            key += class_, value
        elif class_ is QuantizedTensor:
            key += value._home, value._scheme, value._dtype, value.shape, value._device
            if not _describe(value._buffers, key, arrays, addresses):
                return False
        elif class_ is float:
            key += class_, value or str(value)  # The two zeros are equal, but give other signs.
        elif class_ is tuple or class_ is list:
            key += class_, len(value)
            if not _describe(value, key, arrays, addresses):
                return False
        else:
            _admit(value)
            return False
    return True


def _admit(value: Any) -> None:
    """Let later calls use the class of `value`, if it is a dtype, or a tensor that torch does not intercept."""
    torch, class_ = sys.modules.get("torch"), type(value)
    if isinstance(value, np.dtype) or (torch and class_ is torch.dtype):
        _OPTIONS.add(class_)
    elif torch and isinstance(value, torch.Tensor) and class_.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        _TENSORS.add(class_)


def _device_of(given: tuple[Any, ...], arrays: list[Any]) -> tuple[Device, bool] | None:
    """The GPU of a call, and whether it runs on torch's stream. None if it must order two libraries' streams.

    Weights that were made from NumPy are ready for any stream, so they may go with torch's tensors.
    """
    tensors = [array for array in arrays if foreign.is_torch(array)]
    device = get_device(f"cuda:{tensors[0].get_device()}") if tensors else arrays[0].device
    ready = sum(len(x._buffers) for x in given if type(x) is QuantizedTensor and isinstance(x._home, OnHost))
    if not isinstance(device, Gpu) or (tensors and len(tensors) + ready < len(arrays)):
        return None
    return device, bool(tensors)


def _record(
    key: tuple[Any, ...], call: Callable[[], Any], given: tuple[Any, ...], arrays: list[Any], addresses: list[int]
) -> Any:
    """Make a call, and keep its replay if it can have one. A single number in an array may have been read."""
    if not (found := _device_of(given, arrays)) or any(getattr(value, "shape", None) == () for value in given):
        _REPLAYS[key] = False
        return call()
    device, in_torch = found
    thread, home = device._thread, IN_TORCH if in_torch else ON_DEVICE
    if is_diverted(device, home):
        return call()
    thread.journal = journal = list[tuple[Any, ...]]()
    try:
        result = call()
    finally:
        thread.journal = None
    _REPLAYS[key] = write_replay(device, home, journal, result, given, arrays, addresses) or False
    return result
