"""A ring of stages in shared memory, and the cursors with which producers and consumers go round it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from attrs import field, frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.tensor_memory import TCGEN05
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import pred, u8, u16, u32, u64
from ptxgen.layout.nested import Index, is_static
from ptxgen.signatures import checked
from ptxgen.tiles.mapped import MappedTensor, as_cluster_address
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout, arrange
from ptxgen.tiles.thread import declared_cluster, declared_threads, require_pairs

_BARRIER_BYTES = 8


def commit(k: Builder, barrier: Ptr[u64], *, pair: bool) -> None:
    """Arrive on an mbarrier, or on that of both blocks of a pair, once this thread's `tcgen05` work so far is done."""
    if not pair:
        k.tcgen05_commit(as_cluster_address(barrier))
        return
    is_whole_cluster = math.prod(declared_cluster(k)) == 2
    both = 0b11 if is_whole_cluster else k.cvt(u16, k.mov(u32, 0b11) << k.special("%cluster_ctarank"))
    k.tcgen05_commit(as_cluster_address(barrier), cta_group=2, blocks=both)


def _require_tensor_core_ring(k: Builder, pair: bool, multicast: bool, producers: int, readers: int) -> None:
    if not k.has(TCGEN05):
        raise BuildError(f"A ring with consumers=0 or pair=True is for tcgen05, which {k.target} does not have.")
    if pair:
        require_pairs(k)
    if multicast or (pair and (producers or readers)):
        raise BuildError(
            "A ring for tcgen05 has no multicast. In a pair, TMA fills its tiles and the tensor core reads them, "
            "so leave out `producers` and give consumers=0."
        )


@checked(BuildError)
class Ring:
    """`stages` sets of tiles in shared memory, each with an mbarrier for "full" and one for "empty".

    A ring has no loops of its own, and a kernel may have several. Every thread of the block must make it, before the
    roles part, since that initialises the barriers and synchronises.

    Args:
        layouts: The tiles of one stage. With none, the ring is only its barriers.
        consumers: The threads that release each stage, in whole warps. With 0, one thread hands the stages to
            `tcgen05`, and a stage is empty once the MMAs that it has started by then are done.
        producers: The threads that fill each stage with ordinary stores. With 0, one thread fills it by TMA.
        multicast: Whether other blocks of the cluster write into the stages. A stage is then empty only when the
            consumers of every block have released it, and the producer must end with `finish`.
        pair: Whether the even block of each pair issues the MMAs of both. Its barriers then hear from both blocks: of
            the bytes that TMA delivers, and of the consumers' releases. Its commits reach both.
        fenced: Whether a release starts with a proxy fence, which keeps TMA from overwriting what ordinary loads have
            not yet read. Pass False only if nothing but `wgmma` or `tcgen05` reads the stages.
    """

    def __init__(
        self,
        k: Builder,
        layouts: Sequence[SharedLayout],
        stages: int,
        consumers: int,
        *,
        producers: int = 0,
        multicast: bool = False,
        pair: bool = False,
        fenced: bool = True,
    ) -> None:
        k.require("mbarrier.try_wait.parity.shared.b64")
        if stages < 1 or consumers < 0 or producers < 0 or consumers % WARP_SIZE or producers % WARP_SIZE:
            raise BuildError(
                f"A ring has 1 or more stages, and whole warps of {WARP_SIZE} as its consumers and producers; "
                f"not {stages} stages, {consumers} consumers and {producers} producers."
            )
        if (block := declared_threads(k)) and block < max(consumers, producers):
            raise BuildError(
                f"This ring counts on {max(consumers, producers)} threads, and a block has {block} along x."
            )
        if pair or not consumers:
            _require_tensor_core_ring(k, pair, multicast, producers, consumers if layouts else 0)
        self._k, self._layouts, self.stages, self._by_tma = k, layouts, stages, not producers
        self._pair, self._by_commit = pair, not consumers
        self._blocks, self._fenced = math.prod(declared_cluster(k)) if multicast else 1, fenced and bool(layouts)
        self._starts, self._stage_bytes = arrange(layouts) if layouts else ([], 0)
        self._tile_bytes = sum(math.prod(layout.shape) * layout.bits // 8 for layout in layouts)
        if layouts:
            alignment = max(layout.alignment for layout in layouts)
            self._memory = k.shared(u8, stages * self._stage_bytes, align=alignment, dynamic=True)
        self._barriers = k.shared(u64, 2 * stages, dynamic=True)
        self._initialise(producers // WARP_SIZE or 1, (consumers // WARP_SIZE * self._blocks << pair) or 1)
        self._leader = k.special("%cluster_ctarank") & ~1 if pair else 0
        self._lane, self._last_full = k.laneid, (self._barriers + (stages - 1)).address
        self._arrives = self._lane < self._blocks
        self.producer, self.consumer = ProducerCursor(self), ConsumerCursor(self)

    @staticmethod
    def shared_bytes(layouts: Sequence[SharedLayout], stages: int) -> int:
        """The shared memory that such a ring takes."""
        return stages * ((arrange(layouts)[1] if layouts else 0) + 2 * _BARRIER_BYTES)

    def _initialise(self, to_fill: int, to_empty: int) -> None:
        k, has_peers = self._k, self._blocks > 1 or self._pair
        with k.if_(k.tid.x == 0):
            for stage in range(self.stages):
                k.mbarrier_init(self._barriers + stage, to_fill)
                k.mbarrier_init(self._barriers + self.stages + stage, to_empty)
            k.fence_proxy("async", space="shared::cta")
            if has_peers:
                k.fence(sem="release", scope="cluster", mbarrier_init=True)
        k.bar_sync()
        if has_peers:
            k.barrier_cluster_arrive(sem="relaxed", aligned=True)
            k.barrier_cluster_wait(aligned=True)

    def fill(self, nbytes: Index | None = None) -> AbstractContextManager[list["StageTile"]]:
        """`ring.producer.fill`"""
        return self.producer.fill(nbytes)

    def drain(self) -> AbstractContextManager[list[SharedTile]]:
        """`ring.consumer.drain`"""
        return self.consumer.drain()

    def finish(self) -> None:
        """`ring.producer.finish`"""
        self.producer.finish()


@checked(BuildError)
@frozen(eq=False, repr=False)
class StageTile(SharedTile):
    """A tile of a stage that is being filled."""

    _cursor: "ProducerCursor" = field(kw_only=True)
    barrier: Ptr[u64] = field(kw_only=True)
    """The stage's "full" mbarrier."""

    def load(self, tensor: MappedTensor, at: Sequence[Index]) -> None:
        """Start filling this tile by TMA, from the tensor's element `at`."""
        ring = self._cursor._ring
        if not ring._by_tma:
            raise BuildError("This ring is filled by its `producers` threads; leave that out to fill it by TMA.")
        if tensor._parts > ring._blocks:
            raise BuildError("A multicast writes into other blocks' stages; make the ring with multicast=True.")
        barrier = ring._k.mapa(self.barrier, ring._leader) if ring._pair else self.barrier
        tensor.load(self, at, barrier, pair=ring._pair)
        self._cursor._loaded.add(id(self))


class _Cursor:
    """A stage and a phase, held in variables of the threads that use it."""

    def __init__(self, ring: Ring, phase: int) -> None:
        k = self._k = ring._k
        self._ring, self._phase = ring, k.var(u32, phase, name="phase")
        # The addresses themselves are carried, which takes fewer instructions than working them out from a number.
        self._full = k.var(ring._barriers, name="barrier")
        self._tiles = k.var(ring._memory, name="stage") if ring._layouts else None

    @property
    def stage(self) -> Reg[u32]:
        """The number of the current stage."""
        return (self._full.address - self._ring._barriers.address) // _BARRIER_BYTES

    @property
    def tiles(self) -> list[SharedTile]:
        """The tiles of the current stage. They stay that stage's after `advance`."""
        if self._tiles is None:
            return []
        ring, start = self._ring, self._tiles.get()
        return [SharedTile(start + at, each, each.shape) for each, at in zip(ring._layouts, ring._starts, strict=True)]

    @property
    def full(self) -> Ptr[u64]:
        """The current stage's mbarrier that producers arrive on."""
        return self._full.get()

    @property
    def empty(self) -> Ptr[u64]:
        """The current stage's mbarrier that consumers arrive on."""
        return self.full + self._ring.stages

    def _wait_on(self, barrier: Ptr[u64]) -> None:
        with self._k.loop():
            self._k.break_(when=self._k.mbarrier_try_wait_parity(barrier, self._phase))

    @checked(BuildError)
    def advance(self, count: Index = 1) -> None:
        """Move on by `count` stages, with no wait and no arrival."""
        ring = self._ring
        if is_static(count) and count < 0:
            raise BuildError(f"A cursor only moves forward, not by {count}.")
        if not (is_static(count) and count == 1):
            laps = (moved := self.stage + count) // ring.stages
            self._go_to(moved - laps * ring.stages)
            self._phase.set(self._phase ^ laps & 1)
            return
        wraps = self._full.address == ring._last_full
        self._full.set(self._full + 1)
        if self._tiles is not None:
            self._tiles.set(self._tiles + ring._stage_bytes)
        with self._k.if_(wraps):
            self._go_to(0)
            self._phase.set(self._phase ^ 1)

    def _go_to(self, stage: Index) -> None:
        self._full.set(self._ring._barriers + stage)
        if self._tiles is not None:
            self._tiles.set(self._ring._memory + stage * self._ring._stage_bytes)


@checked(BuildError)
class ProducerCursor(_Cursor):
    """A producer's place in a ring, from the first stage on. A ring has one, as `ring.producer`."""

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring, 1)  # A fresh mbarrier passes a wait for this parity, so every stage starts empty.
        self._loaded: set[int] = set()

    def wait(self) -> None:
        """Wait until the current stage is empty."""
        self._wait_on(self.empty)

    @contextmanager
    def fill(self, nbytes: Index | None = None) -> Iterator[list[StageTile]]:
        """Wait until the current stage is empty, give its tiles to the block, and move on.

        By TMA, the stage is full once `nbytes` have arrived. The default is all its tiles, and the block must then call
        `load` on each. With `producers` threads, it is full once all of them have reached the end of the block.
        """
        k, ring = self._k, self._ring
        self.wait()
        full = self.full
        tiles = [StageTile(tile.pointer, tile.layout, tile.shape, cursor=self, barrier=full) for tile in self.tiles]
        if ring._by_tma and tiles:
            expected = ring._tile_bytes if nbytes is None else nbytes
            if ring._pair:
                with k.if_(k.special("%cluster_ctarank") == ring._leader):
                    k.mbarrier_arrive_expect_tx(full, 2 * expected)
            else:
                k.mbarrier_arrive_expect_tx(full, expected)
        self._loaded.clear()
        yield tiles
        if not ring._by_tma:
            if tiles:
                k.fence_proxy("async", space="shared::cta")
            k.bar_warp_sync()
            with k.if_(ring._lane == 0):
                k.mbarrier_arrive(full)
        elif not tiles:
            k.mbarrier_arrive(full)
        elif nbytes is None and (missed := [n for n, tile in enumerate(tiles) if id(tile) not in self._loaded]):
            raise BuildError(
                f"Tile {missed[0]} of this stage was not loaded, so the consumers would wait for ever; "
                "call its load, or say how many bytes will come with fill(nbytes)."
            )
        self.advance()

    def finish(self) -> None:
        """Wait until every stage is released. With multicast, that keeps the block alive for its peers' arrivals."""
        with self._k.for_(self._ring.stages):
            self.wait()
            self.advance()


@checked(BuildError)
class ConsumerCursor(_Cursor):
    """A consumer's place in a ring, from the first stage on. A ring has one, as `ring.consumer`."""

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring, 0)

    def wait(self) -> None:
        """Wait until the current stage is full."""
        self._wait_on(self.full)
        if self._ring._by_commit:
            self._k.tcgen05_fence_after_thread_sync()

    def release(self, behind: int = 0, *, when: Reg[pred] | None = None) -> None:
        """From a whole warp, give back the current stage, or the one `behind` it. Every read of it must be complete.

        In a ring with `consumers=0`, the issuing thread alone calls this, as soon as it has started its MMAs.
        """
        stages = self._ring.stages
        if not 0 <= behind <= stages:
            raise BuildError(f"In a ring of {stages} stages, `behind` is 0 to {stages}, not {behind}.")
        barrier = self.empty + -behind
        if behind:
            wraps = self._full.address < (self._ring._barriers + behind).address
            barrier += self._k.selp(self._k.mov(u32, stages), 0, wraps)
        self._release(barrier, when)

    def _release(self, barrier: Ptr[u64], when: Reg[Any] | None) -> None:
        k, ring = self._k, self._ring
        if ring._by_commit:
            with nullcontext() if when is None else k.if_(when):
                commit(k, barrier, pair=ring._pair)
            return
        if ring._fenced:
            k.fence_proxy("async", space="shared::cta")
        k.bar_warp_sync()
        arrives, rank = ring._arrives, ring._leader if ring._pair else ring._lane
        with k.if_(arrives if when is None else arrives & when):
            k.mbarrier_arrive(k.mapa(barrier, rank) if ring._blocks > 1 or ring._pair else barrier)

    @contextmanager
    def drain(self) -> Iterator[list[SharedTile]]:
        """Wait until the current stage is full, give its tiles to the block, and then release it and move on."""
        self.wait()
        yield self.tiles
        self.release()
        self.advance()
