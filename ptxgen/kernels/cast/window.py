"""A block's tile in the whole matrix. Its origin is found in 64 bits, and all within it in 32."""

from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import pred, u8, u32, u64
from ptxgen.kernels.cast.tiling import Tile

Index = Reg[u32] | int


def in_bytes(count: Any, bits: int) -> Any:
    return count * (bits // 8) if bits >= 8 else count // (8 // bits)


class Window:
    """Past an edge a thread loads the last row or vector again, which changes no maximum, and stores nothing."""

    def __init__(self, k: Builder, tile: Tile, rows: Reg[u32], columns: Reg[u64]) -> None:
        k.comment(f"This block's tile of {tile.rows}x{tile.columns}")
        self.k, self.tile, self.rows, self.columns, self.thread = k, tile, rows, columns, k.tid.x
        self.tile_row, self.tile_column = k.mad_lo(k.ctaid.z, k.nctaid.y, k.ctaid.y), k.ctaid.x
        self.first_row, self.first_column = self.tile_row * tile.rows, k.mul_wide(self.tile_column, tile.columns)
        k.ret(when=self.first_row >= rows)
        self.rows_left = rows - self.first_row
        self.columns_left = k.cvt(u32, k.min(columns - self.first_column, tile.columns))
        self.x: Any = self.thread % tile.lanes if tile.height > 1 else self.thread
        self.y: Any = self.thread // tile.lanes if tile.height > 1 else 0
        self._rows = [self.y * tile.down + i for i in range(tile.down)]
        self._columns = [self.x * tile.vector + j * tile.stride for j in range(tile.across)]

    def row(self, i: int) -> Index:
        return self._rows[i]

    def column(self, j: int) -> Reg[u32]:
        return self._columns[j]

    def clamped(self, i: int, j: int) -> tuple[Index, Reg[u32]]:
        return self.clamp(self.row(i), self.rows_left), self.k.min(self.column(j), self.columns_left - self.tile.vector)

    def clamp(self, index: Index, count: Reg[u32]) -> Index:
        return 0 if isinstance(index, int) and not index else self.k.min(count - 1, index)

    def inside(self, i: int, j: int) -> Reg[pred]:
        within = self.column(j) < self.columns_left
        return within & (self.rows_left > self.row(i)) if self.tile.rows > 1 else within

    def first_cell(self) -> Reg[u32]:
        """The first of this thread's."""
        tile = self.tile
        return self.row(0) // tile.cell[0] * tile.cells[1] + self.column(0) // min(tile.cell[1], tile.stride)

    def matrix(self, pointer: Ptr[Any], bits: int, rows_per_row: int = 1) -> "Matrix":
        """The tile in an array with `bits` for each column, and a row for each `rows_per_row`."""
        first = self.k.cvt(u64, self.first_row // rows_per_row) * self.columns + self.first_column
        return Matrix(self.k, pointer.view(u8) + in_bytes(first, bits), self.k.cvt(u32, in_bytes(self.columns, bits)))


class Matrix:
    def __init__(self, k: Builder, origin: Ptr[u8], pitch: Reg[u32]) -> None:
        self._k, self._origin, self._pitch = k, origin, pitch

    def at(self, row: Index, byte: Reg[u32], more: int = 0) -> Ptr[u8]:
        start = self._origin + byte + more
        return start if isinstance(row, int) and not row else start + self._k.mul_wide(self._pitch, row)
