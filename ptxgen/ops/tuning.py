"""Choosing among a launch record's candidates with the autotuner, which remembers the fastest in the cache."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from ptxgen.kernels.launch import Launch
from ptxgen.ops import replays
from ptxgen.ops.building import cached_build
from ptxgen.ops.homes import OnDevice
from ptxgen.ops.launching import Runner, Workspace, runner_for
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.device import Device
from ptxgen.tuning.results import best_index
from ptxgen.tuning.search import TOLERANCE, Entrant, Prepared, Search
from ptxgen.tuning.store import KeptResult, code_of

CANDIDATES, RUNS = 8, 20


class Choice:
    """Which candidate of a record runs on a device: the fastest if that is known, and otherwise the first.

    All calls that come to one record share one choice, so tuning in one shape of the problem serves every other.
    """

    def __init__(self, device: Device, launch: Launch) -> None:
        self._device, self._candidates = device, launch.candidates[:CANDIDATES]
        remembered = self._recall()
        self.runner: Runner = runner_for(device, remembered or launch)
        self._is_final = bool(remembered or not launch.alternatives)

    def _entry(self, gpu: Gpu) -> KeptResult:
        return KeptResult(gpu, "\n".join(map(str, self._candidates)))

    def _recall(self) -> Launch | None:
        """Only the winner's code is compared with the kept result, since building them all would delay a first call."""
        gpu = self._device
        if not (isinstance(gpu, Gpu) and len(self._candidates) > 1 and (kept := self._entry(gpu).read())):
            return None
        candidates, codes = kept
        winner = self._candidates[best := best_index(candidates)]
        return winner if code_of(cached_build(winner.kernel, gpu.target, winner.params)) == codes[best] else None

    def tune(self, given: Mapping[str, Any], home: OnDevice) -> None:
        """Time the first few candidates on these arguments, unless that has been done or there is no GPU."""
        if not self._is_final and isinstance(gpu := self._device, Gpu):
            self.runner, self._is_final = runner_for(gpu, self._recall() or self._measure(gpu, given, home)), True
            replays.forget()

    def _measure(self, gpu: Gpu, given: Mapping[str, Any], home: OnDevice) -> Launch:
        """A quantised result is not compared, since another order of summing may change its codes."""
        outputs = {} if "out_scales" in given else {"out": given["out"]}

        def entrant(launch: Launch) -> Entrant:
            return Entrant(
                launch.params,
                build=partial(cached_build, launch.kernel, gpu.target, launch.params),
                load=lambda _: runner_for(gpu, launch).function,
                prepare=lambda _: Prepared(partial(runner_for(gpu, launch), given), outputs),
            )

        search = Search(gpu, list(map(entrant, self._candidates)))
        with Workspace(gpu, home):
            candidates = search.run(runs=RUNS, check=True, tolerance=TOLERANCE, allow_spills=True)
        self._entry(gpu).write(candidates, search.codes)
        return self._candidates[best_index(candidates)]


choice_for = lru_cache(maxsize=4096)(Choice)
