"""Applying the instruction table to a whole module."""

import contextlib
import re
from collections.abc import Iterator

from ptxgen.errors import BuildError, TargetError
from ptxgen.ir import nodes
from ptxgen.ir.match import match
from ptxgen.ir.program import Program
from ptxgen.ir.scope import Scope, walk
from ptxgen.isa.forms import Variant
from ptxgen.isa.needs import EVERYWHERE, Needs
from ptxgen.isa.rows.foreign import RETIRED
from ptxgen.isa.rows.memory import MISCOMPILED
from ptxgen.isa.special import SPECIAL_REGISTERS
from ptxgen.isa.table import find
from ptxgen.isa.targets import Target, Version, lowest_version


def _require_version(program: Program, what: str, least: Version, where: str = "") -> None:
    if (version := program.module.version) < least and least > EVERYWHERE.ptx:
        raise TargetError(f"{what} needs .version {least} or later, not {version}.", where)


def check_header(program: Program, gpu: Target | None = None) -> None:
    """Check `.version` against `.target`, and `.target` against the GPU that is to run it."""
    target, name = program.target, program.module.target
    _require_version(program, name, lowest_version(name, target), f"{program.source}:")
    if gpu and not target.runs_on(gpu):
        raise TargetError(
            f"PTX for {target} does not run on {gpu}.\n"
            f'Build it for {gpu}, or run it on {target}; without such a GPU, use the device "sim:{target}".',
            f"{program.source}:",
        )


def _requirements(instruction: nodes.Instruction, variant: Variant, scope: Scope) -> Iterator[tuple[str, Needs]]:
    yield variant.title, variant.needs
    for name in nodes.names_in(instruction):
        if name in SPECIAL_REGISTERS and name != "WARP_SZ" and getattr(scope.find(name), "space", "") == "special":
            if variant.name not in ("mov", "cvt"):
                raise BuildError(f"Only mov and cvt read a special register; move {name} into a register first.")
            yield name, SPECIAL_REGISTERS[name].needs


def _check_retired(module: nodes.Module, variant: Variant) -> None:
    if module.version >= Version(6, 4) and not re.fullmatch(r"\w+_[1-6]\d", module.target):
        raise BuildError(
            f"{variant.spelling} was removed for sm_70 and later in PTX 6.4; "
            f"write {variant.name}.sync, with the mask of the lanes that take part as its last operand."
        )


def check_instruction(
    program: Program, instruction: nodes.Instruction, scope: Scope, gpu: Target | None = None
) -> Variant:
    """Return the variant that an instruction matches, or raise `BuildError` with advice that suits `gpu`."""
    try:
        variant = match(instruction, scope.find)
        if variant.form.note == RETIRED:
            _check_retired(program.module, variant)
        for what, needs in _requirements(instruction, variant, scope):
            _require_version(program, what, needs.require(what, program.target, gpu))
    except BuildError as error:
        error.where = program.quote(instruction)
        raise
    return variant


def way_out(program: Program, gpu: Target | None = None) -> str:
    """Return advice: the targets that have every instruction of a program, with an example that runs on `gpu`."""
    needs = EVERYWHERE
    for instruction, scope in _instructions(program):
        with contextlib.suppress(BuildError):
            for _, more in _requirements(instruction, match(instruction, scope.find), scope):
                needs &= more
    if not needs.floors:
        return "No one target has all of its instructions."
    if needs.met_by(program.target) and program.target.runs_on(gpu or program.target):
        target: Target | None = program.target
    else:
        target = needs.target_for(gpu or program.target) or (None if gpu else next(iter(needs.floors)))
    if target is None:
        return f"As a whole it needs {needs.where()}, and {gpu} runs none of those."
    version = max(target.ptx, needs.floors[target])
    return f"As a whole it needs {needs.where()}: for example .target {target} with .version {version} or later."


def _instructions(program: Program) -> Iterator[tuple[nodes.Instruction, Scope]]:
    for function in program.module.items:
        for statement, scope in walk(program.scope, function) if isinstance(function, nodes.Function) else ():
            if isinstance(statement, nodes.Instruction):
                yield statement, scope


def miscompiled(program: Program) -> Iterator[str]:
    """Yield a warning for each spelling in a program that is valid, but of which ptxas makes wrong code."""
    suspects = {found.spelling: found for found, _ in _instructions(program) if ".v8" in found.spelling}
    for spelling, instruction in suspects.items():
        if any(variant.form.note == MISCOMPILED for variant in find(spelling)):
            yield f"{program.quote(instruction)}\nWarning: {MISCOMPILED}"


def problems(program: Program, gpu: Target | None = None) -> Iterator[BuildError]:
    """Yield every error in a program. An `UnsupportedError` marks an instruction that the table cannot judge."""
    try:
        check_header(program, gpu)
    except BuildError as error:
        yield error
    for instruction, scope in _instructions(program):
        try:
            check_instruction(program, instruction, scope, gpu)
        except BuildError as error:
            yield error
