"""Tensors that TMA reads and writes, through a tensor map that the kernel describes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr, TensorMap
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.targets import Version
from ptxgen.isa.types import TYPES, s32, u8, u16, u32
from ptxgen.layout.nested import Index, is_static
from ptxgen.layout.scales import ATOM_COLUMNS, ATOM_ROWS
from ptxgen.signatures import checked
from ptxgen.tiles.scales import BlockScales, copied_shape
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import BANKS_BYTES, SharedLayout
from ptxgen.tiles.thread import declared_cluster
from ptxgen.tiles.words import VECTOR_BYTES

Reduction = Literal["add", "min", "max", "inc", "dec", "and", "or", "xor"]

_LONGEST_SIDE = 256
"""The most elements that a box has along one axis."""
_L2_PROMOTION = 128
_HAS_BLOCK_DESTINATIONS = Version(8, 6)
"""From this PTX version on, a copy can name its own block as the destination."""
_INTEGERS = "u32", "s32", "u64", "s64"
_REDUCIBLE = {
    "add": ("u32", "s32", "u64", "f16", "bf16", "f32"),
    **dict.fromkeys(["min", "max"], (*_INTEGERS, "f16", "bf16")),
    **dict.fromkeys(["inc", "dec"], ("u32",)),
    **dict.fromkeys(["and", "or", "xor"], _INTEGERS),
}


def _as_atoms(layout: SharedLayout) -> SharedLayout | None:
    """Return a tile of interleaved scales as TMA sees it, a row of 64-bit words for each 128 rows; else None."""
    is_interleaved = layout.bits == 8 and layout == SharedLayout.scales(layout.element, layout.shape)
    return BlockScales(layout.element, layout.shape).layout if is_interleaved else None


def box_of(layout: SharedLayout, parts: int = 1) -> tuple[int, int]:
    """The rows and columns of the largest box that TMA can fill `layout` with, when its rows come in `parts`."""
    (rows, columns), span, unit = layout.shape, layout.tma_swizzle, max(1, 8 // layout.bits)
    if span is None or columns * layout.bits % (8 * VECTOR_BYTES):
        raise BuildError(
            f"TMA cannot copy {layout}: its rows are a multiple of {VECTOR_BYTES} bytes, and unswizzled or in panels. "
            "Use SharedLayout.panels."
        )
    width = 8 * span // layout.bits if span else columns
    if rows == 1 and width > _LONGEST_SIDE * unit:
        width = math.gcd(width, _LONGEST_SIDE * unit)
    height = max((n for n in range(1, _LONGEST_SIDE + 1) if rows % (n * parts) == 0), default=0)
    aligned = (height, width) == layout.shape or height * width * layout.bits % (8 * max(BANKS_BYTES, 8 * span)) == 0
    if width > _LONGEST_SIDE * unit or not height or not aligned:
        shared = f", and the {parts} blocks of a multicast take equal parts of them" * (parts > 1)
        raise BuildError(
            f"TMA cannot cut {layout} into boxes. A box has up to {_LONGEST_SIDE} elements a side, several boxes start "
            f"every 8 rows and {BANKS_BYTES} bytes{shared}; use SharedLayout.panels, with a multiple of "
            f"{8 * parts} rows."
        )
    return height, width


@checked(BuildError)
class MappedTensor:
    """A tensor in global memory that TMA copies to and from shared tiles of one `layout`.

    It describes the `TensorMap` argument in the manifest, so a launch takes the array itself. The array has `rank`
    axes, 1 to 5. A tile's columns lie along the last axis and its rows along `row_axis`; a tile of rank 1 has one row.
    Elements of under 8 bits are stored packed, in an array of bytes. With `typed=False`, the array may be of any dtype.
    `fill` is what a load reads past the array's edges; "any" leaves that to a map that the caller makes by hand.

    For a layout from `SharedLayout.scales`, the array holds interleaved block scales, with a row for each 128 rows of
    the matrix. A tile's first element is given as a row and a group, multiples of 128 and of 4.

    With `multicast`, the blocks of a cluster all want the same tile, and each fetches a part of it for all. "x" or "y"
    limits that to the blocks along one axis of the cluster.
    """

    def __init__(
        self,
        k: Builder,
        tensor_map: TensorMap,
        layout: SharedLayout,
        *,
        rank: int = 2,
        row_axis: int = -2,
        multicast: bool | Literal["x", "y"] = False,
        typed: bool = True,
        fill: Literal["zero", "nan", "any"] = "zero",
    ) -> None:
        if not 1 <= rank <= 5:
            raise BuildError(f"A mapped tensor has 1 to 5 axes, not {rank}.")
        if rank == 1 and layout.shape[0] != 1:
            raise BuildError(f"A tile of a tensor with one axis has one row, not {layout.shape[0]}.")
        if rank > 1 and not (0 <= row_axis < rank - 1 or -rank <= row_axis < -1):
            raise BuildError(f"row_axis is one of the {rank} axes other than the last, not {row_axis}.")
        x, y, z = declared_cluster(k)
        if multicast not in (False, True, "x", "y") or (multicast in ("x", "y") and z > 1):
            raise BuildError(f'multicast is True, or "x" or "y" in a cluster of two axes; not {multicast!r}.')
        self._atoms = _as_atoms(layout)
        self._k, self._map, self.layout, self._rank, self._row_axis = k, tensor_map, layout, rank, row_axis % rank
        self._multicast, self._parts = multicast, {False: 1, True: x * y * z, "x": x, "y": y}[multicast]
        layout, typed = self._atoms or layout, typed and not self._atoms
        self._box, self._per_unit = box_of(layout, self._parts), max(1, 8 // layout.bits)
        box = [1] * rank
        box[self._row_axis], box[-1] = self._box[0], self._box[1] // self._per_unit
        has_dtype = typed and layout.element.bits >= 8
        element = TYPES[layout.element.stored_as if has_dtype else f"b{max(8, layout.bits)}"]
        swizzle = layout.tma_swizzle or 0
        k.describe(tensor_map, element=element, box=tuple(box), swizzle=swizzle, l2_promotion=_L2_PROMOTION, fill=fill)

    def prefetch(self, at: Sequence[Index] | None = None) -> None:
        """From one thread, fetch the tensor map into its cache; or with `at`, the tile that starts there into L2."""
        if at is None:
            self._k.prefetch(self._map, tensormap=True)
            return
        for _, box in self._offsets(at):
            self._k.cp_async_bulk_prefetch_tensor(box)

    def _boxes(
        self, tile: SharedTile, at: Sequence[Index], part: Index = 0, parts: int = 1
    ) -> Iterator[tuple[Ptr[u8], Any]]:
        """For each box in one of the `parts` of a tile: its place in shared memory, and the map with coordinates."""
        if tile.layout != self.layout or tile.shape != self.layout.shape:
            raise BuildError(
                f"This tensor is mapped for whole tiles of {self.layout}, not for {tile} in {tile.layout}."
            )
        return ((tile.pointer + offset, box) for offset, box in self._offsets(at, part, parts))

    def _offsets(self, at: Sequence[Index], part: Index = 0, parts: int = 1) -> Iterator[tuple[Index, Any]]:
        """As `_boxes`, with each place as bytes from the tile's start."""
        layout, (height, width) = self.layout, self._box
        if len(at) != self._rank or not all(is_static(n) or n.type in (u32, s32) for n in at):
            raise BuildError(f"Give the tile's first element as {self._rank} numbers, u32 or s32; not as {at}.")
        corner = [n if is_static(n) else n.view(s32) for n in at]
        if self._atoms:
            layout = self._atoms
            for axis, unit in ((self._row_axis, ATOM_ROWS), (-1, ATOM_COLUMNS)):
                if is_static(corner[axis]) and corner[axis] % unit:
                    raise BuildError(f"A tile of scales starts at multiples of 128 rows and 4 groups, not at {at}.")
                corner[axis] >>= unit.bit_length() - 1
            corner[-1] *= copied_shape(1, 1)[1]
        rows = layout.shape[0] // parts
        if is_static(corner[-1]) and corner[-1] * layout.bits % (8 * VECTOR_BYTES):
            raise BuildError(f"TMA starts at a multiple of {VECTOR_BYTES} bytes in a row, not at column {at[-1]}.")
        corner[-1], start = corner[-1] >> self._per_unit.bit_length() - 1, 0
        if parts > 1:
            corner[self._row_axis] += part.view(s32) * rows
            start = part * layout.byte_offset(rows, 0)
        for column in range(0, layout.shape[1], width):
            for row in range(0, rows, height):
                coordinates = list(corner)
                coordinates[self._row_axis] += row
                coordinates[-1] += column // self._per_unit
                yield start + layout.byte_offset(row, column), (self._map, coordinates[::-1])

    def _sharers(self) -> tuple[Reg[u32], Index]:
        """This block's number among those that share a tile, and the mask of their ranks."""
        k, (x, y, _) = self._k, declared_cluster(self._k)
        if self._parts == math.prod(declared_cluster(k)):
            return k.special("%cluster_ctarank"), (1 << self._parts) - 1
        if self._multicast == "x":
            return k.cluster_ctaid.x, k.cvt(u16, k.mov(u32, (1 << x) - 1) << k.cluster_ctaid.y * x)
        return k.cluster_ctaid.y, k.cvt(u16, k.mov(u32, sum(1 << x * n for n in range(y))) << k.cluster_ctaid.x)

    def load(self, tile: SharedTile, at: Sequence[Index], barrier: Ptr[Any], *, pair: bool = False) -> None:
        """From one thread, start copying into `tile` from the element `at`. What lies outside the tensor is zeros.

        The mbarrier counts the tile's bytes as they arrive, and must have been told to expect them. With `pair`, which
        needs `tcgen05`, it may be the mbarrier of the other block of the pair.
        """
        k, (part, mask) = self._k, self._sharers() if self._parts > 1 else (0, None)
        # Naming the cluster's shared memory lets the kernel load on drivers from CUDA 12.0 on.
        in_cluster = pair or self._parts > 1 or k.target.ptx < _HAS_BLOCK_DESTINATIONS
        for place, box in self._boxes(tile, at, part, self._parts):
            if in_cluster:
                place, barrier = as_cluster_address(place), as_cluster_address(barrier)
            k.cp_async_bulk_tensor(place, box, barrier, blocks=mask, cta_group=2 if pair else None)

    def store(self, tile: SharedTile, at: Sequence[Index]) -> None:
        """From one thread, start copying `tile` to the element `at`, as one bulk group. What lies outside is dropped.

        The threads that wrote the tile must have run `k.fence_proxy("async")`, and then a barrier. Leave the tile alone
        until this thread's `k.cp_async_bulk_wait_group(..., read=True)`. `TmaStore` does all of that for a fragment.
        """
        for place, box in self._boxes(tile, at):
            self._k.cp_async_bulk_tensor(box, place)
        self._k.cp_async_bulk_commit_group()

    def reduce(self, op: Reduction, tile: SharedTile, at: Sequence[Index]) -> None:
        """As `store`, but combine each element atomically with the one in the tensor."""
        if self.layout.element.name not in _REDUCIBLE[op]:
            raise BuildError(f"TMA's {op} takes {', '.join(_REDUCIBLE[op])}; not {self.layout.element}.")
        for place, box in self._boxes(tile, at):
            self._k.cp_reduce_async_bulk_tensor(op, box, place)
        self._k.cp_async_bulk_commit_group()


def as_cluster_address(pointer: Ptr[Any]) -> Ptr[Any]:
    """The same address: one in a block's own shared memory is also one in its cluster's."""
    now = pointer._now()
    return Ptr(now.element, "shared::cluster", now._base, now._offset, now._multiple, now._extent)
