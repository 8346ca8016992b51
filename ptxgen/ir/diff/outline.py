"""A program as a list of lines, with holes where it names a register or a label."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from attrs import evolve, frozen

from ptxgen.ir import nodes
from ptxgen.ir.lexer import Tokens
from ptxgen.ir.printer import format_operand, format_variable
from ptxgen.ir.program import Program
from ptxgen.ir.scope import Scope, walk

_NAME = re.compile(r"(?<![\w$.%])[A-Za-z_$%][\w$]*")
_DEBUGGING = re.compile(r"\.(loc|file|section\s+\.debug_\w+)\b")
_HOLE = "\0"


@frozen(eq=False)
class Name:
    """One register, label or local variable; two of one spelling in different scopes are two names."""

    text: str
    kind: str
    """What no renaming may change, such as ".b32"."""
    is_register: bool


class Line(NamedTuple):
    template: str
    names: tuple[Name, ...] = ()
    written: range = range(0)
    """Which of `names` an instruction's first operand holds. It guides the alignment, never the verdict."""
    spelling: str = ""
    number: int = 0
    function: str = ""

    @property
    def shape(self) -> tuple[str, ...]:
        return self.template, *(name.kind for name in self.names)

    def text(self, spellings: list[str]) -> str:
        pieces = self.template.split(_HOLE)
        return "".join(piece + name for piece, name in zip(pieces, [*spellings, ""], strict=True))


def outline(program: Program) -> list[Line]:
    """Return a program's lines, less comments, debugging directives, inner braces, `.reg` lines and unused labels."""
    module = program.module
    lines = [
        Line(f".version {module.version}"),
        Line(f".target {', '.join((module.target, *module.target_options))}"),
        Line(f".address_size {module.address_size}"),
    ]
    for item in module.items:
        if isinstance(item, nodes.Function):
            lines += (line._replace(function=item.name) for line in _Function().lines(item, program.scope))
        else:
            lines += _Function().statement(item, program.scope, "")
    return lines


def _respaced(text: str) -> str:
    """Return text that the parser keeps verbatim, without its comments and with uniform spacing."""
    tokens, words = Tokens(text, "<ptx>"), list[str]()
    while tokens.next.kind != "end":
        word = tokens.take().text.replace(_HOLE, "\\0")
        words.append(word if word in ",;" or not words else f" {word}")
    return "".join(words)


def _declaration(variable: nodes.Variable) -> str:
    attributes = tuple(map(_respaced, variable.attributes))
    return format_variable(evolve(variable, attributes=attributes, initializer=_respaced(variable.initializer or "")))


class _Function:
    def __init__(self) -> None:
        self._names: dict[tuple[int, str], Name] = {}
        self._local: set[int] = set()

    def lines(self, function: nodes.Function, module: Scope) -> list[Line]:
        statements = list(walk(module, function))
        registers = [variable for variable in function.params + function.results if variable.space == "reg"]
        self._local = {id(each) for each in [*registers, *(statement for statement, _ in statements)]}
        linkage = f".{function.linkage} " if function.linkage else ""
        lines, own = [Line(f"{linkage}.{function.kind} {function.name}")], Scope(function.params + function.results)
        for role, variables in [("returns ", function.results), ("", function.params)]:
            lines += (self._line(f"    {role}", _declaration(variable), own) for variable in variables)
        lines += (Line(_respaced(f".{name} {', '.join(map(str, values))}")) for name, values in function.tuning)
        if function.body is None:
            return [*lines, Line(";")]
        body = [line for statement, scope in statements for line in self.statement(statement, scope, "    ")]
        named = {name for line in body if line.template != f"{_HOLE}:" for name in line.names}
        body = [line for line in body if line.template != f"{_HOLE}:" or named.issuperset(line.names)]
        return [*lines, Line("{"), *body, Line("}")]

    def statement(self, statement: nodes.Statement, scope: Scope, indent: str) -> Iterator[Line]:
        match statement:
            case nodes.Instruction():
                yield self._instruction(statement, scope)
            case nodes.Label(name):
                yield self._line("", f"{name}:", scope)
            case nodes.Variable() if statement.space != "reg" or not indent:
                yield self._line(indent, f"{_declaration(statement)};", scope)
            case nodes.Directive(text) if not _DEBUGGING.match(text):
                yield self._line(indent, _respaced(text), Scope(()) if text.startswith(".pragma") else scope)

    def _instruction(self, instruction: nodes.Instruction, scope: Scope) -> Line:
        names: list[Name] = []
        guard = self._blank(f"@{format_operand(instruction.guard)} ", scope, names) if instruction.guard else ""
        operands, written = [], range(0)
        for position, operand in enumerate(instruction.operands):
            before = len(names)
            operands.append(self._blank(format_operand(operand), scope, names))
            if position == 0 and not isinstance(operand, nodes.Address):
                written = range(before, len(names))
        template = f"    {guard}{instruction.spelling} {', '.join(operands)}".rstrip() + ";"
        return Line(template, tuple(names), written, instruction.spelling, instruction.line)

    def _line(self, indent: str, text: str, scope: Scope) -> Line:
        names: list[Name] = []
        return Line(indent + self._blank(text, scope, names), tuple(names))

    def _blank(self, text: str, scope: Scope, names: list[Name]) -> str:
        """Return `text` with a hole for each register and label, and add what stood in the holes to `names`."""

        def hole(found: re.Match[str]) -> str:
            name, symbol = found[0], scope.find(found[0])
            match declaration := symbol and symbol.declaration:
                case nodes.Label():
                    kind, is_register = "a label", False
                case nodes.Variable(space="reg") if id(declaration) in self._local:
                    vector = f".v{declaration.vector} " * (declaration.vector > 1)
                    kind, is_register = f"{vector}.{declaration.type}", True
                case nodes.Variable() if id(declaration) in self._local:
                    kind, is_register = name, False  # It keeps its name, but is told from another scope's.
                case _:
                    return name
            key = id(declaration), name
            names.append(self._names.get(key) or self._names.setdefault(key, Name(name, kind, is_register)))
            return _HOLE

        return _NAME.sub(hole, text)
