"""Indexing and stacking quantised tensors. Both move codes and scales as they are, so no value changes.

A stack of matrices is stored as any tensor of its shape is, except that with two levels of scales it may have a tensor
scale for each matrix: its third buffer then begins with the stack's leading axes.
"""

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ptxgen.errors import InputError
from ptxgen.formats.schemes import Scheme
from ptxgen.layout.scales import ATOM_ROWS
from ptxgen.ops.buffers import buffers_of
from ptxgen.ops.homes import ALIGNMENT, describe
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device

if TYPE_CHECKING:
    from ptxgen.ops.tensor import QuantizedTensor

Key = tuple[int | slice, ...]


class OutOfRange(InputError, IndexError):
    """An index past the end of an axis."""


def index(q: "QuantizedTensor", given: object) -> "QuantizedTensor":
    """Return `q[given]`, for whole numbers and slices along any axes but the last."""
    key, scheme = _key(given, q.shape), q.scheme
    shape = (*(len(range(size)[part]) for part, size in zip(key, q.shape, strict=False) if isinstance(part, slice)),)
    shape += q.shape[-1:]
    if not key:
        return q
    *matrices, rows = key
    takes_all_rows = rows == slice(0, q.shape[-2], 1)
    if scheme.axis == -2 and not takes_all_rows:
        raise InputError(f"{scheme} packs rows together, so only whole matrices can be taken; restore it first.")
    if q._scale_stride and isinstance(rows, int) and len(shape) > 1:
        raise InputError("These rows have different tensor scales; keep the axis of rows, as in q[:, 3:4].")
    if scheme.layout == "plain":
        scales = _scales_of_rows(q, key)
    elif takes_all_rows and _has_whole_atoms(scheme, q.shape):
        scales = _reshaped(_taken(q, _reshaped(q._buffers[1], _by_matrix(q)), tuple(matrices)), (-1,))
    else:
        return index(q.with_layout("plain"), key).with_layout(scheme.layout, packed_scales=scheme.packed_scales)
    buffers_of(scheme, shape)  # It refuses blocks of rows that would straddle matrices.
    tensor_scales = [_taken(q, each, tuple(matrices)) if q._scale_stride else each for each in q._buffers[2:]]
    return _like(q, scheme, shape, _taken(q, q._buffers[0], key), scales, *tensor_scales)


def _key(given: object, shape: tuple[int, ...]) -> Key:
    """One index for each axis but the last, none of them negative."""
    parts = list(given) if isinstance(given, tuple) else [given]
    if len(parts) >= len(shape):
        raise InputError(f"A quantised tensor of {shape} is indexed along the axes before its last; restore it first.")
    key: list[int | slice] = []
    for part, size in zip([*parts, *[slice(None)] * len(shape)], shape[:-1], strict=False):
        if isinstance(part, numbers.Integral) and not isinstance(part, bool):
            if not -size <= int(part) < size:
                raise OutOfRange(f"The index {part} is past the end of an axis of {size}, in a tensor of {shape}.")
            key.append(int(part) % size)
        elif isinstance(part, slice) and _steps_forwards(part):
            key.append(slice(*part.indices(size)))
        else:
            raise InputError(f"A quantised tensor takes whole numbers and slices that step forwards, not {part!r}.")
    return tuple(key)


def _steps_forwards(part: slice) -> bool:
    is_whole = all(isinstance(bound, numbers.Integral | None) for bound in (part.start, part.stop, part.step))
    return is_whole and (part.step is None or part.step > 0)


def _scales_of_rows(q: "QuantizedTensor", key: Key) -> Any:
    """The scales, in the plain layout, of the rows that `key` takes."""
    block_rows, rows = q.scheme.granularity[0], key[-1]
    if block_rows is None:
        return q._buffers[1]
    if block_rows > 1:
        if not isinstance(rows, slice) or rows.step != 1 or rows.start % block_rows:
            raise InputError(
                f"Blocks of {block_rows} rows share a scale in {q.scheme}, so take a run of rows that starts at a "
                f"multiple of {block_rows}."
            )
        first = rows.start // block_rows
        rows = slice(first, first + math.ceil(max(0, rows.stop - rows.start) / block_rows))
    return _taken(q, q._buffers[1], (*key[:-1], rows))


def stack(tensors: Sequence["QuantizedTensor"]) -> "QuantizedTensor":
    """Return tensors of one shape and scheme as one, along a new first axis."""
    first = tensors[0]
    for other in tensors:
        same_kind = isinstance(other._buffers[0], Array) == isinstance(first._buffers[0], Array)
        if (other.scheme, other.shape, other.device) != (first.scheme, first.shape, first.device) or not same_kind:
            raise InputError(
                "Stacked tensors have one scheme, shape and device, and were made from one kind of array; "
                f"not {first!r} and {other!r}."
            )
    if len(first.shape) < 2:
        raise InputError(f"Only matrices are stacked, not tensors of {first.shape}; quantise them as [1, K].")
    scheme, shape = first.scheme, (len(tensors), *first.shape)
    if not _has_whole_atoms(scheme, shape):
        tensors = [each.with_layout("plain") for each in tensors]
        scheme = tensors[0].scheme
    if scheme.granularity[0] is None:  # One scale for all rows becomes one for each row, or for each matrix's columns.
        scheme = scheme.but(granularity=(max(1, shape[-2]) if scheme.granularity[1] else 1, scheme.granularity[1]))
    shapes = [sizes for sizes, _ in buffers_of(scheme, shape)]
    if scheme.layout == "interleaved":
        shapes[1] = len(tensors), shapes[1][0] // len(tensors)
    shapes[2:] = [(*shape[:-2], *sizes) for sizes in shapes[2:]]
    buffers = [
        first._home.empty(first.device, sizes, describe(like)[1])
        for sizes, like in zip(shapes, tensors[0]._buffers, strict=True)
    ]
    for position, tensor in enumerate(tensors):
        for buffer, part in zip(buffers, tensor._buffers, strict=True):
            store(first.device, buffer, position, part)
    if scheme.layout == "interleaved":
        buffers[1] = _reshaped(buffers[1], (-1,))
    return _like(first, scheme, shape, *buffers)


def tensor_scales(q: "QuantizedTensor") -> Any:
    """A buffer of the tensor scales alone, without the inverse that one recipe stores after each."""
    stored = q._buffers[2]
    if not buffers_of(q.scheme, q.shape)[2][0]:
        return stored
    return _taken(q, stored, (*[slice(None)] * (len(stored.shape) - 1), 0))


def store(device: Device, buffer: Any, position: int, part: Any) -> None:
    """Do `buffer[position] = part` for device arrays or torch tensors, broadcasting `part` if it is smaller."""
    if isinstance(buffer, Array):
        target = buffer.view(buffer.dtype, buffer.shape[1:], position * (buffer.nbytes // buffer.shape[0]))
        part = part if part.nbytes == target.nbytes else device.array(np.broadcast_to(part.numpy(), target.shape))
    else:
        target = buffer[position]
        part = part if part.nbytes == target.nbytes else part.expand(target.shape).contiguous()
    device.copy(target, _reshaped(part, target.shape))  # Not by torch, which a replay of the call would not see.


def _has_whole_atoms(scheme: Scheme, shape: tuple[int, ...]) -> bool:
    """Whether the scales are interleaved, and those of each matrix lie together."""
    return scheme.layout == "interleaved" and shape[-2] % ATOM_ROWS == 0 and 0 not in shape


def _by_matrix(q: "QuantizedTensor") -> tuple[int, ...]:
    return *q.shape[:-2], q._buffers[1].shape[0] // math.prod(q.shape[:-2])


def _reshaped(buffer: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(buffer, Array):
        return buffer.view(buffer.dtype, None if shape == (-1,) else shape)
    return buffer.reshape(shape)


def _taken(q: "QuantizedTensor", buffer: Any, key: Key) -> Any:
    """`buffer[key]` as a kernel can read it: a view where that is contiguous and aligned, and otherwise a copy."""
    if not isinstance(buffer, Array):
        return q._home.take(q.device, buffer[key])
    strides = [math.prod(buffer.shape[axis + 1 :]) * buffer.dtype.itemsize for axis in range(len(buffer.shape))]
    whole = as_strided(np.empty(1, buffer.dtype), buffer.shape, strides)  # Never read: NumPy works out the offsets.
    part = whole[(*key, ...)]
    if not part.size or not part.flags.c_contiguous:
        return q.device.array(buffer.numpy()[(*key, ...)])
    view = buffer.view(buffer.dtype, part.shape, part.ctypes.data - whole.ctypes.data)
    return q.device.array(view) if view.address % ALIGNMENT else view


def _like(q: "QuantizedTensor", scheme: Scheme, shape: tuple[int, ...], *buffers: Any) -> "QuantizedTensor":
    q._home.settle(q.device)
    return type(q)(scheme.text, shape, q._dtype, buffers, q._home, q.device)
