"""`ptxgen gen`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from ptxgen.cli.resolve import Params, build, build_catalogue, say
from ptxgen.errors import InputError
from ptxgen.files import write_files
from ptxgen.ir.program import Program
from ptxgen.isa.targets import TARGETS, get_target


def gen(
    kernel: Annotated[str | None, typer.Argument(help="A name from `ptxgen list`, or file.py:function.")] = None,
    target: Annotated[list[str] | None, typer.Option("--target", "-t", help="Such as sm_120a.")] = None,
    params: Params = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file; with --all, a folder.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every library kernel, with its manifest, for each target (default: all).")
    ] = False,
    line_info: Annotated[bool, typer.Option("--line-info", help="Add .loc lines that name the Python source.")] = False,
) -> None:
    """Write a kernel's PTX, by default to standard output."""
    if everything:
        if kernel or params or line_info or output is None:
            raise InputError(
                "Use --all as: ptxgen gen --all [--target T]... -o DIR, with no kernel, -p or --line-info."
            )
        _generate_all(target or [], output)
        return
    if kernel is None:
        raise InputError("Name a kernel (`ptxgen list` shows them), or pass --all.")
    if not target or len(target) > 1:
        raise InputError("Give one --target, such as --target sm_120a.")
    program = build(kernel, get_target(target[0]), params)
    program = program.with_line_info() if line_info else program
    if output is None or str(output) == "-":
        print(program.ptx, end="")
    else:
        write_files({output: program.ptx.encode()})


def folder_contents(programs: Mapping[str, Program]) -> dict[str, str]:
    """The files of one target's folder."""
    files: dict[str, str] = {}
    for name, program in programs.items():
        assert program.manifest
        files |= {f"{name}.ptx": program.ptx, f"{name}.json": program.manifest.to_json()}
    return files


def _generate_all(names: list[str], folder: Path) -> None:
    files: dict[Path, bytes] = {}
    for target in [get_target(name) for name in names] or TARGETS:
        programs, refusals = build_catalogue(target)
        for name, refusal in refusals.items() if names else ():
            say(f"Left out {name}: {' '.join(refusal.message.splitlines())}")
        files |= {folder / target.name / name: text.encode() for name, text in folder_contents(programs).items()}
    write_files(files)
    say(f"Wrote {len(files)} files under {folder}.")
