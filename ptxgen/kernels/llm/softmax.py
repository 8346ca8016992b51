"""A softmax over scores that come a tile at a time."""

import functools
import operator
from collections.abc import Callable, Sequence

from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32, pred, s32, u32
from ptxgen.kernels.activations import LOG2_E
from ptxgen.tiles.fragment import Fragment

NO_OFFSET = FORMATS[f32].largest
"""That of a row which has seen no key."""

Visible = Sequence[Reg[s32]] | Reg[s32]
"""How many columns count: in all rows alike, or in each of the thread's."""

_HEADROOM = 2.0**12
_HUGE = 2.0**26
_MANTISSA = (1 << 23) - 1


def power(k: Builder, exponent: Reg[f32]) -> Reg[f32]:
    return k.ex2(exponent, ftz=True)


def inverse(k: Builder, total: Reg[f32]) -> Reg[f32]:
    """0 for a row that has seen no key."""
    return k.selp(k.rcp(total, rounding="approx", ftz=True), 0.0, total != 0.0)


def _masked(scores: Fragment, visible: Visible) -> Fragment:
    k, offsets = scores.k, scores.partition.values.tolist()
    rows, corner = list(dict.fromkeys(row for row, _ in offsets)), scores.coordinates()[0][1].view(s32)
    rooms = [visible - corner] * len(rows) if isinstance(visible, Reg) else [each - corner for each in visible]
    kept = (rooms[rows.index(row)] > column for row, column in offsets)
    return evolve(scores, registers=tuple(map(k.selp, scores.values, [-float("inf")] * len(offsets), kept)))


class Softmax:
    """A score weighs 2^(score * rate + offset), and `sums` are the weighted values, a row for each query.

    A row's offset cancels some earlier maximum. It follows the maximum only when some thread's weights add up to over
    2^12, which soon becomes rare; so the usual step finds no maximum, and does not rescale the sums.
    """

    def __init__(self, zeros: Fragment, sums: Fragment, scale: Reg[f32]) -> None:
        """`zeros` has the partition of the scores."""
        self._k, self._rate, self.sums = zeros.k, scale * LOG2_E, sums
        column = zeros.partition.coarsened((zeros.shape[0], 1))
        self.offsets = Fragment.full(zeros._thread, column, zeros.element, NO_OFFSET).var("offset")
        self._rates = self.offsets.map(lambda _: self._rate).var("rate")
        self._shares = zeros.fold("add", 1).var("total")

    def _exponents(self, scores: Fragment) -> Fragment:
        return scores.map(self._k.fma, self._rates, self.offsets)

    def _weigh(self, scores: Fragment, element: str) -> tuple[Fragment, Fragment]:
        weights = self._exponents(scores).map(functools.partial(power, self._k))
        return weights.to(element), weights.fold("add", 1)

    def weights(self, scores: Fragment, element: str, is_edge: Reg[pred], visible: Callable[[], Visible]) -> Fragment:
        """Rounded to `element`. At an edge, only the columns that are `visible()` have any."""
        k, (weights, shares) = self._k, (each.var() for each in self._weigh(scores, element))
        with k.if_(k.vote("any", functools.reduce(k.max, shares.values) > _HEADROOM) | is_edge):
            k.comment("Weigh again, with offsets that follow the maxima")
            kept = _masked(scores, visible())
            self._follow(kept.reduce("max", 1))
            for variable, value in zip((weights, shares), self._weigh(kept, element), strict=True):
                variable.set(value)
        self._shares += shares
        return weights

    def _follow(self, largest: Fragment) -> None:
        """The rounding of a huge offset would overflow the weights. There the rate goes up to a power of two, which
        makes the offset exact, and moves a weight no further than the rounding of such scores does."""
        k, rate = self._k, self._rate
        coarse = ((rate.view(u32) + _MANTISSA) & ~_MANTISSA).view(f32)
        has_grown = [exponent > 0.0 for exponent in self._exponents(largest).values]
        rates = largest.map(lambda value: k.selp(rate, coarse, abs(value * rate) < _HUGE))
        offsets, factors = (largest * rates).map(operator.neg), []
        for number, when in enumerate(has_grown):
            offset, old_rate = self.offsets.variables()[number], self._rates.variables()[number]
            new = k.selp(offsets.registers[number], offset, when)
            factors.append(power(k, new - offset))
            offset.set(new)
            old_rate.set(k.selp(rates.registers[number], old_rate, when))
        self.sums *= evolve(self.offsets, registers=tuple(factors))
        self._shares *= evolve(self._shares, registers=tuple(factors))

    @property
    def totals(self) -> Fragment:
        """Of each row's weights."""
        return self._shares.reduce("add", 1)
