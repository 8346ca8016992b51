"""The NVFP4 GEMM's traffic from global to shared memory."""

from attrs import frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr, PtrVar
from ptxgen.builder.values import Reg
from ptxgen.isa.types import s32, u8, u32
from ptxgen.kernels import gemm_tiling as tiling
from ptxgen.kernels.gemm_tiling import MMA_K, ROW_BYTES, SLICES, TILE_K, Operand, Tiling
from ptxgen.layout.fragments import CHUNK_BYTES
from ptxgen.layout.layout import Index
from ptxgen.layout.scales import ATOM, ATOM_ROWS
from ptxgen.tiles.addressing import partition


@frozen
class Matrix:
    """An operand in global memory, and the first of its rows that this block works on."""

    data: Ptr[u8]
    scales: Ptr[u8]
    rows: Reg[u32]
    first_row: Reg[u32]


class Copier:
    """Copies tiles along K into stages.

    Rows past the edge of a matrix repeat its last row: their products are never stored, and the loop needs no test
    for them. What lies past the end of K arrives as zeros.
    """

    def __init__(self, k: Builder, tiles: Tiling, stages: Ptr[u8], a: Matrix, b: Matrix, depth: Reg[u32]) -> None:
        self._k, self._tiles, self._stages, self._depth = k, tiles, stages, depth
        self._thread = thread = k.tid.x
        k.comment("What this thread copies of A and B")
        self._chunks = [*self._rows(tiles.a, a), *self._rows(tiles.b, b)]

        k.comment("What it copies of their scales")
        block, blocks_of_a = thread // tiling.SCALE_COPIERS, tiles.tile_m // ATOM_ROWS
        atoms = k.selp(self._atoms(a, block), self._atoms(b, block - blocks_of_a), block < blocks_of_a)
        self._scale_source = k.var(atoms + tiling.SCALE_SOURCE(thread), name="scale_source")
        self._scale_destination = stages + tiling.SCALE_DESTINATION(thread) + tiles.scales_start
        spare_threads = tiles.threads > tiles.scale_blocks * tiling.SCALE_COPIERS
        self._copies_scales = block < tiles.scale_blocks if spare_threads else None
        self._k_left = k.var((depth - tiling.COPY_SLICE(thread) * MMA_K).view(s32), name="k_to_copy")

    def _rows(self, operand: Operand, matrix: Matrix) -> list[tuple[Ptr[u8], PtrVar[u8]]]:
        k, thread, step = self._k, self._thread, self._tiles.copy_rows

        def destination(thread: Index, repeat: int) -> Index:
            return operand.chunk_offset(tiling.COPY_ROW(thread) + repeat * step, tiling.COPY_CHUNK(thread))

        destinations = partition(self._stages, thread, self._tiles.threads, destination, [operand.rows // step])
        start = matrix.data + tiling.COPY_CHUNK(thread) * CHUNK_BYTES
        row, last_row, row_bytes = matrix.first_row + tiling.COPY_ROW(thread), matrix.rows - 1, self._depth // 2
        return [
            (pointer, k.var(start + k.mul_wide(k.min(row + repeat * step, last_row), row_bytes), name="source"))
            for (repeat,), pointer in destinations.items()
        ]

    def _atoms(self, matrix: Matrix, block: Reg[u32]) -> Ptr[u8]:
        """The start of a row of atoms."""
        row_of_atoms = self._k.min(matrix.first_row // ATOM_ROWS + block, (matrix.rows - 1) // ATOM_ROWS)
        return matrix.scales + self._k.mul_wide(row_of_atoms, self._depth // MMA_K) * ATOM.size

    def fill(self, stage: int) -> None:
        """Start copying the tile that is `stage` tiles on, as one group."""
        k, offset = self._k, stage * self._tiles.stage_bytes
        past_the_end = self._k_left <= stage * TILE_K
        for destination, source in self._chunks:
            k.cp_async(destination + offset, source + stage * ROW_BYTES, ignore_src=past_the_end)
        scales = self._scale_source + stage * SLICES * ATOM.size
        k.cp_async(self._scale_destination + offset, scales, ignore_src=past_the_end, when=self._copies_scales)
        k.cp_async_commit_group()

    def advance(self, tiles: int) -> None:
        for _, source in self._chunks:
            source += tiles * ROW_BYTES
        self._scale_source += tiles * SLICES * ATOM.size
        self._k_left -= tiles * TILE_K
