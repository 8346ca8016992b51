"""Which rows of the weights a block multiplies, and where a thread stands among them."""

from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import pred, u32
from ptxgen.kernels.gemv.plan import LINES, QUAD, THREAD_ROWS, TILE_ROWS, Plan
from ptxgen.layout.nested import ceil_div
from ptxgen.layout.scales import ATOM_ROWS, BAND

_BAND_BITS = ATOM_ROWS - BAND
"""The bits of a row's number that tell a thread's four rows apart, with interleaved scales."""


class Share:
    """A block's tiles of one matrix. Rows are counted through the whole stack of matrices.

    A tile is named by its first row. The quad `line` has that row plus `line`, and three more `row_stride` apart.
    """

    def __init__(self, k: Builder, plan: Plan, matrix: Reg[u32], n: Reg[u32]) -> None:
        self.k, self.plan, self.matrix, self.n = k, plan, matrix, n
        self.lane, self.warp = k.tid.x % WARP_SIZE, k.tid.x // WARP_SIZE
        self.line, self.in_quad = self.lane // QUAD, self.lane % QUAD
        self.origin = matrix * n
        """The matrix's first row."""
        unit, tiles = plan.whole_rows, plan.options.tiles
        self._start = self.origin // unit * unit if plan.kind.inner_group else self.origin
        self._first_tile = k.ctaid.x * tiles
        total = ceil_div(self.origin + n - self._start, unit) * (unit // TILE_ROWS)
        self.is_empty = self._first_tile >= total
        self.count: Any = 1 if tiles == 1 else k.min(total - k.min(self._first_tile, total), tiles)
        """The number of tiles, of which the last block may have fewer."""
        self.top = self._start + self._first_tile * TILE_ROWS // unit * unit
        """The first row of the block's first tile, or of that tile's band. Offsets from it fit in 32 bits."""

    def tile(self, number: Reg[u32] | int) -> Reg[u32]:
        """Return the first row of one of the block's tiles."""
        index = self._first_tile + number
        if self.plan.kind.inner_group:
            return self._start + index // THREAD_ROWS * ATOM_ROWS + index % THREAD_ROWS * LINES
        return self._start + index * TILE_ROWS

    def after(self, tile: Reg[u32]) -> Reg[u32]:
        """Return the next tile. With interleaved scales, the carry runs through the bits of the bands."""
        if self.plan.kind.inner_group:
            return (tile + (_BAND_BITS + LINES)) & (0xFFFFFFFF ^ _BAND_BITS)
        return tile + TILE_ROWS

    def kept(self, value: Reg[u32]) -> Reg[u32]:
        """Return the value through a shuffle, so that ptxas keeps it and does not work it out in each iteration."""
        return self.k.shfl("idx", value, self.lane)

    def lacks(self, row: Reg[u32]) -> Reg[pred] | None:
        """Return whether a row lies outside the matrix, or None if no row of a tile can."""
        return row - self.origin >= self.n if self.plan.options.ragged else None


def either(*conditions: Reg[pred] | None) -> Reg[pred] | None:
    """Return the logical or of the conditions that are not None."""
    found = None
    for condition in conditions:
        found = condition if found is None else found if condition is None else found | condition
    return found
