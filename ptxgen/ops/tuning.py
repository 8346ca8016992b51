"""Choosing among a launch record's candidates: timing them on a GPU, and remembering the fastest in the cache."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ptxgen.errors import InputError
from ptxgen.files import read_text, write_files
from ptxgen.kernels.launch import Launch
from ptxgen.ops.homes import OnDevice
from ptxgen.ops.launching import Runner, Workspace, runner_for
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.device import Device
from ptxgen.runtime.timing import time_on
from ptxgen.toolchain.cache import cache_folder

CANDIDATES, RUNS = 8, 20


class Choice:
    """Which candidate of a record runs on a device: the fastest if that is known, and otherwise the first.

    All calls that come to one record share one choice, so tuning in one shape of the problem serves every other.
    """

    def __init__(self, device: Device, launch: Launch) -> None:
        self._device, self._candidates = device, launch.candidates
        remembered = self._recall()
        self.runner: Runner = runner_for(device, remembered or launch)
        self._is_final = bool(remembered or not launch.alternatives)

    def _path(self, gpu: Gpu) -> Path:
        """A result holds for this model of GPU and these very candidates."""
        key = "\n".join([gpu._backend.context.name, *sorted(map(str, self._candidates))])
        return cache_folder() / "tuned" / hashlib.sha256(key.encode()).hexdigest()

    def _recall(self) -> Launch | None:
        if not isinstance(self._device, Gpu) or len(self._candidates) == 1:
            return None
        try:
            text = read_text(self._path(self._device)).strip()
        except InputError:
            return None
        return next((launch for launch in self._candidates if str(launch) == text), None)

    def tune(self, given: Mapping[str, Any], home: OnDevice) -> None:
        """Time the first few candidates on these arguments, unless that has been done or there is no GPU."""
        if not self._is_final and isinstance(gpu := self._device, Gpu):
            self.runner, self._is_final = runner_for(gpu, self._recall() or self._measure(gpu, given, home)), True

    def _measure(self, gpu: Gpu, given: Mapping[str, Any], home: OnDevice) -> Launch:
        gpu._waitable(None, "Tuning")
        gpu.synchronize()

        def microseconds(launch: Launch) -> float:
            return time_on(gpu, partial(runner_for(gpu, launch), given), RUNS).median

        with gpu.stream(), Workspace(gpu, home):
            fastest = min(self._candidates[:CANDIDATES], key=microseconds)
        with suppress(InputError):
            write_files({self._path(gpu): f"{fastest}\n".encode()})
        return fastest


choice_for = lru_cache(maxsize=4096)(Choice)
