"""The part of a matrix that a block casts, and which thread holds what of it."""

from collections.abc import Iterator
from functools import cache

from attrs import frozen

from ptxgen.errors import InputError
from ptxgen.formats.schemes import Scheme
from ptxgen.ir.grid import Grid
from ptxgen.layout.nested import ceil_div
from ptxgen.layout.scales import ATOM_COLUMNS, ATOM_ROWS

ALIGN = 64
"""Nothing is gained from a row's length being a multiple of more."""
LONGEST_ROW = 32768
"""The most values of one row that a block holds."""

_THREADS, _VALUES_PER_THREAD, _MOST_VECTORS = 128, 64, 16
_MOST_CELLS = 2048


def power_above(size: int) -> int:
    return 1 << (max(1, size) - 1).bit_length()


def _within(size: int | None, limit: int) -> int:
    """The longest run of a tile that never crosses from one group into the next."""
    return limit if size is None else min(size & -size, limit)


@frozen
class Tile:
    """`height` by `lanes` threads. Each holds `down` neighbouring rows, and of each `across` vectors, `lanes` apart.

    A cell is the part of a group that lies in one tile, or a part of that.
    """

    scheme: Scheme
    vector: int
    lanes: int
    across: int
    height: int
    down: int

    @classmethod
    def of(cls, scheme: Scheme, bits: int, align: int, span: int, *, one_row: bool) -> "Tile":
        """For values of `bits` in rows whose length is a multiple of `align` and, unless that is 0, at most `span`."""
        least = 8 // scheme.values.bits if scheme.axis == -1 else 1
        if align not in (1, 2, 4, 8, 16, 32, ALIGN) or align < max(least, 8 // bits) or not 0 <= span <= LONGEST_ROW:
            raise InputError(f"align is a power of two that fills a byte, up to {ALIGN}; span is 0 to {LONGEST_ROW}.")
        vector, (block_rows, group) = min(128 // bits, align), scheme.granularity
        packs_rows = scheme.axis == -2
        if one_row and (packs_rows or scheme.layout == "interleaved"):
            raise InputError("one_row is for neither the interleaved layout nor packing along rows.")
        vectors = max(min(_VALUES_PER_THREAD // vector, _MOST_VECTORS), scheme.per_element * packs_rows)
        if (block_rows, group) == (1, None) and span and not packs_rows:
            lanes = max(power_above(ceil_div(span, vector * vectors)), min(power_above(ceil_div(span, vector)), 16))
            if lanes <= 512:
                across = ceil_div(span, vector * lanes)
                return cls(scheme, vector, lanes, across, max(1, _THREADS // lanes), max(1, vectors // across))

        size = _THREADS * vectors * vector
        if scheme.layout == "interleaved":
            assert group
            rows, columns = ATOM_ROWS, ATOM_COLUMNS * group
        elif one_row:
            rows, columns = 1, min(size, max(_MOST_CELLS * _within(group, size), size // 4))
        elif block_rows == 1 and not packs_rows:  # Wide, so that each row's scales fill sectors.
            columns = min(512 if scheme.layout == "tma" else 1024, max(128, power_above(span or 1024)))
            rows = max(1, min(size, max(_MOST_CELLS * _within(group, size), size // 4)) // columns)
        else:
            columns, tall = 128, _within(block_rows, 128)
            rows = max(tall, min(64, _MOST_CELLS * tall * _within(group, 128) // 128), vectors * vector // 4)
        threads = rows * columns // (vectors * vector)
        lanes = min(columns // vector, threads)
        across = columns // (vector * lanes)
        return cls(scheme, vector, lanes, across, threads // lanes, vectors // across)

    @property
    def threads(self) -> int:
        return self.lanes * self.height

    @property
    def rows(self) -> int:
        return self.height * self.down

    @property
    def stride(self) -> int:
        """The columns from one of a thread's vectors to its next."""
        return self.lanes * self.vector

    @property
    def columns(self) -> int:
        return self.stride * self.across

    @property
    def cell(self) -> tuple[int, int]:
        block_rows, group = self.scheme.granularity
        return _within(block_rows, self.rows), _within(group, self.columns)

    @property
    def cells(self) -> tuple[int, int]:
        return self.rows // self.cell[0], self.columns // self.cell[1]

    def holds_groups(self, span: int) -> bool:
        """Whether each cell is a whole group, so that a block can find its scales by itself."""
        block_rows, group = self.scheme.granularity
        return block_rows == self.cell[0] and (group == self.cell[1] or (group is None and 0 < span <= self.columns))

    def vectors(self) -> Iterator[tuple[int, int]]:
        return ((i, j) for i in range(self.down) for j in range(self.across))

    @property
    def run(self) -> int:
        """How many neighbouring values of a vector lie in one cell."""
        return min(self.vector, self.cell[1])

    def cell_of(self, i: int, j: int, start: int) -> int:
        """The cell of a thread's run, counted from the thread's first."""
        return i // self.cell[0] * self.cells[1] + (j * self.stride + start) // self.cell[1]

    @property
    def formulas(self) -> tuple[str, str, str]:
        """Of the grid: the tiles across, by the tiles down, which are split over y and z where y cannot hold them."""
        down = f"cdiv(rows, {self.rows})"
        layers = f"max(1, cdiv({down}, 65535))"
        return f"cdiv(columns, {self.columns})", f"cdiv({down}, {layers})", layers

    def grid(self, rows: int, columns: int) -> tuple[int, int, int]:
        x, y, z = _parsed(self.formulas).evaluate({"rows": rows, "columns": columns})
        return x, y, z


@cache
def _parsed(formulas: tuple[str, str, str]) -> Grid:
    return Grid.parse(formulas, ("rows", "columns"))
