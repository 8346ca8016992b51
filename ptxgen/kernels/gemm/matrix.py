"""An operand within the kernel: its strips in global memory, its slices in a stage, and its outer scales."""

from collections.abc import Mapping, Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32, u32
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.schedule import Work
from ptxgen.layout.nested import Index, ceil_div
from ptxgen.layout.scales import ATOM_COLUMNS
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.tensor import GlobalTensor


class Matrix:
    """A batch's matrices follow each other. Rows past the last repeat it, and their products are never stored."""

    def __init__(self, k: Builder, plan: Plan, given: Mapping[str, Any], name: str) -> None:
        self._k, self._plan, self._given, self._name = k, plan, given, name
        (self.kind, self._tile_rows), self.axis = plan.operands[name], int(name != "a")
        """The axis of the product that its rows lie along."""
        self._rows = given["mn"[self.axis]]

    def _first(self, work: Work) -> Reg[u32]:
        return work.batch * self._rows + (work.row, work.column)[self.axis]

    def strips(self, work: Work) -> list[tuple[GlobalTensor, int]]:
        """What it puts into the stages, and every how many steps that moves on."""
        k, plan, kind, given, name = self._k, self._plan, self.kind, self._given, self._name
        rows, first, vector = self._rows * given["batches"], self._first(work), 128 // kind.bits
        shape, start = (rows, ceil_div(given["depth"], vector) * vector), work.first_trip * plan.trip_k
        whole = GlobalTensor.of(
            k, given[name], shape, element=kind.element, align=vector, tensor_map=given.get(f"{name}_map")
        )
        found = [
            (whole.narrow(0, first, self._tile_rows).clamped(0).narrow(1, start, shape[1] - start, multiple=vector), 1)
        ]
        if group := kind.inner_group:
            pointer, tensor_map = given[f"{name}_scales"], given.get(f"{name}_scales_map")
            shape = rows, ceil_div(given["depth"], group)
            atoms = plan.scales_of(name).strip(k, pointer, shape, first, start // group, tensor_map=tensor_map)
            found.append((atoms, ceil_div(group * ATOM_COLUMNS, plan.options.tile_k)))
        return found

    def values_in(self, stage: Sequence[SharedTile]) -> SharedTile:
        return stage[list(self._plan.stage).index(self._name)]

    def scales_in(self, stage: Sequence[SharedTile], work: Work) -> SharedTile:
        """The inner scales, as [row, group]."""
        atoms = stage[list(self._plan.stage).index(f"{self._name}_scales")]
        return self._plan.scales_of(self._name).view(atoms, self._first(work))

    def outer_scales(self, sums: Fragment, work: Work, position: Index) -> Fragment | Reg[f32]:
        """Those that apply at a position along K, for the rows of `sums`, or its columns if this is a B."""
        k, kind, first, height = self._k, self.kind, self._first(work), self._tile_rows
        (block, group), rows = kind.outer or (None, None), self._rows * self._given["batches"]
        scales = self._given[f"{self._name}_scales"].view(kind.scale.ptx)
        groups = ceil_div(self._given["depth"], group) if group else 1
        if group:
            scales = scales + k.min(position // group, groups - 1)
        if block == 1:
            line = GlobalTensor.of(k, scales, (rows, 1), (groups, 0)).narrow(0, first, height)
            line = line.clamped(0) if group else line
            return sums.load_matching(line.T if self.axis else line).to(f32)

        def scale(row: Index) -> Reg[f32]:
            place = scales + k.mul_wide(k.min(first + row, rows - 1) // block, groups) if block else scales
            return k.convert(f32, k.ld(place, nc=True))

        if block is None or block % height == 0:
            return scale(0)
        shape = (1, height) if self.axis else (height, 1)
        blank = Fragment.full(sums._thread, sums.partition.coarsened(shape), sums.element, 0)
        return blank.map_indexed(lambda _, *at: scale(at[self.axis]))

    def final_scales(self, sums: Fragment, work: Work) -> Sequence[Fragment | Reg[f32]]:
        """Those that hold along all of K."""
        found = [self.outer_scales(sums, work, 0)] if self.kind.outer and not self.kind.outer_group else []
        if self.kind.two_level:
            found.append(self._k.ld(self._given[f"{self._name}_tensor_scale"], nc=True))
        return found
