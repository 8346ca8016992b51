"""Calls: moving arguments and results between frames."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ptxgen.errors import UnsupportedError
from ptxgen.ir import nodes
from ptxgen.ir.match import split_call
from ptxgen.isa import types
from ptxgen.sim.batch import Batch
from ptxgen.sim.externs import EXTERNS
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.operands import Operands
from ptxgen.sim.step import Step
from ptxgen.sim.storage import Array, Mask, bytes_of

if TYPE_CHECKING:
    from ptxgen.sim.code import Code

MAX_DEPTH = 256


class Port(NamedTuple):
    """An argument or a result, as a row of bytes for each active lane."""

    read: Callable[[Batch], Array]
    write: Callable[[Batch, Array], None]
    registers: dict[int, str]


class Frame(NamedTuple):
    start: int
    params: list[Port]
    results: list[Port]


def _resized(rows: Array, size: int) -> Array:
    return np.ascontiguousarray(
        rows[:, :size] if rows.shape[1] >= size else np.pad(rows, [(0, 0), (0, size - rows.shape[1])])
    )


def port(operands: Operands, operand: nodes.Operand) -> Port:
    if isinstance(operand, nodes.Vector):
        return _joined([port(operands, item) for item in operand.items])
    symbol = operands.symbol(operand) if isinstance(operand, str) else None
    if symbol and isinstance(symbol.declaration, nodes.Variable) and symbol.space == "param":
        return _in_memory(operands.address_of(symbol), symbol.declaration.nbytes)
    if symbol is None or symbol.space != "reg":
        if not isinstance(operand, int | nodes.Float | str):
            raise UnsupportedError("The simulator passes registers, constants and .param variables alone.")
        value = operands.value(operand, types.f32 if getattr(operand, "width", 0) == 32 else types.b64)
        return Port(lambda batch: bytes_of(batch.pick(value(batch))), lambda batch, rows: None, {})
    place, dtype = operands.registers.place(symbol), operands.registers.dtype(symbol)
    write = operands.register_writer(symbol)
    return Port(
        lambda batch: bytes_of(batch.pick(batch.registers[place])),
        lambda batch, rows: write(batch, batch.spread(_resized(rows, dtype.itemsize).view(dtype)[:, 0])),
        {place: symbol.name},
    )


def _joined(parts: list[Port]) -> Port:
    """Return the port of a vector register, whose components share each row equally."""

    def write(batch: Batch, rows: Array) -> None:
        for part, columns in zip(parts, np.array_split(rows, len(parts), axis=1), strict=True):
            part.write(batch, columns)

    registers = {place: name for part in parts for place, name in part.registers.items()}
    return Port(lambda batch: np.hstack([part.read(batch) for part in parts]), write, registers)


def _in_memory(address: int, size: int) -> Port:
    unit = math.gcd(size, 16)
    offsets = np.arange(address, address + size, unit, dtype=np.uint64)

    def rows(batch: Batch) -> tuple[str, Array, Array]:
        lanes = batch.active_lanes()
        return "param", np.repeat(lanes, len(offsets)), np.tile(offsets, len(lanes))

    return Port(
        lambda batch: batch.memory.load(*rows(batch), unit).reshape(len(batch.active_lanes()), size),
        lambda batch, data: batch.memory.store(*rows(batch), _resized(data, size).reshape(-1, unit)),
        {},
    )


class Link(NamedTuple):
    """How arguments and results move between one call and one function. A function of the driver's has no `start`."""

    enter: Step
    start: int | None
    leave: Step | None
    resume: int


class CallSite:
    def __init__(self, code: "Code", step: Step, operands: Operands, depth: int, resume: int) -> None:
        self._code, self._step, self._depth, self._resume = code, step, depth, resume
        results, name, arguments = split_call(step.instruction.operands)
        self._results, self._arguments = ([port(operands, item) for item in items] for items in (results, arguments))
        self._callee = operands.value(name, types.u64)
        self._links: dict[int, Link] = {}
        function = operands.symbol(name).declaration
        if isinstance(function, nodes.Function) and (why := _missing(function, len(arguments))):
            raise UnsupportedError(f"The simulator cannot call {name}, {why}.")

    def split(self, batch: Batch, lanes: Mask) -> Iterator[tuple[Link, Mask]]:
        """Group the lanes by the function that they call, and yield each function's link with its lanes."""
        callees = self._callee(batch)
        for address in np.unique(callees[lanes]).tolist():
            callers = lanes & (callees == address)
            if address not in self._links:
                self._links[address] = self._link(address, int(callers.argmax()))
            yield self._links[address], callers

    def _link(self, address: int, lane: int) -> Link:
        function = self._code.image.functions.get(address)
        if function is None:
            raise LaneFault(lane, f"calls the address {address:#x}, where there is no function.")
        if why := _missing(function, len(self._arguments)):
            raise LaneFault(lane, f"calls {function.name}, {why}.")
        if function.body is None:
            extern = EXTERNS[function.name][1]
            return Link(self._move(self._arguments, self._results, extern), None, None, self._resume)
        if self._depth == MAX_DEPTH:
            raise LaneFault(lane, f"is more than {MAX_DEPTH} calls deep, which is the limit; is the recursion endless?")
        frame = self._code.frame(function, self._depth + 1)
        enter, leave = self._move(self._arguments, frame.params), self._move(frame.results, self._results)
        return Link(enter, frame.start, leave, self._resume)

    def _move(self, sources: list[Port], targets: list[Port], through: Callable[..., Array] | None = None) -> Step:
        def compute(batch: Batch) -> None:
            values: Sequence[Array] = [source.read(batch) for source in sources]
            if through:
                values = [bytes_of(through(batch, *(_resized(rows, 8).view(np.uint64)[:, 0] for rows in values)))]
            for target, rows in zip(targets, values, strict=False):
                target.write(batch, rows)

        reads, writes = ({i: name for p in ports for i, name in p.registers.items()} for ports in (sources, targets))
        return Step(self._step.instruction, self._step.variant, compute=compute, reads={"a": reads}, writes=writes)


def _missing(function: nodes.Function, arguments: int) -> str | None:
    if function.kind == "entry":
        return "which is a kernel"
    if function.body is None and function.name not in EXTERNS:
        return f"which has no body here; of the driver's functions it has {', '.join(EXTERNS)}"
    wanted = len(function.params) if function.body else EXTERNS[function.name][0]
    return f"which takes {wanted} arguments, not {arguments}" if wanted != arguments else None
