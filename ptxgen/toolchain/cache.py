"""The cache on disk. It never raises: an entry that cannot be read is made again, and a failed write is skipped."""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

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
    if chosen := os.environ.get("PTXGEN_CACHE_DIR", "").strip():
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("ptxgen")


class Entry:
    """A file in one folder of the cache, named by a digest of `key`. It holds a checksum, and then its body."""

    def __init__(self, folder: str, *key: str) -> None:
        self._key = hashlib.sha256("\0".join([_FORMAT, *key]).encode(errors="surrogatepass"))
        self._path = cache_folder() / folder / self._key.hexdigest()

    def _checksum(self, body: bytes) -> bytes:
        return hashlib.sha256(self._key.digest() + body).digest()

    def read(self) -> bytes | None:
        """Return the body, or None if the file is absent or damaged."""
        with suppress(OSError):
            stored = self._path.read_bytes()
            if stored[:_DIGEST_BYTES] == self._checksum(body := stored[_DIGEST_BYTES:]):
                with suppress(OSError):
                    self._path.touch()
                return body
        return None

    def write(self, body: bytes) -> None:
        with suppress(InputError, OSError):
            write_files({self._path: self._checksum(body) + body})
            _prune(self._path.parent)


def cached_assembly(assembler: Assembler, program: Program, target: Target) -> Assembly:
    """Return a program's assembly, from the cache if it is there. An entry's body is the log, a NUL and the cubin."""
    entry = Entry("cubins", assembler.name, assembler.build, target.name, program.ptx)
    if body := entry.read():
        log, _, cubin = body.partition(b"\0")
        return assembly_of(program, cubin, log.decode())
    assembly = assembler.assemble(program, target)
    entry.write(assembly.log.replace("\0", "").encode() + b"\0" + assembly.cubin)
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
