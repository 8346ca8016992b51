"""A block's tile in the whole matrix. Its origin is found in 64 bits, and all within it in 32."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import pred, u8, u32, u64
from ptxgen.kernels.cast.tiling import Tile
from ptxgen.kernels.dependent import wait_for_inputs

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
        wait_for_inputs(k)
        k.ret(when=self.first_row >= rows)
        self.rows_left = rows - self.first_row
        self.columns_left = k.cvt(u32, k.min(columns - self.first_column, tile.columns))
        self.x: Any = self.thread % tile.lanes if tile.height > 1 else self.thread
        self.y: Any = self.thread // tile.lanes if tile.height > 1 else 0
        self.row, self.column = self.y * tile.down, self.x * tile.vector
        """This thread's first."""

    def clamp(self, index: Index, count: Reg[u32]) -> Index:
        return 0 if isinstance(index, int) and not index else self.k.min(count - 1, index)

    def sources(self) -> tuple[Index, list[Index], list[Reg[u32]]]:
        """What this thread loads: its first row, each of its rows as a step from that, and each of its columns."""
        k, tile, first = self.k, self.tile, self.clamp(self.row, self.rows_left)
        last_step, last_column = self.rows_left - 1 - first, self.columns_left - tile.vector
        steps = [k.min(last_step, i) if i else 0 for i in range(tile.down)]
        return first, steps, [k.min(self.column + j * tile.stride, last_column) for j in range(tile.across)]

    def destinations(self, pointer: Ptr[Any], bits: int) -> Callable[[int, int], tuple[Ptr[u8], Reg[pred]]]:
        """Where each of this thread's vectors goes in a matrix, and whether it lies inside that."""
        k, tile, matrix = self.k, self.tile, self.matrix(pointer, bits)
        start, rows = (
            matrix.at(self.row, in_bytes(self.column, bits)),
            self.rows_left - self.clamp(self.row, self.rows_left + 1),
        )
        inside = [self.column + j * tile.stride < self.columns_left for j in range(tile.across)]
        counts = [k.selp(rows, 0, each) for each in inside] if tile.rows > 1 else []
        return lambda i, j: (
            matrix.below(start, i) + in_bytes(j * tile.stride, bits),
            counts[j] > i if counts else inside[j],
        )

    def first_cell(self) -> Reg[u32]:
        """The first of this thread's."""
        tile = self.tile
        return self.row // tile.cell[0] * tile.cells[1] + self.column // min(tile.cell[1], tile.stride)

    def matrix(self, pointer: Ptr[Any], bits: int, rows_per_row: int = 1) -> "Matrix":
        """The tile in an array with `bits` for each column, and a row for each `rows_per_row`."""
        first = self.k.cvt(u64, self.first_row // rows_per_row) * self.columns + self.first_column
        return Matrix(pointer.view(u8) + in_bytes(first, bits), self.k.cvt(u32, in_bytes(self.columns, bits)))


class Matrix(NamedTuple):
    origin: Ptr[u8]
    pitch: Reg[u32]

    def below(self, start: Ptr[u8], rows: Index) -> Ptr[u8]:
        return start if isinstance(rows, int) and not rows else start.row(rows, self.pitch)

    def at(self, row: Index, byte: Reg[u32]) -> Ptr[u8]:
        return self.below(self.origin + byte, row)
