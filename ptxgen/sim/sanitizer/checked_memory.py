"""Memory that knows which of its bits are defined, and that tells the race detector of each access."""

from collections.abc import Callable

import numpy as np

from ptxgen.sim.batch import Batch
from ptxgen.sim.memory import Kind, Memory, Place, Transfer
from ptxgen.sim.sanitizer.clocks import is_async
from ptxgen.sim.sanitizer.doubt import Doubt
from ptxgen.sim.sanitizer.peers import Peers
from ptxgen.sim.sanitizer.predecessors import Predecessors
from ptxgen.sim.sanitizer.races import Races
from ptxgen.sim.sanitizer.shadow import History, Shadow
from ptxgen.sim.semantics.async_copy import Queue
from ptxgen.sim.spaces import Region
from ptxgen.sim.storage import POISON, Array, Mask, units_of

_RACY_SPACES = ("shared", "global")


def rows_with_any(rows: Array) -> Mask:
    words = rows.view(np.uint64) if rows.shape[1] > 8 else units_of(rows, rows.shape[1])[:, None]
    return np.bitwise_or.reduce(np.ascontiguousarray(words.T)) != 0


class CheckedMemory(Memory):
    """It notes what each step reads, so that `Twins` can run the step again on other values of the undefined bits."""

    tracked = True

    def __init__(self, batch: Batch, races: Races, history: History, peers: Peers, ahead: Predecessors) -> None:
        super().__init__(batch)
        self._races, self._history, self._peers, self._ahead = races, history, peers, ahead
        self.outgoing: Queue[Place] = Queue(batch)
        """The writes of bulk copies to global memory that have not been waited for."""
        self._shared_shadow = Shadow(self.shared)
        self.twin_reads: list[Array] = []
        self.doubts: list[Doubt] = []
        self._stored_doubts: list[Doubt] = []
        self._blame: dict[Region, Array] = {}
        """For each byte, the number of the doubt that was stored there, from 1."""

    def _shadow(self, region: Region) -> Shadow:
        return self._shared_shadow if region is self.shared else self._history.shadow(region)

    def _undefined(self, place: Place) -> tuple[Array, Doubt] | None:
        region = place.region
        if region.undefined is None or not (bits := region.undefined.get(place.units, place.size)).any():
            return None
        rows = np.flatnonzero(rows_with_any(bits))
        first_byte = place.units[rows[0]] * place.size + (bits[rows[0]] != 0).argmax()
        if region in self._blame and (number := self._blame[region][first_byte]):
            return bits, self._stored_doubts[number - 1]
        addresses = place.addresses[rows]

        def explain(position: int) -> str:
            return (
                f"reads {region.space} address {int(addresses[position]):#x}, which is uninitialised; write it first."
            )

        return bits, Doubt(self._batch.step.instruction, place.lanes[rows], explain)

    def _read(self, place: Place, kind: Kind, vital: bool) -> Array:
        twin = rows = place.get(place.region.data)
        doubts = []
        if undefined := self._undefined(place):
            twin = rows ^ undefined[0]
            doubts.append(undefined[1])
        if place.region.space in _RACY_SPACES:
            # What steers an asynchronous instruction, its mbarrier and its tensor map, takes another path.
            by_proxy = not vital and is_async(self._batch.step.instruction.spelling)
            found = self._races.read(self._shadow(place.region), place, kind, is_async=by_proxy)
            if place.region is self.shared:
                self._peers.visit(place)
            else:
                found += self._ahead.read(place, kind)
            for racing, doubt in found[::-1]:
                twin = twin.copy()
                twin[racing] = ~rows[racing]
                doubts.insert(0, doubt)
        if not vital:
            self.twin_reads.append(twin)
            self.doubts += doubts
        elif doubts:
            raise doubts[0].fault()
        return rows

    def _prepare(self, place: Place, kind: Kind, changes: Mask) -> None:
        region = place.region
        if region.space == "global":
            self._history.save(place)
        if region.undefined is not None and (bits := region.undefined.get(place.units, place.size)).any():
            changes = changes | rows_with_any(bits)
            region.undefined.put(place.units, place.size)
        if region.space not in _RACY_SPACES:
            return
        shadow, by_proxy = self._shadow(region), is_async(self._batch.step.instruction.spelling)
        self._races.write(shadow, place, kind, changes, is_async=by_proxy)
        if region is self.shared:
            self._peers.visit(place)
            return
        self._ahead.write(place, kind, changes)
        if by_proxy:
            self._races.start(shadow, place, "landing")
            self.outgoing.add(place)

    def complete_outgoing(self, pending: Array) -> None:
        """The active lanes wait for all but their latest groups of bulk copies to reach global memory."""
        for place in self.outgoing.finished(pending):
            self._races.land(self._shadow(place.region), place, 0)

    def _write(self, place: Place, rows: Array, kind: Kind) -> None:
        data = place.region.data
        self._prepare(place, kind, rows_with_any(place.get(data) ^ rows))
        place.put(data, rows)
        if kind == Kind.WEAK and place.region.space in _RACY_SPACES and (lost := place.get(data) ^ rows).any():
            raise self._races.clash(self._shadow(place.region), place, np.flatnonzero(rows_with_any(lost)))

    def update(
        self, space: str, lanes: Array, addresses: Array, size: int, kind: Kind, apply: Callable[[Place], None]
    ) -> None:
        for place in self._writable(space, lanes, addresses, size):
            if kind != Kind.EXCHANGE and (undefined := self._undefined(place)):
                raise undefined[1].fault()
            self._prepare(place, kind, np.ones(len(place.lanes), np.bool_))
            apply(place)

    def send(self, space: str, lanes: Array, addresses: Array, rows: Array) -> Transfer:
        """The data is written at once, since any early use of it is found."""
        place = self.locate_shared(space, lanes, addresses, rows.shape[1])
        self._write(place, rows, Kind.WEAK)
        self._races.start(self._shared_shadow, place, "landing")
        return Transfer(place, rows)

    def land(self, transfer: Transfer, channel: int = 0) -> None:
        self._batch.changes += 1
        self._races.land(self._shared_shadow, transfer.place, channel)

    def hold(self, lanes: Array, addresses: Array, size: int) -> tuple[Array, Place]:
        rows, place = super().hold(lanes, addresses, size)
        self._races.start(self._shared_shadow, place, "holding")
        return rows, place

    def let_go(self, place: Place) -> None:
        self._races.let_go(self._shared_shadow, place)

    def garbage(self, lanes: Mask, why: str) -> int:
        self.doubts.append(Doubt(self._batch.step.instruction, np.flatnonzero(lanes), lambda _: why))
        return POISON

    def store_doubt(self, place: Place, bits: Array, doubt: Doubt) -> None:
        region = place.region
        assert region.undefined is not None
        region.undefined.put(place.units, place.size, bits)
        if not self._stored_doubts or self._stored_doubts[-1] is not doubt:
            self._stored_doubts.append(doubt)
        if region not in self._blame:
            self._blame[region] = np.zeros(len(region.data), np.int32)
        self._blame[region].reshape(-1, place.size)[place.units[rows_with_any(bits)]] = len(self._stored_doubts)
