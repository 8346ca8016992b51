"""Moving a tile of codes through shared memory."""

from collections.abc import Iterator
from typing import Any

from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import u8, u32
from ptxgen.kernels.cast.window import Index, Window, in_bytes
from ptxgen.tiles.words import load_words, store_words


class Stage:
    """A tile of codes in shared memory. It crosses to and from global memory in the widest pieces, in their order."""

    def __init__(self, window: Window, data: Ptr[Any], align: int) -> None:
        k, tile, scheme = window.k, window.tile, window.tile.scheme
        self._window = window
        self.depth, self._bits = (scheme.per_element, 32) if scheme.axis == -2 else (1, scheme.values.bits)
        """How many rows of values a row of codes holds."""
        self._pitch, self._rows = in_bytes(tile.columns, self._bits), tile.rows // self.depth
        self._piece = min(16, in_bytes(align, self._bits), self._pitch * self._rows // tile.threads)
        self._matrix = window.matrix(data, self._bits, self.depth)
        self._shared = k.shared(u8, self._pitch * self._rows, dynamic=True)
        self._own = self._shared + (window.row // self.depth * self._pitch + in_bytes(window.column, self._bits))

    def vector(self, i: int, j: int) -> tuple[Ptr[u8], int]:
        """Where the codes of one of the thread's vectors lie, and their size."""
        tile = self._window.tile
        offset = i // self.depth * self._pitch + in_bytes(j * tile.stride, self._bits)
        return self._own + offset, in_bytes(tile.vector, self._bits)

    def _pieces(self) -> Iterator[tuple[Ptr[u8], Index, Reg[u32]]]:
        start, step = self._window.thread * self._piece, self._window.tile.threads * self._piece
        row, byte = (start // self._pitch, start % self._pitch) if step > self._pitch else (0, start)
        place = self._shared + start
        for offset in range(0, self._pitch * self._rows, step):
            yield place + offset, row + offset // self._pitch, byte + offset % self._pitch

    def _edges(self) -> tuple[Reg[u32], Reg[u32]]:
        return self._window.rows_left // self.depth, in_bytes(self._window.columns_left, self._bits)

    def fill(self) -> None:
        window, k, (rows, size) = self._window, self._window.k, self._edges()
        loaded = [
            (
                place,
                load_words(k, self._matrix.at(window.clamp(row, rows), k.min(byte, size - self._piece)), self._piece),
            )
            for place, row, byte in self._pieces()
        ]
        for place, words in loaded:
            store_words(k, place, words, self._piece)

    def drain(self) -> None:
        k, (rows, size) = self._window.k, self._edges()
        for place, row, byte in self._pieces():
            words = load_words(k, place, self._piece)
            store_words(k, self._matrix.at(row, byte), words, self._piece, (byte < size) & (rows > row))
