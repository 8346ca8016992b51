"""The search behind `autotune` and the library's own tuning: build, load, check and time each candidate."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from attrs import define
from numpy.typing import NDArray

from ptxgen.driver.status import STICKY
from ptxgen.errors import DriverError, InputError, PtxgenError, ToolError
from ptxgen.ir.program import ParamValue, Program
from ptxgen.progress import progress_bar
from ptxgen.runtime.compare import Expectation
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.device import Device
from ptxgen.runtime.function import Function
from ptxgen.runtime.timing import Times, time_on
from ptxgen.toolchain.assemblers import Assembler, get_assembler
from ptxgen.toolchain.cache import cached_assembly
from ptxgen.tuning.results import Candidate
from ptxgen.tuning.store import code_of

TOLERANCE = 0.01
"""How far a float result may be from the reference, as a fraction of the reference's largest magnitude."""

_Results = dict[str, NDArray[Any]]


class Prepared(NamedTuple):
    """A candidate's launch, and the arrays that it may write, by name."""

    run: Callable[[], object]
    outputs: Mapping[str, Any]


@define
class Entrant:
    """A candidate while it is searched. `build` and `load` run on worker threads, and `prepare` on the caller's."""

    params: Mapping[str, ParamValue]
    build: Callable[[], Program]
    load: Callable[[Program], Function]
    prepare: Callable[[Function], Prepared]
    program: Program | None = None
    function: Function | None = None
    dropped: str | None = None
    registers: int | None = None
    times: Times | None = None

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.params, self.dropped, self.registers, self.times)

    @contextmanager
    def dropped_on_error(self) -> Iterator[None]:
        """A kernel refuses parameters with an error of ours, a `ValueError` or an `assert`."""
        try:
            yield
        except (PtxgenError, ValueError, AssertionError) as error:
            if isinstance(error, DriverError) and error.status in STICKY:  # The GPU can run nothing more.
                raise DriverError(f"The candidate {self.candidate} faulted.\n{error}", error.status) from None
            message = error.message if isinstance(error, PtxgenError) else f"{type(error).__name__} {error}"
            self.dropped = " ".join(message.split())


class Search:
    """Builds its entrants when it is made, so that `codes` can be held against a kept result before `run`."""

    def __init__(self, device: Device, entrants: Sequence[Entrant]) -> None:
        self._device, self._entrants = device, entrants
        self._in_parallel("Building", _build)
        self.codes = [code_of(entrant.program) for entrant in entrants]

    def run(self, *, runs: int, check: bool, tolerance: float, allow_spills: bool) -> tuple[Candidate, ...]:
        """Return what became of each entrant. A GPU times them; with `check`, their results are compared first."""
        device = self._device
        device._waitable(None, "Tuning")
        assembler = None
        if not allow_spills:
            with suppress(ToolError):
                assembler = get_assembler("ptxas")
        self._in_parallel("Assembling", lambda entrant: _load(entrant, device, assembler))
        if not (allow_spills or assembler) and isinstance(device, Gpu):
            self._drop_extra_local_memory()

        device.synchronize()
        reference: tuple[Entrant, _Results] | None = None
        with device.stream(), progress_bar("Timing" if isinstance(device, Gpu) else "Checking") as progress:
            for done, entrant in enumerate(usable := self._usable()):
                progress(done, len(usable))
                with entrant.dropped_on_error():
                    assert entrant.function
                    prepared = entrant.prepare(entrant.function)
                    with _restoring(device, prepared.outputs if check or isinstance(device, Gpu) else {}):
                        if check:
                            prepared.run()
                            results = _read(device, prepared.outputs)
                            entrant.dropped = reference and _disagreement(results, *reference, tolerance)
                            reference = reference or (entrant, results)
                        if isinstance(device, Gpu) and not entrant.dropped:
                            entrant.times = time_on(device, prepared.run, runs)
        device.synchronize()
        if not self._usable():
            reasons = {entrant.dropped: entrant.candidate for entrant in reversed(self._entrants)}
            lines = [f"  {candidate}: {reason}" for reason, candidate in reversed(reasons.items())]
            raise InputError("\n".join(["Every candidate was dropped; change the choices or the launch.", *lines[:8]]))
        return tuple(entrant.candidate for entrant in self._entrants)

    def _usable(self) -> list[Entrant]:
        return [entrant for entrant in self._entrants if not entrant.dropped]

    def _in_parallel(self, title: str, step: Callable[[Entrant], None]) -> None:
        """ptxas and the driver's compiler take most of the time, and run outside Python's lock."""

        def guarded(entrant: Entrant) -> None:
            with entrant.dropped_on_error():
                step(entrant)

        usable, pool = self._usable(), ThreadPoolExecutor(os.cpu_count())
        try:
            with progress_bar(title) as progress:
                for done, _ in enumerate(pool.map(guarded, usable), 1):
                    progress(done, len(usable))
        finally:
            pool.shutdown(cancel_futures=True)

    def _drop_extra_local_memory(self) -> None:
        """The driver does not tell spills from local arrays, so local memory beyond the least is taken for a spill."""
        sizes = [(each, each.function.attributes.local_bytes) for each in self._usable() if each.function]
        for entrant, size in sizes:
            if extra := size - min(size for _, size in sizes):
                entrant.dropped = f"It uses {extra} more bytes of local memory than another, so it probably spills."


def _build(entrant: Entrant) -> None:
    entrant.program = entrant.build()


def _load(entrant: Entrant, device: Device, assembler: Assembler | None) -> None:
    assert entrant.program
    if assembler:
        (usage,) = cached_assembly(assembler, entrant.program, device.target).usage.values()
        entrant.registers = usage.registers
        if usage.spill_bytes:
            entrant.dropped = f"It spills {usage.spill_bytes} bytes; allow_spills=True keeps such candidates."
            return
    entrant.function = entrant.load(entrant.program)
    if isinstance(device, Gpu):
        entrant.registers = entrant.function.attributes.registers


def _read(device: Device, arrays: Mapping[str, Any]) -> _Results:
    return {name: device.array(array).numpy() for name, array in arrays.items()}


@contextmanager
def _restoring(device: Device, arrays: Mapping[str, Any]) -> Iterator[None]:
    """Put back what the arrays held, so that each candidate starts alike and the caller's data is left unchanged."""
    before = _read(device, arrays)
    try:
        yield
    finally:
        for name, after in _read(device, arrays).items():
            if after.tobytes() != before[name].tobytes():
                device.copy(arrays[name], device.array(before[name]))


def _disagreement(results: _Results, first: Entrant, expected: _Results, tolerance: float) -> str | None:
    """Return how a candidate's results differ from those of `first`, if they do. Integers must be equal."""
    for name, wanted in expected.items():
        if results[name].shape != wanted.shape:
            return f"Its {name} has another shape than with {first.candidate}; leave workspaces out of outputs=."
        if results[name].tobytes() == wanted.tobytes():
            continue
        slack = 0.0
        with suppress(ValueError):  # It is no float.
            last_place, magnitudes = float(ml_dtypes.finfo(wanted.dtype).eps), np.abs(wanted.astype(np.float64))
            slack = tolerance and max(tolerance, last_place) * magnitudes.max(where=np.isfinite(magnitudes), initial=0)
        if difference := Expectation(f"those of {first.candidate}", wanted, 0, slack).difference(results[name]):
            return f"It disagrees. In {name}, {difference}"
    return None
