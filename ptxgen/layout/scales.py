"""The layouts of block scales.

In the interleaved one of cuBLAS and CUTLASS, the matrix of scale bytes is padded with zeros to whole atoms of 128
rows and 4 columns, stored row of atoms by row. Within an atom, 16 consecutive bytes hold the four columns of
rows r, r + 32, r + 64 and r + 96.
"""

from ptxgen.layout.layout import Index, Layout

ATOM_ROWS, ATOM_COLUMNS = 128, 4
PER_WORD = 4
"""How many neighbouring ue8m0 of a row are packed into one."""
TMA_BYTES = 16
"""Tensor copies need each column of a column-major matrix to be a multiple of this."""

ATOM = Layout(((32, 4), ATOM_COLUMNS), ((16, 4), 1))
"""(row, column) -> byte."""


def ceil_div(size: Index, part: int) -> Index:
    return (size + (part - 1)) // part


def atom_count(rows: int, columns: int) -> int:
    return ceil_div(rows, ATOM_ROWS) * ceil_div(columns, ATOM_COLUMNS)


def interleaved(rows: int, columns: int) -> Layout:
    """(row, column) -> byte, for a whole matrix."""
    down, across = max(1, ceil_div(rows, ATOM_ROWS)), max(1, ceil_div(columns, ATOM_COLUMNS))
    row, column = ATOM.modes
    return Layout(
        ((row.shape, down), (column.shape, across)), ((row.stride, across * ATOM.size), (column.stride, ATOM.size))
    )
