"""Timing work on a GPU."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from ptxgen.driver.declarations import Constant
from ptxgen.runtime.cuda import Gpu

WARM_UP = 5


class Times(NamedTuple):
    """In microseconds."""

    median: float
    fastest: float
    slowest: float


def time_on(gpu: Gpu, work: Callable[[], object], runs: int) -> Times:
    """`work` goes to the default stream, each run between two events.

    Before each, an array of twice the L2 cache is cleared. That empties the cache, and keeps the GPU busy while the
    host gives it the run, so the host's own time stays out of the figure.
    """
    l2_bytes = gpu._backend.context.attribute(Constant.DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
    sweep, pairs = (
        gpu.empty(2 * l2_bytes, "u8"),
        [(gpu.event(timing=True), gpu.event(timing=True)) for _ in range(runs)],
    )
    for _ in range(WARM_UP):
        work()
    for start, end in pairs:
        gpu.clear(sweep)
        start.record()
        work()
        end.record()
    times = [1000 * end.milliseconds_since(start) for start, end in pairs]
    return Times(statistics.median(times), min(times), max(times))
