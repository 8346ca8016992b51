"""`ptxgen check`."""

import contextlib
from typing import Annotated

import typer

from ptxgen.cli.resolve import Params, program_of, say
from ptxgen.errors import BuildError, ParseError, SpellingError, TargetError, UnsupportedError
from ptxgen.ir.check import problems, way_out
from ptxgen.ir.program import Program
from ptxgen.isa.targets import DEFAULT_TARGET, Target, get_target
from ptxgen.toolchain.ptxas import Rejected, assemble
from ptxgen.toolchain.tools import find_tool

_SHOWN = 10
_MOST_FINDINGS = 200


def check(
    subject: Annotated[str, typer.Argument(metavar="KERNEL|FILE.ptx", help="A kernel, or anyone's PTX.")],
    target: Annotated[
        str | None, typer.Option("--target", "-t", help=f"Default: a file's own, or {DEFAULT_TARGET}.")
    ] = None,
    params: Params = None,
    no_ptxas: Annotated[bool, typer.Option("--no-ptxas", help="Use the instruction table alone.")] = False,
) -> None:
    """Check PTX against the instruction table, then assemble it with ptxas where that is found."""
    gpu = get_target(target) if target else None
    try:
        program = program_of(subject, gpu, params)
        with_ptxas = not no_ptxas and find_tool("ptxas") is not None
        unjudged = _apply_table(program, gpu, with_ptxas)
        verdict = f"{subject} passes for {gpu or program.target}"
        if with_ptxas:
            assembly = assemble(program, gpu)
            if assembly.warnings:
                say(assembly.warnings)
            print(f"{verdict}: ptxas assembled it.")
            for name, used in assembly.usage.items():
                print(f"  {name}: {used.registers} registers, {used.spill_bytes} bytes of spills")
            return
    except (BuildError, ParseError, Rejected) as error:
        say(error.render())
        raise typer.Exit(1) from None
    _report(unjudged, "Not checked: ")
    if not no_ptxas:
        say("ptxas was not found; ptxgen's `cuda` extra installs it.")
    print(f"{verdict}, as far as the instruction table can tell; ptxas did not run.")


def _apply_table(program: Program, gpu: Target | None, with_ptxas: bool) -> list[BuildError]:
    """Exits on a finding. Returns an error for each spelling that the table leaves out."""
    found, judged = [], 0
    for error in problems(program, gpu):
        found.append(error)
        if (judged := judged + (not isinstance(error, UnsupportedError))) == _MOST_FINDINGS:
            break
    findings = [error for error in found if not isinstance(error, UnsupportedError)]
    if findings and with_ptxas and all(isinstance(error, SpellingError) for error in findings):
        with contextlib.suppress(Rejected):  # A newer ptxas knows spellings that the table does not.
            assemble(program, gpu)
            _report(findings, "ptxas takes this, but the table does not: ")
            return []
    if findings:
        _report(findings, "")
        if any(isinstance(error, TargetError) for error in findings):
            say(way_out(program))
        raise typer.Exit(1)
    return list({error.message: error for error in reversed(found)}.values())[::-1]


def _report(errors: list[BuildError], prefix: str) -> None:
    for error in errors[:_SHOWN]:
        say(f"{error.where}\n{prefix}{error.message}" if prefix else error.render())
    if len(errors) > _SHOWN:
        say(f"... and {'at least ' * (len(errors) == _MOST_FINDINGS)}{len(errors) - _SHOWN} more.")
