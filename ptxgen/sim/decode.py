"""Turning each instruction, once, into a closure over the arrays of a batch."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from attrs import field, frozen

from ptxgen.errors import UnsupportedError
from ptxgen.ir import nodes
from ptxgen.ir.check import check_instruction
from ptxgen.ir.match import SINK, elements, unwrap
from ptxgen.ir.program import Program
from ptxgen.ir.scope import Scope, Symbol, walk
from ptxgen.isa import types
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Either, Memory, Slot, Value, Values
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import SHARED_BASE, Batch
from ptxgen.sim.semantics import meaning
from ptxgen.sim.storage import Array, numpy_type, unsigned

Reader = Callable[[Batch], Any]
Writer = Callable[[Batch, Any], None]
Flow = Literal["next", "branch", "exit", "warp", "barrier"]

_FLOWS: dict[str, Flow] = {
    "bra": "branch",
    "ret": "exit",
    "exit": "exit",
    "bar.sync": "barrier",
    "barrier.sync": "barrier",
    "shfl": "warp",
    "ldmatrix": "warp",
    "mma": "warp",
}


@frozen
class Step:
    """A decoded instruction. With the flows "warp" and "barrier", lanes wait for each other before it runs."""

    instruction: nodes.Instruction
    flow: Flow
    guard: Reader | None = None
    sources: dict[str, Reader] = field(factory=dict)
    run: Callable[[Batch], None] | None = None
    destination: int = 0


class Code:
    """A decoded kernel. Whatever the simulator cannot run is refused here, before any of it does."""

    def __init__(self, program: Program, entry: nodes.Function) -> None:
        self.program = program
        self.register_types: list[np.dtype[Any]] = []
        self._registers: dict[tuple[int, str], int] = {}
        self._addresses: dict[int, int] = {}
        self._labels: dict[int, int] = {}

        instructions: list[tuple[nodes.Instruction, Scope]] = []
        for statement, scope in walk(program.module, entry):
            if isinstance(statement, nodes.Instruction):
                instructions.append((statement, scope))
            elif isinstance(statement, nodes.Label):
                self._labels[id(statement)] = len(instructions)

        self.param_offsets, self.param_bytes = nodes.lay_out(entry.params)
        shared = program.shared_variables(entry)
        offsets, self.static_shared = nodes.lay_out(shared)
        self._addresses.update(zip(map(id, entry.params), self.param_offsets, strict=True))
        self._addresses.update({id(v): SHARED_BASE + offset for v, offset in zip(shared, offsets, strict=True)})

        self.steps = [self._step(*item) for item in instructions] + [Step(nodes.Instruction("ret"), "exit")]

    def _step(self, instruction: nodes.Instruction, scope: Scope) -> Step:
        variant = check_instruction(self.program, instruction, scope)
        try:
            return self._decode(instruction, variant, scope)
        except UnsupportedError as error:
            error.where = self.program.quote(instruction)
            raise

    def _decode(self, instruction: nodes.Instruction, variant: Variant, scope: Scope) -> Step:
        if variant.name == "call":
            raise UnsupportedError("The simulator cannot run call.")
        flow = _FLOWS.get(variant.name, "next")
        guard = self._value(instruction.guard, types.pred, scope) if instruction.guard else None
        operands = dict(zip(variant.slots, instruction.operands, strict=True))
        if flow == "branch":
            label = _symbol(operands["target"], scope).declaration
            return Step(instruction, flow, guard, destination=self._labels[id(label)])
        compute = None if flow in ("exit", "barrier") else meaning(variant)
        sources = {name: self._reader(slot, operands[name], scope) for name, slot in variant.sources.items()}
        if compute is None:
            return Step(instruction, flow, guard, sources)
        readers = tuple(sources.values())
        writers = [self._writer(slot, operands[name], scope) for name, slot in variant.results.items()]

        def run(batch: Batch) -> None:
            result = compute(batch, *[read(batch) for read in readers])
            for write in writers:
                write(batch, result)

        return Step(instruction, flow, guard, sources, run)

    def _register(self, symbol: Symbol) -> int:
        if symbol.key not in self._registers:
            assert symbol.type
            self._registers[symbol.key] = len(self.register_types)
            self.register_types.append(numpy_type(types.raw(symbol.type)))
        return self._registers[symbol.key]

    def _reader(self, slot: Slot, operand: nodes.Operand, scope: Scope) -> Reader:
        if isinstance(slot, Value):
            return self._value(unwrap(operand), slot.type, scope)
        if isinstance(slot, Values):
            parts = [self._value(part, item.type, scope) for item, part in elements(slot, operand)]
            return lambda batch: [read(batch) for read in parts]
        if isinstance(slot, Memory):
            assert isinstance(operand, nodes.Address)
            return self._address(operand.base, operand.offset, scope, wraps=slot.space == "shared")
        name, offset = (operand.name, operand.offset) if isinstance(operand, nodes.Offset) else (str(operand), 0)
        if _symbol(name, scope).space == "param":
            raise UnsupportedError(f"The simulator cannot take the address of the parameter {name}.")
        return self._address(name, offset, scope, wraps=False)

    def _address(self, base: str | None, offset: int, scope: Scope, *, wraps: bool) -> Reader:
        symbol = _symbol(base, scope) if base else None
        if symbol and symbol.space == "reg":
            index = self._register(symbol)
            if wraps:  # Shared addresses have 32 bits.
                short = np.uint32(offset % 2**32)
                return lambda batch: batch.registers[index].astype(np.uint32, copy=False) + short
            long = np.uint64(offset % 2**64)
            return lambda batch: batch.registers[index] + long
        if symbol and id(symbol.declaration) not in self._addresses:
            raise UnsupportedError(f"The simulator cannot address {symbol.name}, which is in .{symbol.space} space.")
        start = self._addresses[id(symbol.declaration)] if symbol else 0
        return _constant(start + offset, types.u64)

    def _value(self, operand: nodes.Operand, type_: types.Type, scope: Scope) -> Reader:
        if isinstance(operand, int | nodes.Float):
            return _constant(operand, type_)
        if isinstance(operand, nodes.Not):
            positive = self._value(operand.name, type_, scope)
            return lambda batch: ~positive(batch)
        if isinstance(operand, nodes.Offset):
            raise UnsupportedError("The simulator takes an offset in an address alone.")
        symbol, dtype, bits = _symbol(operand, scope), numpy_type(type_), numpy_type(types.raw(type_))
        if symbol.space == "special":
            special = _special(symbol.name)
            return lambda batch: np.broadcast_to(special(batch), batch.size).astype(bits).view(dtype)
        index = self._register(symbol)
        if self.register_types[index] == dtype:
            return lambda batch: batch.registers[index]
        return lambda batch: batch.registers[index].astype(bits, copy=False).view(dtype)

    def _writer(self, slot: Slot, operand: nodes.Operand, scope: Scope) -> Writer:
        if isinstance(slot, Values | Either):
            parts = [self._writer(item, part, scope) for item, part in elements(slot, operand)]

            def write_each(batch: Batch, values: list[Array]) -> None:
                for write, value in zip(parts, values, strict=True):
                    write(batch, value)

            return write_each
        if unwrap(operand) == SINK:
            return lambda batch, value: None
        index = self._register(_symbol(unwrap(operand), scope))
        dtype = self.register_types[index]

        def write(batch: Batch, value: Array) -> None:
            # A wider register gets a signed value sign-extended, and any other zero-extended.
            bits = (value if value.dtype.kind == "i" else unsigned(value)).astype(dtype, copy=False)
            active = batch.active
            batch.registers[index] = bits if active is None else np.where(active, bits, batch.registers[index])

        return write


def _symbol(operand: nodes.Operand, scope: Scope) -> Symbol:
    symbol = scope.find(str(operand))
    assert symbol, "the table's check has seen every name"
    return symbol


def _constant(constant: int | nodes.Float, type_: types.Type) -> Reader:
    dtype, storage = numpy_type(type_), numpy_type(types.raw(type_))
    if isinstance(constant, int):
        bits = int(constant != 0) if type_ is types.pred else constant % (1 << type_.bits)
    else:
        value = np.array(constant.bits, f"u{constant.width // 8}").view(f"f{constant.width // 8}")
        with np.errstate(over="ignore"):
            bits = int(
                value.astype(f"f{max(2, storage.itemsize)}").view(f"u{max(2, storage.itemsize)}").astype(storage)
            )
    if dtype == storage:
        return lambda batch: batch.constant(bits, storage)
    return lambda batch: batch.constant(bits, storage).view(dtype)


def _special(name: str) -> Reader:
    register, _, component = name.partition(".")
    axis = "xyz".find(component)
    readers: dict[str, Reader] = {
        "%tid": lambda batch: batch.coordinates("%tid")[axis],
        "%ctaid": lambda batch: batch.coordinates("%ctaid")[axis],
        "%ntid": lambda batch: batch.launch.block[axis],
        "%nctaid": lambda batch: batch.launch.grid[axis],
        "%laneid": lambda batch: batch.thread_of % WARP_SIZE,
        "%warpid": lambda batch: batch.thread_of // WARP_SIZE,
        "WARP_SZ": lambda batch: WARP_SIZE,
    }
    if register not in readers:
        raise UnsupportedError(f"The simulator has no value for {name}; it has {', '.join(readers)}.")
    return readers[register]
