"""Moving a fragment's values between the lanes of a warp: reductions, and trades that lengthen each lane's runs."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError, unknown
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import u32
from ptxgen.tiles.partition import Partition
from ptxgen.tiles.thread import Thread

Values = Sequence[Reg[Any]]
_LANE_BITS = 1, 2, 4, 8, 16


def _operation(k: Builder, op: str) -> Callable[[Any, Any], Reg[Any]]:
    choices: dict[str, Any] = {"add": operator.add, "max": k.max, "min": k.min}
    if op not in choices:
        raise BuildError(unknown("reduction", op, choices).message)
    return choices[op]


def _lane_steps(partition: Partition) -> dict[int, tuple[int, ...]]:
    """Return how far each bit of the lane's number moves its values, for the bits that move all values alike."""
    threads, numbers, steps = partition.threads, np.arange(len(partition.threads)), {}
    for bit in _LANE_BITS if len(threads) % WARP_SIZE == 0 else ():
        if (threads[numbers | bit] - threads[numbers & ~bit] == threads[bit]).all():
            steps[bit] = tuple(threads[bit].tolist())
    return steps


def fold(k: Builder, partition: Partition, values: Values, op: str, axis: int) -> tuple[Partition, Values]:
    if axis not in (0, 1):
        raise BuildError(f"A fragment has the axes 0 and 1, not {axis!r}.")
    lines: dict[int, list[Reg[Any]]] = {}
    for line, value in zip(partition.values[:, 1 - axis].tolist(), values, strict=True):
        lines.setdefault(line, []).append(value)
    offsets = np.zeros((len(lines), 2), int)
    offsets[:, 1 - axis] = list(lines)
    return evolve(partition, values=offsets), [functools.reduce(_operation(k, op), line) for line in lines.values()]


def reduce(k: Builder, folded: Partition, values: Values, op: str, axis: int) -> tuple[Partition, Values]:
    along = {bit: step for bit, step in _lane_steps(folded).items() if step[axis] and not step[1 - axis]}
    if folded.threads[np.arange(len(folded.threads)) & ~sum(along), axis].any():
        raise BuildError(
            f"Several warps hold each {('column', 'row')[axis]} of {folded}, so shuffles cannot reduce it.\n"
            "Give each warp whole ones, or pass it through a shared tile."
        )
    for bit in along:
        values = [_operation(k, op)(value, k.shfl("bfly", value, bit)) for value in values]
    return folded.coarsened((folded.shape[0], 1) if axis else (1, folded.shape[1])), values


class Trade(NamedTuple):
    """An exchange in which lanes without `lane_bit` give the second half of their values for their partners' first."""

    lane_bit: int
    halves: tuple[list[int], list[int]]
    result: Partition


def plan_trade(partition: Partition, step: int, run: int) -> Trade | None:
    """Return a trade that brings each lane the values `step` columns on from its own, or None if there is none.

    A lane keeps its values within `run` columns. It gives up the nearest others in the row, so that neighbouring lanes
    still write neighbouring memory.
    """
    lane_bit = next((bit for bit, moved in _lane_steps(partition).items() if moved == (0, step)), None)
    values, numbers = partition.values, np.arange(len(partition.threads))
    for row, column in sorted(partition.positions) if lane_bit else ():
        distance = row or column
        if (row and column) or distance.bit_count() != 1 or (not row and column < run):
            continue
        first = np.flatnonzero(values[:, int(not row)] & distance == 0)
        second = [partition.positions.get(tuple(offset), -1) for offset in (values[first] + (row, column)).tolist()]
        if lane_bit and 2 * len(first) == len(values) and -1 not in second:
            threads = partition.threads + (numbers & lane_bit > 0)[:, None] * np.array([row, column - step])
            traded = np.concatenate([values[first], values[first] + (0, step)])
            return Trade(lane_bit, (first.tolist(), second), evolve(partition, threads=threads, values=traded))
    return None


def trade(thread: Thread, lane_bit: int, first: Values, second: Values) -> tuple[list[Reg[Any]], list[Reg[Any]]]:
    k, is_upper = thread.k, thread.index & lane_bit != 0
    lower, upper = [], []
    for a, b in zip(first, second, strict=True):
        received = k.shfl("bfly", k.selp(a, b, is_upper).view(u32), lane_bit).view(a.type)
        lower.append(k.selp(received, a, is_upper))
        upper.append(k.selp(b, received, is_upper))
    return lower, upper
