"""Products of shared tiles on Hopper's `wgmma`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from attrs import frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.types import u32, u64
from ptxgen.tiles.elements import element_of
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.mma import TiledMma
from ptxgen.tiles.partition import Partition
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.thread import Thread
from ptxgen.tiles.tma_pipeline import WARPGROUP

ROWS = 64
"""Of a warpgroup."""
_STEP_BYTES = 32
_MODES = {128: 1, 64: 2, 32: 3}


@frozen(slots=False)
class WarpgroupMma:
    """C[rows, columns] += A @ B.T, with a warpgroup for each 64 rows. A and B are swizzled, with K along their rows."""

    rows: int
    columns: int

    @cached_property
    def c(self) -> Partition:
        return TiledMma("m16n8k16.f16", (self.rows, self.columns, 16), (self.rows // 16, 1)).c

    def get_slice(self, k: Builder) -> "ThreadWgmma":
        k.require("wgmma.fence.sync.aligned")
        group = k.shfl("idx", k.tid.x // WARPGROUP, 0)  # So that descriptors stay in uniform registers.
        return ThreadWgmma(Thread(k, self.rows // ROWS * WARPGROUP), self, group)


@frozen
class ThreadWgmma:
    _thread: Thread
    tiled: WarpgroupMma
    _group: Reg[u32]

    def zeros(self, element: str) -> Fragment:
        return Fragment.full(self._thread, self.tiled.c, element_of(element), 0).var("sum")

    def _descriptor(self, tile: SharedTile) -> Callable[[int], Reg[u64]]:
        """For each step along K."""
        k, span = self._thread.k, tile.layout.tma_swizzle
        if not span or tile.origin != (0, 0):
            raise BuildError(f"wgmma reads whole rows of 32, 64 or 128 swizzled bytes, which {tile.layout} has not.")
        start = k.bfe(tile.pointer.address, 4, 14) + (1 << 16)
        upper = k.mov(u32, 8 * span >> 4 | _MODES[span] << 30)
        return lambda step: k.pack([start + (step * _STEP_BYTES >> 4), upper]).view(u64)

    def start(self, sums: Sequence[Fragment], a: SharedTile, bs: Sequence[SharedTile], *, keep: bool = True) -> None:
        """Begin `c += a @ b.T` for each pair, or without `keep` `c = a @ b.T`, as one group.

        Leave the sums alone until that is waited for.
        """
        k: Any = self._thread.k
        left = self._descriptor(a.local_tile((ROWS, a.shape[1]), (self._group, 0)))
        rights, depth = [self._descriptor(b) for b in bs], 8 * _STEP_BYTES // a.layout.bits
        shape, types = f"m64n{self.tiled.columns}k{depth}", (a.element.name, bs[0].element.name)
        k.wgmma_fence()
        for step in range(a.shape[1] // depth):
            for c, right in zip(sums, rights, strict=True):
                k.wgmma_mma_async(shape, c.variables(), left(step), right(step), keep or step > 0, types=types)
        k.wgmma_commit_group()
