"""PTX text as a syntax tree. Comments are dropped."""

import re
from collections.abc import Callable
from typing import TypeVar

from attrs import evolve

from ptxgen.errors import InputError
from ptxgen.files import MAX_FILE_BYTES, clean_text
from ptxgen.ir import expressions, nodes
from ptxgen.ir.lexer import Token, Tokens
from ptxgen.isa.targets import Version
from ptxgen.isa.types import DECLARABLE

MAX_NESTING = 64

_LINKAGES = (".visible", ".extern", ".weak", ".common")
_SPACES = (".reg", ".param", ".shared", ".global", ".const", ".local")
_OPAQUE_TYPES = ("texref", "surfref", "samplerref")
_LINE_DIRECTIVES = (".loc", ".file")
_STATEMENT_DIRECTIVES = (".pragma", ".alias", ".callprototype", ".calltargets", ".branchtargets")
_VIDEO = re.compile(r"v(add|sub|absdiff|min|max|shl|shr|mad|set|avrg)[24]?")

_Item = TypeVar("_Item")


def parse(text: str, source: str = "<ptx>") -> nodes.Module:
    """Return the syntax tree of a PTX module. `source` names the text in errors."""
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"This is over the limit of {MAX_FILE_BYTES >> 20} MiB for PTX; split it.", f"{source}:")
    return _Parser(Tokens(clean_text(text), source)).module()


def parse_block(text: str) -> nodes.Block:
    """Return the syntax tree of statements, as they would stand between a function's braces."""
    tokens = Tokens(f"{{{clean_text(text)}\n}}", "<ptx>")
    block = _Parser(tokens).block(2)
    if tokens.next.kind != "end":
        raise tokens.error("A brace is closed that was never opened.")
    return block


class _Parser:
    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens

    def module(self) -> nodes.Module:
        tokens = self.tokens
        tokens.expect(".version")
        if not re.fullmatch(r"\d{1,3}\.\d{1,3}", tokens.next.text):
            raise tokens.expected("a version such as 8.7")
        version = Version.parse(tokens.take().text)
        tokens.expect(".target")
        target, *options = self.commas(tokens.name)
        address_size = tokens.integer() if tokens.accept(".address_size") else 32
        items: list[nodes.Function | nodes.Variable | nodes.Directive] = []
        while tokens.next.kind != "end":
            linkage = tokens.take().text[1:] if tokens.next.text in _LINKAGES else None
            if tokens.next.text in (".entry", ".func"):
                items.append(self.function(linkage))
            elif tokens.next.text in _SPACES:
                items.extend(self.declaration(linkage))
            else:
                items.append(self.directive())
        return nodes.Module(version, target, tuple(items), tuple(options), address_size)

    def commas(self, item: Callable[[], _Item]) -> tuple[_Item, ...]:
        items = [item()]
        while self.tokens.accept(","):
            items.append(item())
        return tuple(items)

    def until(self, closer: str, item: Callable[[], _Item]) -> tuple[_Item, ...]:
        items = () if self.tokens.next.text == closer else self.commas(item)
        self.tokens.expect(closer)
        return items

    def function(self, linkage: str | None) -> nodes.Function:
        tokens = self.tokens
        kind = tokens.take().text[1:]
        results = self.until(")", self.parameter) if tokens.accept("(") else ()
        name = tokens.name()
        params = self.until(")", self.parameter) if tokens.accept("(") else ()
        tuning: list[tuple[str, tuple[int, ...]]] = []
        while tokens.next.kind == "directive":
            if tokens.next.text == ".pragma":
                tokens.take()
                hints = self.commas(lambda: tokens.of_kind("string", "a string"))
                tokens.expect(";")
                tuning.append((f"pragma {', '.join(hints)};", ()))
            else:
                directive = tokens.take().text[1:]
                tuning.append((directive, self.commas(tokens.integer) if tokens.next.kind == "int" else ()))
        body = None if tokens.accept(";") else self.block(1)
        return nodes.Function(kind, name, params, body, results, tuple(tuning), linkage)

    def parameter(self) -> nodes.Variable:
        return self.declarator(self.variable_type(None))

    def declaration(self, linkage: str | None) -> tuple[nodes.Variable, ...]:
        template = self.variable_type(linkage)
        variables = self.commas(lambda: self.declarator(template))
        self.tokens.expect(";")
        return variables

    def variable_type(self, linkage: str | None) -> nodes.Variable:
        """Parse the part of a declaration that stands before the name, and return it as a nameless variable."""
        tokens = self.tokens
        if tokens.next.text not in _SPACES:
            raise tokens.expected("a state space such as .param")
        space = tokens.take().text[1:]
        type_, align, vector = None, None, 1
        attributes: list[str] = []
        while tokens.next.kind == "directive":
            first = tokens.take()
            word = first.text[1:]
            if word == "align" and ".ptr" not in attributes:
                if (align := tokens.integer()).bit_count() != 1:
                    raise tokens.error(f"An alignment is a power of two, not {align}.", first.line)
            elif word in ("v2", "v4", "v8"):
                vector = int(word[1])
            elif word in DECLARABLE or word in _OPAQUE_TYPES:
                type_ = word
            else:
                if word == "align":
                    tokens.integer()
                elif tokens.next.text == "(":
                    self.skip_to(")")
                    tokens.take()
                attributes.append(tokens.since(first))
        if type_ is None:
            raise tokens.expected("a type such as .b32")
        return nodes.Variable(space, type_, "", align=align, vector=vector, linkage=linkage, attributes=(*attributes,))

    def declarator(self, template: nodes.Variable) -> nodes.Variable:
        tokens = self.tokens
        name, count, initializer = tokens.name(), None, None
        if tokens.accept("<"):
            count = tokens.integer()
            tokens.expect(">")
        dims: list[int | None] = []
        while tokens.accept("["):
            dims.append(None if tokens.next.text == "]" else expressions.integer(tokens))
            if (dims[-1] or 0) < 0 or len(dims) > MAX_NESTING:
                raise tokens.error(f"An array has up to {MAX_NESTING} sizes, and none of them negative.")
            tokens.expect("]")
        if tokens.accept("="):
            initializer = self.initializer()
        return evolve(template, name=name, count=count, dims=tuple(dims), initializer=initializer)

    def initializer(self) -> str:
        """Return the text up to the next declarator or the end of the declaration."""
        tokens, first, depth = self.tokens, self.tokens.next, 0
        while tokens.next is first or (tokens.next.text != ";" and (depth or tokens.next.text != ",")):
            depth += {"{": 1, "}": -1}.get(tokens.take().text, 0)
        return tokens.since(first)

    def skip_to(self, closer: str) -> Token:
        """Take tokens up to `closer`, and return the first."""
        first = self.tokens.take()
        while self.tokens.next.text != closer:
            self.tokens.take()
        return first

    def directive(self) -> nodes.Directive:
        tokens = self.tokens
        first = tokens.next
        if first.text in _LINE_DIRECTIVES:
            while tokens.next.line == first.line and tokens.next.kind != "end":
                tokens.take()
        elif first.text in (*_STATEMENT_DIRECTIVES, ".section"):
            self.skip_to("}" if first.text == ".section" else ";")
            tokens.take()
        else:
            raise tokens.expected("a declaration or an instruction")
        return nodes.Directive(tokens.since(first))

    def block(self, depth: int) -> nodes.Block:
        tokens = self.tokens
        if depth > MAX_NESTING:
            raise tokens.error(f"Scopes are nested more than {MAX_NESTING} deep, which is the limit.")
        tokens.expect("{")
        statements: list[nodes.Statement] = []
        while not tokens.accept("}"):
            if tokens.next.text == "{":
                statements.append(self.block(depth + 1))
            elif tokens.next.text in _SPACES:
                statements.extend(self.declaration(None))
            elif tokens.next.kind == "directive":
                statements.append(self.directive())
            else:
                statements.append(self.instruction_or_label())
        return nodes.Block(tuple(statements))

    def instruction_or_label(self) -> nodes.Instruction | nodes.Label:
        tokens = self.tokens
        line = tokens.next.line
        guard: str | nodes.Not | None = None
        if tokens.accept("@"):
            guard = nodes.Not(tokens.name()) if tokens.accept("!") else tokens.name()
        spelling = tokens.of_kind("name", "an instruction or '}'")
        if guard is None and tokens.accept(":"):
            return nodes.Label(spelling)
        while tokens.next.kind == "directive":  # Qualifiers may stand apart from their opcode.
            spelling += tokens.take().text
        opcode = spelling.partition(".")[0]
        operand = self.call_operand if opcode == "call" else self.part if _VIDEO.fullmatch(opcode) else self.operand
        return nodes.Instruction(spelling, self.until(";", operand), guard, line)

    def operand(self) -> nodes.Operand:
        if self.tokens.accept("["):
            return self.address()
        value = self.value()
        if isinstance(value, str) and self.tokens.accept("["):
            index = self.address()
            return nodes.Element(value, index.base, index.offset)
        return value

    def part(self) -> nodes.Operand:
        tokens = self.tokens
        negated = tokens.accept("-")
        if tokens.next.kind != "name":
            return expressions.after_minus(tokens) if negated else self.scalar()
        text = tokens.name() + (tokens.take().text if tokens.next.kind == "directive" else "")
        name, dot, selector = text.rpartition(".")
        if dot and re.fullmatch(r"[bh]\d+", selector):
            return nodes.Part(name, selector, negated)
        return nodes.Part(text, negated=True) if negated else text

    def call_operand(self) -> nodes.Operand:
        return nodes.Arguments(self.until(")", self.scalar)) if self.tokens.accept("(") else self.scalar()

    def value(self) -> nodes.Operand:
        return nodes.Vector(self.until("}", self.scalar)) if self.tokens.accept("{") else self.scalar()

    def scalar(self) -> nodes.Operand:
        tokens = self.tokens
        if tokens.accept("!"):
            return nodes.Not(tokens.name()) if tokens.next.kind == "name" else expressions.after_not(tokens)
        if expressions.starts_constant(tokens):
            return expressions.constant(tokens)
        name = tokens.of_kind("name", "an operand")
        if tokens.accept("|"):
            return nodes.Pair((name, tokens.name()))
        return nodes.Offset(name, self.offset()) if tokens.next.text in ("+", "-") else name

    def offset(self) -> int:
        return expressions.integer(self.tokens) if self.tokens.next.text in ("+", "-") else 0

    def address(self) -> nodes.Address:
        tokens = self.tokens
        base = None if expressions.starts_constant(tokens) else tokens.name()
        offset = self.offset() if base else expressions.integer(tokens)
        extra = self.commas(self.value) if tokens.accept(",") else ()
        tokens.expect("]")
        return nodes.Address(base, offset, extra)
