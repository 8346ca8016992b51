"""Finding a block's sequence, its queries, and the places of its results. Nothing read from memory is trusted."""

from typing import Any

import numpy as np
from attrs import frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import chunks
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import TYPES, f32, pred, s32, u8, u32, u64
from ptxgen.kernels.attention.arguments import Given
from ptxgen.kernels.attention.masks import Mask
from ptxgen.kernels.attention.options import Options
from ptxgen.kernels.attention.rows import RowCopy
from ptxgen.kernels.attention.softmax import Softmax, normalise
from ptxgen.kernels.llm.limits import MAX_POSITIONS
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.words import VECTOR_BYTES, store_words


@frozen
class Sequence:
    """One sequence of the batch. It has `slots` tokens in `q` and in the results, of which `queries` are real.

    Packed tokens after the last sequence count as one more, without keys, so that their results are zeros.
    """

    number: Reg[u32]
    first_token: Reg[u32]
    slots: Reg[u32]
    queries: Reg[u32]
    keys: Reg[u32]

    @classmethod
    def of(cls, k: Builder, options: Options, given: Given, number: Reg[u32]) -> "Sequence":
        tokens = k.mov(u32, options.fixed_tokens) if options.fixed_tokens else given["tokens"]
        capacity = given["capacity"]
        if options.queries == "packed":
            is_real = number < given["sequences"]
            start = k.min(k.ld(given["query_starts"] + number), tokens)
            end = k.ld(given["query_starts"] + number + 1, out=k.var(u32, tokens), when=is_real)
            length = k.ld(given["lengths"] + number, out=k.var(u32, 0), when=is_real)
            queries = k.max(k.min(end, tokens), start) - start
            return cls(number, start, queries, queries, k.min(length, capacity))
        keys = (
            k.mov(u32, options.fixed_keys) if options.fixed_keys else k.min(k.ld(given["lengths"] + number), capacity)
        )
        if "added" in given and not options.fixed_keys:
            keys = k.min(keys + k.min(given["added"], capacity), capacity)
        queries = k.min(k.ld(given["counts"] + number), tokens) if options.queries == "counted" else tokens
        return cls(number, number * tokens, tokens, queries, keys)

    def mask(self, k: Builder, options: Options, given: Given) -> Mask:
        window = k.min(given["window"], 2 * MAX_POSITIONS).view(s32) if options.windowed else None
        return Mask(k, self.keys.view(s32), (self.keys - self.queries).view(s32), options.causal, window)


def find_tile(k: Builder, given: Given, tile: Reg[u32], pack: int, tile_m: int) -> tuple[Reg[u32], Reg[u32]]:
    """The packed sequence that a tile of the batch belongs to, and the tile's number within it.

    Sequence `n` has the tiles from `query_starts[n] * pack // tile_m + n` on, which leaves each enough without a
    running sum; a tile may lie past its sequence's rows. A warp searches 32 ways at a time.
    """

    def first_tile(number: Reg[u32]) -> Reg[u32]:
        return k.min(k.ld(given["query_starts"] + number), given["tokens"]) * pack // tile_m + number

    found, step = k.var(u32, 0, name="sequence"), k.var(u32, given["sequences"] + 1, name="step")
    with k.loop():
        step.set(ceil_div(step, WARP_SIZE))
        probe = found + k.laneid * step
        is_before = (probe <= given["sequences"]) & (first_tile(k.min(probe, given["sequences"])) <= tile)
        found += (k.max(k.popc(k.vote("ballot", is_before)), 1) - 1) * step
        k.break_(when=step == 1)
    return found.get(), tile - first_tile(found.get())


@frozen
class QueryRows:
    """A sequence's queries as the rows of a matrix: for each token, `pack` heads from `first_head` on.

    Heads that share their keys are packed into one tile, so that the keys are read once for all of them.
    """

    k: Builder
    options: Options
    given: Given
    sequence: Sequence
    first_head: Reg[u32]
    pack: int

    @property
    def kv_head(self) -> Reg[u32]:
        return self.first_head // self.options.group

    def start(self) -> Ptr[Any]:
        """The address of the first row."""
        k, given, sequence = self.k, self.given, self.sequence
        q = given["q"].view(TYPES[self.options.dtype]) + k.mul_wide(self.first_head, given["q_head_stride"])
        if self.options.queries == "packed":
            return q + k.mul_wide(sequence.first_token, given["q_token_stride"])
        return q + k.cvt(u64, sequence.number) * given["q_batch_stride"]

    def fetch(self, top: Reg[u32], tile: SharedTile, threads: int, thread: Reg[u32]) -> None:
        """Start copying the rows from `top` on into a tile, by `cp.async`. Rows past the last become zeros."""
        k, given = self.k, self.given
        copy = RowCopy(k, tile.shape[0], 2 * self.options.head, threads, thread)
        copier, start, sources = copy.copier(tile.layout, VECTOR_BYTES), self.start(), []
        for row in (top + copy.first + number for number in copy.numbers):
            token = row // self.pack
            place = start + k.mul_wide(token, given["q_token_stride"])
            place = place + k.mul_wide(row % self.pack, given["q_head_stride"]) if self.pack > 1 else place
            sources.append((place.view(u8, copier.column), token < self.sequence.queries))
        copier.fetch(sources, tile)

    def head(self, row: Reg[u32]) -> Reg[u32]:
        return self.first_head + row % self.pack if self.pack > 1 else self.first_head

    def index(self, row: Reg[u32]) -> Reg[u64]:
        """The row's number among all tokens and heads, which is its place in the results."""
        token = self.sequence.first_token + row // self.pack
        return self.k.mad_wide(token, self.options.heads, self.k.cvt(u64, self.head(row)))

    def result(self, row: Reg[u32]) -> Ptr[Any]:
        return self.given["out"].view(TYPES[self.options.dtype]) + self.index(row) * self.options.head

    def finish(self, row: Reg[u32], offset: Reg[f32], total: Reg[f32], writes: Reg[pred]) -> Reg[f32]:
        """Store a row's log-sum-exp where `writes` holds, if it is asked for, and return the factor for its output."""
        factor, lse = normalise(self.k, self.options, self.given, offset, total, self.head(row))
        if lse is not None:
            if self.options.queries == "counted":
                lse = self.k.selp(lse, -np.inf, row // self.pack < self.sequence.queries)
            self.k.st(self.given["lse"] + self.index(row), lse, when=writes)
        return factor

    def store(self, top: Reg[u32], output: Fragment, softmax: Softmax) -> None:
        """Normalise the output of the rows from `top` on, and store it in vectors as wide as the lanes can gather."""
        k, end = self.k, self.sequence.slots * self.pack
        is_first = k.laneid % 4 == 0
        factors = [
            self.finish(top + row, offset, total, is_first & (top + row < end))
            for (row, _), offset, total in zip(
                softmax.offsets.coordinates(), softmax.offsets.values, softmax.totals.values, strict=True
            )
        ]
        finished = output * Fragment.of(output._thread, softmax.offsets.partition, factors)
        wide = finished.to(self.options.dtype).widened(VECTOR_BYTES // 2)
        positions, (first_row, column) = wide.partition.positions, wide.coordinates()[0]
        run = next(size for size in (8, 4, 2) if (0, size - 1) in positions)
        for row in sorted({row for row, _ in positions}):
            own = top + first_row + row
            place, exists = self.result(own) + column, own < end
            is_real = own < self.sequence.queries * self.pack if self.options.queries == "counted" else None
            for offsets in chunks(sorted(offset for offset in positions if offset[0] == row), run):
                words = wide.words([positions[offset] for offset in offsets])
                words = words if is_real is None else [k.selp(word, 0, is_real) for word in words]
                store_words(k, place + offsets[0][1], words, 2 * run, exists)
