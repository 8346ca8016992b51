"""The tuning results that are kept in the cache folder. One that cannot be read or written is measured again."""

import hashlib
import json
from collections.abc import Sequence

from ptxgen.ir.program import Program
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.timing import Times
from ptxgen.toolchain.cache import Entry
from ptxgen.tuning.results import Candidate


def code_of(program: Program | None) -> str:
    """Return a digest of a candidate's PTX, or an empty text for one that could not be built."""
    return hashlib.sha256(program.ptx.encode()).hexdigest() if program else ""


class KeptResult:
    """The result for one model of GPU and one problem. It holds the digest of each candidate's code."""

    def __init__(self, gpu: Gpu, problem: str) -> None:
        self._entry = Entry("tuned", gpu._backend.context.name, gpu.target.name, problem)

    def read(self) -> tuple[tuple[Candidate, ...], list[str]] | None:
        """Return the candidates and their digests, or None if there is no intact result."""
        if not (body := self._entry.read()):
            return None
        rows, codes = json.loads(body)
        return tuple(
            Candidate(params, why, count, times and Times(*times)) for params, why, count, times in rows
        ), codes

    def write(self, candidates: Sequence[Candidate], codes: Sequence[str]) -> None:
        rows = [(dict(each.params), each.dropped, each.registers, each.times) for each in candidates]
        self._entry.write(json.dumps([rows, codes]).encode())
