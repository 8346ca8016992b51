"""The worker process: it checks and times one side of a case at a time, and sends each fact as soon as it has it."""

import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from ptxgen.diagnostics.scoreboard import attention, experts, products, rows, timing
from ptxgen.diagnostics.scoreboard.cases import Case, Contest, Maker, Side
from ptxgen.diagnostics.scoreboard.report import CANDIDATE, COPY, INPUTS, OURS, PEER, YARDSTICK, Facts, Key, Settings
from ptxgen.driver.declarations import Constant
from ptxgen.kernels.launch import Launch
from ptxgen.ops.launching import Runner, intercepting, runner_for
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.select import get_device

_COPY_BYTES = 1 << 30
_CACHES_OF_INPUT = 3


def all_cases(small: bool) -> list[Case]:
    return [case for module in (products, rows, attention, experts) for case in module.cases(small)]


def work(pipe: Connection, settings: Settings, known: dict[Key, Facts], cache_folder: str) -> None:
    """Measure what is not yet `known`. An empty `cache_folder` makes each operation take its default kernel."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and ends this process.
    os.dup2(2, 1)  # What libraries print must stay out of the JSON.
    os.environ.update(PTXGEN_DEVICE=settings.device, PTXGEN_CACHE_DIR=cache_folder)
    Worker(settings, known, pipe.send).run()


class Worker:
    """It sends `(key, None)` before each step, `(key, facts)` with each finding, and at the end `None`.

    After a failure that may have spoilt the CUDA context it raises SystemExit, and another worker goes on from there.
    """

    def __init__(self, settings: Settings, known: dict[Key, Facts], send: Callable[[Any], None]) -> None:
        self._settings, self._known, self._send = settings, known, send
        self._device = device = get_device(settings.device)
        self._make, self._is_timed, self._is_capturing = Maker("cpu", 0), isinstance(device, Gpu), False
        if isinstance(device, Gpu):
            torch.cuda.set_device(device.name)
            l2_bytes = device._backend.context.attribute(Constant.DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
            self._make = Maker(device.name, 0 if settings.small else _CACHES_OF_INPUT * l2_bytes)

    def run(self) -> None:
        """The candidates come last, since they take the longest and matter least if the run is cut short."""
        cases = [case for case in all_cases(self._settings.small) if self._settings.wants(case.name)]
        if self._is_timed:
            self._step(
                COPY, lambda: iter([{"bytes_per_microsecond": timing.copy_rate(self._make.device, _COPY_BYTES)}])
            )
        for steps in (self._sides, self._candidates):
            for case in cases:
                steps(case)
        self._send(None)

    def _step(self, key: Key, findings: Callable[[], Iterator[Facts]]) -> None:
        if key not in self._known:
            with self._attempt(key):
                for facts in findings():
                    self._tell(key, facts)

    def _tell(self, key: Key, facts: Facts) -> None:
        self._known.setdefault(key, {}).update(facts)
        self._send((key, facts))

    @contextmanager
    def _attempt(self, key: Key) -> Iterator[None]:
        self._send((key, None))
        try:
            yield
            self._synchronize()
        except Exception as error:
            self._tell(key, {"failed": " ".join(f"{type(error).__name__}: {error}".split())[:400]})
            if key[1] != PEER:
                traceback.print_exc(limit=-4)
            try:
                self._synchronize()
            except RuntimeError:
                raise SystemExit from None
            if self._is_capturing:  # A capture that fails leaves torch's allocator and generator expecting its end.
                raise SystemExit from None

    def _synchronize(self) -> None:
        if self._is_timed:
            torch.cuda.synchronize()

    def _contest(self, case: Case) -> Contest | None:
        """Make a case's inputs, the same ones each time. Returns None if that fails, or has failed before."""
        key = case.name, INPUTS, ""
        if "failed" not in self._known.get(key, {}):
            with self._attempt(key):
                torch.manual_seed(0)
                contest = case.contest(self._make, *case.arguments)
                facts = {"bytes": contest.nbytes, "operations": contest.operations, "tolerance": contest.tolerance}
                self._tell(key, facts)
                return contest
        return None

    def _sides(self, case: Case) -> None:
        key = case.name, INPUTS, ""
        if self._known.get(key, {}).get("finished"):
            return
        if contest := self._contest(case):
            self._step((case.name, OURS, ""), partial(self._ours, contest, _reference(contest), None))
            for role, sides in [(PEER, contest.peers), (YARDSTICK, contest.yardsticks)]:
                for name, side in sides.items():
                    self._step((case.name, role, name), partial(self._peer, contest, side))
        self._tell(key, {"finished": True})

    def _candidates(self, case: Case) -> None:
        """The default is timed again as the first, so that all are timed in the same minute."""
        listed = self._known.get((case.name, OURS, ""), {}).get("kernels", [])[: self._settings.candidates]
        keys = [(case.name, CANDIDATE, text) for text in listed]
        if len(keys) > 1 and not all(key in self._known for key in keys) and (contest := self._contest(case)):
            reference = _reference(contest)
            for key in keys:
                self._step(key, partial(self._ours, contest, reference, key[2]))

    def _ours(self, contest: Contest, reference: Callable[[], Any], kernel: str | None) -> Iterator[Facts]:
        """Check and time our side, with the candidate whose text is `kernel` in place of the default."""
        expected, calls = reference(), [contest.ours(each) for each in contest.inputs]
        with_choices: list[Launch] = []

        def choose(runner: Runner) -> Runner:
            with_choices.extend([runner.launch] if runner.launch.alternatives else [])
            chosen = [each for each in runner.launch.candidates if kernel and str(each) == kernel]
            return runner_for(self._device, chosen[0]) if chosen else runner

        with intercepting(choose):
            result = calls[0]()
        facts: Facts = {"error": _error(contest.checked(result), expected)}
        if with_choices and not (kernel or contest.eager):
            facts["kernels"] = [str(each) for each in with_choices[0].candidates]
        yield facts
        if self._is_timed:
            with intercepting(choose) if kernel else nullcontext():
                microseconds, result = self._time(contest, calls)
            error = _error(contest.checked(result), expected)
            yield {"microseconds": microseconds, "error": max(facts["error"], error)}

    def _peer(self, contest: Contest, peer: Side) -> Iterator[Facts]:
        calls = [peer(each) for each in contest.inputs]
        calls[0]()
        yield {"microseconds": self._time(contest, calls)[0]} if self._is_timed else {}

    def _time(self, contest: Contest, calls: list[Any]) -> tuple[float, Any]:
        self._is_capturing = not contest.eager
        measured = (timing.on_host if contest.eager else timing.in_graph)(calls)
        self._is_capturing = False
        return measured


def _reference(contest: Contest) -> Callable[[], torch.Tensor]:
    return cache(lambda: contest.reference(contest.inputs[0]).float())


def _error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over that of `expected`: infinite for another shape, or where a value is NaN."""
    if result.shape != expected.shape:
        return torch.inf
    ratio = (result.float() - expected).norm() / expected.norm().clamp(min=1e-30)
    return float(ratio.nan_to_num(torch.inf, torch.inf))
