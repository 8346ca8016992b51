"""`ptxgen check`."""

import contextlib
import json
from typing import Annotated

import typer
from attrs import asdict, define, field

from ptxgen.cli.completion import kernel_names, target_names
from ptxgen.cli.resolve import AsJson, Params, program_of, say
from ptxgen.errors import BuildError, ParseError, PtxgenError, SpellingError, TargetError, UnsupportedError
from ptxgen.ir.check import miscompiled, problems, way_out
from ptxgen.ir.program import Program
from ptxgen.isa.targets import DEFAULT_TARGET, Target, get_target
from ptxgen.toolchain.ptxas import Assembly, Rejected, assemble
from ptxgen.toolchain.tools import find_tool

_SHOWN = 10
_MOST_FINDINGS = 200


@define
class _Result:
    target: Target | None
    findings: list[PtxgenError] = field(factory=list)
    advice: str = ""
    unchecked: list[PtxgenError] = field(factory=list)
    """Instructions that the table cannot judge, and that ptxas did not check."""
    unknown: list[PtxgenError] = field(factory=list)
    """Spellings that ptxas takes and the table does not."""
    warnings: list[str] = field(factory=list)
    assembly: Assembly | None = None


def check(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="KERNEL|FILE.ptx", help="A kernel, or a PTX file from any compiler.", autocompletion=kernel_names
        ),
    ],
    target: Annotated[
        str | None,
        typer.Option(
            "--target", "-t", help=f"Default: a file's own, or {DEFAULT_TARGET}.", autocompletion=target_names
        ),
    ] = None,
    params: Params = None,
    no_ptxas: Annotated[bool, typer.Option("--no-ptxas", help="Use the instruction table alone.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check PTX against the instruction table, then assemble it with ptxas where that is found."""
    gpu = get_target(target) if target else None
    result, with_ptxas = _Result(gpu), not no_ptxas and find_tool("ptxas") is not None
    try:
        _judge(program_of(subject, gpu, params), gpu, with_ptxas, result)
    except (BuildError, ParseError, Rejected) as error:
        result.findings.append(error)

    _report(result.findings, "")
    _report(result.unknown, "ptxas takes this, but the table does not: ")
    _report(result.unchecked, "Not checked: ")
    for note in filter(None, [*result.warnings, result.assembly.warnings if result.assembly else result.advice]):
        say(note)
    if not (result.findings or with_ptxas or no_ptxas):
        say("ptxas was not found; ptxgen's `cuda` extra installs it.")
    if as_json:
        print(json.dumps(_as_json(result), indent=2))
    elif result.assembly:
        print(f"{subject} passes for {result.target}: ptxas assembled it.")
        for name, used in result.assembly.usage.items():
            print(f"  {name}: {used.registers} registers, {used.spill_bytes} bytes of spills")
    elif not result.findings:
        print(f"{subject} passes for {result.target}, as far as the instruction table can tell; ptxas did not run.")
    raise typer.Exit(bool(result.findings))


def _judge(program: Program, gpu: Target | None, with_ptxas: bool, result: _Result) -> None:
    result.target, result.warnings = gpu or program.target, list(miscompiled(program))
    left_out: dict[str, PtxgenError] = {}
    for error in problems(program, gpu):
        if isinstance(error, UnsupportedError):
            left_out.setdefault(error.message, error)
            continue
        result.findings.append(error)
        if len(result.findings) == _MOST_FINDINGS:
            break
    if any(isinstance(error, TargetError) for error in result.findings):
        result.advice = way_out(program, gpu)
    elif not result.findings:
        result.assembly = assemble(program, gpu) if with_ptxas else None
        result.unchecked = [] if with_ptxas else list(left_out.values())
    elif with_ptxas and all(isinstance(error, SpellingError) for error in result.findings):
        with contextlib.suppress(Rejected):  # A newer ptxas knows spellings that the table does not.
            result.assembly = assemble(program, gpu)
            result.unknown, result.findings = result.findings, []


def _as_json(result: _Result) -> dict[str, object]:
    return {
        "ok": not result.findings,
        "target": result.target and result.target.name,
        "findings": [error.as_json() for error in result.findings],
        "unchecked": [error.as_json() for error in result.unchecked],
        "warnings": result.warnings,
        "ptxas": result.assembly and {name: asdict(used) for name, used in result.assembly.usage.items()},
    }


def _report(errors: list[PtxgenError], prefix: str) -> None:
    for error in errors[:_SHOWN]:
        say(f"{error.where}\n{prefix}{error.message}" if prefix else error.render())
    if len(errors) > _SHOWN:
        say(f"... and {'at least ' * (len(errors) == _MOST_FINDINGS)}{len(errors) - _SHOWN} more.")
