"""Joining the parts of a softmax that decode's warps and blocks have computed over their own keys."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Final, NamedTuple

from attrs import frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import TYPES, f32, pred, u8, u32
from ptxgen.kernels.attention.decode_plan import COUNTERS, TAIL, part_size, warp_bytes, warps_of
from ptxgen.kernels.attention.sequences import QueryRows
from ptxgen.kernels.attention.softmax import NO_OFFSET, power
from ptxgen.kernels.cast.codes import to_words
from ptxgen.kernels.last_arrival import is_last_to_arrive
from ptxgen.tiles.words import store_words

_RUN: Final = 4
_AT_ONCE = 16
"""The blocks' parts whose loads are in flight together."""


class _Part(NamedTuple):
    """What a softmax holds for a run of one row's columns, after some of the keys."""

    offset: Reg[f32]
    sums: Sequence[Reg[f32]]
    """The total of the weights, and then the output."""

    @classmethod
    def load(cls, k: Builder, row: Ptr[f32], tail: int, column: Reg[u32], when: Reg[pred] | None = None) -> "_Part":
        ends, sums = [k.var(f32, NO_OFFSET), k.var(f32, 0.0)], k.vars(f32, _RUN, 0.0)
        k.ld(row + tail, vec=2, out=ends, when=when)
        k.ld(row + column, vec=_RUN, out=sums, when=when)
        return cls(ends[0], [ends[1], *sums])

    def store(self, k: Builder, row: Ptr[f32], tail: int, column: Reg[u32]) -> None:
        k.st(row + tail, [self.offset, self.sums[0]], when=column == 0)
        k.st(row + column, list(self.sums[1:]))


def _joined(k: Builder, parts: Sequence[_Part]) -> _Part:
    offset, sums = functools.reduce(k.min, (part.offset for part in parts)), [k.mov(f32, 0.0)] * (1 + _RUN)
    for part in parts:
        factor = power(k, offset - part.offset)
        sums = [k.fma(value, factor, total) for value, total in zip(part.sums, sums, strict=True)]
    return _Part(offset, sums)


@frozen
class Join:
    """`memory` holds each warp's part. `busy` blocks of those along x have keys."""

    k: Builder
    rows: QueryRows
    memory: Ptr[u8]
    busy: Reg[u32]

    def _runs(self) -> AbstractContextManager[Reg[u32]]:
        """A device loop over this thread's runs of the block's results."""
        options = self.rows.options
        return self.k.for_(self.k.tid.x * _RUN, options.group * options.head, warps_of(options) * WARP_SIZE * _RUN)

    def _place(self, at: Reg[u32]) -> tuple[Reg[u32], Reg[u32]]:
        """Where a run's row starts in a part, and its column."""
        head = self.rows.options.head
        return at // head * (head + TAIL), at % head

    def _finish(self, part: _Part, at: Reg[u32]) -> None:
        k, rows, head = self.k, self.rows, self.rows.options.head
        factor = rows.finish(at // head, part.offset, part.sums[0], at % head == 0)
        words = to_words(k, TYPES[rows.options.dtype], [value * factor for value in part.sums[1:]])
        store_words(k, rows.result(at // head) + at % head, words, 2 * _RUN)

    def _warps(self, destination: Ptr[f32], tail: int) -> None:
        """Join the warps' parts. A block that has all the keys ends here; another leaves its part at `destination`."""
        k, options = self.k, self.rows.options
        k.comment("Join the warps' parts")
        with self._runs() as at:
            row, column = self._place(at)
            starts = (self.memory.view(f32, warp * warp_bytes(options)) + row for warp in range(warps_of(options)))
            part = _joined(k, [_Part.load(k, start, options.head, column) for start in starts])
            with k.if_(self.busy == 1):
                self._finish(part, at)
            with k.else_():
                part.store(k, destination + row, tail, column)
        k.ret(when=self.busy == 1)

    def in_cluster(self) -> None:
        """The first block reads the others' parts from their shared memory, while they wait."""
        k, options = self.k, self.rows.options
        own, tail = self.memory.view(f32), options.head + TAIL // 2  # Other threads still read the first warp's tail.
        self._warps(own, tail)
        if options.splits == 1:
            return
        k.barrier_cluster_arrive()
        k.barrier_cluster_wait()
        with k.if_(k.ctaid.x == 0), self._runs() as at:
            row, column = self._place(at)
            parts = [_Part.load(k, k.mapa(own, block) + row, tail, column) for block in range(options.splits)]
            self._finish(_joined(k, parts), at)
        k.barrier_cluster_arrive()
        k.barrier_cluster_wait()

    def in_global_memory(self) -> None:
        """Each block leaves its part in `partials`, and the last to arrive joins them."""
        k, options, given, busy = self.k, self.rows.options, self.rows.given, self.busy
        size, source = part_size(options), k.ctaid.z * options.kv_heads + k.ctaid.y
        partials, counter = given["partials"] + k.mul_wide(source, k.nctaid.x) * size, given["counters"]
        self._warps(partials + k.ctaid.x * size, options.head)
        k.comment("The last to arrive joins the blocks' parts")
        if WARP_SIZE * _RUN % options.head == 0:  # Each row is one warp's alone, so warps need not wait for each other.
            k.ret(when=~is_last_to_arrive(k, counter + (source * COUNTERS + k.tid.x // WARP_SIZE), busy))
        else:
            is_last = is_last_to_arrive(k, counter + source * COUNTERS, busy * warps_of(options))
            k.ret(when=~k.bar_red("or", 0, is_last))
        with self._runs() as at:
            (row, column), offset = self._place(at), k.var(f32, NO_OFFSET)
            sums = k.vars(f32, 1 + _RUN, 0.0)
            with k.for_(0, busy, _AT_ONCE) as done:
                start = partials + (done * size + row)
                parts = [
                    _Part.load(k, start + n * size, options.head, column, done + n < busy) for n in range(_AT_ONCE)
                ]
                joined = _joined(k, [_Part(offset, sums), *parts])
                for variable, value in zip([offset, *sums], [joined.offset, *joined.sums], strict=True):
                    variable.set(value)
            self._finish(_Part(offset, sums), at)
