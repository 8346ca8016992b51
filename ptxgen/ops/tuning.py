"""Timing a GEMM's candidates on a GPU, and remembering the fastest in the cache folder."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ptxgen.errors import InputError
from ptxgen.files import read_text, write_files
from ptxgen.kernels.gemm.launch import Launch
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.timing import time_on
from ptxgen.toolchain.cache import cache_folder

CANDIDATES, RUNS = 8, 20


def _describe(launch: Launch) -> str:
    return f"{launch.problem} {launch.plan.options} grid={launch.grid} split_tiles={launch.split_tiles}"


def _path(gpu: Gpu, launches: Sequence[Launch]) -> Path:
    """A result holds for this model of GPU and these very candidates."""
    key = "\n".join([gpu._backend.context.name, *sorted(map(_describe, launches))])
    return cache_folder() / "tuned" / hashlib.sha256(key.encode()).hexdigest()


def recall(gpu: Gpu, launches: Sequence[Launch]) -> Launch | None:
    try:
        text = read_text(_path(gpu, launches)).strip()
    except InputError:
        return None
    return next((launch for launch in launches if _describe(launch) == text), None)


def measure(gpu: Gpu, launches: Sequence[Launch], prepare: Callable[[Launch], Callable[[], object]]) -> Launch:
    """The fastest of the first few."""
    gpu._waitable(None, "Tuning")
    gpu.synchronize()

    def microseconds(launch: Launch) -> float:
        return time_on(gpu, prepare(launch), RUNS).median

    with gpu.stream():
        fastest = min(launches[:CANDIDATES], key=microseconds)
    with suppress(InputError):
        write_files({_path(gpu, launches): f"{_describe(fastest)}\n".encode()})
    return fastest
