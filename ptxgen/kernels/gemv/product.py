"""One step of one tile: the weights are unpacked, and go into the MMA as its 16-row operand."""

from collections.abc import Sequence
from typing import Any

from ptxgen.builder.values import Reg
from ptxgen.isa.types import u32
from ptxgen.kernels.gemv.plan import THREAD_ROWS
from ptxgen.kernels.gemv.scales import InnerScales, OuterScales, fuses_scales
from ptxgen.kernels.gemv.share import Share
from ptxgen.kernels.gemv.stream import Step
from ptxgen.kernels.gemv.sums import MMAS, Fragment
from ptxgen.kernels.gemv.unpack import Unpacker, times
from ptxgen.tiles.words import Words

Pairs = Sequence[Reg[Any]]


class Multiplier:
    """Emits the MMAs of a step, with whatever scaling the weights need."""

    def __init__(self, share: Share, scales: InnerScales | OuterScales | None) -> None:
        self._k, self._plan, self._scales = share.k, share.plan, scales
        self._unpacker = Unpacker(share.k, share.plan)

    def __call__(self, weights: Step, step: Reg[u32], rows: Sequence[Words], sums: list[Fragment]) -> list[Fragment]:
        """Return `sums` plus the product of a step's weights and rows. `step` counts from the start of K."""
        if isinstance(self._scales, OuterScales):
            return self._by_groups(self._scales, weights, step, rows, sums)
        factors = self._scales.factors(weights.scales, self._unpacker) if self._scales else None
        for chunk in range(self._plan.chunks):
            runs = [self._run(weights.codes[i][chunk], factors and factors[i][chunk]) for i in range(THREAD_ROWS)]
            sums = self._mmas(runs, chunk, rows, sums)
        return sums

    def _by_groups(
        self, scales: OuterScales, weights: Step, step: Reg[u32], rows: Sequence[Words], sums: list[Fragment]
    ) -> list[Fragment]:
        """Each group is summed apart, and its f32 sums are scaled, so no weight is rounded."""
        groups = list(zip(*scales.entries(weights.scales, step), strict=True))
        length = self._plan.chunks // len(groups)
        for group, entries in enumerate(groups):
            addends = [self._unpacker.addend(entry.zero) for entry in entries]
            parts: list[Any] = [(0.0,) * 4] * len(sums)
            for chunk in range(group * length, (group + 1) * length):
                runs = [self._run(weights.codes[i][chunk], addend=addends[i]) for i in range(THREAD_ROWS)]
                parts = self._mmas(runs, chunk, rows, parts)
            sums = [
                [self._k.fma(part[i], entries[number % MMAS * 2 + i // 2].scale, total[i]) for i in range(4)]
                for number, (part, total) in enumerate(zip(parts, sums, strict=True))
            ]
        return sums

    def _run(self, words: Words, factor: Any = None, addend: Any = None) -> Pairs:
        unpacker = self._unpacker
        if fuses_scales(self._plan):
            pairs = [pair for word in words for pair in unpacker.fp4_bits(word)]
        else:
            addend = unpacker.addend(None) if addend is None else addend
            pairs = [pair for word in words for pair in unpacker.values(word, addend)]
        return pairs if factor is None else [times(self._k, pair, factor) for pair in pairs]

    def _mmas(self, runs: Sequence[Pairs], chunk: int, rows: Sequence[Words], sums: list[Fragment]) -> list[Fragment]:
        half, sums = self._plan.options.a, list(sums)
        for i in range(0, len(runs[0]), 2):
            for number in range(len(sums)):
                upper, lower = runs[number % MMAS * 2 :][:2]
                a: Any = [pair.view(u32) for pair in (upper[i], lower[i], upper[i + 1], lower[i + 1])]
                b: Any = rows[number // MMAS][chunk * len(upper) + i :][:2]
                sums[number] = self._k.mma("m16n8k16", a, b, sums[number], types=(half, half))  # type: ignore[call-overload]
        return sums
