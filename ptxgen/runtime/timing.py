"""Timing work on a GPU."""

import numbers
import statistics
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ptxgen.driver.declarations import Constant
from ptxgen.errors import InputError, NoGpuError
from ptxgen.runtime import foreign
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.device import Device
from ptxgen.runtime.select import get_device, requested_name

WARM_UP, MAX_RUNS = 5, 10_000


class Times(NamedTuple):
    """The times of several runs of the same work, in microseconds."""

    median: float
    fastest: float
    slowest: float


def measure(work: Callable[[], object], *, runs: int = 100, device: Device | str | None = None) -> Times:
    """Time the GPU work that calling `work` enqueues, over `runs` calls with a cold L2 cache, after five to warm up.

    `work` may launch anything on the current stream: ptxgen's if one is entered, and otherwise torch's or the default
    one. Without a GPU this raises `NoGpuError`, since the simulator's speed says nothing about a GPU's.
    """
    if not callable(work):
        raise InputError(f"measure takes a function to call, such as lambda: function.launch(...), not {work!r}.")
    require_runs(runs)
    gpu = device if isinstance(device, Device) else get_device(requested_name(device) or "cuda")
    if not isinstance(gpu, Gpu):
        raise NoGpuError(f'Nothing is timed on {gpu}, whose speed says nothing about a GPU\'s; pass device="cuda".')
    with _callers_stream(gpu):
        gpu._waitable(None, "Timing")
        return time_on(gpu, work, runs)


def require_runs(runs: object) -> None:
    if not isinstance(runs, numbers.Integral) or not 1 <= int(runs) <= MAX_RUNS:
        raise InputError(f"runs must be a whole number from 1 to {MAX_RUNS:,}, not {runs!r}.")


def _callers_stream(gpu: Gpu) -> AbstractContextManager[object]:
    """Make torch's stream current where it is in use, so that the events lie on the same stream as torch's work."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if gpu._thread.stream is None and cuda and cuda.is_initialized():
        return gpu.stream(foreign.torch_stream(gpu._backend.place)())
    return nullcontext()


def time_on(gpu: Gpu, work: Callable[[], object], runs: int) -> Times:
    """Time each call of `work` between two events on the current stream.

    Before each call, an array of twice the L2 cache's size is cleared. That empties the cache, and keeps the GPU busy
    while the host enqueues the work, so that the host's own time stays out of the figure.
    """
    l2_bytes = gpu._backend.context.attribute(Constant.DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
    sweep = gpu.empty(2 * l2_bytes, "u8")
    pairs = [(gpu.event(timing=True), gpu.event(timing=True)) for _ in range(runs)]
    for _ in range(WARM_UP):
        work()
    for start, end in pairs:
        gpu.clear(sweep)
        start.record()
        work()
        end.record()
    times = [1000 * end.milliseconds_since(start) for start, end in pairs]
    return Times(statistics.median(times), min(times), max(times))
