"""Applying the instruction table to a whole module."""

from collections.abc import Iterator

from ptxgen.errors import BuildError, TargetError
from ptxgen.ir import nodes
from ptxgen.ir.match import match
from ptxgen.ir.program import Program
from ptxgen.ir.scope import Scope, walk
from ptxgen.isa.forms import Variant
from ptxgen.isa.targets import Target


def check_header(program: Program, gpu: Target | None = None) -> None:
    """Check `.version` against `.target`, and `.target` against the GPU that is to run it."""
    version, target = program.module.version, program.target
    if version < target.ptx:
        raise TargetError(f"{target} needs .version {target.ptx} or later, not {version}.", f"{program.source}:")
    if gpu and not target.runs_on(gpu):
        raise TargetError(
            f"PTX for {target} does not run on {gpu}.\n"
            f'Build it for {gpu}, or run it on {target}; without such a GPU, use the device "sim:{target}".',
            f"{program.source}:",
        )


def check_instruction(program: Program, instruction: nodes.Instruction, scope: Scope) -> Variant:
    try:
        variant = match(instruction, program.target, scope.find)
        if (version := program.module.version) < variant.needs.ptx:
            raise TargetError(f"{instruction.spelling} needs .version {variant.needs.ptx} or later, not {version}.")
    except BuildError as error:
        error.where = program.quote(instruction)
        raise
    return variant


def problems(program: Program, gpu: Target | None = None) -> Iterator[BuildError]:
    """Everything wrong with a program. An `UnsupportedError` marks an instruction that the table cannot judge."""
    try:
        check_header(program, gpu)
    except BuildError as error:
        yield error
    for function in program.module.items:
        if isinstance(function, nodes.Function):
            for statement, scope in walk(program.module, function):
                try:
                    if isinstance(statement, nodes.Instruction):
                        check_instruction(program, statement, scope)
                except BuildError as error:
                    yield error
