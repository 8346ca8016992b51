"""`k.raw`: PTX that the table does not check."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, overload

from attrs import evolve

from ptxgen.builder.base import Base
from ptxgen.builder.constants import constant
from ptxgen.builder.origin import caller
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg, Registers, T, fresh, require_type, use
from ptxgen.errors import BuildError, Location, ParseError
from ptxgen.ir import nodes
from ptxgen.ir.parser import parse_block
from ptxgen.ir.printer import format_operand
from ptxgen.isa.table import find
from ptxgen.isa.targets import parse_version
from ptxgen.isa.types import Type, b64, f64

_Operand = Reg[Any] | Ptr[Any] | float


class Raw(Base):
    @overload
    def raw(self, text: str, *operands: _Operand, ptx: str | None = None) -> None: ...
    @overload
    def raw(self, text: str, *operands: _Operand, returns: type[T], ptx: str | None = None) -> Reg[T]: ...
    @overload
    def raw(
        self, text: str, *operands: _Operand, returns: Sequence[Type], ptx: str | None = None
    ) -> tuple[Reg[Any], ...]: ...
    def raw(self, text: str, *operands: _Operand, returns: Any = None, ptx: str | None = None) -> Any:
        """Add PTX statements as text, in a scope of their own, and return registers of the types in `returns`.

        In the text, `%0` and on name the results and then the operands. Only its syntax is checked. `ptx` is the
        version that the statements need, for instructions that the table does not know.
        """
        emitter = self._emitter
        types = returns if isinstance(returns, Sequence) else [] if returns is None else [returns]
        results = Registers(fresh(emitter, require_type(type_)) for type_ in types)
        names = [self._raw_operand(operand) for operand in (*results, *operands)]
        wanted = {int(number) for number in re.findall(r"%(\d+)", text)}
        if wanted != set(range(len(names))):
            raise BuildError(
                f"k.raw has {len(results)} results and {len(operands)} operands, which the text must name as %0 and "
                f"on; it names {', '.join(f'%{number}' for number in sorted(wanted)) or 'none'}."
            )
        try:
            block = parse_block(re.sub(r"%(\d+)", lambda found: names[int(found[1])], text))
        except ParseError as error:
            raise BuildError(f"The text of k.raw is not PTX: {error.message}") from None
        if ptx is not None:
            emitter.unit.need_version("This k.raw", parse_version(ptx))
        emitter.append(nodes.Block(tuple(self._adopt(block, caller()))))
        return results if isinstance(returns, Sequence) else results[0] if results else None

    def _raw_operand(self, operand: object) -> str:
        if isinstance(operand, Reg | Ptr):
            return use(self._emitter, operand.address if isinstance(operand, Ptr) else operand)
        return format_operand(constant(operand, f64 if isinstance(operand, float) else b64))

    def _adopt(self, block: nodes.Block, origin: Location) -> Iterator[nodes.Statement]:
        unit = self._emitter.unit
        for statement in block.statements:
            if isinstance(statement, nodes.Block):
                yield nodes.Block(tuple(self._adopt(statement, origin)))
            elif isinstance(statement, nodes.Instruction):
                known = [v for v in find(statement.spelling) if len(v.slots) == len(statement.operands)]
                if known and unit.has(known[0].needs):
                    unit.need(statement.spelling, known[0].needs)
                yield evolve(statement, origin=origin)
            else:
                yield statement
