"""Strided tensors in global memory, and moving fragments in and out of their tiles with the edges predicated."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
from attrs import evolve, frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr, TensorMap, require_pointer
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.formats.elements import Element
from ptxgen.isa.types import pred, s32, u8, u32
from ptxgen.layout.nested import Index, equals, is_static, text
from ptxgen.signatures import checked
from ptxgen.tiles.elements import bits_in_tile, element_of
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.partition import Partition, runs, spans, static_shape
from ptxgen.tiles.thread import Thread
from ptxgen.tiles.words import VECTOR_BYTES, load_words, store_words

_FAR = 1 << 40
"""A stand-in for a stride that is not 1, large enough that no vector access spans it."""


class _Axis(NamedTuple):
    extent: Index
    stride: Index
    left: Index = None
    """How many of the axis's elements lie inside the tensor, as a number or an s32. None if all do."""
    start: Index = 0
    """The index in the whole tensor at which this axis of the tile begins."""
    clamped: dict[object, Reg[Any]] | None = None
    """For a clamped axis, the offsets that have been computed so far, which a later loop reuses. Else None."""
    first: Reg[s32] | None = None
    """If given, the index of the first element that lies inside the tensor."""


def _signed(value: Index) -> Index:
    return value.view(s32) if isinstance(value, Reg) else value


@checked(BuildError)
@frozen(eq=False, repr=False)
class GlobalTensor:
    """A strided tensor in global memory, or a tile of one. `GlobalTensor.of` makes it.

    A tile knows where the tensor ends: loads past an edge give zeros, and stores past one are dropped.
    """

    _MADE_BY = "from GlobalTensor.of"

    _k: Builder
    pointer: Ptr[u8]
    element: Element
    _axes: tuple[_Axis, ...]
    align: int
    tensor_map: TensorMap | None

    @classmethod
    def of(
        cls,
        k: Builder,
        pointer: Ptr[Any],
        shape: Sequence[Index],
        strides: Sequence[Index] | None = None,
        *,
        element: Any = None,
        align: int = 1,
        tensor_map: TensorMap | None = None,
    ) -> "GlobalTensor":
        """Return the tensor at `pointer`, by default in C order and of the pointer's element type.

        Extents and strides count elements, as numbers or u32 registers. `align` promises that each stride that is a
        register, and the extent of the contiguous axis, is a multiple of that many elements. Accesses are as wide as
        this promise and the constants allow. `tensor_map` lets TMA copy its tiles.
        """
        element = element_of(element or require_pointer(pointer, "global").element)
        if strides is None:
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        numbers = [*shape, *strides]
        if (
            not shape
            or len(strides) != len(shape)
            or not all(n >= 0 if is_static(n) else getattr(n, "type", 0) is u32 for n in numbers)
        ):
            raise BuildError(f"A tensor has a stride for each extent, all u32 or from 0 up; not {shape} and {strides}.")
        if not is_static(align) or align < 1:
            raise BuildError(f"align is a whole number of elements from 1 up, not {align!r}.")
        plain = [int(n) if is_static(n) else n for n in numbers]
        axes = tuple(map(_Axis, plain[: len(shape)], plain[len(shape) :]))
        bits = bits_in_tile(element)
        align = max(align, 8 // bits)
        units = (axis.extent if equals(axis.stride, 1) else axis.stride for axis in axes)
        widest = math.gcd(8 * VECTOR_BYTES // bits, *(unit if is_static(unit) else align for unit in units))
        if widest * bits < 8:
            raise BuildError(f"The rows of a tensor of {element} must fill whole bytes; pad them.")
        return cls(k, require_pointer(pointer, "global").view(u8), element, axes, widest, tensor_map)

    def __repr__(self) -> str:
        return f"a global tensor of {text(self.shape)} in {self.element}"

    @property
    def shape(self) -> tuple[Index, ...]:
        """The extent of each axis, as a number or a register."""
        return tuple(axis.extent for axis in self._axes)

    @property
    def bits(self) -> int:
        """The bits that one element takes in memory, where fp6 takes a byte."""
        return bits_in_tile(self.element)

    @property
    def T(self) -> "GlobalTensor":
        """The same memory with its axes reversed."""
        return evolve(self, axes=self._axes[::-1])

    def _axis(self, position: int) -> _Axis:
        if not -len(self._axes) <= position < len(self._axes):
            raise BuildError(f"{self} has no axis {position}; they count from 0.")
        return self._axes[position]

    def _with(self, position: int, **changes: Any) -> "GlobalTensor":
        axes = list(self._axes)
        axes[position] = axes[position]._replace(**changes)
        return evolve(self, axes=tuple(axes))

    def _pitch(self, axis: _Axis) -> Index:
        return axis.stride * (self.bits // 8) if self.bits >= 8 else axis.stride // (8 // self.bits)

    def _step(self, pointer: Ptr[u8], axis: _Axis, count: Index, pitch: Index = None) -> Ptr[u8]:
        if equals(count, 0) or equals(axis.stride, 0):
            return pointer
        if equals(axis.stride, 1) and self.bits < 8:
            return pointer + count // (8 // self.bits)
        pitch = self._pitch(axis) if pitch is None else pitch
        return pointer + count * pitch if is_static(count) and is_static(pitch) else pointer.row(count, pitch)

    def narrow(self, axis: int, start: Index, extent: Index, *, multiple: int = 1) -> "GlobalTensor":
        """Return the part that has `extent` elements along an axis, from `start` on.

        `multiple` promises that a register as `start` or `extent` is a multiple of it, which keeps accesses wide.
        """
        old = self._axis(axis)
        if any(is_static(n) and n < 0 for n in (start, extent)):
            raise BuildError(f"{self} has no {text(extent)} elements from {text(start)} on; count from 0 up.")
        left = _signed(old.extent if old.left is None else old.left) - _signed(start)
        fits = is_static(left) and is_static(extent) and left >= extent
        if not is_static(extent):
            left = self._k.min(_signed(extent), left)
        align = self.align
        if equals(old.stride, 1):
            align = math.gcd(align, start if is_static(start) else multiple, extent if is_static(extent) else multiple)
            if align * self.bits < 8:
                raise BuildError(f"A tile of {self.element} must start and end on whole bytes.")
        moved = evolve(self, pointer=self._step(self.pointer, old, start), align=align)
        moved = moved if old.clamped is None else moved.clamped(axis)
        return moved._with(
            axis, extent=extent, left=None if fits else left, start=old.start + start if self.tensor_map else 0
        )

    def local_tile(self, shape: Sequence[int], index: Sequence[Index | None]) -> "GlobalTensor":
        """Divide the tensor into tiles of `shape`, and return the one at `index`. None leaves an axis whole."""
        if not len(shape) == len(index) == len(self._axes) or not all(is_static(n) and n > 0 for n in shape):
            raise BuildError(
                f"A tile of {self} has a constant extent and an index for each axis, not {shape} at {index}."
            )
        tile = self
        for axis, (size, at) in enumerate(zip(shape, index, strict=True)):
            if at is not None:
                old = self._axes[axis]
                known = is_static(at) and is_static(old.extent)
                if known and isinstance(old.left, Reg) and (at + 1) * size > old.extent:
                    raise BuildError(f"The tile of {shape} at {at} reaches out of {self}; an index counts tiles.")
                tile = tile.narrow(axis, at * size, size, multiple=size)
                if old.left is None and is_static(old.extent) and old.extent % size == 0 and not is_static(at):
                    tile = tile._with(axis, left=None)
        return tile

    def __getitem__(self, key: Any) -> "GlobalTensor":
        """Return `tensor[i]` without its first axis, unchecked at run time, or a tile cut by constant slices."""
        if isinstance(key, Reg) or is_static(key):
            extent = self._axis(0).extent
            if is_static(key) and (key < 0 or (is_static(extent) and key >= extent)):
                raise BuildError(f"{self} has no index {key}; they count from 0.")
            return evolve(
                self, pointer=self._step(self.pointer, self._axes[0], key), axes=self._axes[1:], tensor_map=None
            )
        origin, shape = spans(static_shape(self.shape), key)
        return self.narrow(0, origin[0], shape[0]).narrow(1, origin[1], shape[1])

    def __iter__(self) -> NoReturn:
        """Refuse to iterate, since Python would otherwise index the tensor without end."""
        raise BuildError(f"{self} is one tensor, not a list; index it, within `with k.for_(...)` if need be.")

    def clamped(self, axis: int) -> "GlobalTensor":
        """Return the tensor with loads past the end of an axis repeating its last row, which needs no predicates.

        The axis must not be the contiguous one, and must not be empty. The result cannot be stored to.
        """
        if equals(self._axis(axis).stride, 1):
            raise BuildError("Only an axis that is not contiguous can be clamped.")
        return self._with(axis, clamped={})

    def _without_first(self, axis: int, count: Reg[u32]) -> "GlobalTensor":
        """Return the tile with an edge before element `count`, which may be negative. It must not be cut again."""
        return self._with(axis, first=_signed(count))

    def _offsets(self, partition: Partition) -> Any:
        along = [equals(axis.stride, 1) for axis in self._axes]
        weights = [1 if along[0] and not along[1] else _FAR, 1 if along[1] else _FAR << 12]
        return partition.coordinates @ np.array(weights) * self.bits

    def _runs(self, partition: Partition) -> list[list[int]]:
        return runs(self._offsets(partition), self.bits, self.align * self.bits)

    def _own_offset(self, thread: Thread, partition: Partition) -> tuple[Index, int] | None:
        """Return the byte offset of a thread's first element as a register, made ahead of any loop, and a constant.

        Returns None unless the strides are constants.
        """
        if not all(is_static(axis.stride) and axis.stride < 1 << 32 for axis in self._axes):
            return None
        offsets = partition.threads @ np.array([axis.stride for axis in self._axes]) * self.bits // 8
        return thread.offset(offsets) if offsets.max() < 1 << 31 else None

    def _places(
        self, thread: Thread, partition: Partition, found: list[list[int]]
    ) -> Iterator[tuple[Ptr[u8], Reg[pred] | None]]:
        """Yield each run's address, and the condition that it lies inside the tensor, or None if it always does."""
        k, corner, axes = self._k, thread.corner(partition), self._axes
        pitches = [self._pitch(axis) for axis in axes]
        clamps = [axis.clamped is not None and axis.left is not None for axis in axes]
        start = self.pointer
        if not any(clamps) and (offset := self._own_offset(thread, partition)):
            start = start + offset[0] + offset[1]
        else:
            for axis, at, pitch, clamp in zip(axes, corner, pitches, clamps, strict=True):
                start = start if clamp else self._step(start, axis, at, pitch)

        @cache
        def room(position: int) -> Reg[s32]:
            left = axes[position].left - _signed(corner[position])
            return left if isinstance(left, Reg) else k.mov(s32, left)

        @cache
        def last(position: int) -> Reg[u32]:
            return k.mov(s32, axes[position].left - 1).view(u32)

        @cache
        def exists(position: int, offset: int) -> Reg[pred] | None:
            left, furthest = axes[position].left, offset + int(partition.threads[:, position].max())
            if left is None or clamps[position] or (is_static(left) and furthest < left):
                return None
            if (first := axes[position].first) is None:
                return room(position) > offset
            return (room(position) > offset) & (first - _signed(corner[position]) <= offset)

        def moved(pointer: Ptr[u8], position: int, offset: int) -> Ptr[u8]:
            if not clamps[position] or (known := axes[position].clamped) is None:
                return self._step(pointer, axes[position], offset, pitches[position])
            if (key := (thread, partition, offset)) not in known or not known[key]._region.open_in:
                known[key] = k.mul_wide(k.min(last(position), corner[position] + offset), pitches[position])
            return pointer + known[key]

        outer = int(equals(axes[0].stride, 1))
        line = cache(lambda offset: moved(start, outer, offset))
        for run in found:
            offsets = partition.values[run[0]].tolist()
            a, b = exists(0, offsets[0]), exists(1, offsets[1])
            yield (
                moved(line(offsets[outer]), 1 - outer, offsets[1 - outer]),
                b if a is None else a if b is None else a & b,
            )

    def _load(self, thread: Thread, partition: Partition) -> Fragment:
        places = zip(found := self._runs(partition), self._places(thread, partition, found), strict=True)
        loaded = [
            (run, load_words(self._k, at, len(run) * self.bits // 8, when, nc=False)) for run, (at, when) in places
        ]
        return Fragment.from_runs(thread, partition, self.element, loaded)

    def _store(self, fragment: Fragment) -> None:
        if any(axis.clamped is not None for axis in self._axes):
            raise BuildError("A clamped tensor is for loading; store to the one that it came from.")
        if equals(self._axes[1].stride, 1):
            fragment = fragment.widened(self.align)
        elif equals(self._axes[0].stride, 1):
            fragment = fragment.T.widened(self.align).T
        found = self._runs(fragment.partition)
        for run, (at, when) in zip(found, self._places(fragment._thread, fragment.partition, found), strict=True):
            store_words(self._k, at, fragment.words(run), len(run) * self.bits // 8, when)
