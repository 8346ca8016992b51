"""Recording each value that one thread gives to chosen registers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from attrs import field, frozen

from ptxgen.errors import InputError, Location, unknown
from ptxgen.isa.operands import Either, Value, Values
from ptxgen.isa.targets import Dim3, Dims, as_dim3
from ptxgen.isa.types import Type
from ptxgen.sim.batch import Batch, Launch, Observer
from ptxgen.sim.code import Code
from ptxgen.sim.semantics import codec
from ptxgen.sim.semantics.base import elements
from ptxgen.sim.storage import Array, numpy_type


def _names(registers: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\s,]+", registers) if isinstance(registers, str) else registers)


@frozen
class Trace:
    """What a `Simulator` should trace: each value that one `thread` of one `block` assigns to some registers.

    `registers` are named as in the PTX, such as "%r1", or by the `name=` of a `k.var`. The values are collected in the
    simulator's `last_trace`.
    """

    registers: tuple[str, ...] = field(converter=_names)
    thread: Dims = 0
    block: Dims = 0


class Assignment(NamedTuple):
    """One value that the traced thread assigned to a register, with its PTX line and its Python `origin`."""

    line: int
    origin: Location | None
    register: str
    value: object
    """The value as the instruction's type reads it. A packed value is a list."""
    bits: int


def _lane_of(trace: Trace, launch: Launch) -> int:
    def position(name: str, dims: Dims, sizes: Dim3) -> Dim3:
        padded = [*dims, 0, 0][: max(3, len(dims))] if isinstance(dims, Sequence) else [dims, 0, 0]
        return as_dim3(f"traced {name}", padded, 0, (sizes[0] - 1, sizes[1] - 1, sizes[2] - 1))

    cluster, rank = np.divmod(position("block", trace.block, launch.grid), launch.cluster)
    places = (
        (cluster, launch.clusters),
        (rank, launch.cluster),
        (position("thread", trace.thread, launch.block), launch.block),
    )
    first, second, thread = (int(np.ravel_multi_index(tuple(at), sizes, order="F")) for at, sizes in places)
    return (first * launch.cluster_size + second) * launch.lanes_per_block + thread


class Tracer(Observer):
    def __init__(self, trace: Trace, code: Code, launch: Launch) -> None:
        self.assignments: list[Assignment] = []
        self._origins, self._lane = code.program.origins, _lane_of(trace, launch)
        written = dict.fromkeys(name for step in code.steps.values() for name in step.writes.values())
        self._chosen: set[str] = set()
        if not trace.registers:
            raise InputError("Name a register to trace, such as %r1.")
        for wanted in trace.registers:
            pattern = rf"%?{re.escape(wanted.removeprefix('%'))}(_(b\d+_|pred_)*\d+)?"
            if not (found := {name for name in written if re.fullmatch(pattern, name)}):
                raise unknown("register", wanted, list(written)[:200])
            self._chosen |= found

    def step(self, batch: Batch) -> None:
        lane, step = self._lane - batch.first_lane, batch.step
        if 0 <= lane < batch.size and batch.active_mask()[lane]:
            slot = next(iter(step.variant.results.values()), None)
            parts = slot.items if isinstance(slot, Values | Either) else (slot,)
            for position, (place, name) in enumerate(step.writes.items()):
                if name in self._chosen:
                    held, part = batch.registers[place][lane : lane + 1].copy(), parts[min(position, len(parts) - 1)]
                    bits, line = int.from_bytes(held.tobytes(), "little"), step.instruction.line
                    value = _value(held, part.type) if isinstance(part, Value) else bits
                    self.assignments.append(Assignment(line, self._origins.get(line), name, value, bits))


def _value(held: Array, type_: Type) -> object:
    if type_.bits > 64 or (type_.kind == "pred") != (held.dtype == np.bool_):
        return int.from_bytes(held.tobytes(), "little")
    typed = held.view(numpy_type(type_))[:1]
    values = (codec.decode if type_.kind == "float" else elements)(typed, type_).tolist()
    return values if type_.lanes > 1 else values[0]
