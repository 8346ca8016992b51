"""`ptxgen gen`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from ptxgen.cli.completion import kernel_names, target_names
from ptxgen.cli.outputs import library_orders, make, strays
from ptxgen.cli.replacing import MANIFEST_MARK, PTX_MARK, is_users, require_own_kernel_files, require_replaceable
from ptxgen.cli.resolve import AsJson, Params, build, parameters, ptx_file, say
from ptxgen.errors import InputError
from ptxgen.files import write_files
from ptxgen.ir.program import Program
from ptxgen.isa.targets import TARGETS, get_target
from ptxgen.shipping.build_file import Order, read_build_file
from ptxgen.shipping.foreign import with_manifest
from ptxgen.shipping.header import c_header
from ptxgen.shipping.writing import files_of, name_of


def gen(
    kernel: Annotated[
        str | None,
        typer.Argument(
            metavar="KERNEL|FILE.ptx|BUILD.toml",
            help="A name from `ptxgen list`, file.py:function, file.ptx[:entry], or a build file.",
            autocompletion=kernel_names,
        ),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            "-t",
            metavar="TARGET",
            help="A target or a GPU, such as sm_120a or h100.",
            autocompletion=target_names,
        ),
    ] = None,
    params: Params = None,
    destination: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE|DIR/", help="The file to write, or a folder for several kernels or targets."
        ),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every library kernel, for each target (default: all).")
    ] = False,
    cubin: Annotated[bool, typer.Option("--cubin", help="Also assemble a cubin, with ptxas.")] = False,
    header: Annotated[bool, typer.Option("--header", help="Also write a C header that loads and launches it.")] = False,
    line_info: Annotated[bool, typer.Option("--line-info", help="Add .loc lines that name the Python source.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a kernel's PTX: to standard output, or to files with their manifests."""
    targets, notes = tuple(dict.fromkeys(map(get_target, target or []))), list[str]()
    output = None if destination in (None, "-") else Path(destination or "")
    if everything:
        if kernel or params or line_info or output is None:
            raise InputError(
                "Use --all as: ptxgen gen --all [--target T]... -o DIR, with no kernel, -p or --line-info."
            )
        files = make(library_orders(targets or TARGETS, cubin=cubin, header=header), left_out=notes)
        _write_folder(output, files, notes if targets else [], as_json)
    elif kernel is None:
        raise InputError("Name a kernel (`ptxgen list` shows them) or a build file, or pass --all.")
    elif kernel.lower().endswith(".toml"):
        if targets or params or line_info or output is None:
            raise InputError(f"Use a build file as: ptxgen gen {kernel} -o DIR. It gives the targets and parameters.")
        orders = [o._replace(cubin=o.cubin or cubin, header=o.header or header) for o in read_build_file(Path(kernel))]
        files = make(orders, Path(kernel))
        notes = [
            f"{path} is not of this build; delete it, or it may be loaded." for path in strays(output, files, [".json"])
        ]
        _write_folder(output, files, notes, as_json)
    elif named := ptx_file(kernel):
        if line_info:
            raise InputError("--line-info names lines of Python, and a PTX file has none.")
        _foreign(Order(None, kernel, parameters(params), targets, cubin, header), *named, output, as_json)
    elif not targets:
        raise InputError("Give a --target, such as --target sm_120a.")
    elif len(target or []) > 1 or (destination or "").endswith(("/", os.sep)):
        if line_info or output is None or output.suffix.lower() == ".ptx":
            raise InputError("Several targets need a folder, as -o DIR; a folder takes no --line-info.")
        _write_folder(output, make([Order(None, kernel, parameters(params), targets, cubin, header)]), [], as_json)
    else:
        has_company = output is not None and output.suffix.lower() == ".ptx"
        if (cubin or header or as_json) and not has_company:
            raise InputError("--cubin, --header and --json are for files; give -o NAME.ptx, and they go beside that.")
        program = build(kernel, targets[0], params)
        program = program.with_line_info() if line_info else program
        if output is None:
            print(program.ptx, end="")
        else:
            require_replaceable(output, PTX_MARK, ".ptx")
            files = _beside(program, output, cubin, header) if has_company else {output: program.ptx.encode()}
            _write(files, as_json)


def _foreign(order: Order, path: Path, entry: str | None, output: Path | None, as_json: bool) -> None:
    """Ship another compiler's PTX: into a folder, beside a copy of the file, or by default beside the file itself."""
    source = Program.read(path)
    order = order._replace(targets=order.targets or (source.target,))
    if output and (output.is_dir() or output.suffix.lower() != ".ptx"):
        entries = [entry] if entry else list(source.module.entries) or [source.entry().name]
        made = make([order._replace(kernel=f"{path}:{each}") for each in entries])
        require_own_kernel_files(files := {output / name: data for name, data in made.items()})
    elif len(order.targets) > 1:
        raise InputError("Several targets need a folder, as -o DIR.")
    else:
        program = with_manifest(source, entry, order.targets[0], order.params)
        require_replaceable((output or path).with_suffix(".json"), MANIFEST_MARK)
        files = _beside(program, output or path, order.cubin, order.header)
    for name in [name for name in files if name.resolve() == path.resolve()]:
        if files.pop(name) != source.ptx.encode():
            raise InputError(f"PTX for another target would replace {path} itself; give -o another name.")
    _write(files, as_json)
    say("\n".join(["Wrote:", *(f"  {name}" for name in sorted(files))]))


def _beside(program: Program, path: Path, cubin: bool, header: bool) -> dict[Path, bytes]:
    """The user named only the PTX file, so no file of theirs is replaced by one that goes with it."""
    files, manifest = files_of(program, path, cubin=cubin), path.with_suffix(".json")
    if header:
        files[path.with_suffix(".h")] = c_header(name_of(program), [program]).encode()
    if is_users(manifest, MANIFEST_MARK):
        say(f"{manifest} is not a manifest, so it is kept and none is written; give -o another name to get one.")
        del files[manifest]
    require_own_kernel_files({other: data for other, data in files.items() if other != path})
    return files


def _write(files: dict[Path, bytes], as_json: bool) -> int:
    written = set(write_files(files))
    if as_json:
        print(json.dumps([{"path": str(path), "changed": path in written} for path in sorted(files)], indent=2))
    return len(written)


def _write_folder(folder: Path, files: dict[Path, bytes], notes: list[str], as_json: bool) -> None:
    require_own_kernel_files(placed := {folder / path: data for path, data in files.items()})
    written = _write(placed, as_json)
    say("\n".join([*notes, f"Wrote {written} files under {folder}; {len(files) - written} were up to date."]))
