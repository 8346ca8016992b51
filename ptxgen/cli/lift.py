"""`ptxgen lift`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from ptxgen.cli.resolve import ptx_file, say
from ptxgen.errors import InputError
from ptxgen.files import write_files
from ptxgen.ir.program import Program
from ptxgen.shipping.reading import read_manifest


def lift(
    subject: Annotated[
        str, typer.Argument(metavar="FILE.ptx[:ENTRY]", help="PTX from any compiler; by default, all of its kernels.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.py", help="The Python file to write. Default: standard output."),
    ] = None,
    shared: Annotated[
        int | None,
        typer.Option(min=1, metavar="BYTES", help="The dynamic shared memory. Default: each launch gives it."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")] = False,
) -> None:
    """Turn PTX into Python that builds the same kernels."""
    from ptxgen.lift.module import lift as lifted

    path, entry = ptx_file(subject) or (Path(subject), None)
    program = Program.read(path)
    with contextlib.suppress(InputError):  # Only PTX that ptxgen has shipped has a manifest beside it.
        program = read_manifest(path.with_suffix(".json")).program()
    text = lifted(program, entry, shared)
    if output is None or str(output) == "-":
        print(text, end="")
        return
    if output.exists() and output.samefile(path):
        raise InputError(f"{output} is the PTX itself; give -o another name.")
    is_kept = output.is_file() and output.stat().st_size and not force
    if is_kept and (output.stat().st_size != len(text) or output.read_bytes() != text.encode()):
        raise InputError(f"{output} exists, and may hold your edits; give -o another name, or pass --force.")
    write_files({output: text.encode()})
    say(f"Wrote {output}.")
