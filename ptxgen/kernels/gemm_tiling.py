"""Where everything is in the NVFP4 GEMM: the layouts of a block's tile, free of any PTX.

A warp owns 64 rows of A and 64 of B, but not consecutive ones. It takes 16 rows out of every 32, because the scales
of rows r, r + 32, r + 64 and r + 96 lie together, so one 16-byte load serves four MMA tiles. Within the 16, rows are
ordered so that loads are free of bank conflicts and each thread ends up with four adjacent columns of the product.
"""

from typing import Final

from attrs import frozen

from ptxgen.isa.targets import WARP_SIZE
from ptxgen.layout import fragments
from ptxgen.layout.fragments import CHUNK_BYTES, MMA_CHUNKS
from ptxgen.layout.layout import Index, Layout
from ptxgen.layout.scales import ATOM, ATOM_COLUMNS, ATOM_ROWS
from ptxgen.layout.swizzle import Swizzle

GROUP = 16
MMA_K = ATOM_COLUMNS * GROUP
SLICES = 2
"""A stage is two MMAs deep."""
TILE_K = SLICES * MMA_K
ROW_CHUNKS = SLICES * MMA_CHUNKS
ROW_BYTES = ROW_CHUNKS * CHUNK_BYTES

BANDS: Final = 4
"""The runs of 16 rows that a warp owns of each operand. One is an MMA tile of A, or two of B."""
WARP_ROWS = fragments.MMA_M * BANDS

SCALE_COPIERS = SLICES * ATOM.size // CHUNK_BYTES
"""The threads that copy the scales of 128 rows."""
_SCALE_SLICE_BYTES = ATOM.size + 64  # The gap keeps the two slices in different banks while they are copied in.
_SCALE_BLOCK_BYTES = SLICES * _SCALE_SLICE_BYTES

# Thread -> the row, chunk and slice that it copies. The scales that it copies belong to the same slice.
COPY_ROW = Layout((ROW_CHUNKS, 1), (0, 1))
COPY_CHUNK = Layout((ROW_CHUNKS, 1), (1, 0))
COPY_SLICE = Layout((MMA_CHUNKS, SLICES, 1), (0, 1, 0))


def _scale_copy(slice_bytes: int, block_bytes: int) -> Layout:
    shape = (MMA_CHUNKS, SLICES, SCALE_COPIERS // ROW_CHUNKS, 1)
    return Layout(shape, (CHUNK_BYTES, slice_bytes, MMA_CHUNKS * CHUNK_BYTES, block_bytes))


# Thread -> the byte that it copies from, in its row of atoms, and the byte that it copies to.
SCALE_SOURCE = _scale_copy(ATOM.size, 0)
SCALE_DESTINATION = _scale_copy(_SCALE_SLICE_BYTES, _SCALE_BLOCK_BYTES)


@frozen
class Operand:
    """A or B, within a stage."""

    rows: int
    start: int
    scales_start: int
    warp: Layout
    """Thread -> which of the warps along this operand it is in."""
    order: Layout
    """The row as the MMA numbers it -> the row within a band."""
    swizzle: Swizzle
    load_row: Layout
    load_chunk: Layout
    scale_row: Layout

    def row(self, thread: Index, band: Index, mma_row: Index) -> Index:
        bands = Layout((BANDS, (2, self.rows // ATOM_ROWS)), (32, (16, ATOM_ROWS)))
        return bands(band, self.warp(thread)) + self.order(mma_row)

    def chunk_offset(self, row: Index, chunk: Index) -> Index:
        return self.swizzle(Layout((self.rows, ROW_CHUNKS), (ROW_BYTES, CHUNK_BYTES))(row, chunk)) + self.start

    def fragment_offset(self, thread: Index, k_slice: int, band: int) -> Index:
        """What a thread points to for `ldmatrix`."""
        lane = thread % WARP_SIZE
        return self.chunk_offset(
            self.row(thread, band, self.load_row(lane)), self.load_chunk(lane) + MMA_CHUNKS * k_slice
        )

    def scale_offset(self, thread: Index, k_slice: int, tile: int) -> Index:
        """The 16 bytes that hold a thread's scales for one MMA tile of each band."""
        row = self.row(thread, 0, self.scale_row(thread % WARP_SIZE) + fragments.MMA_N * tile)
        atom_rows = ATOM.modes[0]
        blocks = (atom_rows.shape, self.rows // ATOM_ROWS), (atom_rows.stride, _SCALE_BLOCK_BYTES)
        return Layout((blocks[0], SLICES), (blocks[1], _SCALE_SLICE_BYTES))(row, k_slice) + self.scales_start


@frozen
class Tiling:
    tile_m: int
    tile_n: int

    @property
    def threads(self) -> int:
        return WARP_SIZE * (self.tile_m // WARP_ROWS) * (self.tile_n // WARP_ROWS)

    @property
    def copy_rows(self) -> int:
        """The rows that the block copies with one instruction."""
        return self.threads // ROW_CHUNKS

    @property
    def scale_blocks(self) -> int:
        return (self.tile_m + self.tile_n) // ATOM_ROWS

    @property
    def scales_start(self) -> int:
        return (self.tile_m + self.tile_n) * ROW_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.scales_start + self.scale_blocks * _SCALE_BLOCK_BYTES

    def _warps(self, along_m: int, along_n: int) -> Layout:
        return Layout((WARP_SIZE, self.tile_m // WARP_ROWS, self.tile_n // WARP_ROWS), (0, along_m, along_n))

    @property
    def a(self) -> Operand:
        return Operand(
            rows=self.tile_m,
            start=0,
            scales_start=self.scales_start,
            warp=self._warps(1, 0),
            order=Layout((8, 2), (2, 1)),
            swizzle=Swizzle(3, 4, 3),
            load_row=fragments.LOAD_A_ROW,
            load_chunk=fragments.LOAD_A_CHUNK,
            scale_row=fragments.SCALE_A_ROW,
        )

    @property
    def b(self) -> Operand:
        return Operand(
            rows=self.tile_n,
            start=self.tile_m * ROW_BYTES,
            scales_start=self.scales_start + self.tile_m // ATOM_ROWS * _SCALE_BLOCK_BYTES,
            warp=self._warps(0, 1),
            order=Layout((2, 4, 2), (1, 4, 2)),
            swizzle=Swizzle(2, 4, 4),
            load_row=fragments.LOAD_B_ROW,
            load_chunk=fragments.LOAD_B_CHUNK,
            scale_row=fragments.SCALE_B_ROW,
        )
