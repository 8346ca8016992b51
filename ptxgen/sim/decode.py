"""Turning each instruction of a function, once, into a step."""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from attrs import evolve

from ptxgen.errors import BuildError, UnsupportedError
from ptxgen.ir import nodes
from ptxgen.ir.check import check_instruction
from ptxgen.ir.match import components, plain_operands, split_call
from ptxgen.ir.scope import Scope, Symbol, walk
from ptxgen.isa import types
from ptxgen.isa.forms import Variant
from ptxgen.sim.calls import CallSite, Frame, Port, port
from ptxgen.sim.operands import Operands, write_each
from ptxgen.sim.registers import Registers, Usage
from ptxgen.sim.semantics import flow_of, meaning, sources_of
from ptxgen.sim.step import Flow, Step

if TYPE_CHECKING:
    from ptxgen.sim.code import Code


class _Line(NamedTuple):
    instruction: nodes.Instruction
    scope: Scope
    variant: Variant
    flow: Flow
    reads: dict[str, list[Symbol]]
    writes: list[Symbol]


class Decoder:
    """Decodes a function for one depth of calls, with registers and local variables of its own, from `start` on."""

    def __init__(self, code: "Code", function: nodes.Function, depth: int, start: int) -> None:
        self._code, self._function, self._depth, self._start = code, function, depth, start
        self._labels: dict[int, int] = {}
        self._tables: dict[int, list[str]] = {}
        self._formals = Scope(function.params + function.results)
        self._lines = list(self._read())
        names = (name for v in function.params + function.results for name in components(v.name, self._formals.find))
        formals = filter(None, map(self._formals.find, names))
        self._registers = Registers(code.register_types, list(self._usages()), formals)

    def _read(self) -> Iterator[_Line]:
        count, label = 0, None
        for statement, scope in walk(self._code.program.scope, self._function):
            if isinstance(statement, nodes.Instruction):
                yield self._line(statement, scope)
                count += 1
            elif isinstance(statement, nodes.Label):
                self._labels[id(label := statement)] = count
            elif isinstance(statement, nodes.Directive) and statement.text.startswith(".branchtargets"):
                self._tables[id(label)] = re.findall(r"[\w$%]+", statement.text)[1:]
        yield self._line(nodes.Instruction("ret"), self._formals)

    def _line(self, instruction: nodes.Instruction, scope: Scope) -> _Line:
        def registers(*operands: nodes.Operand | None) -> list[Symbol]:
            symbols = map(scope.find, nodes.names_among(operands))
            return [symbol for symbol in symbols if symbol and symbol.space == "reg"]

        variant = check_instruction(self._code.program, instruction, scope, self._code.gpu)
        instruction = evolve(instruction, operands=plain_operands(instruction, scope.find))
        reads = {"guard": registers(instruction.guard)} if instruction.guard else {}
        if variant.name == "call":
            results, callee, arguments = split_call(instruction.operands)
            reads |= {"callee": registers(callee), "arguments": registers(*arguments)}
            return _Line(instruction, scope, variant, "call", reads, registers(*results))
        operands = dict(zip(variant.slots, instruction.operands, strict=True))
        reads |= {name: registers(operands[name]) for name in sources_of(variant)}
        flow = "return" if variant.name == "ret" and self._depth else flow_of(variant)
        return _Line(instruction, scope, variant, flow, reads, registers(*(operands[n] for n in variant.results)))

    def _usages(self) -> Iterator[Usage]:
        """Yield the registers that each instruction uses.

        A new stretch starts wherever lanes may diverge or meet: at labels, and around any step that does more than go
        on to the next.
        """
        stretch, labelled = 0, set(self._labels.values())
        for position, line in enumerate(self._lines):
            stretch += position in labelled or line.flow != "next"
            reads = [symbol for symbols in line.reads.values() for symbol in symbols]
            yield Usage(stretch, reads, line.writes, bool(line.instruction.guard) or line.flow != "next")
            stretch += line.flow != "next"

    def _address_of(self, symbol: Symbol) -> int:
        image, variable = self._code.image, symbol.declaration
        is_argument = not self._depth and any(variable is param for param in self._function.params)
        if isinstance(variable, nodes.Variable) and symbol.space in ("local", "param") and not is_argument:
            return image.local(variable, (id(variable), self._depth))
        if symbol.space in ("label", "special"):
            raise UnsupportedError(f"The simulator has no address for {symbol.name}.")
        return image.address(variable)

    def frame(self) -> Frame:
        """Decode the function, add its steps to the code, and return its frame."""
        for address, line in enumerate(self._lines, self._start):
            try:
                self._code.steps[address] = self._step(line, address)
            except BuildError as error:
                error.where = self._code.program.quote(line.instruction)
                raise
        operands = Operands(self._registers, self._address_of, self._formals)

        def ports(variables: tuple[nodes.Variable, ...]) -> list[Port]:
            return [
                port(operands, nodes.Vector(components(v.name, self._formals.find))) for v in variables if self._depth
            ]

        return Frame(self._start, ports(self._function.params), ports(self._function.results))

    def _target(self, operands: Operands, name: nodes.Operand) -> int:
        label = id(operands.symbol(name).declaration)
        if label not in self._labels:
            raise BuildError(f"{name} is not a label.")
        return self._start + self._labels[label]

    def _step(self, line: _Line, address: int) -> Step:
        instruction, variant, flow = line.instruction, line.variant, line.flow
        operands = Operands(self._registers, self._address_of, line.scope)
        guard = operands.value(instruction.guard, types.pred) if instruction.guard else None
        reads = {name: self._places(symbols) for name, symbols in line.reads.items() if symbols}
        if flow == "call":
            reads.pop("arguments", None)
            step = Step(instruction, variant, flow, guard, reads=reads)
            self._code.calls[address] = CallSite(self._code, step, operands, self._depth, address + 1)
            return step
        given = dict(zip(variant.slots, instruction.operands, strict=True))
        targets = [self._target(operands, given["target"])] if "target" in given else []
        if "targets" in given:
            names = self._tables.get(id(operands.symbol(given["targets"]).declaration))
            if not names:
                raise BuildError(f"{given['targets']} must label a .branchtargets list.")
            targets = [self._target(operands, name) for name in names]
        compute = meaning(variant, instruction.operands) if flow not in ("branch", "return", "exit") else None
        slots = {name: slot for name, slot in sources_of(variant).items() if name not in ("target", "targets")}
        sources = {name: operands.reader(slot, given[name]) for name, slot in slots.items()}
        writers = [operands.writer(slot, given[name]) for name, slot in variant.results.items()]
        write = write_each(writers) if len(writers) > 1 else next(iter(writers), None)
        writes, temporaries = self._places(line.writes), self._places(filter(self._registers.is_temporary, line.writes))
        return Step(instruction, variant, flow, guard, sources, compute, write, reads, writes, targets, temporaries)

    def _places(self, symbols: Iterable[Symbol]) -> dict[int, str]:
        return {self._registers.place(symbol): symbol.name for symbol in symbols}
