"""Recordings of what a GPU returned for the probes, and replaying them on the simulator.

A recording is an `.npz` file. For each probe NAME it holds `NAME|ptx` (bytes), `NAME|launch` (blocks and threads),
`NAME|out` (what the GPU wrote) and `NAME|in` (the key of its input array). `gpu` names the card. It holds its kernels
and inputs, so it can still be replayed after the probes have changed.
"""

import hashlib
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxgen.diagnostics.probes import Probe
from ptxgen.diagnostics.selftest import Outcome
from ptxgen.errors import InputError, PtxgenError
from ptxgen.files import read_bytes
from ptxgen.ir.program import Program
from ptxgen.isa.targets import Target
from ptxgen.runtime.simulator import Simulator

_MAX_BYTES, _MAX_THREADS = 1 << 30, 1 << 16


class Recording(NamedTuple):
    """Probes, each with what a GPU wrote."""

    gpu: str
    results: list[tuple[Probe, NDArray[Any]]]

    @property
    def target(self) -> Target:
        return Program(self.results[0][0].ptx, "probe.ptx").target

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {"gpu": self.gpu}
        for probe, out in self.results:
            key = hashlib.sha256(repr(probe.inputs.shape).encode() + probe.inputs.tobytes()).hexdigest()[:16]
            parts = {"ptx": probe.ptx.encode(), "launch": (probe.grid, probe.block), "in": key, "out": out}
            arrays |= {key: probe.inputs, **{f"{probe.name}|{part}": value for part, value in parts.items()}}
        np.savez_compressed(file := io.BytesIO(), **arrays)
        return file.getvalue()

    @classmethod
    def read(cls, path: Path) -> "Recording":
        data = io.BytesIO(read_bytes(path))
        try:
            if sum(member.file_size for member in zipfile.ZipFile(data).infolist()) > _MAX_BYTES:
                raise ValueError("it unpacks to more than 1 GiB")
            data.seek(0)
            saved = np.load(data)
            results = [_result(saved, key.removesuffix("|ptx")) for key in saved.files if key.endswith("|ptx")]
            if not results:
                raise ValueError("it holds no probe")
            return cls(str(saved["gpu"]) if "gpu" in saved else "an unnamed GPU", results)
        except Exception as error:  # Damage raises whatever zipfile, zlib and NumPy's parser can.
            raise InputError(f"{path} is not a whole recording, as --record writes it: {str(error)[:200]}") from None


def _result(saved: Any, name: str) -> tuple[Probe, NDArray[Any]]:
    out, inputs, (grid, block) = saved[f"{name}|out"], saved[str(saved[f"{name}|in"])], saved[f"{name}|launch"].tolist()
    if not (0 < grid * block <= _MAX_THREADS and out.dtype.kind == inputs.dtype.kind == "u" and out.ndim == 2):
        raise ValueError(f"the launch or the arrays of {name!r} are not a probe's")
    return Probe(name, saved[f"{name}|ptx"].item().decode(), inputs, np.zeros_like(out), grid, block), out


def is_approximate(name: str) -> bool:
    """Whether the manual only bounds a probe's error, so that the simulator does not claim the GPU's bits."""
    return bool(re.search(r"\.(approx|full)\b", name))


def replay(results: Iterable[tuple[Probe, NDArray[Any]]], target: Target) -> Iterator[Outcome]:
    """Run each probe on the simulator, and yield how its bits differ from the recorded ones."""
    sim = Simulator(target)
    for probe, recorded in results:
        try:
            problem = _difference(probe, probe.run(sim), recorded)
        except PtxgenError as error:
            problem = error.render()
        yield Outcome(f"probe: {probe.name}", problem, problem and probe.ptx)


def _difference(probe: Probe, simulated: NDArray[Any], recorded: NDArray[Any]) -> str | None:
    if not len(places := np.argwhere(simulated != recorded)):
        return None
    row, lane = places[0]
    where = f"at [{row}, {lane}]"
    if "mma" not in probe.name and probe.inputs.shape[1:] == recorded.shape[1:]:
        where = "for " + ", ".join(f"{value:#x}" for value in probe.inputs[:, lane].tolist())
    return (
        f"{len(places)} of {recorded.size} results differ; {where} the simulator gives {simulated[row, lane]:#x}, "
        f"and the GPU gave {recorded[row, lane]:#x}."
    )
