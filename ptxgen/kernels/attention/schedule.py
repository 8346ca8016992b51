"""Handing tiles of queries to the blocks of a persistent kernel, the longest first."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attrs import astuple

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import pred, u32
from ptxgen.kernels.attention.arguments import Given
from ptxgen.kernels.attention.hopper_plan import Walk
from ptxgen.kernels.attention.options import Options
from ptxgen.kernels.attention.sequences import QueryRows, Sequence, find_tile
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.ring import ConsumerCursor, Ring
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.thread import uniform

_WORDS = 8
_NO_HEAD = 2**32 - 1


class Schedule:
    """Blocks draw tickets from a counter, so a block that got short tiles takes more of them.

    Tickets go through `section` heads at a time, whose keys and values stay in L2 together. Within a section the last
    tiles of queries come first, since under a causal mask they see the most keys. One warp draws each ticket, looks up
    its sequence, and passes that to the block's `readers` threads through a ring. With multicast, a ticket is for two
    neighbouring heads, and the first block of a cluster draws it for both.
    """

    def __init__(self, k: Builder, options: Options, given: Given, pack: int, readers: int) -> None:
        self._k, self._options, self._given, self._pack = k, options, given, pack
        self.blocks = 1 + options.multicast
        layouts, producers = [SharedLayout(u32, Layout((1, _WORDS), (_WORDS, 1)))], WARP_SIZE * (self.blocks == 1)
        self.ring = Ring(k, layouts, 2, readers, producers=producers, multicast=options.multicast)
        self._ticket, self._has_drawn = k.var(u32, k.ctaid.x // self.blocks), k.var(pred, False)

    def _find(self, words: list[Any]) -> None:
        """Draw tickets until one has rows, and describe its tile in `words`. The last draw resets the counter."""
        k, options, given, pack = self._k, self._options, self._given, self._pack
        is_packed, per_sequence = options.queries == "packed", options.heads // (pack * self.blocks)
        heads = k.mov(u32, per_sequence) if is_packed else given["sequences"] * per_sequence
        tiles, section = given["tiles"], given["section"]
        with k.loop():
            with k.if_(self._has_drawn):
                drawn = k.atom("inc", given["counters"], heads * tiles - 1, out=k.var(u32, 0), when=k.laneid == 0)
                self._ticket.set(uniform(k, drawn) + k.nctaid.x // self.blocks)
            self._has_drawn.set(True)
            k.break_(when=self._ticket >= heads * tiles)
            first_head = self._ticket // (section * tiles) * section
            within, size = self._ticket - first_head * tiles, k.min(section, heads - first_head)
            tile, head = tiles - 1 - within // size, first_head + within % size
            number = head // per_sequence
            if is_packed:
                number, tile = find_tile(k, given, tile, pack, options.tile_m)
            sequence = Sequence.of(k, options, given, number)
            k.continue_(when=tile >= ceil_div(sequence.slots * pack, options.tile_m))
            if options.skip_decode:
                k.continue_(when=(sequence.queries == 1) & (number < given["sequences"]))
            first, top = head % per_sequence * (pack * self.blocks), tile * options.tile_m
            for word, value in zip(words, (first, top, *astuple(sequence, recurse=False)), strict=False):
                word.set(value)
            k.break_()

    def _draw(self) -> None:
        """From one whole warp of each block, find the next tile and publish it."""
        k, words = self._k, list[Any](self._k.vars(u32, _WORDS, _NO_HEAD))
        if self.blocks == 1:
            self._find(words)
            with self.ring.fill() as (stage,):
                for at in 0, 4:
                    k.st(stage.pointer.view(u32) + at, words[at : at + 4], when=k.laneid == 0)
            return
        with k.if_(is_first := k.special("%cluster_ctarank") == 0):
            self._find(words)
        with k.if_(k.laneid == 0), self.ring.fill(4 * _WORDS) as (stage,), k.if_(is_first):
            for block in range(self.blocks):
                place, barrier = k.mapa(stage.pointer.view(u32), block), k.mapa(stage.barrier, block)
                for at in 0, 4:
                    k.st_async(place + at, words[at : at + 4], barrier)
        k.bar_warp_sync()

    @contextmanager
    def tiles(self, draws: Reg[pred] | None = None) -> Iterator[Walk]:
        """A device loop over the block's tiles. One warp of the block, that in which `draws` holds, also finds them."""
        k, cursor = self._k, ConsumerCursor(self.ring)
        with k.loop():
            if draws is not None:
                with k.if_(draws):
                    self._draw()
            with cursor.drain() as (stage,):
                head, top, *sequence = (uniform(k, k.ld(stage.pointer.view(u32) + at)) for at in range(_WORDS - 1))
            k.break_(when=head == _NO_HEAD)
            head = head + k.special("%cluster_ctarank") if self.blocks > 1 else head
            yield Walk.of(k, QueryRows(k, self._options, self._given, Sequence(*sequence), head, self._pack), top)
            k.bar_warp_sync()  # Without it, ptxas takes the lanes for diverged throughout the next tile.
