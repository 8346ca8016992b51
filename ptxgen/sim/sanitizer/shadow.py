"""What the sanitiser remembers about memory: the marks of accesses, and the bytes that a launch has overwritten."""

import copy

import numpy as np

from ptxgen.sim.memory import Place
from ptxgen.sim.pages import PAGE_BITS, PAGE_BYTES, Pages, Undefined, lengthened, require_room
from ptxgen.sim.spaces import Region
from ptxgen.sim.storage import Array

READS = ("read", "read by another warp", "read by another lane")
"""The tables in which a cell remembers three of its reads."""


class Shadow:
    """Tables with a cell for each `grain` touched bytes of a region, the grain being the narrowest access so far."""

    def __init__(self, region: Region) -> None:
        self._pages, self._grain = Pages(region.space, len(region.data)), 16
        self._is_global = region.space == "global"
        self.tables: dict[str, Array] = {}

    def _length(self) -> int:
        length = self._pages.capacity // self._grain
        if self._is_global:
            require_room(8 * length * (len(self.tables) + 1))
        return length

    def __getitem__(self, name: str) -> Array:
        if name not in self.tables:
            self.tables[name] = np.zeros(self._length(), np.int64)
        return self.tables[name]

    def cells(self, place: Place) -> tuple[Array, Array, int]:
        """Return the cells of an access, the lane of each, and how many make a row."""
        capacity, finer = self._pages.capacity, max(1, self._grain // place.size)
        self._pages.claim(place.units, place.size)
        if finer > 1 or capacity < self._pages.capacity:
            self._grain //= finer
            length = self._length()
            for name, table in self.tables.items():
                self.tables[name] = lengthened(np.repeat(table, finer) if finer > 1 else table, length)
        units = self._pages.find(place.units, place.size)
        if (each := place.size // self._grain) == 1:
            return units, place.lanes, 1
        return (units[:, None] * each + np.arange(each)).ravel(), np.repeat(place.lanes, each), each

    def peek(self, name: str, offsets: Array) -> Array:
        """Return a table's marks at some offsets in bytes, 0 where it has none, and change nothing."""
        return self.tables[name].take(self._pages.find(offsets // self._grain, self._grain))


class _Undo:
    """The pages of a region as they were before a launch first wrote to them."""

    def __init__(self, region: Region) -> None:
        self._region, self._whole = region, region.size // PAGE_BYTES
        self._pages = region.data[: self._whole * PAGE_BYTES].reshape(-1, PAGE_BYTES)
        self._tail = region.data[self._whole * PAGE_BYTES : region.size].copy()
        self._undefined: Undefined | None = copy.deepcopy(region.undefined)
        self._is_saved = np.zeros(self._whole + 1, np.bool_)
        self._is_saved[-1] = True
        self._saved: list[tuple[Array, Array]] = []

    def save(self, place: Place) -> None:
        pages = place.units >> PAGE_BITS + 1 - place.size.bit_length()
        if len(pages := pages[~self._is_saved.take(pages)]):
            pages = np.unique(pages[np.diff(pages, prepend=-1) != 0])
            self._is_saved[pages] = True
            self._saved.append((pages, self._pages[pages]))

    def restore(self) -> None:
        for pages, contents in self._saved:
            self._pages[pages] = contents
        self._region.data[self._whole * PAGE_BYTES : self._region.size] = self._tail
        self._region.undefined = self._undefined


class History:
    """What a launch has done to global memory."""

    def __init__(self) -> None:
        self.shadows: dict[Region, Shadow] = {}
        self._undos: dict[Region, _Undo] = {}

    def shadow(self, region: Region) -> Shadow:
        if region not in self.shadows:
            self.shadows[region] = Shadow(region)
        return self.shadows[region]

    def save(self, place: Place) -> None:
        if place.region not in self._undos:
            self._undos[place.region] = _Undo(place.region)
        self._undos[place.region].save(place)

    def restore(self) -> None:
        for undo in reversed(self._undos.values()):
            undo.restore()
