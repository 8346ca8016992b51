"""How a batch reads and writes memory. Every access is checked for its state space, its bounds and its alignment."""

import enum
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from ptxgen.sim.faults import LaneFault
from ptxgen.sim.spaces import (
    ALLOCATION_BITS,
    GENERIC,
    PAGE,
    RANGES,
    RANK_SHIFT,
    RANKED,
    SHARED_BASE,
    VARIABLE_BITS,
    Region,
    space_at,
)
from ptxgen.sim.storage import POISON, Array, Mask, bytes_of, units_of

if TYPE_CHECKING:
    from ptxgen.sim.batch import Batch

Which = Array | slice
_ALL = slice(None)
_GENERIC_STARTS = np.array([GENERIC + span.start for span in RANGES.values()] + [2 * GENERIC], np.uint64)


class Kind(enum.IntEnum):
    """The kind of an access. Atomic, volatile and ordered accesses are strong: they do not race with each other."""

    WEAK = 0
    STRONG = 1
    CAS = 2
    EXCHANGE = 3


class Place(NamedTuple):
    """The part of an access that lies in one region. It has an entry for each row of `size` bytes."""

    region: Region
    which: Which
    lanes: Array
    units: Array
    """Each row's offset in the region, in units of `size`."""
    addresses: Array
    size: int

    def only(self, rows: Mask) -> "Place":
        return Place(self.region, _ALL, self.lanes[rows], self.units[rows], self.addresses[rows], self.size)

    def get(self, data: Array) -> Array:
        """Return this place's rows of an array that has the same layout as the region."""
        return bytes_of(units_of(data, self.size).take(self.units))

    def put(self, data: Array, rows: Array | int) -> None:
        rows = np.full(self.size, rows, np.uint8) if isinstance(rows, int) else np.ascontiguousarray(rows)
        units_of(data, self.size)[self.units] = units_of(rows, self.size)


class Transfer(NamedTuple):
    """The bytes of an asynchronous copy to shared memory that has not landed yet."""

    place: Place
    rows: Array

    @property
    def lanes(self) -> Array:
        return self.place.lanes

    def only(self, rows: Mask) -> "Transfer":
        return Transfer(self.place.only(rows), self.rows[rows])


class Memory:
    """A batch's memory. An access gives a lane and an address for each row of bytes; a lane may have many rows."""

    tracked = False
    is_rehearsal = False
    """Whether the sanitiser is running an instruction a second time, which must not start any copy."""

    def __init__(self, batch: "Batch") -> None:
        self._batch, launch = batch, batch.launch
        self.shared = Region.fresh("shared", "shared", launch.shared_end, len(batch.blocks), tracked=self.tracked)
        self._shared_starts = batch.block_of * self.shared.stride - SHARED_BASE
        self._variables = {**launch.image.constants, RANGES["param"].start >> VARIABLE_BITS: launch.params}

    def load(
        self, space: str, lanes: Array, addresses: Array, size: int, kind: Kind = Kind.WEAK, *, vital: bool = False
    ) -> Array:
        """Return a row of `size` bytes for each address.

        With `vital` they steer the instruction, so they must be defined.
        """
        places = self.locate(space, lanes, addresses, size)
        if len(places) == 1:
            return self._read(places[0], kind, vital)
        rows = np.empty((len(lanes), size), np.uint8)
        for place in places:
            rows[place.which] = self._read(place, kind, vital)
        return rows

    def store(self, space: str, lanes: Array, addresses: Array, rows: Array, kind: Kind = Kind.WEAK) -> None:
        self._batch.changes += 1
        for place in self._writable(space, lanes, addresses, rows.shape[1]):
            self._write(place, rows[place.which], kind)

    def read(self, place: Place) -> Array:
        """Return the rows of a place in tensor memory, which has no state space to `load` from."""
        return self._read(place, Kind.WEAK, False)

    def write(self, place: Place, rows: Array) -> None:
        """Store rows to a place in tensor memory."""
        self._write(place, rows, Kind.WEAK)

    def update(
        self, space: str, lanes: Array, addresses: Array, size: int, kind: Kind, apply: Callable[[Place], None]
    ) -> None:
        """Run an atomic read-modify-write, whose operation is `apply`."""
        for place in self._writable(space, lanes, addresses, size):
            apply(place)

    def send(self, space: str, lanes: Array, addresses: Array, rows: Array) -> Transfer:
        """Start a copy to shared memory. Until it lands, its destination is poisoned."""
        place = self.locate_shared(space, lanes, addresses, rows.shape[1])
        place.put(place.region.data, POISON)
        return Transfer(place, rows)

    def land(self, transfer: Transfer, channel: int = 0) -> None:
        """Complete a copy.

        `channel` is that of the mbarrier which signals it, or 0 if its own thread has waited for it.
        """
        self._batch.changes += 1
        transfer.place.put(self.shared.data, transfer.rows)

    def hold(self, lanes: Array, addresses: Array, size: int) -> tuple[Array, Place]:
        """Read shared memory for an asynchronous operation. Those bytes must not change until `let_go`."""
        place = self.locate_shared("shared", lanes, addresses, size)
        return self._read(place, Kind.WEAK, False), place

    def let_go(self, place: Place) -> None:
        """End the asynchronous read that `hold` began."""

    def garbage(self, lanes: Mask, why: str) -> int:
        """Return the byte with which to fill a result that is undefined in some lanes."""
        return POISON

    def _read(self, place: Place, kind: Kind, vital: bool) -> Array:
        return place.get(place.region.data)

    def _write(self, place: Place, rows: Array, kind: Kind) -> None:
        place.put(place.region.data, rows)

    def _writable(self, space: str, lanes: Array, addresses: Array, size: int) -> list[Place]:
        places = self.locate(space, lanes, addresses, size)
        for place in places:
            if place.region.space in ("const", "param") or not place.region.data.flags.writeable:
                raise LaneFault(place.lanes[0], f"writes to {place.region.name}, which is read-only.")
        return places

    def locate_shared(self, space: str, lanes: Array, addresses: Array, size: int) -> Place:
        places = self.locate(space, lanes, addresses, size)
        for place in places:
            if place.region is not self.shared:
                _refuse(True, place.lanes, place.addresses, space, size, "which is not in shared memory")
        return places[0]

    def locate(self, space: str, lanes: Array, addresses: Array, size: int) -> list[Place]:
        if not len(lanes):
            return []
        require_aligned(space, lanes, addresses, size)
        if space == "generic":
            places = [place for part in _by_space(addresses) for place in self._generic(*part, lanes, addresses, size)]
        elif space.startswith("shared"):
            places = [self._in_shared(space, _ALL, lanes, addresses, size)]
        else:
            places = list(self._in_windows(space, _ALL, lanes, addresses, size))
        for observer in () if self.is_rehearsal else self._batch.launch.observers:
            for place in places:
                observer.access(self._batch, place)
        return places

    def _generic(self, space: str, which: Which, lanes: Array, addresses: Array, size: int) -> Iterator[Place]:
        own = addresses[which] if space == "global" else addresses[which] - np.uint64(GENERIC)
        if space == "shared":
            yield self._in_shared("shared::cluster", which, lanes[which], own, size)
        else:
            yield from self._in_windows(space, which, lanes[which], own, size)

    def _in_windows(self, space: str, which: Which, lanes: Array, addresses: Array, size: int) -> Iterator[Place]:
        bits = ALLOCATION_BITS if space == "global" else VARIABLE_BITS
        low, high = int(addresses.min()), int(addresses.max())
        if low >> bits != high >> bits:
            windows = addresses >> bits
            for window in np.unique(windows):
                part = np.flatnonzero(windows == window)
                subset = part if isinstance(which, slice) else which[part]
                yield from self._in_windows(space, subset, lanes[part], addresses[part], size)
            return
        region, start = self._region(space, low >> bits), low >> bits << bits
        if region is None:
            _refuse(True, lanes, addresses, space, size, self._stray(space, int(addresses[0]), size))
        offsets = addresses.astype(np.uint64, copy=False).view(np.int64) - start
        if high - start + size > region.size:
            why = f"past the end of {region.name} of {region.size} bytes"
            _refuse(offsets + size > region.size, lanes, addresses, space, size, why)
        if region.space == "local":
            offsets += lanes * region.stride
        offsets >>= size.bit_length() - 1
        yield Place(region, which, lanes, offsets, addresses, size)

    def _region(self, space: str, window: int) -> Region | None:
        launch = self._batch.launch
        if space == "global":
            return launch.heap.regions.get(window)
        if window not in self._variables and window in launch.image.locals:
            name, size = launch.image.locals[window]
            self._variables[window] = Region.fresh("local", name, size, self._batch.size, tracked=self.tracked)
        region = self._variables.get(window)
        # The parameters of a device function lie in local memory.
        return region if region and (region.space == space or (space, region.space) == ("param", "local")) else None

    def _stray(self, space: str, address: int, size: int) -> str:
        """Return what is wrong with an address that lies in no region of its state space."""
        if address - GENERIC in range(GENERIC):
            return f"which is the generic address of {space_at(address)} memory; the state space is wrong"
        own = "global" if address >= GENERIC else space_at(GENERIC + address)
        if own == "shared":
            known = address - SHARED_BASE in range(self.shared.size)
        else:
            bits = ALLOCATION_BITS if own == "global" else VARIABLE_BITS
            known = self._region(own, address >> bits) is not None
            if not known and own == space and (after := self._region(own, (address + 4096) >> bits)):
                return f"before the start of {after.name} of {after.size} bytes"
        return f"which is a {own} address; the state space is wrong" if known else "where nothing is allocated"

    def _in_shared(self, space: str, which: Which, lanes: Array, addresses: Array, size: int) -> Place:
        batch, launch = self._batch, self._batch.launch
        if addresses.itemsize == 8:  # Its upper half is dropped, but an address of another space is a mistake.
            wide = (addresses >= GENERIC) & (addresses < 1 << 63)
            if wide.any():
                _refuse(wide, lanes, addresses, space, size, self._stray(space, int(addresses[wide][0]), size))
            addresses = addresses.astype(np.uint32)
        own, starts = addresses, self._shared_starts if lanes is batch.lanes else self._shared_starts[lanes]
        if addresses.max() >= RANKED:
            named, rank = (addresses >> RANK_SHIFT).astype(np.int64), batch.block_of[lanes] % launch.cluster_size
            reachable = (addresses >= RANKED) & (named < launch.cluster_size) & ((named == rank) | (space != "shared"))
            own = np.where(reachable, addresses & RANKED - 1, addresses)
            starts = starts + np.where(reachable, named - rank, 0) * self.shared.stride
        end = SHARED_BASE + launch.shared_end - size
        if own.min() < SHARED_BASE or int(own.max()) > end:
            why = f"outside the block's shared memory, which runs from {SHARED_BASE:#x} to {end + size:#x}"
            _refuse((own < SHARED_BASE) | (own.astype(np.int64) > end), lanes, addresses, space, size, why)
        if (ends := launch.image.page_ends) is not None:
            between = own + size > ends.take(own // PAGE, mode="clip")
            if between.any():
                why = f"outside {launch.image.shared_variable_near(int(own[between][0]))}"
                _refuse(between, lanes, addresses, space, size, why)
        index = starts + own
        index >>= size.bit_length() - 1
        return Place(self.shared, which, lanes, index, addresses, size)


def _by_space(addresses: Array) -> Iterator[tuple[str, Which]]:
    low, high = int(addresses.min()), int(addresses.max())
    if space_at(low) == space_at(high) and not low < GENERIC <= high:
        yield space_at(low), _ALL
        return
    spaces = np.searchsorted(_GENERIC_STARTS, addresses, side="right") % len(_GENERIC_STARTS)
    for number in np.unique(spaces):
        yield ("global", *RANGES)[number], np.flatnonzero(spaces == number)


def _refuse(bad: Mask | bool, lanes: Array, addresses: Array, space: str, size: int, why: str) -> NoReturn:
    first = np.argmax(bad)
    raise LaneFault(lanes[first], f"accesses {size} bytes at {space} address {int(addresses[first]):#x}, {why}.")


def require_aligned(space: str, lanes: Array, addresses: Array, size: int) -> None:
    if np.bitwise_or.reduce(addresses) & (size - 1):
        why = f"which is misaligned: it is not a multiple of {size}"
        _refuse(addresses & (size - 1) != 0, lanes, addresses, space, size, why)
