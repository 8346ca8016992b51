"""The layouts of block scales.

In the interleaved one of cuBLAS and CUTLASS, the matrix of scale bytes is padded with zeros to whole atoms of 128
rows and 4 columns, stored row of atoms by row. Within an atom, 16 consecutive bytes hold the four columns of
rows r, r + 32, r + 64 and r + 96.
"""

from ptxgen.layout.algebra import complement
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import ceil_div

ATOM_ROWS, ATOM_COLUMNS = 128, 4
PER_WORD = 4
"""The number of neighbouring ue8m0 scales of a row that are packed into one word."""
TMA_BYTES = 16
"""Tensor copies need each column of a column-major matrix to be a multiple of this."""

BAND, BANDS = 32, 4
ATOM = Layout(((BAND, BANDS), ATOM_COLUMNS), ((16, 4), 1))
"""Maps a row and a column within one atom to the byte that holds its scale."""


def atom_count(rows: int, columns: int) -> int:
    return ceil_div(rows, ATOM_ROWS) * ceil_div(columns, ATOM_COLUMNS)


def interleaved(rows: int, columns: int) -> Layout:
    """Return the layout that maps a row and a column of a whole matrix of scales to its byte."""
    down, across = max(1, ceil_div(rows, ATOM_ROWS)), max(1, ceil_div(columns, ATOM_COLUMNS))
    row, column = ATOM.modes
    return Layout(
        ((row.shape, down), (column.shape, across)), ((row.stride, across * ATOM.size), (column.stride, ATOM.size))
    )


def band_order(rows: int, warp_rows: int, run: int, *, paired: bool = False) -> Layout:
    """Return an order of a tile's rows that gives each warp adjacent scales, so that one load brings several.

    A band is 32 rows. A warp takes the same rows of up to four bands, at least a `run` of them from each. `paired` is
    for the MMA's first operand, where two lanes load the scales of two groups of eight rows at once: each then takes
    half of the bands, since their banks would conflict otherwise.
    """
    bands = min(BANDS, rows // BAND, warp_rows // run)
    if bands < 2:
        return Layout(rows)
    taken = min(BAND, warp_rows // bands)
    turns = Layout((2, bands // 2), (BAND * bands // 2, BAND)) if paired else Layout(bands, BAND)
    share = Layout.of(Layout(8), turns, Layout(taken // 8, 8))
    return Layout.of(share, complement(share, rows))
