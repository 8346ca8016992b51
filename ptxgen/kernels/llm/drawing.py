"""Drawing a token with the whole chip, and with settings for each row.

A token's weight is an integer: 2^31 times its probability relative to the likeliest. Integers have the same sum in any
order, so a draw does not depend on how many blocks share its row.

1. Each block sorts the indices of its slice into bins by weight, and adds each bin's count and weight to the row's.
2. The last block to finish finds, for the top-k cut, the top-p cut and the draw, the bin in which it falls, and selects
   among that bin's tokens alone.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.formats.names import FloatName
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import f32, pred, u32, u64
from ptxgen.kernels.dependent import wait_for_inputs
from ptxgen.kernels.last_arrival import is_last_to_arrive
from ptxgen.kernels.llm.collectives import running_sum
from ptxgen.kernels.llm.limits import Align
from ptxgen.kernels.llm.logits import (
    THREADS,
    Logits,
    Visit,
    index_of,
    odds,
    publish,
    random_number,
    rank_of,
    rate_of,
    slice_of,
    value_of,
)

SETTINGS = "seed", "temperature", "top_k", "top_p"
"""Bit n of the argument `by_row` says that the nth of these is read from its array."""
BINS = THREADS
"""Thread n looks after bin n. Bin 0 holds the likeliest tokens."""
COUNTERS = 3 * BINS + 4
"""For each row that is split: each bin's weight (u64), each bin's count, and the count of blocks that have arrived."""

_WEIGHT_BITS = 31
_BINS_PER_OCTAVE = BINS // (_WEIGHT_BITS + 1)
_TOP_K, _TOP_P, _DRAW = range(3)


class _Members(Logits):
    """The tokens of one bin. A thread reads the indices at `range(begin, end, stride)` of `order`."""

    def __init__(self, row: Logits, order: Ptr[u32], begin: Reg[u32], end: Reg[u32], stride: Reg[u32] | int) -> None:
        vars(self).update(vars(row))
        self._order, self._places = order, (begin, end, stride)

    def each(self, least: Callable[[], Reg[f32]], visit: Visit) -> None:
        k = self._k
        with k.for_(*self._places) as place:
            value = self.at(index := k.ld(self._order + place))
            visit(value, rank_of(k, value, index))


class _Draw:
    """One row's bins. `count` and `weight` are those of this thread's bin: in the slice, or after `join` the row."""

    def __init__(self, k: Builder, row: Logits, order: Ptr[u32], top: Reg[f32], temperature: Reg[f32]) -> None:
        self._k, self._row, self._order, self._top, self._rate = k, row, order, top, rate_of(k, temperature)
        self._ends: Ptr[u32] | None = None

    def _weight(self, value: Reg[f32], unit: Reg[f32] | float = 2.0**_WEIGHT_BITS) -> Reg[u32]:
        return self._k.cvt(u32, odds(self._k, value, self._top, self._rate) * unit, rounding="rni")

    def _each_that_weighs(self, visit: Callable[[Reg[u32], Reg[u32], Reg[u32]], None]) -> None:
        """Call `visit(index, bin, weight)` for each of a thread's tokens whose weight is not zero."""
        k = self._k

        def weigh(value: Reg[f32], rank: Reg[u64]) -> None:
            with k.if_((weight := self._weight(value)) > 0):
                octaves = (self._top - value) * self._rate
                visit(
                    index_of(k, rank), k.min(k.cvt(u32, octaves * _BINS_PER_OCTAVE, rounding="rzi"), BINS - 1), weight
                )

        self._row.each(lambda: k.mov(f32, -math.inf), weigh)

    def sort(self) -> None:
        """A counting sort of the slice's tokens into its own stretch of `order`."""
        k, own = self._k, self._k.tid.x
        counts, lows, highs = (k.shared(u32, BINS) for _ in range(3))

        def tally(_: Reg[u32], bin_: Reg[u32], weight: Reg[u32]) -> None:
            k.red("add", counts + bin_, 1)
            # Shared memory has no 64-bit adder, so the carry goes by hand.
            k.red("add", highs + bin_, 1, when=k.atom("add", lows + bin_, weight) + weight < weight)

        k.comment("Count and weigh the bins")
        for words in counts, lows, highs:
            k.st(words + own, 0)
        k.bar_sync()
        self._each_that_weighs(tally)
        k.bar_sync()
        self.count, self.weight = k.ld(counts + own), k.pack([k.ld(lows + own), k.ld(highs + own)]).view(u64)
        self._end = self._row.first + running_sum(k, self.count)[0]
        k.comment("List each bin's tokens")
        k.st(counts + own, self._end - self.count)
        k.bar_sync()
        self._each_that_weighs(lambda index, bin_, _: k.st(self._order + k.atom("add", counts + bin_, 1), index))

    def join(self, counters: Ptr[u32], vocabulary: Reg[u32]) -> None:
        """Add the slice's bins to the row's. Every block but the last to do so returns."""
        k, own, is_last = self._k, self._k.tid.x, self._k.shared(u32, 1)
        self._ends, self._vocabulary = self._order + vocabulary, vocabulary
        weight, count = counters.view(u64) + own, counters + 2 * BINS + own
        k.comment("Join the slices")
        k.st(self._ends + k.mad_lo(k.ctaid.y, BINS, own), self._end)
        with k.if_(self.count > 0):
            k.red("add", weight, self.weight)
            k.red("add", count, self.count)
        k.bar_sync()
        with k.if_(own < WARP_SIZE):
            k.st(
                is_last, k.selp(k.mov(u32, 1), 0, is_last_to_arrive(k, counters + 3 * BINS, k.nctaid.y)), when=own == 0
            )
        k.bar_sync()
        k.ret(when=k.ld(is_last) == 0)
        self.weight, self.count = k.atom("exch", weight, 0), k.atom("exch", count, 0)

    def _members(self, bin_: Reg[u32], before: Reg[u32], count: Reg[u32]) -> _Members:
        """`before` tokens of the row lie in the bins ahead of this one, and `count` in it."""
        k = self._k
        if self._ends is None:
            return _Members(self._row, self._order, before + k.tid.x, before + count, THREADS)
        number, lane = k.tid.x % k.nctaid.y, k.tid.x // k.nctaid.y
        lanes, own = THREADS // k.nctaid.y, self._ends + k.mad_lo(number, BINS, bin_)
        k.ld(own - 1, out=(begin := k.var(slice_of(k, self._vocabulary, number)[0])), when=bin_ > 0)
        return _Members(self._row, self._order, begin + lane, k.selp(k.ld(own), 0, lane < lanes), lanes)

    def choose(self, top_k: Reg[u32], top_p: Reg[f32], random: Reg[u32]) -> Reg[u64]:
        """Return the rank of the drawn token. Each cut raises `floor` to the last token that it keeps."""
        k, found = self._k, self._k.shared(u64, 6)
        (counted, tokens), (weighed, total) = running_sum(k, self.count), running_sum(k, self.weight)
        floor, kept, count = k.var(u64, 0, name="floor"), k.var(total, name="kept"), k.cvt(u64, self.count)
        counted, share = k.cvt(u64, counted), k.cvt(u64, top_p * 2.0**64, rounding="rpi")
        with k.for_(_TOP_K, _DRAW + 1) as cut:
            counts = cut == _TOP_K
            k.continue_(when=(counts & ((top_k == 0) | (top_k >= tokens))) | ((cut == _TOP_P) & ~(top_p < 1.0)))
            by_p = k.max(k.mul_hi(kept, share) + k.min(kept * share, 1), 1)
            by_chance = k.mul_hi(kept, k.cvt(u64, random) << 32) + 1
            goal = k.selp(k.cvt(u64, top_k), k.selp(by_p, by_chance, cut == _TOP_P), counts)
            own, through = k.selp(count, self.weight, counts), k.selp(counted, weighed, counts)
            with k.if_((through - own < goal) & (goal <= through)):
                facts = (
                    k.cvt(u64, k.tid.x),
                    counted - count,
                    count,
                    weighed - self.weight,
                    self.weight,
                    goal - through + own,
                )
                for place, fact in enumerate(facts):
                    k.st(found + place, fact)
            k.bar_sync()
            *sizes, weight_before, weight, left = (k.ld(found + place) for place in range(6))
            members = self._members(*(k.cvt(u32, size) for size in sizes))
            floor.set(self._select(members, floor, counts, weight, left))
            k.break_(when=cut == _DRAW)
            kept.set(weight_before + members.total(floor, lambda value: k.cvt(u64, self._weight(value)), u64))
        return floor

    def _select(
        self, members: _Members, floor: Reg[u64], counts: Reg[pred], weight: Reg[u64], goal: Reg[u64]
    ) -> Reg[u64]:
        """The member at which the count, or the weight, reaches `goal`. Weights are scaled to a sum of 32 bits."""
        k = self._k
        shift = k.selp(0, k.max(64 - k.clz(weight), _WEIGHT_BITS) - _WEIGHT_BITS, counts)
        scaled = functools.partial(self._weight, unit=k.cvt(f32, k.mov(u32, 1 << _WEIGHT_BITS) >> shift))
        target = k.cvt(u32, (goal - 1) >> shift) + 1
        return members.select(floor, lambda value: k.selp(1, scaled(value), counts), lambda _: target)


@kernel(block=THREADS, grid=1, min_blocks=1, requires="redux.sync.add.u32")
def sample_rows(
    k: Builder,
    tokens: Ptr[u32],
    logits: Ptr[Any],
    positions: Ptr[u32],
    seeds: Ptr[u64],
    temperatures: Ptr[f32],
    top_ks: Ptr[u32],
    top_ps: Ptr[f32],
    partials: Ptr[Any],
    counters: Ptr[u32],
    vocabulary: Reg[u32],
    added: Reg[u32],
    by_row: Reg[u32],
    seed: Reg[u64],
    temperature: Reg[f32],
    top_k: Reg[u32],
    top_p: Reg[f32],
    *,
    dtype: FloatName = "f32",
    align: Align = 8,
    advance: bool = False,
    split: bool = False,
) -> None:
    """Draw a token from each row of logits, with settings for each row, and perhaps many blocks for each.

    With `split`, the blocks along y share a row, and `tokens` must hold each row's argmax on entry.
    """
    wait_for_inputs(k)
    number, given = k.ctaid.x, [(seeds, seed), (temperatures, temperature), (top_ks, top_k), (top_ps, top_p)]
    seed, temperature, top_k, top_p = (_setting(k, *pair, by_row & 1 << bit != 0) for bit, pair in enumerate(given))
    row = Logits(k, logits, vocabulary, dtype, align, split=split)
    best = rank_of(k, row.at(index := k.ld(tokens + number)), index) if split else row.best()
    top, moved = value_of(k, best), positions if advance else None
    with k.if_((temperature > 0.0) & (abs(top) < math.inf)):
        pitch = k.mad_lo(k.nctaid.y, BINS, vocabulary) if split else vocabulary
        draw = _Draw(k, row, partials.view(u32).row(number, 4 * pitch), top, temperature)
        draw.sort()
        if split:
            draw.join(counters + number * COUNTERS, vocabulary)
        random = random_number(k, seed, k.selp(0, number, by_row & 1 != 0), k.ld(positions + number))
        publish(k, tokens, draw.choose(top_k, top_p, random), moved, added)
    with k.else_():
        if not split:
            publish(k, tokens, best, moved, added)
        elif advance:
            k.red("add", positions + number, added, when=k.tid.x | k.ctaid.y == 0)


def _setting(k: Builder, array: Any, value: Any, is_by_row: Reg[pred]) -> Reg[Any]:
    k.ld(array + k.ctaid.x, out=(chosen := k.var(value)), when=is_by_row)
    return chosen
