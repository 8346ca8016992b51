"""A thread's place among those that share some tiles."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import u32
from ptxgen.layout.layout import fit
from ptxgen.layout.nested import Index
from ptxgen.layout.swizzle import NO_SWIZZLE, Swizzle
from ptxgen.tiles.partition import Partition, Table

WARPGROUP = 4 * WARP_SIZE

_Value = TypeVar("_Value")


def declared_threads(k: Builder) -> int | None:
    """Return the threads of a block along x, or None if the kernel does not fix its block."""
    return k._emitter.unit.tuning.get("reqntid", (None,))[0]


def declared_cluster(k: Builder) -> tuple[int, ...]:
    """Return the blocks of a cluster along x, y and z, which are all 1 if the kernel declares no cluster."""
    return k._emitter.unit.tuning.get("reqnctapercluster", (1, 1, 1))


def require_pairs(k: Builder) -> None:
    """Raise a `BuildError` unless the kernel's blocks come in pairs."""
    if math.prod(cluster := declared_cluster(k)) % 2:
        raise BuildError(f"A pair is two blocks of a cluster, and this kernel's is {cluster}; declare cluster=2.")


def uniform(k: Builder, value: Reg[u32]) -> Reg[u32]:
    """Return a value that the whole warp shares, in a form that lets ptxas keep it in a uniform register."""
    return k.shfl("idx", value, 0)


class Thread:
    """One of `count` threads that share some tiles, with the arithmetic that gives its addresses from its `index`.

    Offsets are computed on the host for all threads, and then fitted as arithmetic on `index`. That is emitted where
    this object was made, ahead of any loop. Offsets that differ by the same constant in every thread share a register,
    even through a swizzle, and the constant goes into the instruction.
    """

    __slots__ = ("_known", "_place", "count", "index", "k")

    def __init__(self, k: Builder, count: int, index: Reg[u32] | None = None) -> None:
        if index is not None and index.type is not u32:
            raise BuildError(f"A thread's number is a u32, not {index!r}.")
        if index is None and (block := declared_threads(k)) and block < count:
            raise BuildError(f"{count} threads share this tile, and a block has {block} along x; give block={count}.")
        self.k, self.count, self.index = k, count, k.tid.x if index is None else index.get()
        self._place = k._emitter.bookmark()
        self._known: dict[object, Any] = {}

    def once(self, key: object, compute: Callable[[], _Value]) -> _Value:
        """Return what `compute` gave for `key`. It runs only the first time, and emits ahead of any loop."""
        if key not in self._known:
            with self.k._emitter.back_at(self._place):
                self._known[key] = compute()
        return self._known[key]

    def offset(self, plain: Table, swizzle: Swizzle = NO_SWIZZLE) -> tuple[Index, int] | None:
        """Return `swizzle(plain[index])` as a register plus a constant, or None if no layout gives `plain`."""
        plain = np.resize(plain, self.count)
        final, start = swizzle(plain), int(plain[0])
        key = (final - final[0]).tobytes()
        if key not in self._known:
            layout = fit((plain - start).tolist())
            if layout is None or any(stride < 0 for _, stride in layout.leaves):
                return None
            start %= swizzle.period
            self.once(key, lambda: (swizzle(layout(self.index) + start), swizzle(start)))
        register, included = self._known[key]
        return register, int(final[0]) - included

    def corner(self, partition: Partition) -> tuple[Index, Index]:
        """Return this thread's row and column in `partition.threads`."""
        row, column = (self.offset(partition.threads[:, axis]) for axis in (0, 1))
        if row is None or column is None:
            raise BuildError(f"No layout gives the order of the threads in {partition}.")
        return row[0] + row[1], column[0] + column[1]
