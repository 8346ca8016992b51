"""`Pipeline`'s interface over a `Ring` that a producer warp fills by TMA."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.types import u8
from ptxgen.signatures import checked
from ptxgen.tiles.copy import tensor_copy
from ptxgen.tiles.pipeline import Feed, Item, Pipeline
from ptxgen.tiles.ring import Ring
from ptxgen.tiles.roles import Roles, default_budgets
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.thread import WARPGROUP


@checked(BuildError)
class TmaPipeline(Pipeline):
    """A `Pipeline` that TMA fills: one `Ring`, with `Roles` for `threads` consumers and a producer warpgroup.

    The producer runs ahead into the next item, and leaves the kernel when the run ends. So a kernel has one such
    pipeline and runs it once; for more, use `Ring` and `Roles` themselves. The kernel must declare `min_blocks=blocks`.
    """

    _PRODUCERS = WARPGROUP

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
        if default_budgets(WARPGROUP, threads, blocks) and k._emitter.unit.tuning.get("minnctapersm") != (blocks,):
            raise BuildError(
                f"A TMA pipeline with blocks={blocks} shares out the registers by that; "
                f"declare @kernel(block={threads + WARPGROUP}, min_blocks={blocks})."
            )
        self._roles = Roles(k, consumers=threads)

    def _allocate(self) -> None:
        Pipeline.stage_bytes(self._layouts)  # It refuses a stage with no tiles, which a ring would take.
        self._ring = Ring(self._k, self._layouts, self._stages, self._threads)

    @classmethod
    def stage_bytes(cls, layouts: Sequence[SharedLayout]) -> int:
        """The shared memory that each stage takes, with its barriers."""
        return Ring.shared_bytes(layouts, 1)

    @property
    def tiles(self) -> list[SharedTile]:
        """The tiles of the current step, until `advance`."""
        return self._ring.consumer.tiles

    @contextmanager
    def run_each(
        self, items: Callable[[], AbstractContextManager[Item]], feed: Callable[[Item], Feed]
    ) -> Iterator[Item]:
        """`run` for each item of the device loop that `with items()` opens."""
        if self._roles._have_parted:
            raise BuildError(
                "A kernel runs one TMA pipeline, once, since its producer then ends; give it all its items in "
                "run_each, or use Ring and Roles."
            )
        with self._roles.producer(), items() as item:
            self._produce(feed(item))
        self._roles._become_consumers()
        with items() as item:
            self._refill = lambda: None
            self.wait()
            yield item
            self._end_run()

    def _produce(self, feed: Feed) -> None:
        cuts, ring = self._cuts(feed), self._ring
        with self._k.for_(feed.steps) as step, ring.fill(ring._tile_bytes) as tiles:
            for (strip, layout, every), tile in zip(cuts, tiles, strict=True):
                tensor_copy(self._k, self._tile(strip, layout, step // every), tile, tile.barrier)

    def hold(self) -> Ptr[u8]:
        """Go on to the next stage without waiting for it or giving this one up. `release` takes the result."""
        held, self._by_hand = self.tiles[0].pointer, True
        self._ring.consumer.advance()
        return held

    def wait(self) -> None:
        """Wait until the current stage is full."""
        self._ring.consumer.wait()

    def release(self, held: Ptr[u8], when: Reg[Any] | None = None) -> None:
        """Give back the stage that `hold` returned."""
        ring = self._ring
        stage = (held.address - ring._memory.address) // ring._stage_bytes
        ring.consumer._release(ring._barriers + ring.stages + stage, when)

    def _leave_stage(self) -> None:
        self._require_running()
        self._ring.consumer.release()
        self._ring.consumer.advance()

    def advance(self) -> None:
        """Give this step's stage back, and wait for the next step's tiles."""
        self._leave_stage()
        self.wait()

    def finish(self) -> None:
        """Give the last step's stage back. It must be called once in each run."""
        self._leave_stage()
        self._refill = None
