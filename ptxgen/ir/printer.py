"""A syntax tree as PTX text."""

from collections.abc import Iterator

from ptxgen.errors import Location
from ptxgen.ir import nodes

_INDENT = "    "

_Line = tuple[str, Location | None]


def print_module(module: nodes.Module) -> tuple[str, dict[int, Location]]:
    """The text, and the Python line behind each line of it that has one."""
    lines = list(_module(module))
    origins = {number: origin for number, (_, origin) in enumerate(lines, 1) if origin}
    return "".join(f"{text}\n" for text, _ in lines), origins


def format_instruction(instruction: nodes.Instruction) -> str:
    guard = f"@{format_operand(instruction.guard)} " if instruction.guard else ""
    return f"{guard}{instruction.spelling} {_list(instruction.operands)}".rstrip() + ";"


def format_operand(operand: nodes.Operand) -> str:
    match operand:
        case str() | int():
            return str(operand)
        case nodes.Float(bits, width):
            return f"0f{bits:08X}" if width == 32 else f"0d{bits:016X}"
        case nodes.Vector(items):
            return f"{{{_list(items)}}}"
        case nodes.Address(base, offset, extra):
            first = offset if base is None else nodes.Offset(base, offset) if offset else base
            return f"[{_list((first, *extra))}]"
        case nodes.Offset(name, offset):
            return f"{name}+{offset}"
        case nodes.Not(name):
            return f"!{name}"
        case nodes.Pair(names):
            return "|".join(names)
        case nodes.Arguments(items):
            return f"({_list(items)})"


def _list(operands: tuple[nodes.Operand, ...]) -> str:
    return ", ".join(map(format_operand, operands))


def _comment(text: str, indent: str) -> Iterator[_Line]:
    """Any text stays inside its comment. ptxas refuses all but ASCII, even there."""
    for line in text.splitlines():
        safe = "".join(c if " " <= c <= "~" else c.encode("unicode_escape").decode() for c in line.expandtabs(4))
        yield f"{indent}// {safe}".rstrip("\\ "), None


def _module(module: nodes.Module) -> Iterator[_Line]:
    if module.header:
        yield from _comment(module.header, "")
        yield "", None
    yield f".version {module.version}", None
    yield f".target {', '.join((module.target, *module.target_options))}", None
    yield f".address_size {module.address_size}", None
    for item in module.items:
        yield "", None
        yield from _function(item) if isinstance(item, nodes.Function) else _statement(item, "")


def _function(function: nodes.Function) -> Iterator[_Line]:
    linkage = f".{function.linkage} " if function.linkage else ""
    results = f"({', '.join(map(_variable, function.results))}) " if function.results else ""
    yield f"{linkage}.{function.kind} {results}{function.name}(", None
    for position, param in enumerate(function.params, 1):
        yield f"{_INDENT}{_variable(param)}{',' if position < len(function.params) else ''}", None
    yield ")", None
    for name, values in function.tuning:
        yield f".{name} {_list(values)}".rstrip(), None
    yield from [(";", None)] if function.body is None else _statement(function.body, "")


def _statement(statement: nodes.Statement, indent: str) -> Iterator[_Line]:
    match statement:
        case nodes.Instruction():
            yield indent + format_instruction(statement), statement.origin
        case nodes.Label(name):
            yield f"{name}:", None
        case nodes.Comment(text):
            yield "", None
            yield from _comment(text, indent)
        case nodes.Directive(text):
            yield indent + text, None
        case nodes.Variable():
            yield f"{indent}{_variable(statement)};", None
        case nodes.Block(statements):
            yield indent + "{", None
            for inner in statements:
                yield from _statement(inner, indent + _INDENT)
            yield indent + "}", None


def _variable(variable: nodes.Variable) -> str:
    count = "" if variable.count is None else f"<{variable.count}>"
    dims = "".join(f"[{'' if dim is None else dim}]" for dim in variable.dims)
    words = [
        variable.linkage and f".{variable.linkage}",
        f".{variable.space}",
        variable.align and f".align {variable.align}",
        variable.vector > 1 and f".v{variable.vector}",
        f".{variable.type}",
        *variable.attributes,
        f"{variable.name}{count}{dims}",
        variable.initializer and f"= {variable.initializer}",
    ]
    return " ".join(str(word) for word in words if word)
