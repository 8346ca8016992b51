"""The rules on the registers of `wgmma`.

Its accumulator may not be read or written, nor its A fragment written, until a `wgmma.wait_group` has covered it, and
an access ahead of it needs a `wgmma.fence` in between. One `wgmma` may follow another of its shape on one accumulator.

Triton and nvcc place `mov`s anywhere, since ptxas removes them. So only the strict setting refuses a `mov` that copies
an accumulator in flight, whose result is then in flight too, or one after the fence that brings in a constant or a
value from before the fence.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, NoReturn

import numpy as np

from ptxgen.isa.operands import Values
from ptxgen.sim.batch import Batch
from ptxgen.sim.code import Code
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.step import Step
from ptxgen.sim.storage import Mask

Lanes = int
"""A set of lanes, with a bit for each."""

_OLDEST = 64
"""Groups that were committed longer ago are counted as one."""


def is_product(step: Step) -> bool:
    return step.variant.name.startswith("wgmma.mma_async")


def _a_fragment(step: Step) -> frozenset[int]:
    """Return the registers of A. A descriptor in their place is read at once, and is free to change."""
    return frozenset(step.reads.get("a", ()) if isinstance(step.variant.slots["a"], Values) else ())


def _reads(step: Step) -> dict[int, str]:
    return {place: name for source in step.reads.values() for place, name in source.items()}


def _shape(step: Step) -> str:
    return next(word for word in step.variant.qualifiers if word.startswith("m64"))


class _Flight(NamedTuple):
    step: Step
    accumulator: frozenset[int]
    a: frozenset[int]
    age: int = 0
    """How many groups its lanes have committed since."""
    is_copy: bool = False
    """Whether `accumulator` is only what a `mov` made of the real one."""


class Warpgroups:
    def __init__(self, batch: Batch, code: Code, products: Iterable[Step], *, strict: bool) -> None:
        self._batch, self._program, self._strict = batch, code.program, strict
        self._watched = {place for step in products for place in (*step.writes, *_a_fragment(step))}
        self._flights: dict[_Flight, Lanes] = {}
        self._busy: set[int] = set()
        self._ever_fenced: Lanes = 0
        self._issuing: Lanes = 0
        """The lanes that are between a fence and a commit."""
        self._computed: dict[int, Lanes] = {}
        """The registers that those lanes have computed there."""
        self._unfenced: dict[tuple[Step, bool], Lanes] = {}
        """The steps that have read, or if True written, a watched register since their lanes' last fence."""
        self._converted: tuple[Mask | None, Lanes] = None, (1 << batch.size) - 1

    def _active(self) -> Lanes:
        active = self._batch.active
        if active is not self._converted[0]:
            packed = np.packbits(self._batch.active_mask(), bitorder="little")
            self._converted = active, int.from_bytes(packed.tobytes(), "little")
        return self._converted[1]

    def _fail(self, lanes: Lanes, what: str, other: Step | None = None) -> NoReturn:
        quoted = f"\n{self._program.quote(other.instruction)}" if other else ""
        raise LaneFault((lanes & -lanes).bit_length() - 1, what + quoted)

    def _keep(self, flights: Iterable[tuple[_Flight, Lanes]]) -> None:
        kept: dict[_Flight, Lanes] = {}
        for flight, lanes in flights:
            if lanes:
                kept[flight] = kept.get(flight, 0) | lanes
        self._flights = kept
        self._busy = set().union(*(flight.accumulator for flight in kept), *(flight.a for flight in kept))

    def check(self, step: Step) -> None:
        """Check a step that is about to run."""
        name = step.variant.name
        if not name.startswith("wgmma"):
            self._access(step, self._active())
        elif name == "wgmma.fence":
            self._fence(self._active())
        elif name == "wgmma.commit_group":
            self._commit(self._active())
        elif name == "wgmma.wait_group":
            self._wait(self._active(), int(step.sources["pending"](self._batch)[0]))
        else:
            self._issue(step, self._active())

    def _fence(self, active: Lanes) -> None:
        self._ever_fenced |= active
        self._issuing |= active
        self._computed = {place: left for place, lanes in self._computed.items() if (left := lanes & ~active)}
        self._unfenced = {access: left for access, lanes in self._unfenced.items() if (left := lanes & ~active)}

    def _commit(self, active: Lanes) -> None:
        self._issuing &= ~active
        flights = self._flights.items()
        older = [(flight._replace(age=min(flight.age + 1, _OLDEST)), lanes & active) for flight, lanes in flights]
        self._keep([*older, *((flight, lanes & ~active) for flight, lanes in flights)])

    def _wait(self, active: Lanes, pending: int) -> None:
        self._keep((each, lanes & ~active if each.age > pending else lanes) for each, lanes in self._flights.items())

    def _access(self, step: Step, active: Lanes) -> None:
        reads, is_copy = _reads(step), step.variant.name == "mov" and not self._strict
        if not (self._busy.isdisjoint(reads) and self._busy.isdisjoint(step.writes)):
            self._require_landed(step, reads, active, is_copy=is_copy)
        if issuing := active & self._issuing:
            if is_copy and not any(self._computed.get(place, 0) & issuing for place in reads):
                active &= ~issuing
            for place in step.writes:
                self._computed[place] = self._computed.get(place, 0) & ~issuing | active & issuing
        for is_write, places in ((False, reads), (True, step.writes)):
            if active and not self._watched.isdisjoint(places):
                self._unfenced[step, is_write] = self._unfenced.get((step, is_write), 0) | active

    def _require_landed(self, step: Step, reads: Mapping[int, str], active: Lanes, *, is_copy: bool) -> None:
        flights = [(flight, lanes & active) for flight, lanes in self._flights.items() if lanes & active]
        copied = [(each, lanes) for each, lanes in flights if is_copy and not each.accumulator.isdisjoint(reads)]
        for flight, lanes in () if copied else flights:
            self._refuse("reads", reads, flight.accumulator, "the accumulator", flight, lanes)
            if not flight.is_copy:
                self._refuse("writes", step.writes, flight.accumulator, "the accumulator", flight, lanes)
                self._refuse("writes", step.writes, flight.a, "the A operand", flight, lanes)
        written = frozenset(step.writes)
        self._keep(
            [
                *(
                    (each, lanes & ~active if each.is_copy and each.accumulator & written else lanes)
                    for each, lanes in self._flights.items()
                ),
                *((_Flight(each.step, written, frozenset(), each.age, True), lanes) for each, lanes in copied),
            ]
        )

    def _refuse(
        self, verb: str, registers: Mapping[int, str], taken: frozenset[int], role: str, flight: _Flight, lanes: Lanes
    ) -> None:
        for place in sorted(taken.intersection(registers)):
            what = f"{verb} {registers[place]}, which is in {role} of a wgmma that is still in flight."
            self._fail(lanes, f"{what}\nCommit it, and run wgmma.wait_group first.\nThe wgmma:", flight.step)

    def _issue(self, step: Step, active: Lanes) -> None:
        product = _Flight(step, frozenset(step.writes), _a_fragment(step))
        if lanes := active & ~self._ever_fenced:
            self._fail(lanes, "runs its first wgmma with no wgmma.fence before it; add one.")
        for flight, flying in self._flights.items():
            if lanes := flying & active:
                self._refuse("reads", step.reads.get("a", {}), flight.accumulator, "the accumulator", flight, lanes)
                self._refuse("writes", step.writes, flight.a, "the A operand", flight, lanes)
        names = {**step.reads.get("a", {}), **step.writes}
        for (other, is_write), unfenced in self._unfenced.items():
            if lanes := unfenced & active:
                taken = product.a if is_write else frozenset()
                if not (is_product(other) and _shape(other) == _shape(step)):
                    taken |= product.accumulator
                for place in sorted(taken.intersection(other.writes if is_write else _reads(other))):
                    what = f"gives wgmma {names[place]}, which it has {'written' if is_write else 'read'} since its"
                    self._fail(lanes, f"{what} last wgmma.fence.\nPut one between the two.\nThe access:", other)
        self._unfenced[step, True] = self._unfenced.get((step, True), 0) | active
        self._flights[product] = self._flights.get(product, 0) | active
        self._busy |= product.accumulator | product.a
