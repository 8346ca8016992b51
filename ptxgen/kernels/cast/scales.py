"""Where a group's scale lies, and the order in which a block's threads take a tile's."""

from collections.abc import Callable
from typing import Any

from attrs import frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.formats.elements import ELEMENTS
from ptxgen.formats.schemes import Scheme
from ptxgen.isa.types import f32, pred, u32, u64
from ptxgen.kernels.cast.window import Window
from ptxgen.layout.nested import ceil_div
from ptxgen.layout.scales import ATOM, ATOM_COLUMNS, ATOM_ROWS, PER_WORD, TMA_BYTES

_UNROLLED = 4


class Scales:
    """An array of scales, for a matrix of them with `rows` and `columns`. A zero point lies just after its scale."""

    def __init__(self, k: Builder, scheme: Scheme, pointer: Ptr[Any], rows: Reg[u32], columns: Reg[u32]) -> None:
        self._k, self._scheme, self.rows, self.columns = k, scheme, rows, columns
        self.pointer = pointer.view(ELEMENTS[scheme.scale].ptx)

    @classmethod
    def of_values(cls, k: Builder, scheme: Scheme, pointer: Ptr[Any], rows: Reg[u32], columns: Reg[u64]) -> "Scales":
        block_rows, group = scheme.granularity
        down = ceil_div(rows, block_rows) if block_rows else k.mov(u32, 1)
        # Only groups of a power of two come in rows too long for 32 bits.
        length: Any = columns if group and group & (group - 1) == 0 else k.cvt(u32, columns)
        across = ceil_div(length, group) if group else k.mov(u32, 1)
        return cls(k, scheme, pointer, down, across if across.type is u32 else k.cvt(u32, across))

    def at(self, row: Reg[u32], column: Reg[u32]) -> Ptr[Any]:
        k, scheme = self._k, self._scheme
        if scheme.layout == "interleaved":
            atom = k.mad_lo(row // ATOM_ROWS, ceil_div(self.columns, ATOM_COLUMNS), column // ATOM_COLUMNS)
            return self.pointer + k.mul_wide(atom, ATOM.size) + ATOM(row % ATOM_ROWS, column % ATOM_COLUMNS)
        per_word = PER_WORD if scheme.packed_scales else 1
        if scheme.zero_point:
            return self.pointer + k.mad_wide(row, self.columns, k.cvt(u64, column)) * 2
        if scheme.layout == "plain":
            return self.pointer + k.mad_wide(row, ceil_div(self.columns, per_word) * per_word, k.cvt(u64, column))
        unit = TMA_BYTES // (per_word * scheme.scale_bytes)
        word = k.mad_wide(column // per_word, ceil_div(self.rows, unit) * unit, k.cvt(u64, row))
        return self.pointer + word * per_word + (column % per_word if per_word > 1 else 0)

    def load(self, place: Ptr[Any]) -> Reg[f32]:
        return self._k.convert(f32, self._k.ld(place, nc=True))


@frozen
class Cell:
    """`row` and `column` are its group's. It `leads` if it is the group's first."""

    number: Reg[u32]
    row: Reg[u32]
    column: Reg[u32]
    scale: Ptr[Any]
    exists: Reg[pred]
    leads: Reg[pred]


def for_each_cell(window: Window, scales: Scales, body: Callable[[Cell], None]) -> None:
    """Neighbouring threads take scales that are neighbours in memory."""
    k, tile = window.k, window.tile
    count = tile.cells[0] * tile.cells[1]
    if count > _UNROLLED * tile.threads:
        with k.for_(window.thread, count, tile.threads) as turn:
            body(_cell(window, scales, turn))
        return
    for start in range(0, count - count % tile.threads, tile.threads):
        body(_cell(window, scales, window.thread + start))
    if count % tile.threads:
        with k.if_(window.thread < count % tile.threads):
            body(_cell(window, scales, window.thread + (count - count % tile.threads)))


def _cell(window: Window, scales: Scales, turn: Reg[u32]) -> Cell:
    k, tile, scheme = window.k, window.tile, window.tile.scheme
    (down, across), (block_rows, group) = tile.cells, scheme.granularity
    if scheme.layout == "interleaved":
        r, c = ATOM.coordinate(turn)
    elif scheme.layout == "tma":
        together = min(across, PER_WORD) if scheme.packed_scales else 1
        r, c = turn // together % down, turn // (together * down) * together + turn % together
    else:
        r, c = turn // across, turn % across
    exists = leads = (r * tile.cell[0] < window.rows_left) & (c * tile.cell[1] < window.columns_left)
    places = []
    for size, cell, index in [
        (block_rows, tile.cell[0], k.mad_lo(window.tile_row, down, r)),
        (group, tile.cell[1], k.mad_lo(window.tile_column, across, c)),
    ]:
        places.append(index // (size // cell) if size else k.mov(u32, 0))
        leads = leads if size == cell else leads & ((index % (size // cell) if size else index) == 0)
    if scheme.layout == "interleaved":  # The tile is an atom.
        scale = scales.pointer + k.mul_wide(k.mad_lo(window.tile_row, k.nctaid.x, window.tile_column), ATOM.size) + turn
    else:
        scale = scales.at(*places)
    return Cell(r * across + c, places[0], places[1], scale, exists, leads)
