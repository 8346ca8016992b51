"""Tiles in shared memory whose rows come from scattered addresses, as the rows of pages and of strided heads do."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import pred, u8, u32
from ptxgen.kernels.cast.tiling import power_above
from ptxgen.layout.layout import Layout
from ptxgen.tiles.elements import bits_in_tile, element_of
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.words import VECTOR_BYTES, load_words, store_words

_LINE = 8
"""The threads that copy a row together, 128 bytes at a time. With more, each would test and address more rows."""

Source = tuple[Ptr[u8], Reg[pred]]
"""Where a row starts, and whether it exists."""


def tile_layout(element: str, rows: int, columns: int) -> SharedLayout:
    """A layout that `ldmatrix` reads without bank conflicts: swizzled for a power of two, and otherwise padded."""
    if columns.bit_count() == 1:
        return SharedLayout.row_major(element, (rows, columns))
    per_vector = 8 * VECTOR_BYTES // bits_in_tile(element_of(element))
    return SharedLayout(element, Layout((rows, columns), ((-(-columns // per_vector) | 1) * per_vector, 1)))


class RowCopy:
    """How `threads` threads share the copying of tiles of `rows` rows.

    This thread has `place` among the `across` that copy the rows `first + number`, for each of `numbers`.
    """

    def __init__(self, k: Builder, rows: int, row_bytes: int, threads: int, thread: Reg[u32]) -> None:
        self._k, self._thread, self._threads = k, thread, threads
        self.across = max(min(_LINE, power_above(-(-row_bytes // VECTOR_BYTES))), threads // rows)
        self.place = thread % self.across
        self.first, self.numbers = thread // self.across, range(0, rows, threads // self.across)

    def copier(self, layout: SharedLayout, align: int) -> "TileCopier":
        """The copy into tiles of one layout, from rows that start at multiples of `align` bytes."""
        row_bytes = layout.shape[1] * layout.bits // 8
        piece = math.gcd(row_bytes, align)

        def offset(thread: Any, row: int, start: int) -> Any:
            column = (thread % self.across * piece + start) * 8 // layout.bits
            return layout.layout(thread // self.across + row, column) * layout.bits // 8

        # Places that differ by one constant in every thread share a register, whatever swizzle is in the way.
        registers: dict[bytes, tuple[Reg[u32], int]] = {}
        own, moves = self.place * piece, []
        for start in range(0, row_bytes, self.across * piece):
            is_active = None if start + self.across * piece <= row_bytes else own < row_bytes - start
            for number, row in enumerate(self.numbers):
                table = offset(np.arange(self._threads), row, start)
                if (pattern := (table - table[0]).tobytes()) not in registers:
                    registers[pattern] = offset(self._thread, row, start), int(table[0])
                register, included = registers[pattern]
                moves.append((number, start, register, int(table[0]) - included, is_active))
        return TileCopier(self._k, piece, own, sorted(moves, key=lambda move: move[0]))


class TileCopier:
    """One thread's copies into a tile. It starts `column` bytes into each of its rows."""

    def __init__(self, k: Builder, piece: int, column: Reg[u32], moves: list[Any]) -> None:
        self._k, self._piece, self.column, self._moves = k, piece, column, moves

    def fetch(self, sources: Sequence[Source], tile: SharedTile) -> None:
        """Start the copy, by `cp.async` where rows are aligned for it. Rows that do not exist become zeros.

        Each source already includes `column`.
        """
        k: Any = self._k
        missing, anchors = [~exists for _, exists in sources], {}
        for number, start, register, constant, is_active in self._moves:
            if id(register) not in anchors:
                anchors[id(register)] = tile.pointer + register
            (row, exists), place = sources[number], anchors[id(register)] + constant
            if self._piece >= 4:
                cache = "cg" if self._piece == VECTOR_BYTES else "ca"
                k.cp_async(place, row + start, self._piece, cache=cache, ignore_src=missing[number], when=is_active)
            else:
                wanted = exists if is_active is None else exists & is_active
                store_words(k, place, load_words(k, row + start, self._piece, wanted, nc=False), self._piece, is_active)
