"""A syntax tree as PTX text."""

from collections.abc import Callable
from typing import Any

from ptxgen.errors import Location
from ptxgen.ir import nodes

_INDENT = "    "


def print_module(module: nodes.Module) -> tuple[str, dict[int, Location]]:
    """Return a module's text and, by line number, the Python line that built each instruction."""
    page = _Page()
    page.module(module)
    return "\n".join(page.lines) + "\n", page.origins


def format_instruction(instruction: nodes.Instruction) -> str:
    guard = f"@{format_operand(instruction.guard)} " if instruction.guard else ""
    if not instruction.operands:
        return f"{guard}{instruction.spelling};"
    return f"{guard}{instruction.spelling} {_list(instruction.operands)};"


def format_operand(operand: nodes.Operand) -> str:
    return _FORMATS[type(operand)](operand)


def _list(operands: tuple[Any, ...]) -> str:
    texts = []
    for item in operands:
        texts.append(item if type(item) is str else _FORMATS[type(item)](item))
    return ", ".join(texts)


def _address(address: nodes.Address) -> str:
    base, offset = address.base, address.offset
    first = offset if base is None else f"{base}+{offset}" if offset else base
    return f"[{first}, {_list(address.extra)}]" if address.extra else f"[{first}]"


_FORMATS: dict[type, Callable[[Any], str]] = {
    str: str,
    int: str,
    nodes.Float: lambda number: f"0f{number.bits:08X}" if number.width == 32 else f"0d{number.bits:016X}",
    nodes.Vector: lambda vector: f"{{{_list(vector.items)}}}",
    nodes.Address: _address,
    nodes.Offset: lambda operand: f"{operand.name}+{operand.offset}",
    nodes.Not: lambda operand: f"!{operand.name}",
    nodes.Part: lambda part: f"{'-' * part.negated}{part.name}{'.' * bool(part.selector)}{part.selector}",
    nodes.Element: lambda element: element.name + _address(nodes.Address(element.index, element.offset)),
    nodes.Pair: lambda pair: "|".join(pair.items),
    nodes.Arguments: lambda arguments: f"({_list(arguments.items)})",
}


class _Page:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.origins: dict[int, Location] = {}

    def comment(self, text: str, indent: str) -> None:
        """Write `text` as comment lines, escaping all but printable ASCII, which older ptxas refuses even there."""
        for line in text.splitlines():
            safe = "".join(c if " " <= c <= "~" else c.encode("unicode_escape").decode() for c in line.expandtabs(4))
            self.lines.append(f"{indent}// {safe}".rstrip("\\ "))

    def module(self, module: nodes.Module) -> None:
        if module.header:
            self.comment(module.header, "")
            self.lines.append("")
        self.lines += [
            f".version {module.version}",
            f".target {', '.join((module.target, *module.target_options))}",
            f".address_size {module.address_size}",
        ]
        for item in module.items:
            self.lines.append("")
            if isinstance(item, nodes.Function):
                self.function(item)
            else:
                self.statements((item,), "")

    def function(self, function: nodes.Function) -> None:
        linkage = f".{function.linkage} " if function.linkage else ""
        results = f"({', '.join(map(format_variable, function.results))}) " if function.results else ""
        self.lines += [
            f"{linkage}.{function.kind} {results}{function.name}(",
            *",\n".join(_INDENT + format_variable(param) for param in function.params).splitlines(),
            ")",
            *(f".{name} {_list(values)}".rstrip() for name, values in function.tuning),
        ]
        self.statements((function.body or nodes.Directive(";"),), "")

    def statements(self, statements: tuple[nodes.Statement, ...], indent: str) -> None:
        lines, origins = self.lines, self.origins
        for statement in statements:
            if isinstance(statement, nodes.Instruction):
                lines.append(indent + format_instruction(statement))
                if statement.origin:
                    origins[len(lines)] = statement.origin
            elif isinstance(statement, nodes.Label):
                lines.append(f"{statement.name}:")
            elif isinstance(statement, nodes.Comment):
                lines.append("")
                self.comment(statement.text, indent)
            elif isinstance(statement, nodes.Block):
                lines.append(indent + "{")
                self.statements(statement.statements, indent + _INDENT)
                lines.append(indent + "}")
            else:
                text = statement.text if isinstance(statement, nodes.Directive) else f"{format_variable(statement)};"
                lines += (indent + text).split("\n")


def format_variable(variable: nodes.Variable) -> str:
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
