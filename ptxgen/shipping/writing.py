"""The contents of the files that `ptxgen gen` writes for a kernel."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from ptxgen.ir.program import Program
from ptxgen.shipping.binding import MANIFEST_DIGEST, PTX_DIGEST, manifest_digest, ptx_digest
from ptxgen.shipping.header import c_header, interface_of
from ptxgen.toolchain.assemblers import get_assembler
from ptxgen.toolchain.cache import cached_assembly

_LONGEST_NAME = 200


def files_of(program: Program, path: Path, *, cubin: bool) -> dict[Path, bytes]:
    """Return by path the contents of the PTX file at `path`, and of the manifest and perhaps a cubin beside it.

    The manifest comes first, so that a writer that is killed never leaves new PTX beside an unbound manifest.
    """
    assert program.manifest
    files = {path: program.ptx.encode()}
    facts: dict[str, object] = {
        PTX_DIGEST: ptx_digest(program.ptx),
        MANIFEST_DIGEST: manifest_digest(program.manifest.as_json()),
    }
    if cubin:
        ptxas = get_assembler("ptxas")
        files[path.with_suffix(".cubin")] = image = cached_assembly(ptxas, program, program.target).cubin
        facts["cubin"] = {"driver": f"{ptxas.release[0]}.0", "sha256": hashlib.sha256(image).hexdigest()}
    return {path.with_suffix(".json"): program.manifest.to_json(**facts).encode()} | files


def folder_of(name: str, programs: Sequence[Program], *, cubin: bool, header: bool) -> dict[Path, bytes]:
    """Return the files of one kernel on several targets, by their paths inside the output folder."""
    files: dict[Path, bytes] = {}
    alike: dict[object, list[Program]] = {}
    for program in sorted(programs, key=lambda program: (program.target.sm, program.target.suffix)):
        files |= files_of(program, Path(program.target.name, f"{name}.ptx"), cubin=cubin)
        alike.setdefault(interface_of(program), []).append(program)
    for group in alike.values() if header else ():
        prefix = name if len(alike) == 1 else f"{name}_{group[0].target}"
        files[Path(f"{prefix}.h")] = c_header(prefix, group).encode()
    return files


def name_of(program: Program) -> str:
    """Return a kernel's name as it goes on files and C functions: its entry's, less what C does not allow."""
    assert program.manifest
    entry = program.manifest.entry
    name = re.sub(r"\W", "_", entry, flags=re.ASCII)
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}_{hashlib.sha256(entry.encode()).hexdigest()[:8]}"  # A mangled C++ template.
