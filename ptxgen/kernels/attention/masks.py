"""Which keys a query sees, and keeping the keys and values that it does not see out of its result."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from attrs import evolve, frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import chunks, each_half, vector
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32, pred, s32, u32
from ptxgen.tiles.copy import TiledCopy
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.shared import SharedTile

_PERIOD = 8
"""In an accumulator, a thread's columns repeat after this many."""


class Span(NamedTuple):
    """The keys from `first` up to `end`. None as `first` means that no key of the tile is too early."""

    first: Reg[s32] | None
    end: Reg[s32]

    def counted_from(self, start: Reg[s32]) -> "Span":
        return Span(None if self.first is None else self.first - start, self.end - start)

    def holds(self, key: Reg[s32] | int) -> Reg[pred]:
        return self.end > key if self.first is None else (self.end > key) & (self.first <= key)


Visible = Sequence[Span]
"""The columns of a tile that count in each of a thread's rows; or one span for all rows."""


@frozen
class Mask:
    """A sequence's queries are the last of its keys, so query `n` stands at key `prefix + n`."""

    k: Builder
    keys: Reg[s32]
    prefix: Reg[s32]
    causal: bool
    window: Reg[s32] | None

    @property
    def differs_by_row(self) -> bool:
        return self.causal or self.window is not None

    def span(self, query: Reg[u32]) -> Span:
        """The keys that a query sees: with a window, those that are under `window` positions away."""
        k, after = self.k, self.prefix + query.view(s32) + 1
        if self.window is None:
            return Span(None, k.min(after, self.keys) if self.causal else self.keys)
        end = after if self.causal else after + self.window - 1
        return Span(k.max(after - self.window, 0), k.min(end, self.keys))

    def spans(self, first_query: Reg[u32], last_query: Reg[u32]) -> tuple[Span, Span]:
        """The keys that any of these queries sees, and those that all of them see."""
        top, bottom = self.span(first_query), self.span(last_query)
        return Span(top.first, bottom.end), Span(bottom.first, top.end)


def crosses(span: Span, start: Reg[s32], count: int) -> Reg[pred]:
    """Whether some of `count` keys from `start` on lie outside the span."""
    past = start > span.end - count
    return past if span.first is None else past | (start < span.first)


def _spans_by_row(fragment: Fragment, visible: Visible) -> dict[int, Span]:
    rows = list(dict.fromkeys(fragment.partition.values[:, 0].tolist()))
    return dict(zip(rows, list(visible) * (len(rows) // len(visible)), strict=True))


def masked(scores: Fragment, visible: Visible) -> Fragment:
    """The scores, with minus infinity for the keys that a row does not see."""
    k, corner, offsets = scores.k, scores.coordinates()[0][1].view(s32), scores.partition.values.tolist()
    columns = sorted({column for _, column in offsets})
    run = sum(column < _PERIOD for column in columns)
    assert columns == [column for column in range(scores.shape[1]) if column % _PERIOD < run]
    assert len(columns) <= 32

    def bits_below(bound: Reg[s32]) -> Reg[u32]:
        own = k.max(bound - corner, 0).view(u32)
        return k.bmsk(0, own // _PERIOD * run + k.min(own % _PERIOD, run), mode="clamp")

    # With a bit for each of the thread's columns, ptxas sets seven predicates in one instruction.
    words = {
        row: bits_below(span.end) if span.first is None else bits_below(span.end) & ~bits_below(span.first)
        for row, span in _spans_by_row(scores, visible).items()
    }
    kept = (words[row] & (1 << columns.index(column)) != 0 for row, column in offsets)
    return evolve(scores, registers=tuple(k.selp(a, -math.inf, b) for a, b in zip(scores.values, kept, strict=True)))


def holds_not_finite(k: Builder, values: SharedTile, threads: int, thread: Reg[u32]) -> Reg[pred]:
    """Whether this thread's share of a tile has an infinity or a NaN, whose product with zero is NaN."""
    pair = vector(values.element.ptx, 2)
    words = TiledCopy.row_major(values.element, values.shape, threads).get_slice(k, thread).load(values).registers
    sums: list[Any] = [k.mov(u32, 0).view(pair)] * 2
    for number, word in enumerate(words):
        sums[number % 2] = k.fma(word.view(pair), 0.0, sums[number % 2])
    return (sums[0].view(u32) | sums[1].view(u32)) & each_half(0x7FFF) != 0


def set_aside_not_finite(
    values: SharedTile, output: Fragment, visible: Visible, threads: int, thread: Reg[u32], sync: Callable[[], None]
) -> None:
    """Add a tile's infinities and NaNs to the rows of the output that see them, and put zeros in their place.

    A hidden key's weight is 0, but on the tensor cores 0 times such a value would still make that row NaN. All
    `threads` that read the tile take part, and `sync` is their barrier.
    """
    k, spans = output.k, _spans_by_row(output, visible)
    (keys, head), layout, pair = values.shape, values.layout, vector(values.element.ptx, 2)
    columns, variables = sorted(set(output.partition.values[:, 1].tolist())), output.variables()

    def place(plain_bytes: Reg[u32]) -> Ptr[u32]:
        return values.pointer.view(u32, layout.byte_swizzle(plain_bytes))

    with k.for_(keys) as key:
        sees = {row: span.holds(key.view(s32)) for row, span in spans.items()}
        corner = layout.plain(key, output.coordinates()[0][1]) * 2
        for both in chunks(columns, 2):
            loaded = k.ld(place(corner + layout.byte_offset(0, both[0]))).view(pair)
            for column, value in zip(both, k.convert(f32, [loaded]), strict=True):
                is_odd = ~k.testp("finite", value)
                for row, seen in sees.items():
                    variable = variables[output.partition.positions[row, column]]
                    k.add(variable, value, out=variable, when=is_odd & seen)
    sync()
    with k.for_(thread * 2, keys * head, threads * 2) as at:
        word = place(layout.plain(at // head, at % head) * 2)
        kept = [k.selp(value, 0.0, k.testp("finite", value)) for value in k.convert(f32, [k.ld(word).view(pair)])]
        k.st(word, k.convert(pair, kept)[0].view(u32))
    sync()
