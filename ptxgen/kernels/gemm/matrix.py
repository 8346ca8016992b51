"""An operand within the kernel: its strips in global memory, its tiles in a stage, and its outer scales."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.errors import InputError
from ptxgen.isa.types import u8, u32
from ptxgen.kernels.dependent import prefetch
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.schedule import Work
from ptxgen.layout.nested import Index, ceil_div
from ptxgen.layout.scales import ATOM_COLUMNS
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.tensor import GlobalTensor
from ptxgen.tiles.thread import WARPGROUP

Factor = Fragment | Reg[Any]
"""One scale for a whole tile, or a column or a row of them."""


class Matrix:
    """All the matrices of an operand, which follow each other. The products of rows past the last are never stored."""

    def __init__(self, k: Builder, plan: Plan, given: Mapping[str, Any], name: str) -> None:
        self._k, self._plan, self._given, self.name = k, plan, given, name
        (self.kind, self.tile_rows), self.axis = plan.operands[name], int(name != "a")
        """The axis of the product that its rows lie along."""
        if self.kind.has_zeros and not (self.axis and plan.unpacks):
            raise InputError(f"Only the weights beside 16-bit rows may have zero points, not {name} in this GEMM.")
        is_single = plan.operation.grouped and name == "a"
        self._rows = given["mn"[self.axis]] * (1 if is_single else given["batches"])
        self._scale_stride: int = getattr(plan.operation, f"{name}_scale_stride")

    @classmethod
    def each(cls, k: Builder, plan: Plan, given: Mapping[str, Any]) -> list["Matrix"]:
        """Return A, and then each B."""
        return [cls(k, plan, given, name) for name in plan.operands]

    def first_row(self, work: Work) -> Reg[u32]:
        """Return the row at which a tile starts, counted through all the matrices."""
        return work.batch * self._given["n"] + work.column if self.axis else work.row

    def prefetch(self, work: Work) -> None:
        """From every thread of one warpgroup, ask L2 for the rows that the first stages will hold."""
        k, plan, bits = self._k, self._plan, self.kind.bits
        row_bytes = ceil_div(self._given["depth"], 128 // bits) * 16
        start = work.first_iteration * (plan.iteration_k * bits // 8)
        size, first = (
            k.min(row_bytes - start, plan.config.stages * plan.config.tile_k * bits // 8),
            self.first_row(work),
        )
        with k.for_(first + k.tid.x % WARPGROUP, k.min(first + self.tile_rows, self._rows), WARPGROUP) as row:
            prefetch(k, self._given[self.name].view(u8).row(row, row_bytes) + start, size, when=size != 0)

    def strips(self, work: Work) -> list[tuple[GlobalTensor, int]]:
        """Return what a `Pipeline` cuts this operand's tiles from, and every how many steps each strip moves on."""
        k, plan, kind, given, name = self._k, self._plan, self.kind, self._given, self.name
        first, vector = self.first_row(work), 128 // kind.bits
        shape, start = (self._rows, ceil_div(given["depth"], vector) * vector), work.first_iteration * plan.iteration_k
        whole = GlobalTensor.of(
            k, given[name], shape, element=kind.element, align=vector, tensor_map=given.get(f"{name}_map")
        )
        rows = whole.narrow(0, first, self.tile_rows).clamped(0)
        found = [(rows.narrow(1, start, shape[1] - start, multiple=vector), 1)]
        if group := kind.inner_group:
            pointer, tensor_map = given[f"{name}_scales"], given.get(f"{name}_scales_map")
            shape = self._rows, ceil_div(given["depth"], group)
            atoms = plan.scales_of(name).strip(k, pointer, shape, first, start // group, tensor_map=tensor_map)
            found.append((atoms, ceil_div(group * ATOM_COLUMNS, plan.config.tile_k)))
        return found

    def values_in(self, stage: Sequence[SharedTile]) -> SharedTile:
        return stage[list(self._plan.stage).index(self.name)]

    def scales_in(self, stage: Sequence[SharedTile], work: Work) -> SharedTile:
        """Return the inner scales in a stage, as [row, group]."""
        atoms = stage[list(self._plan.stage).index(f"{self.name}_scales")]
        return self._plan.scales_of(self.name).view(atoms, self.first_row(work))

    def outer_scales(self, values: Fragment, work: Work, position: Index, *, zeros: bool = False) -> Factor:
        """Load the scales that apply at a position along K to the rows of `values`, or its columns if this is a B.

        With `zeros`, load their zero points instead.
        """
        k, kind, first, height = self._k, self.kind, self.first_row(work), values.shape[self.axis]
        (block, group), scales = kind.outer or (None, None), self._given[f"{self.name}_scales"].view(kind.scale.ptx)
        groups = ceil_div(self._given["depth"], group) if group else 1
        if group:
            column = k.min(position // group, groups - 1)
            scales = scales + (column * 2 if kind.has_zeros else column)
        if kind.has_zeros:
            scales, groups = scales + int(zeros), groups * 2
        if block is None:
            return k.ld(scales, nc=True)
        if block == 1:
            line = GlobalTensor.of(k, scales, (self._rows, 1), (groups, 0))
            if group:  # In the main loop, rows past the last repeat it, and `values` may have no others.
                line = line.narrow(0, k.min(first, self._rows - 1), height).clamped(0)
            else:
                line = line.narrow(0, first, height)
            return values.load_matching(line.T if self.axis else line)

        def scale(row: Index) -> Reg[Any]:
            return k.ld(scales + k.mul_wide(k.min(first + row, self._rows - 1) // block, groups), nc=True)

        # No block of rows straddles two matrices, so the scale changes only at multiples of this from a tile's start.
        unit = math.gcd(block, height, self.tile_rows)
        if unit == height:
            return scale(0)
        coarse = values.partition.coarsened((1, height // unit) if self.axis else (height // unit, 1))
        blank = Fragment.full(values._thread, coarse, values.element, 0)
        return blank.map_indexed(lambda _, *at: scale(at[self.axis] * unit))

    def final_scales(self, values: Fragment, work: Work) -> list[Factor]:
        """Load the scales that hold along all of K."""
        found = [self.outer_scales(values, work, 0)] if self.kind.outer and not self.kind.outer_group else []
        if self.kind.two_level:
            tensor_scale, stride = self._given[f"{self.name}_tensor_scale"], self._scale_stride
            found.append(self._k.ld(tensor_scale + work.batch * stride if stride else tensor_scale, nc=True))
        return found
