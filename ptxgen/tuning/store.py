"""The tuning results that are kept in the cache folder. One that cannot be read or written is measured again."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress

from ptxgen.errors import InputError
from ptxgen.files import read_text, write_files
from ptxgen.ir.program import Program
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.timing import Times
from ptxgen.toolchain.cache import cache_folder
from ptxgen.tuning.results import Candidate, best_index


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def code_of(program: Program | None) -> str:
    """Return a digest of a candidate's PTX, or an empty text for one that could not be built."""
    return _digest(program.ptx) if program else ""


class Entry:
    """The result for one model of GPU and one problem. It holds the digest of each candidate's code."""

    def __init__(self, gpu: Gpu, problem: str) -> None:
        self._path = cache_folder() / "tuned" / _digest(f"{gpu._backend.context.name}\n{gpu.target}\n{problem}")

    def read(self) -> tuple[tuple[Candidate, ...], list[str]] | None:
        """Return the candidates and their digests, or None if there is no intact entry."""
        try:
            rows = json.loads(read_text(self._path))
            candidates = tuple(
                Candidate(params, dropped, registers, times and Times(*map(float, times)))
                for _, params, dropped, registers, times in rows
            )
            return (candidates, [row[0] for row in rows]) if candidates[best_index(candidates)].times else None
        except (ValueError, TypeError):  # InputError and JSON's errors are among these.
            return None

    def write(self, candidates: Sequence[Candidate], codes: Sequence[str]) -> None:
        rows = [
            (code, dict(c.params), c.dropped, c.registers, c.times) for code, c in zip(codes, candidates, strict=True)
        ]
        with suppress(InputError):
            write_files({self._path: json.dumps(rows).encode()})
