"""Which earlier accesses each warp is known to come after: vector clocks, a warp to a row.

An access leaves a mark, which packs its channel, time, kind and thread. Every simplification here takes more to be
ordered than is, so it can hide a race but never invent one.
"""

import math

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


def time_of(marks: Array) -> Array:
    return marks >> TIME_SHIFT & _TIME


def kind_of(marks: Array) -> Array:
    return marks >> KIND_SHIFT & 7


class Timeline:
    """The accesses of a launch, in the order in which they were run."""

    def __init__(self, launch: Launch) -> None:
        if math.prod(launch.grid) * launch.lanes_per_block > THREAD + 1:
            raise InputError(f"The sanitiser takes {THREAD + 1:,} threads at most; use a smaller grid.")
        self.instructions = [Instruction("")]
        self.released = np.zeros(math.prod(launch.clusters), np.int32)
        """When each cluster last made its accesses known to the others."""

    @property
    def next(self) -> int:
        return len(self.instructions)

    def tick(self, instruction: Instruction) -> int:
        if self.next == _TIME:
            raise InputError(f"The sanitiser follows {_TIME:,} memory instructions at most; use a smaller launch.")
        self.instructions.append(instruction)
        return self.next - 1


class Clocks(Order):
    """A column for each warp of the cluster, one for the other clusters, and one for each channel of copies."""

    def __init__(self, batch: Batch, timeline: Timeline) -> None:
        self._batch, self.timeline = batch, timeline
        self._cluster_lanes = batch.launch.cluster_size * batch.launch.lanes_per_block
        self._beyond = self._cluster_lanes // WARP_SIZE
        self._width = self._beyond + 1 + CHANNELS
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

    def unordered(self, marks: Array, lanes: Array, *, in_shared: bool) -> Array:
        """The positions of the marks that their lanes are not known to come after."""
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
        cluster, within = np.divmod(thread, self._cluster_lanes)
        column = np.where(channel > 0, self._beyond + channel, within // WARP_SIZE)
        near = (self._knows[warps, column] > time) | ((thread == own) & (channel == 0))
        if (same := cluster == own // self._cluster_lanes).all():
            return near
        return np.where(
            same, near, (self.timeline.released[cluster] > time) & (self._knows[warps, self._beyond] > time)
        )
