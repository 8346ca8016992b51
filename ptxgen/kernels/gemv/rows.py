"""The rows of activations, as the MMA's second operand, and the RMS norm that may be folded into them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ptxgen.builder.convert.bits import chunks
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg, Var
from ptxgen.isa.types import bf16x2, f16x2, f32, u32
from ptxgen.kernels.gemv.plan import LINES, QUAD
from ptxgen.kernels.gemv.share import Share
from ptxgen.kernels.gemv.unpack import in_order_of_weights, times
from ptxgen.kernels.llm.norm import inverse_rms
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.words import Words

_WORDS = 4
"""The number of pairs in one load."""


class Rows:
    """A warp's step of each row goes straight to registers, a pass ahead. Unused rows repeat used ones.

    With the norm, bf16 rows are multiplied by its weight here, and their sums by `inverse_rms` in the epilogue.
    f16 rows are read twice: `measure` finds their factors, and `take` applies the whole norm in f32.
    """

    def __init__(self, share: Share, given: Mapping[str, Any], first_row: Reg[u32]) -> None:
        self._share, self._given, k, plan = share, given, share.k, share.plan
        options = plan.options
        self._column = share.warp * plan.step + share.in_quad * plan.run
        rows = (k.min(share.line % options.rows + 8 * half, given["m"] - 1) for half in range(plan.halves))
        starts: list[Ptr[Any]] = [given["a"].row(first_row + row, 2 * options.depth) for row in rows]
        self._sources = [start + self._column for start in starts]
        self._offsets = [chunk * QUAD * plan.run + i for chunk in range(plan.chunks) for i in range(0, plan.run, 2)]
        """Where the thread's pairs are, from its first."""
        self._loaded = [k.vars(u32, len(self._offsets), 0) for _ in self._sources]
        self._factors: list[Reg[f32]] = []
        if options.norm:
            self._weights = k.vars(u32, ceil_div(len(self._offsets), LINES), 0)
            """All quads need the same part of the norm's weight, so each holds only a share of it."""
            first = share.line * len(self._weights) % len(self._offsets) * 2
            self._weight_column = self._column + first // plan.run * (QUAD * plan.run) + first % plan.run
            self._squares = [k.vars(f32, 4, 0.0) for _ in range(plan.halves)]
            self._shared_squares = k.shared(f32, options.rows * options.warps, dynamic=True)

    def load(self, pass_: Reg[u32] | int) -> None:
        """Start to load the activations of a pass. Those past the end of a row are zeros."""
        k, plan = self._share.k, self._share.plan
        if isinstance(pass_, Reg) and not plan.has_tail:
            pass_ = k.min(pass_, plan.passes - 1)
        start = pass_ * (plan.options.warps * plan.step)
        for source, loaded in zip(self._sources, self._loaded, strict=True):
            moved = source + start
            for offset, words in zip(self._offsets[::_WORDS], chunks(loaded, _WORDS), strict=True):
                self._load(words, moved + offset, self._column + start + offset)
        if plan.options.norm:
            column = self._weight_column + start
            self._load(self._weights, self._given["norm_weight"] + column, column)

    def _load(self, words: Sequence[Var[u32]], source: Ptr[Any], column: Reg[u32]) -> None:
        plan = self._share.plan
        options: dict[str, Any] = {"out": words[0]} if len(words) == 1 else {"out": words, "vec": len(words)}
        if plan.has_tail:
            options["when"] = column < plan.options.depth
            for word in words:
                word.set(0)
        self._share.k.ld(source.view(u32), **options)

    def _gathered_weights(self) -> Words:
        """Return the norm's weight for each of the thread's pairs."""
        share, quads = self._share, range(len(self._offsets) // len(self._weights))
        return [share.k.shfl("idx", word, share.in_quad + QUAD * quad) for quad in quads for word in self._weights]

    def take(self) -> list[Words]:
        """Return the loaded pairs for each eight rows, in the order of the weights."""
        k, plan = self._share.k, self._share.plan
        halves = [[word.get() for word in words] for words in self._loaded]
        if plan.norms_sums:
            weights = self._gathered_weights()
            self._add_squares(halves)
            halves = [list(map(self._weighted, words, weights)) for words in halves]
        elif plan.options.norm:
            weights = self._gathered_weights()
            halves = [self._normalised(*each, weights) for each in zip(halves, self._factors, strict=True)]
        return [in_order_of_weights(k, plan, words) for words in halves]

    def _weighted(self, word: Reg[u32], weight: Reg[u32]) -> Reg[u32]:
        return times(self._share.k, word.view(bf16x2), weight.view(bf16x2)).view(u32)

    def _normalised(self, words: Words, factor: Reg[f32], weights: Words) -> Words:
        k = self._share.k
        values, gains = (k.convert(f32, [word.view(f16x2) for word in each]) for each in (words, weights))
        results = [value * gain * factor for value, gain in zip(values, gains, strict=True)]
        return [pair.view(u32) for pair in k.convert(f16x2, results)]

    def measure(self) -> None:
        """Read the whole rows, and work out the norm's factor for each of the thread's. It includes a barrier."""
        share, k, plan = self._share, self._share.k, self._share.plan
        with k.for_(plan.passes) as pass_:
            self.load(pass_)
            self._add_squares([[word.get() for word in words] for words in self._loaded])
        self.store_squares()
        k.bar_sync()
        row = share.line % plan.options.rows
        pairs = (self.inverse_rms(row // 2 * 2 + 8 * half) for half in range(plan.halves))
        self._factors = [k.selp(even, odd, row % 2 == 0) for even, odd in pairs]

    def _add_squares(self, halves: list[Words]) -> None:
        """The sums of squares are the diagonal of the rows' product with themselves."""
        k = self._share.k
        types: Any = (self._share.plan.options.a,) * 2
        for sums, words in zip(self._squares, halves, strict=True):
            for low, high in chunks(words, 2):
                k.mma("m16n8k16", (low, low, high, high), (low, high), sums, types=types, out=sums)

    def store_squares(self) -> None:
        """Put the warp's sums of squares in shared memory."""
        share, k, options = self._share, self._share.k, self._share.plan.options
        on_diagonal = (share.in_quad == share.line // 2) & (share.line < options.rows)
        own = self._shared_squares + (share.warp * options.rows + share.line)
        for half, sums in enumerate(self._squares):
            k.st(own + 8 * half, k.selp(sums[0], sums[1], share.line % 2 == 0), when=on_diagonal)

    def inverse_rms(self, row: Reg[u32]) -> list[Reg[f32]]:
        """Return the norm's factors for an even row and the next, once every warp has stored its squares."""
        k, options = self._share.k, self._share.plan.options
        own = self._shared_squares + row
        parts = [k.ld(own + warp * options.rows, vec=2) for warp in range(options.warps)]
        totals = (sum(column[1:], column[0]) for column in zip(*parts, strict=True))
        return [inverse_rms(k, total, options.depth, self._given["eps"]) for total in totals]
