"""Bringing block scales in the interleaved layout through a pipeline."""

from typing import Any

from attrs import field, frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr, TensorMap
from ptxgen.errors import BuildError
from ptxgen.formats.elements import Element
from ptxgen.isa.types import u64
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import Index, ceil_div
from ptxgen.layout.scales import ATOM, ATOM_COLUMNS, ATOM_ROWS
from ptxgen.signatures import checked
from ptxgen.tiles.elements import element_of
from ptxgen.tiles.partition import Shape, static_shape
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.tensor import GlobalTensor

_UNITS = ATOM.size // 8
"""An atom is copied as this many u64, since a box of TMA has at most 256 elements in a row."""


def copied_shape(rows: Index, groups: Index) -> tuple[Index, Index]:
    """Of scales of [rows, groups], as the matrix of u64 that has a row for each row of atoms."""
    return ceil_div(rows, ATOM_ROWS), ceil_div(groups, ATOM_COLUMNS) * _UNITS


@checked(BuildError)
@frozen
class BlockScales:
    """The scales of one operand in one stage: a tile of [rows, groups], which is copied in whole atoms."""

    element: Element = field(converter=element_of)
    shape: Shape = field(converter=static_shape)

    @property
    def layout(self) -> SharedLayout:
        """For the pipeline."""
        rows, units = copied_shape(*self.shape)
        return SharedLayout(u64, Layout((rows, units), (units, 1)))

    def strip(
        self,
        k: Builder,
        scales: Ptr[Any],
        shape: tuple[Index, Index],
        row: Index,
        group: Index = 0,
        *,
        tensor_map: TensorMap | None = None,
    ) -> GlobalTensor:
        """For the pipeline: of all the scales, of [rows, groups], the tiles from that row and that group on."""
        whole = GlobalTensor.of(k, scales, copied_shape(*shape), element=u64, align=2, tensor_map=tensor_map)
        start = group // ATOM_COLUMNS * _UNITS
        rows = whole.narrow(0, row // ATOM_ROWS, self.layout.shape[0]).clamped(0)
        return rows.narrow(1, start, whole.shape[1] - start, multiple=2)

    def view(self, tile: SharedTile, row: Index = 0) -> SharedTile:
        """A stage's tile as [rows, groups], in whole words of four groups. Under 128 rows it needs the strip's row."""
        rows, groups = self.shape[0], self.shape[1] + -self.shape[1] % ATOM_COLUMNS
        scales = tile.view(SharedLayout.scales(self.element, (rows, groups)))
        return scales if rows >= ATOM_ROWS else scales.local_tile((rows, groups), (row % ATOM_ROWS // rows, 0))
