"""The cache of cubins on disk. It never fails: what cannot be read is made again, and what cannot be written is not."""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

from ptxgen.errors import InputError
from ptxgen.files import write_files
from ptxgen.ir.program import Program
from ptxgen.isa.targets import Target
from ptxgen.toolchain.assemblers import Assembler
from ptxgen.toolchain.ptxas import Assembly, assembly_of

MAX_BYTES = 1 << 30

_FORMAT = "1"
_DIGEST_BYTES = 32
_DRAFT_SECONDS = 3600


def cache_folder() -> Path:
    chosen = os.environ.get("PTXGEN_CACHE_DIR", "").strip()
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("ptxgen")


def cached_assembly(assembler: Assembler, program: Program, target: Target) -> Assembly:
    """An entry is a digest of its key and of the rest, the log, a NUL, and the cubin."""
    key = hashlib.sha256("\0".join([_FORMAT, assembler.name, assembler.build, target.name, program.ptx]).encode())

    def digest(body: bytes) -> bytes:
        return hashlib.sha256(key.digest() + body).digest()

    path = cache_folder() / "cubins" / key.hexdigest()
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == digest(body := entry[_DIGEST_BYTES:]):
            log, _, cubin = body.partition(b"\0")
            with suppress(OSError):
                path.touch()
            return assembly_of(program, cubin, log.decode())
    assembly = assembler.assemble(program, target)
    body = assembly.log.replace("\0", "").encode() + b"\0" + assembly.cubin
    with suppress(InputError, OSError):
        write_files({path: digest(body) + body})
        _prune(path.parent)
    return assembly


def _prune(folder: Path) -> None:
    """Remove the entries that were used longest ago, and the drafts of processes that were killed."""
    entries = []
    for path in folder.iterdir():
        with suppress(OSError):  # Another process may be at it too.
            status = path.stat()
            if re.fullmatch("[0-9a-f]{64}", path.name):
                entries.append((status.st_mtime, status.st_size, path))
            elif re.fullmatch(r"\.[0-9a-f]{32}\.tmp", path.name) and time.time() - status.st_mtime > _DRAFT_SECONDS:
                path.unlink()
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        if (kept := kept + size) > MAX_BYTES:
            path.unlink(missing_ok=True)
