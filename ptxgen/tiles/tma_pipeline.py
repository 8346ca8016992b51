"""A ring of stages that a producer warp fills by TMA."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import u8, u32, u64
from ptxgen.signatures import checked
from ptxgen.tiles.copy import tensor_copy
from ptxgen.tiles.pipeline import Feed, Item, Pipeline
from ptxgen.tiles.shared_layout import SharedLayout

WARPGROUP = 4 * WARP_SIZE
_REGISTERS_PER_SM = 64 << 10


@checked(BuildError)
class TmaPipeline(Pipeline):
    """The block has a warpgroup more than `threads`, of which one thread copies. It runs ahead into the next item.

    Each stage has an mbarrier that says when it is full, and one that says when every warp is done with it. The kernel
    must declare `min_blocks=blocks`, by which the producer gives its registers to the others.
    """

    _EXTRA_BYTES, _PRODUCERS = 16, WARPGROUP

    def __init__(
        self, k: Builder, layouts: Sequence[SharedLayout], stages: int, threads: int, *, axis: int = 1, blocks: int = 1
    ) -> None:
        k.require("setmaxnreg.inc.sync.aligned.u32")
        if threads < 1 or threads % WARPGROUP or blocks < 1:
            raise BuildError(
                f"A TMA pipeline serves whole warpgroups of {WARPGROUP} threads, in 1 or more blocks for each SM; "
                f"not {threads} in {blocks}."
            )
        super().__init__(k, layouts, stages, threads, axis=axis)
        self._blocks, self._phase, self._is_first_lane = blocks, k.var(u32, 0, name="phase"), k.laneid == 0
        if self._register_counts() and k._emitter.unit.tuning.get("minnctapersm") != (blocks,):
            raise BuildError(
                f"A TMA pipeline with blocks={blocks} shares out the registers by that; "
                f"declare @kernel(block={threads + WARPGROUP}, min_blocks={blocks})."
            )
        with k.if_(k.tid.x == 0):
            for stage in range(stages):
                k.mbarrier_init(self._barrier(self._memory + stage * self._size, 0), 1)
                k.mbarrier_init(self._barrier(self._memory + stage * self._size, 1), threads // WARP_SIZE)
            k.fence_proxy("async")
        k.bar_sync()

    def _barrier(self, stage: Ptr[u8], which: int) -> Ptr[u64]:
        """0 is the one for full, and 1 for empty."""
        return stage.view(u64, self._starts[-1]) + which

    def _wait(self, which: int, phase: Reg[u32]) -> None:
        k, barrier = self._k, self._barrier(self._stage, which)
        with k.loop():
            k.break_(when=k.mbarrier_try_wait_parity(barrier, phase))

    def _wrap(self) -> None:
        super()._wrap()
        self._phase.set(self._phase ^ 1)

    def _register_counts(self) -> tuple[int, int] | None:
        """The producer's and the others'; None if all have the most that there is."""
        each = _REGISTERS_PER_SM // (self._blocks * (self._threads + WARPGROUP)) // 8 * 8
        producer = 40 if self._threads > WARPGROUP else 24
        return (producer, each + (each - producer) * WARPGROUP // self._threads // 8 * 8) if each < 248 else None

    @contextmanager
    def run_each(
        self, items: Callable[[], AbstractContextManager[Item]], feed: Callable[[Item], Feed]
    ) -> Iterator[Item]:
        k, registers = self._k, self._register_counts()
        if self._refill is not None or self._blocks == 0:
            raise BuildError(
                "A TMA pipeline runs once, since its producer then ends; give it all its items in run_each."
            )
        warp = k.shfl("idx", k.tid.x // WARP_SIZE, 0)  # By this ptxas knows that whole warps branch.
        with k.if_(warp >= self._threads // WARP_SIZE):
            k.comment("The producer")
            if registers:
                k.setmaxnreg_dec(registers[0])
            k.ret(when=warp > self._threads // WARP_SIZE)
            with k.if_(k.elect()[1]), items() as item:
                self._produce(feed(item))
            k.ret()
        k.comment("The consumers")
        if registers:
            k.setmaxnreg_inc(registers[1])
        self._blocks = 0
        with items() as item:
            self._refill = lambda: None
            self._wait(0, self._phase)
            yield item
            self._end_run()

    def _produce(self, feed: Feed) -> None:
        k, cuts = self._k, self._cuts(feed)
        with k.for_(feed.steps) as step:
            self._wait(1, self._phase ^ 1)
            full = self._barrier(self._stage, 0)
            k.mbarrier_arrive_expect_tx(
                full, sum(each.shape[0] * each.shape[1] * each.bits // 8 for each in self._layouts)
            )
            for (strip, layout, every), tile in zip(cuts, self.tiles, strict=True):
                tensor_copy(k, self._tile(strip, layout, step // every), tile, full)
            self._turn()

    def hold(self) -> Ptr[u8]:
        """Go on to the next stage without waiting for it or giving this one up. `release` takes the result."""
        held, self._by_hand = self._stage.get(), True
        self._turn()
        return held

    def wait(self) -> None:
        self._wait(0, self._phase)

    def release(self, held: Ptr[u8], when: Reg[Any] | None = None) -> None:
        self._k.bar_warp_sync()
        when = self._is_first_lane if when is None else when & self._is_first_lane
        with self._k.if_(when):
            self._k.mbarrier_arrive(self._barrier(held, 1))

    def advance(self) -> None:
        self._require_running()
        self.release(self._stage)
        self._turn()
        self.wait()

    def finish(self) -> None:
        self._require_running()
        self._refill = None
        self.release(self.hold())
