"""The rule on another block's shared memory: it exists only from that block's start until its last thread has ended."""

import numpy as np

from ptxgen.ir.program import Program
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.memory import Place
from ptxgen.sim.sanitizer.clocks import Clocks
from ptxgen.sim.semantics.barriers import leaders
from ptxgen.sim.storage import Mask

_STAY = "Keep that block alive until then, with a cluster's barrier before it ends or a wait on its mbarrier."


class Peers:
    def __init__(self, batch: Batch, clocks: Clocks, program: Program) -> None:
        self._batch, self._clocks, self._program = batch, clocks, program
        self._blocks, self._warps = batch.launch.cluster_size, batch.launch.lanes_per_block // WARP_SIZE
        shape = (len(batch.blocks), self._blocks * self._warps) if self._blocks > 1 else (0, 0)
        self._visited_at = np.zeros(shape, np.int64)
        """For each block and each warp of its cluster, when that warp last reached into the block from outside."""
        self._visitor = np.zeros(shape, np.int64)
        self._has_ended = np.zeros(len(batch.blocks), np.bool_)

    def visit(self, place: Place) -> None:
        """Check an access to another block's shared memory, after that access has left its marks."""
        if self._blocks == 1:
            return
        hosts = place.units // (place.region.stride // place.size)
        if not len(remote := np.flatnonzero(hosts != self._batch.block_of[place.lanes])):
            return
        hosts, lanes = hosts[remote], place.lanes[remote]
        distinct = (np.diff(hosts, prepend=-1) != 0) | (np.diff(lanes // WARP_SIZE, prepend=-1) != 0)
        hosts, lanes = hosts[distinct], lanes[distinct]
        known = self._clocks.of_warps()[lanes // WARP_SIZE].reshape(len(lanes), self._blocks, self._warps)
        has_started = known[np.arange(len(lanes)), hosts % self._blocks].any(axis=1)
        for wrong, why in (
            (self._has_ended[hosts], f"has ended.\n{_STAY}"),
            (~has_started, "may not have started.\nPass a cluster's barrier first."),
        ):
            if wrong.any():
                what = f"reaches into the shared memory of {self._name(hosts[wrong][0])}, which {why}"
                raise LaneFault(lanes[wrong][0], what)
        entries = hosts, lanes // WARP_SIZE % (self._blocks * self._warps)
        self._visited_at[entries], self._visitor[entries] = self._clocks.timeline.next - 1, lanes

    def _name(self, block: int) -> str:
        launch = self._batch.launch
        return f"block {launch.coordinates('%ctaid', self._batch.first_lane + int(block) * launch.lanes_per_block)}"

    def exits(self, lanes: Mask) -> None:
        """Check the lanes that are about to end.

        A block that ends with them must be ordered after every access to it.
        """
        if self._blocks == 1:
            return
        batch, ending = self._batch, leaders(np.flatnonzero(lanes))
        for phase in range(2):  # The cluster's barrier counts a thread that has ended as having arrived.
            self._clocks.release("cluster", batch.block_of[ending] // self._blocks * 2 + phase, ending)
        self._has_ended[:] = ~(batch.live & ~lanes).reshape(len(batch.blocks), -1).any(axis=1)
        known = self._clocks.of_warps().reshape(len(batch.blocks), self._warps, -1).max(axis=1)
        unknown = (self._visited_at >= np.maximum(known, 1)) & self._has_ended[:, None]
        for host, warp in np.argwhere(unknown)[:1]:
            what = f"reaches into the shared memory of {self._name(host)}, which may have ended by then.\n{_STAY}"
            visit = self._clocks.timeline.instructions[self._visited_at[host, warp]]
            raise LaneFault(self._visitor[host, warp], what, visit)
