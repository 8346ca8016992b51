"""A ring of stages in shared memory that tiles stream through, by `cp.async`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, TypeVar

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.errors import BuildError
from ptxgen.isa.types import u8, u32
from ptxgen.layout.nested import Index, ceil_div, is_static
from ptxgen.signatures import checked
from ptxgen.tiles.copy import TiledCopy
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout, arrange
from ptxgen.tiles.tensor import GlobalTensor
from ptxgen.tiles.thread import declared_threads

Item = TypeVar("Item")


class Feed(NamedTuple):
    """What one run of a pipeline copies: a strip for each tile of a stage, and the number of `steps`, at least 1.

    A strip is the global tensor that one tile is cut from at each step. With `every`, strip `i` moves on to its next
    tile only after `every[i]` steps.
    """

    strips: Sequence[GlobalTensor]
    steps: Index
    every: Sequence[int] | None = None


@checked(BuildError, "Feed")
def _check_feed(strips: Sequence[GlobalTensor], steps: Index, every: Sequence[int] | None) -> None:
    if (is_static(steps) and steps < 1) or (every and (len(every) != len(strips) or min(every) < 1)):
        raise BuildError(f"A run has 1 or more steps, and `every` a number from 1 up for each strip: {steps}, {every}.")


@checked(BuildError)
class Pipeline:
    """A ring of `stages` stages in shared memory, each with a tile of every layout, which `cp.async` fills ahead.

    All `threads` both copy and read, with one barrier for each step. Each tile is cut from a strip, which is a global
    tensor that runs along `axis`. `across` is as for `TiledCopy.row_major`.
    """

    _PRODUCERS = 0

    def __init__(
        self, k: Builder, layouts: Sequence[SharedLayout], stages: int, threads: int, *, axis: int = 1, across: int = 0
    ) -> None:
        if stages < 2 or axis not in (0, 1):
            raise BuildError(f"A pipeline has 2 or more stages, along axis 0 or 1; not {stages!r}, along {axis!r}.")
        if (block := declared_threads(k)) not in (None, needed := threads + self._PRODUCERS):
            more = f", and {self._PRODUCERS} more for the producer" * bool(self._PRODUCERS)
            raise BuildError(
                f"This pipeline is for {threads} threads{more}, but a block has {block} along x; "
                f"the block must be {needed}."
            )
        self._k, self._layouts, self._stages, self._threads, self._axis = k, layouts, stages, threads, axis
        self._across = across
        self._refill: Callable[[], None] | None = None
        self._in_loop = self._by_hand = False
        self._allocate()

    def _allocate(self) -> None:
        k, (self._starts, self._size) = self._k, arrange(self._layouts)
        alignment = max(layout.alignment for layout in self._layouts)
        self._memory = k.shared(u8, self._stages * self._size, align=alignment, dynamic=True)
        self._last = (self._memory + (self._stages - 1) * self._size).address
        self._stage = k.var(self._memory, name="stage")

    @classmethod
    def stage_bytes(cls, layouts: Sequence[SharedLayout]) -> int:
        """Return the bytes of shared memory that each stage takes."""
        return arrange(layouts)[1]

    @property
    def tiles(self) -> list[SharedTile]:
        """The tiles of the current step, which stay valid until `advance`."""
        return self._tiles(self._stage.get())

    def _tiles(self, stage: Ptr[u8]) -> list[SharedTile]:
        return [SharedTile(stage + at, each, each.shape) for each, at in zip(self._layouts, self._starts, strict=False)]

    def _cuts(self, feed: Feed) -> list[tuple[GlobalTensor, SharedLayout, int]]:
        if not isinstance(feed, Feed):
            raise BuildError(f"`feed` must give a Feed(strips, steps), not {feed!r}.")
        _check_feed(*feed)
        if len(feed.strips) != len(self._layouts):
            raise BuildError(f"A stage has {len(self._layouts)} tiles, and {len(feed.strips)} strips were given.")
        cuts = list(zip(feed.strips, self._layouts, feed.every or [1] * len(self._layouts), strict=True))
        for strip, layout, _ in cuts:
            across = strip.shape[1 - self._axis] if len(strip.shape) == 2 else None
            if strip.element != layout.element or not is_static(across) or across != layout.shape[1 - self._axis]:
                raise BuildError(f"{strip} is no strip of tiles of {layout.shape} in {layout.element}; see local_tile.")
        return cuts

    def _tile(self, strip: GlobalTensor, layout: SharedLayout, index: Index) -> GlobalTensor:
        size = layout.shape[self._axis]
        return strip.narrow(self._axis, index * size, size, multiple=size)

    def _turn(self) -> None:
        wraps = self._stage.address == self._last
        self._stage.set(self._stage + self._size)
        with self._k.if_(wraps):
            self._stage.set(self._memory)

    def _require_running(self) -> Callable[[], None]:
        if self._in_loop:
            raise BuildError("pipeline.loop advances and finishes by itself; for a loop of your own use pipeline.run.")
        if self._refill is None:
            raise BuildError("A pipeline advances only within `with pipeline.run(...)`, and until its finish().")
        return self._refill

    def _end_run(self) -> None:
        if self._refill is not None and not self._by_hand:
            raise BuildError("This run was not finished; call pipeline.finish() once its last tiles have been read.")
        self._refill = None

    @contextmanager
    def loop(self, strips: Sequence[GlobalTensor], steps: Index) -> Iterator[list[SharedTile]]:
        """Open a device loop of `steps` iterations, and yield each step's tiles.

        With no steps it runs once, on tiles of zeros.
        """
        k, steps = self._k, max(1, steps) if is_static(steps) else self._k.max(steps, 1)
        with self.run(strips, steps):
            left = k.var(u32, steps, name="steps_left")
            with k.loop():
                self._in_loop = True
                yield self.tiles
                self._in_loop = False
                left -= 1
                k.break_(when=left == 0)
                self.advance()
            self.finish()

    def run(self, strips: Sequence[GlobalTensor], steps: Index) -> AbstractContextManager[None]:
        """Start the copies, for a loop of your own.

        Within the block, `tiles` are the first step's. Call `advance` for each later step, and `finish` after the last.
        """
        return self.run_each(nullcontext, lambda _: Feed(strips, steps))

    @contextmanager
    def run_each(
        self, items: Callable[[], AbstractContextManager[Item]], feed: Callable[[Item], Feed]
    ) -> Iterator[Item]:
        """Do a `run` for each item of the device loop that `with items()` opens. `feed` gives an item's `Feed`."""
        k = self._k
        with items() as item:
            given, cuts = feed(item), []
            for strip, layout, every in self._cuts(given):
                tiled = TiledCopy.row_major(layout.element, layout.shape, self._threads, strip.align, self._across)
                size = layout.shape[self._axis]
                wanted = strip.narrow(self._axis, 0, ceil_div(given.steps, every) * size, multiple=size)
                cuts.append((tiled.get_slice(k), wanted, layout, every))

            def fill(stage: Ptr[u8], step: Index) -> None:
                for (copy, strip, layout, every), tile in zip(cuts, self._tiles(stage), strict=True):
                    copy.copy(self._tile(strip, layout, step // every), tile)
                k.cp_async_commit_group()

            def refill() -> None:
                fill(self._stage.get(), ahead)
                ahead.set(ahead + 1)

            k.comment("Fill every stage, once no warp reads them any more, and wait for the first")
            k.bar_sync()
            for step in range(self._stages):
                fill(self._memory + step * self._size, step)
            self._stage.set(self._memory)
            ahead, self._refill = k.var(u32, self._stages, name="step_to_copy"), refill
            k.cp_async_wait_group(self._stages - 1)
            k.bar_sync()
            yield item
            self._end_run()

    def advance(self) -> None:
        """Wait for the next step's tiles. This step's must be in registers by now, since their stage is refilled."""
        refill = self._require_running()
        self._k.cp_async_wait_group(self._stages - 2)
        self._k.bar_sync()
        refill()
        self._turn()

    def finish(self) -> None:
        """End a run, once the last step's tiles have been read. It must be called once in each run."""
        self._require_running()
        self._refill = None
        self._k.cp_async_wait_group(0)
