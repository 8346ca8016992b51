"""What the names in a function mean."""

from collections.abc import Iterator
from functools import cached_property

from attrs import frozen

from ptxgen.ir import nodes
from ptxgen.isa.special import SPECIAL_REGISTERS
from ptxgen.isa.types import TYPES, Type

_COMPONENTS = dict(zip("xyzwrgba", "xyzw" * 2, strict=True))

Declaration = nodes.Variable | nodes.Label | nodes.Function


@frozen(slots=False)
class Symbol:
    """A name with its meaning. `space` is a state space, or "special", "label" or "function"."""

    name: str
    space: str
    type: Type | None = None
    declaration: Declaration | None = None

    @cached_property
    def key(self) -> tuple[int, str]:
        """A value that identifies the symbol, and differs between equal names that are declared in two scopes."""
        name, _, component = self.name.partition(".")
        return id(self.declaration), f"{name}.{_COMPONENTS.get(component, component)}"


class Scope:
    def __init__(self, statements: tuple[object, ...], parent: "Scope | None" = None) -> None:
        self._parent = parent
        self._found: dict[str, Symbol | None] = {}
        self._single: dict[str, Declaration] = {}
        self._numbered: dict[str, nodes.Variable] = {}
        for statement in statements:
            if isinstance(statement, nodes.Variable) and statement.count is not None:
                self._numbered[statement.name] = statement
            elif isinstance(statement, nodes.Function) and statement.body is None:
                self._single.setdefault(statement.name, statement)
            elif isinstance(statement, Declaration):
                self._single[statement.name] = statement

    def find(self, name: str) -> Symbol | None:
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def _find(self, name: str) -> Symbol | None:
        match declaration := self._declared(name):
            case nodes.Variable():
                return Symbol(name, declaration.space, TYPES.get(declaration.type), declaration)
            case nodes.Label():
                return Symbol(name, "label", None, declaration)
            case nodes.Function():
                return Symbol(name, "function", None, declaration)
        if self._parent:
            return self._parent.find(name)
        return Symbol(name, "special", SPECIAL_REGISTERS[name].type) if name in SPECIAL_REGISTERS else None

    def _declared(self, name: str) -> Declaration | None:
        vector, _, component = name.rpartition(".")
        if component in _COMPONENTS and vector:
            name = vector
        if name in self._single:
            return self._single[name]
        for end in range(max(len(name.rstrip("0123456789")), len(name) - 19), len(name)):  # `%b16<4>` ends in digits.
            variable = self._numbered.get(name[:end])
            if variable and int(name[end:]) < (variable.count or 0):
                return variable
        return None


def walk(module: Scope, function: nodes.Function) -> Iterator[tuple[nodes.Statement, Scope]]:
    """Yield a function's statements in order, with nested blocks flattened, each with the scope that it sees."""

    def visit(block: nodes.Block, parent: Scope) -> Iterator[tuple[nodes.Statement, Scope]]:
        scope = Scope(block.statements, parent)
        for statement in block.statements:
            if isinstance(statement, nodes.Block):
                yield from visit(statement, scope)
            else:
                yield statement, scope

    if function.body:
        yield from visit(function.body, Scope(function.params + function.results, module))
