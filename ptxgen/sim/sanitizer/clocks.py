"""Vector clocks, with a row for each warp: which earlier accesses the warp is known to come after.

An access leaves a mark, which packs its channel, time, kind and thread. Every simplification here assumes more order
than there is, so it can hide a race but never invent one.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ptxgen.errors import InputError
from ptxgen.ir.nodes import Instruction
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch, Launch
from ptxgen.sim.order import CHANNELS, Order, channel_of
from ptxgen.sim.semantics.barriers import active_leaders, leaders
from ptxgen.sim.storage import Array, Mask

KIND_SHIFT, TIME_SHIFT, CHANNEL_SHIFT = 28, 31, 58
THREAD = (1 << KIND_SHIFT) - 1
_TIME = (1 << (CHANNEL_SHIFT - TIME_SHIFT)) - 1
BY_TENSOR_CORE = CHANNELS + 1 << CHANNEL_SHIFT
"""The last channel, whose bits are all set, marks an access that a thread has left to the tensor core."""
ON_TENSOR_CORE = ("tcgen05.mma", "tcgen05.cp")
_ASYNC = ("cp.async.bulk", "cp.reduce.async.bulk", "wgmma", *ON_TENSOR_CORE, "clusterlaunchcontrol")


def time_of(marks: Array) -> Array:
    return marks >> TIME_SHIFT & _TIME


def kind_of(marks: Array) -> Array:
    return marks >> KIND_SHIFT & 7


def is_async(spelling: str) -> bool:
    """Return whether an instruction reaches its data through the async proxy."""
    return spelling.startswith(_ASYNC)


@lru_cache(maxsize=1 << 12)
def _is_generic(spelling: str) -> bool:
    """An mbarrier is reached from both proxies with no fence, so its accesses count as neither's.

    Neither does the address that `tcgen05.alloc` writes, whose place Triton hands to TMA with no fence.
    """
    return not spelling.startswith((*_ASYNC, "mbarrier", "cp.async.mbarrier", "tcgen05.commit", "tcgen05.alloc"))


class Timeline:
    """The accesses of a launch, in the order in which they were run."""

    def __init__(self, launch: Launch) -> None:
        if math.prod(launch.grid) * launch.lanes_per_block > THREAD + 1:
            raise InputError(f"The sanitiser takes {THREAD + 1:,} threads at most; use a smaller grid.")
        self.instructions = [Instruction("")]
        self.released = np.zeros(math.prod(launch.clusters), np.int32)
        """When each cluster last made its accesses known to the others."""
        self.proxied = np.zeros_like(self.released)
        """When each cluster last ran a proxy fence on global memory."""
        self._generic = bytearray(1)

    @property
    def next(self) -> int:
        return len(self.instructions)

    def tick(self, instruction: Instruction) -> int:
        if self.next == _TIME:
            raise InputError(f"The sanitiser follows {_TIME:,} memory instructions at most; use a smaller launch.")
        self.instructions.append(instruction)
        self._generic.append(_is_generic(instruction.spelling))
        return self.next - 1

    def are_generic(self, marks: Array) -> Mask:
        """Return which marks were left through the generic proxy."""
        return np.frombuffer(self._generic, np.bool_).take(time_of(marks))


class Clocks(Order):
    """A column for each warp of the cluster, one for the other clusters, and one for each channel of copies.

    A kernel that uses `tcgen05` has one more for each warp, for the work that the warp leaves to the tensor core.
    The next column is set once the kernel ahead is known to have ended. All these columns then come again for each of
    the `proxied` spaces, as they stood at a proxy fence that the warp is known to come after.
    """

    def __init__(self, batch: Batch, timeline: Timeline, proxied: Sequence[str] = (), *, tcgen05: bool = False) -> None:
        self._batch, self.timeline = batch, timeline
        self._cluster_lanes = batch.launch.cluster_size * batch.launch.lanes_per_block
        self._beyond = self._cluster_lanes // WARP_SIZE
        self._committed = self._beyond + 1 + CHANNELS
        self._waited = self._committed + self._beyond * tcgen05
        self._views = {space: number * (self._waited + 1) for number, space in enumerate(proxied, 1)}
        self._width = (self._waited + 1) * (1 + len(proxied))
        self._knows = np.zeros((batch.size // WARP_SIZE, self._width), np.int32)
        self._tables: dict[str, Array] = {}
        self._floors: Array | None = None

    def _table(self, name: str, keys: Array) -> Array:
        table, rows = self._tables.get(name, self._knows[:0]), int(keys.max(initial=0)) + 1
        if len(table) < rows:
            table = self._tables[name] = np.pad(table, [(0, rows), (0, 0)])
        return table

    def _merge(self, table: Array, keys: Array, rows: Array) -> None:
        np.maximum.at(table.reshape(-1), (keys[:, None] * self._width + np.arange(self._width)).ravel(), rows.ravel())

    @staticmethod
    def _by_warp(keys: Array, lanes: Array) -> tuple[Array, Array]:
        warps = lanes // WARP_SIZE
        fresh = (np.diff(keys, prepend=-1) != 0) | (np.diff(warps, prepend=-1) != 0)
        return keys[fresh], warps[fresh]

    def converge(self) -> None:
        warps = active_leaders(self._batch) // WARP_SIZE
        self._knows[warps, warps % self._beyond] = self.timeline.next

    def release(self, table: str, keys: Array, lanes: Array) -> None:
        keys, warps = self._by_warp(keys, lanes)
        rows = self._knows[warps]
        rows[np.arange(len(warps)), warps % self._beyond] = self.timeline.next
        self._merge(self._table(table, keys), keys, rows)

    def commit(self, table: str, keys: Array, lanes: Array) -> None:
        self.release(table, keys, lanes)
        self._table(table, keys)[keys, self._committed + lanes // WARP_SIZE % self._beyond] = self.timeline.next

    def acquire(self, table: str, keys: Array, lanes: Array) -> None:
        keys, warps = self._by_warp(keys, lanes)
        self._merge(self._knows, warps, self._table(table, keys)[keys])
        self._floors = None

    def forward(self, source: str, table: str, keys: Array) -> None:
        self._table(table, keys)[keys] = self._table(source, keys)[keys]

    def signal(self, table: str, key: int) -> None:
        self._table(table, np.array([key]))[key, self._beyond + channel_of(key)] = self.timeline.next

    def fence(self, lanes: Array, beyond_cluster: bool) -> None:
        lanes = leaders(lanes)
        self.release("fenced", lanes // self._cluster_lanes, lanes)
        if beyond_cluster:
            self.timeline.released[(self._batch.first_lane + lanes) // self._cluster_lanes] = self.timeline.next

    def poll(self, lanes: Array) -> None:
        lanes = leaders(lanes)
        self.acquire("fenced", lanes // self._cluster_lanes, lanes)
        self._knows[lanes // WARP_SIZE, self._beyond] = self.timeline.next

    def fence_proxy(self, spaces: Sequence[str]) -> None:
        """Let asynchronous operations rely on all that the active warps have done and seen."""
        lanes = active_leaders(self._batch)
        warps = lanes // WARP_SIZE
        rows = self._knows[warps, : self._waited]
        rows[np.arange(len(warps)), warps % self._beyond] = self.timeline.next
        for start in (self._views[space] for space in spaces if space in self._views):
            view = warps, slice(start, start + self._waited)
            self._knows[view] = np.maximum(self._knows[view], rows)
        if "global" in spaces:
            self.timeline.proxied[(self._batch.first_lane + lanes) // self._cluster_lanes] = self.timeline.next

    def unfenced(self, marks: Array, lanes: Array, space: str) -> Array:
        """Return the positions of the generic marks that lanes come after, but with no proxy fence in between."""
        if space not in self._views or not len(found := np.flatnonzero(self.timeline.are_generic(marks))):
            return marks[:0]
        marks, lanes = marks[found], lanes[found]
        time, (cluster, column) = time_of(marks), self._source(marks)
        is_near = cluster == (lanes + self._batch.first_lane) // self._cluster_lanes
        fenced = self._knows[lanes // WARP_SIZE, self._views[space] + np.where(is_near, column, self._beyond)] > time
        if (fenced := fenced | (~is_near & (self.timeline.proxied[cluster] > time))).all():
            return marks[:0]
        return found[~fenced & self._ordered(marks, lanes)]

    def wait_for_grid(self) -> None:
        self._knows[active_leaders(self._batch) // WARP_SIZE, self._waited] = 1

    def have_waited(self, lanes: Array) -> Mask:
        """Return which lanes are known to come after the end of the kernel ahead."""
        return self._knows[:, self._waited].take(lanes // WARP_SIZE) > 0

    def have_polled(self, lanes: Array) -> Mask:
        return self._knows[:, self._beyond].take(lanes // WARP_SIZE) > 0

    def of_warps(self) -> Array:
        """Return, for each warp and each warp of its cluster, the time before which it knows that one's accesses."""
        return self._knows[:, : self._beyond]

    def _source(self, marks: Array) -> tuple[Array, Array]:
        """Return the cluster that left each mark, and the column that tells of it."""
        channel, (cluster, within) = marks >> CHANNEL_SHIFT, np.divmod(marks & THREAD, self._cluster_lanes)
        by_warp = within // WARP_SIZE + self._committed * (channel > CHANNELS)
        return cluster, np.where((channel > 0) & (channel <= CHANNELS), self._beyond + channel, by_warp)

    def unordered(self, marks: Array, lanes: Array, *, in_shared: bool) -> Array:
        """Return the positions of the marks that their lanes are not known to come after."""
        if in_shared:  # Most are older than the last barrier.
            if self._floors is None:
                oldest = np.maximum(self._knows[:, : self._beyond].min(axis=1), 1).astype(np.int64)
                self._floors = np.repeat(oldest << TIME_SHIFT, WARP_SIZE)
            found = np.flatnonzero(marks >= self._floors.take(lanes))
        else:
            found = np.flatnonzero((marks != 0) & (marks & THREAD != lanes + self._batch.first_lane))
        return found[~self._ordered(marks[found], lanes[found])] if len(found) else found

    def _ordered(self, marks: Array, lanes: Array) -> Mask:
        time, channel, thread = time_of(marks), marks >> CHANNEL_SHIFT, marks & THREAD
        own, warps = lanes + self._batch.first_lane, lanes // WARP_SIZE
        cluster, column = self._source(marks)
        near = (self._knows[warps, column] > time) | ((thread == own) & (channel == 0))
        if (same := cluster == own // self._cluster_lanes).all():
            return near
        return np.where(
            same, near, (self.timeline.released[cluster] > time) & (self._knows[warps, self._beyond] > time)
        )
