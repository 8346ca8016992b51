"""Following undefined values until they matter.

A register that depends on undefined bits has a twin: its value had those bits been the opposite. A step that reads one
is run again on the twins, so a value is in doubt exactly where the two differ, whatever was masked, packed or added
on the way. It matters once it reaches global memory, or steers a branch, an address or a wait.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NoReturn

import numpy as np

from ptxgen.ir.program import Program
from ptxgen.isa import operands
from ptxgen.isa.forms import Variant
from ptxgen.isa.types import is_integer
from ptxgen.sim.batch import Batch
from ptxgen.sim.memory import Kind, Memory, Place, Transfer
from ptxgen.sim.sanitizer.checked_memory import CheckedMemory, rows_with_any
from ptxgen.sim.sanitizer.doubt import Doubt
from ptxgen.sim.semantics.base import types_of
from ptxgen.sim.step import Step
from ptxgen.sim.storage import Array, Mask, filled

_STEERING = frozenset(
    "members size src_size ignore_src blocks more_blocks callee index stride offsets left right".split()
)
_WITH_EFFECTS = ("atom", "red", "multimem.red", "mbarrier", "bar", "alloca", "stack", "nanosleep", "cluster")
_COARSE = frozenset("setp set testp min max div rem slct addc subc madc.lo madc.hi".split())


@lru_cache(maxsize=1 << 14)
def _vital(variant: Variant, name: str) -> bool:
    """Return whether a source must be defined, because it steers the instruction."""
    slot = variant.sources.get(name)
    if name in _STEERING or isinstance(slot, operands.Memory | operands.Tensor):
        return True
    if variant.name.startswith("wgmma"):
        return name in ("a", "b") and isinstance(slot, operands.Value)
    if variant.name.startswith("tcgen05"):
        return name != "values"
    return variant.name.startswith(_WITH_EFFECTS) and variant.name != "redux"


@lru_cache(maxsize=1 << 14)
def _is_coarse(variant: Variant) -> bool:
    """Return whether any undefined source makes the result undefined, since opposite bits would often give the same
    one.
    """
    words, types = variant.qualifiers, types_of(variant)
    if variant.name == "cvt":
        return is_integer(types[0]) and not is_integer(types[1])
    return (variant.name in _COARSE or "cc" in words or "sat" in words) and bool(types) and types[-1].lanes == 1


class Twins:
    def __init__(self, batch: Batch, memory: CheckedMemory, program: Program) -> None:
        self._batch, self._memory, self._program = batch, memory, program
        self._twins: dict[int, Array] = {}
        self._doubts: dict[int, Doubt] = {}
        """A register that has a twin but no doubt has never been written."""
        self._known = 0

    def _meet_new_registers(self) -> None:
        registers = self._batch.registers
        zeros = {dtype: filled(0, dtype, self._batch.size) for dtype in {new.dtype for new in registers[self._known :]}}
        self._twins |= {place: zeros[registers[place].dtype] for place in range(self._known, len(registers))}
        self._known = len(registers)

    def _in_doubt(
        self, step: Step, registers: Iterable[tuple[int, str]], lanes: Mask | None
    ) -> list[tuple[Mask, Doubt]]:
        found = []
        for place, name in registers:
            if place in self._twins:
                differs = self._twins[place] != self._batch.registers[place]
                if (differs := differs if lanes is None else differs & lanes).any():
                    found.append((differs, self._doubts.get(place) or _unwritten(step, name, differs)))
        return found

    def _fail(self, step: Step, doubt: Doubt, lane: int) -> NoReturn:
        use = f"\nThe value matters at:\n{self._program.quote(step.instruction)}"
        raise doubt.fault(lane, use * (doubt.instruction is not step.instruction))

    def check_guard(self, step: Step, lanes: Mask) -> None:
        if self._known < len(self._batch.registers):
            self._meet_new_registers()
        for differs, doubt in self._in_doubt(step, step.reads.get("guard", {}).items(), lanes):
            self._fail(step, doubt, int(differs.argmax()))

    def run(self, step: Step) -> None:
        batch, memory, registers = self._batch, self._memory, self._batch.registers
        if self._known < len(registers):
            self._meet_new_registers()
        doubtful: list[tuple[Mask, Doubt]] = []
        for name, read in step.reads.items():
            if not self._twins.keys().isdisjoint(read) and (found := self._in_doubt(step, read.items(), batch.active)):
                if _vital(step.variant, name):
                    self._fail(step, found[0][1], int(found[0][0].argmax()))
                doubtful += found
        before = {place: registers[place] for place in step.writes}
        memory.twin_reads, memory.doubts = [], []
        step.run(batch)
        if not doubtful and not memory.doubts:
            self._define(step, before, None)
        elif _is_coarse(step.variant):
            self._define(step, before, np.logical_or.reduce([differs for differs, _ in doubtful]))
            self._doubts.update(dict.fromkeys(step.writes, doubtful[0][1]))
        else:
            self._rehearse(step, before, memory.doubts[0] if memory.doubts else doubtful[0][1])

    def _define(self, step: Step, before: dict[int, Array], but: Mask | None) -> None:
        batch, twins = self._batch, self._twins
        for place in step.writes:
            if but is None and (place not in twins or batch.writes is None or place in step.temporaries):
                twins.pop(place, None)
                self._doubts.pop(place, None)
                continue
            value = batch.registers[place]
            value = value if but is None else np.where(but, ~value, value)
            twins[place] = (
                value if batch.writes is None else np.where(batch.writes, value, twins.get(place, before[place]))
            )
            self._settle(place)

    def _settle(self, place: int) -> None:
        if not ((self._twins[place] != self._batch.registers[place]) & self._batch.live).any():
            del self._twins[place]
            self._doubts.pop(place, None)

    def _rehearse(self, step: Step, before: dict[int, Array], doubt: Doubt) -> None:
        batch, twins, registers = self._batch, self._twins, self._batch.registers
        real = {place: registers[place] for read in (*step.reads.values(), step.writes) for place in read}
        for place, value in real.items():
            registers[place] = twins.get(place, before.get(place, value))
        state = batch.changes, batch.polled
        batch.memory = _Rehearsal(self._memory, doubt, lambda lane: self._fail(step, doubt, lane))
        step.run(batch)
        batch.memory, (batch.changes, batch.polled) = self._memory, state
        twins |= {place: registers[place] for place in step.writes}
        for place, value in real.items():
            registers[place] = value
        for place in step.writes:
            self._doubts[place] = doubt
            self._settle(place)


def _unwritten(step: Step, name: str, lanes: Mask) -> Doubt:
    return Doubt(
        step.instruction, np.flatnonzero(lanes), lambda _: f"reads {name}, which is uninitialised; set it first."
    )


class _Rehearsal(Memory):
    """Gives a step the twins of what it has just read, and notes where what it would write differs."""

    is_rehearsal = True

    def __init__(self, real: CheckedMemory, doubt: Doubt, fail: Callable[[int], NoReturn]) -> None:
        self.__dict__.update(real.__dict__)
        self._real, self._doubt, self._fail, self._reads = real, doubt, fail, iter(real.twin_reads)

    def _read(self, place: Place, kind: Kind, vital: bool) -> Array:
        return place.get(place.region.data) if vital else next(self._reads)

    def _write(self, place: Place, rows: Array, kind: Kind) -> None:
        if (bits := place.get(place.region.data) ^ rows).any():
            if place.region.space == "global":
                self._fail(place.lanes[rows_with_any(bits).argmax()])
            self._real.store_doubt(place, bits, self._doubt)

    def update(
        self, space: str, lanes: Array, addresses: Array, size: int, kind: Kind, apply: Callable[[Place], None]
    ) -> None:
        self._fail(lanes[0])

    def send(self, space: str, lanes: Array, addresses: Array, rows: Array) -> Transfer:
        self._write(place := self.locate_shared(space, lanes, addresses, rows.shape[1]), rows, Kind.WEAK)
        return Transfer(place, rows)

    def garbage(self, lanes: Mask, why: str) -> int:
        return 0
