"""Quantising to integers with a zero point, whose codes span a group's range on both sides of zero."""

from collections.abc import Iterable

from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32, u32
from ptxgen.kernels.cast.codes import Registers, as_f32
from ptxgen.kernels.cast.maxima import Maxima
from ptxgen.kernels.cast.recipes import Recipe, at_least
from ptxgen.kernels.cast.source import Run
from ptxgen.kernels.cast.window import Window


def extents(window: Window, runs: Iterable[Run], *, finite: bool = False) -> list[Maxima]:
    """Start finding each cell's largest magnitude or, with zero points, how far it reaches above and below zero."""
    k = window.k
    if not window.tile.scheme.zero_point:
        return [Maxima(window, runs, finite=finite)]
    cells = [(run.cell, as_f32(k, run.values(window))) for run in runs]
    return [
        Maxima(window, [Run(cell, [at_least(k, x * sign, 0.0) for x in values], None) for cell, values in cells])
        for sign in (1.0, -1.0)
    ]


class ZeroPoints(Recipe):
    """The scale is the range over the number of steps. The zero point is the code nearest to where 0 then falls."""

    words = 2

    def scale_and_zero(self, above: Reg[f32], below: Reg[f32]) -> tuple[Registers, list[Reg[u32]]]:
        """Return the pair to store, and the words for `apply`."""
        k, values = self._k, self._scheme.values
        scale = k.convert(f32, self._stored((above * 0.5 + below * 0.5) / self._top))
        scale = k.selp(scale, 1.0, scale != 0.0)
        zero = k.min(k.cvt(f32, below / scale, rounding="rni") + values.lowest, values.highest)
        return [k.convert(self._type, scale), k.convert(self._type, zero)], [scale.view(u32), zero.view(u32)]

    def apply(self, values: Registers, words: list[Reg[u32]]) -> Registers:
        scale, zero = (word.view(f32) for word in words)
        return [value / scale + zero for value in as_f32(self._k, values)]
