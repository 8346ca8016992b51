"""What a function can reach, also through pointers. The builder has no function pointers, so those become numbers."""

import re
from collections.abc import Iterator
from functools import lru_cache

from ptxgen.ir import nodes
from ptxgen.ir.match import split_call
from ptxgen.ir.program import Program
from ptxgen.ir.scope import walk

_SPACING = 16
"""C++ keeps a flag in the lowest bit of a pointer to a member function, so the numbers are aligned as addresses are."""


def _definitions(program: Program) -> dict[str, nodes.Function]:
    functions = (item for item in program.module.items if isinstance(item, nodes.Function))
    return {function.name: function for function in functions if function.kind == "func" and function.body}


def _instructions(program: Program, function: nodes.Function, opcode: str) -> Iterator[nodes.Instruction]:
    for statement, _ in walk(program.scope, function):
        if isinstance(statement, nodes.Instruction) and statement.spelling.partition(".")[0] == opcode:
            yield statement


@lru_cache(maxsize=1)
def function_addresses(program: Program) -> dict[str, int]:
    """Return the number that stands for the address of each function whose address the module takes."""
    named = set[str]()
    for item in program.module.items:
        if isinstance(item, nodes.Variable):
            named.update(re.findall(r"[\w$%]+", item.initializer or ""))
        elif isinstance(item, nodes.Function):
            named.update(name for move in _instructions(program, item, "mov") for name in nodes.names_in(move))
    taken = [name for name in _definitions(program) if name in named]
    return {name: _SPACING * number for number, name in enumerate(taken, 1)}


def reachable(program: Program, function: nodes.Function) -> list[nodes.Function | nodes.Variable]:
    """Return a function, and every function and variable that it may use. A pointer may lead to any addressed one."""
    found = program.reachable(function)
    functions = [item for item in found if isinstance(item, nodes.Function)]
    called = {split_call(call.operands)[1] for each in functions for call in _instructions(program, each, "call")}
    if not called <= {each.name for each in functions}:
        defined = _definitions(program)
        found = found + [item for name in function_addresses(program) for item in program.reachable(defined[name])]
    return list({id(item): item for item in found}.values())
