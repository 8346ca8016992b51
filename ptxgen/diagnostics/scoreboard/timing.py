"""Timing calls of torch and of ours alike, on torch's current GPU."""

import statistics
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from ptxgen.diagnostics.scoreboard.cases import Call

_REPLAYS, _WARM_UP = 11, 2
_FEWEST_CALLS, _MOST_CALLS, _LEAST_MICROSECONDS = 4, 256, 500
_EAGER_CALLS = 1000
_PAUSE_SECONDS = 0.05
"""So that one side does not start on a chip that the last one has heated."""


def in_graph(calls: Sequence[Call]) -> tuple[float, Any]:
    """Return the GPU's microseconds for one call, and what the first call computed when its graph was replayed.

    The graph goes round the calls until it lasts long enough for its own launch to be small beside it.
    """
    rounds = -(-_FEWEST_CALLS // len(calls))
    microseconds, result = _replayed([*calls] * rounds)
    wanted = min(_MOST_CALLS, int(_LEAST_MICROSECONDS / max(microseconds, 1))) // len(calls)
    return _replayed([*calls] * wanted) if wanted > rounds else (microseconds, result)


def _replayed(calls: Sequence[Call]) -> tuple[float, Any]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # Libraries set up a stream at its first use, which a capture does not allow.
        for call in calls:
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = calls[0]()
        for call in calls[1:]:
            call()
    if isinstance(result, torch.Tensor):
        result.zero_()  # Its memory may hold another kernel's right answer.
    time.sleep(_PAUSE_SECONDS)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    marks[0].record()
    for mark in marks[1:]:  # The host runs ahead, so its time to launch a graph is not counted.
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [1000 * start.elapsed_time(end) / len(calls) for start, end in pairwise(marks)]
    return statistics.median(times[_WARM_UP:]), result


def on_host(calls: Sequence[Call]) -> tuple[float, Any]:
    """Return the host's microseconds for one eager call, the best of three runs, and the call's result."""
    call, times = calls[0], []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_EAGER_CALLS):
            result = call()
        times.append(1e6 * (time.perf_counter() - start) / _EAGER_CALLS)
    return min(times), result


def copy_rate(device: str, nbytes: int) -> float:
    """Return the bytes that an elementwise kernel reads and writes in a microsecond, on tensors of `nbytes`."""
    source = torch.randn(nbytes // 2, device=device, dtype=torch.bfloat16)
    target = torch.empty_like(source)
    return 2 * nbytes / in_graph([lambda: torch.neg(source, out=target)])[0]
