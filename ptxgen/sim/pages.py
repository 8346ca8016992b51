"""Records about a large allocation that take room only for the pages that have been touched."""

import os

import numpy as np

from ptxgen.sim.storage import POISON, Array, bytes_of, units_of

PAGE_BITS = 10
PAGE_BYTES = 1 << PAGE_BITS

_DENSE_BYTES = 2 << 20
"""An allocation up to this size is recorded whole, which is quicker."""
_BLANKS = 2
"""The first slots stand for all the pages that have no slot of their own."""


def physical_memory() -> int | None:
    """Return the bytes of the host's memory, where the system tells."""
    known = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else None


def require_room(size: int) -> None:
    """Raise MemoryError for records of over half the host's memory. Linux would grant them, and then kill us."""
    if size > 1 << 26 and 2 * size > (physical_memory() or 2 * size):
        raise MemoryError


def lengthened(records: Array, length: int) -> Array:
    """Return the records with zeros after them."""
    longer = np.zeros(length, records.dtype)
    longer[: len(records)] = records
    return longer


class Pages:
    """Gives each touched page of a region a slot in a compact array, which must cover `capacity` bytes."""

    def __init__(self, space: str, size: int) -> None:
        is_sparse = space == "global" and size > _DENSE_BYTES
        self._pages, self._taken = -(-size // PAGE_BYTES), _BLANKS
        self.slots = np.zeros(self._pages, np.int32) if is_sparse else None
        self.capacity = (_BLANKS if is_sparse else self._pages) * PAGE_BYTES

    def find(self, units: Array, size: int) -> Array:
        """Return where units of `size` bytes lie in the compact array."""
        if self.slots is None:
            return units
        shift = PAGE_BITS + 1 - size.bit_length()
        return self.slots.take(units >> shift).astype(np.int64) << shift | units & (1 << shift) - 1

    def claim(self, units: Array, size: int) -> tuple[Array, Array] | None:
        """Give slots to the units' pages. Return the new slots and the blanks that they replace, if there are any."""
        if self.slots is None:
            return None
        pages = units >> PAGE_BITS + 1 - size.bit_length()
        if not len(pages := pages[self.slots.take(pages) < _BLANKS]):
            return None
        pages = np.unique(pages[np.diff(pages, prepend=-1) != 0])
        blanks, slots = self.slots[pages], np.arange(self._taken, self._taken + len(pages))
        self.slots[pages] = slots
        self._taken += len(pages)
        if self._taken * PAGE_BYTES > self.capacity:
            self.capacity = max(self._taken, min(2 * self._taken, _BLANKS + self._pages)) * PAGE_BYTES
        return slots, blanks


class Undefined:
    """The bits of a region that nothing has defined. Slot 0 is a page of undefined bytes, and slot 1 of defined."""

    def __init__(self, space: str, size: int) -> None:
        self._pages = Pages(space, size)
        self._bits = np.full(self._pages.capacity, POISON, np.uint8)
        if self._pages.slots is not None:
            self._bits[PAGE_BYTES:] = 0

    def get(self, units: Array, size: int) -> Array:
        """Return a row of `size` bytes for each unit."""
        return bytes_of(units_of(self._bits, size).take(self._pages.find(units, size)))

    def put(self, units: Array, size: int, rows: Array | None = None) -> None:
        """Set the units' undefined bits; without `rows`, they have none."""
        if claimed := self._pages.claim(units, size):
            if len(self._bits) < self._pages.capacity:
                self._bits = lengthened(self._bits, self._pages.capacity)
            pages = self._bits.reshape(-1, PAGE_BYTES)
            pages[claimed[0]] = pages[claimed[1]]
        rows = np.zeros(size, np.uint8) if rows is None else np.ascontiguousarray(rows)
        units_of(self._bits, size)[self._pages.find(units, size)] = units_of(rows, size)

    def _around(self, start: int, size: int) -> tuple[Array, Array, Array]:
        """Return the pages that a span lies in, a copy of their bits, and the span's part of that copy."""
        pages = np.arange(start // PAGE_BYTES, -(-(start + size) // PAGE_BYTES))
        rows = self._bits.reshape(-1, PAGE_BYTES)[self._pages.find(pages, PAGE_BYTES)]
        return pages, rows, rows.reshape(-1)[start % PAGE_BYTES :][:size]

    def read(self, start: int, size: int) -> Array:
        return self._around(start, size)[2]

    def write(self, start: int, size: int, bits: Array | None = None) -> None:
        """Set the undefined bits of a span; without `bits`, it has none."""
        spans, first, last = [(start, size)], -(-start // PAGE_BYTES), (start + size) // PAGE_BYTES
        if bits is None and self._pages.slots is not None and first < last:
            self._pages.slots[first:last] = 1
            spans = [(start, -start % PAGE_BYTES), (last * PAGE_BYTES, (start + size) % PAGE_BYTES)]
        for span in spans:
            pages, rows, part = self._around(*span)
            part[:] = 0 if bits is None else bits
            self.put(pages, PAGE_BYTES, rows)
