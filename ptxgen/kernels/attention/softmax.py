"""The online softmax of every attention kernel, over scores that come a tile at a time."""

import functools
import math
import operator
from collections.abc import Callable

from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32, pred, u32
from ptxgen.kernels.activations import LOG2_E
from ptxgen.kernels.attention.arguments import Given
from ptxgen.kernels.attention.masks import Visible, masked
from ptxgen.kernels.attention.options import Options
from ptxgen.tiles.fragment import Fragment

NO_OFFSET = FORMATS[f32].largest
"""The offset of a row that has seen no key."""

_HEADROOM = 2.0**12
_HUGE = 2.0**26
_MANTISSA = (1 << 23) - 1
_LEAST_SCALE = 2.0**-120
"""Keys that are all zeros may come with a scale of 0, which would make NaN of a masked score."""


def power(k: Builder, exponent: Reg[f32]) -> Reg[f32]:
    return k.ex2(exponent, ftz=True)


def _inverse(k: Builder, x: Reg[f32]) -> Reg[f32]:
    return k.rcp(x, rounding="approx", ftz=True)


def _tanh(k: Builder, x: Reg[f32]) -> Reg[f32]:
    """To about 2^-18 of the result. `tanh.approx` has 11 bits, which under a cap of 50 moves a weight by 2%."""
    series = k.fma(x * x, x * (-1 / 3), x)
    return k.selp(series, k.fma(_inverse(k, power(k, x * (2 * LOG2_E)) + 1.0), -2.0, 1.0), abs(x) < 2.0**-4)


def tensor_scale(k: Builder, scale: Ptr[f32]) -> Reg[f32]:
    """The scale of quantised keys or values; 1 for a null pointer."""
    return k.ld(scale, out=k.var(f32, 1.0), when=scale.address != 0).get()


class Softmax:
    """A score weighs 2^(score * rate + offset), where each row's offset cancels some earlier maximum of that row.

    The offset follows the maximum only when some thread's weights add up to over 2^12, which soon becomes rare. So the
    usual step finds no maximum and does not rescale the output.
    """

    def __init__(self, options: Options, given: Given, zeros: Fragment, dtype: str | None = None) -> None:
        """`zeros` has the partition of the scores. The weights are in `dtype`, by default that of the queries."""
        k, scale = zeros.k, given["scale"]
        if options.is_quantized:
            scale = k.max(scale * tensor_scale(k, given["k_scale"]), _LEAST_SCALE, nan=True)
        self._k, self._dtype = k, dtype or options.dtype
        self._slope = scale * _inverse(k, given["softcap"]) if options.capped else None
        self._rate = (given["softcap"] if options.capped else scale) * LOG2_E
        column = zeros.partition.coarsened((zeros.shape[0], 1))
        self.offsets = Fragment.full(zeros._thread, column, zeros.element, NO_OFFSET).var("offset")
        self._rates = self.offsets.map(lambda _: self._rate).var("rate")
        self._shares = zeros.fold("add", 1).var("total")

    @property
    def totals(self) -> Fragment:
        """The sum of each row's weights so far."""
        return self._shares.reduce("add", 1)

    def probabilities(
        self,
        scores: Fragment,
        is_edge: Reg[pred],
        visible: Callable[[], Visible],
        rescale: Callable[[Fragment], object],
        into: Fragment | None = None,
    ) -> Fragment:
        """The scores' weights, not normalised. At an edge only `visible()` columns have any.

        Where offsets move, `rescale` is called with the factor for each row of the output so far. The result is
        a variable: `into`, if that is given.
        """
        k, scores = self._k, self._capped(scores)
        weights, shares = self._weigh(scores)
        if into:
            into.set(weights)
        weights, shares = into or weights.var(), shares.var()
        with k.if_(k.vote("any", (functools.reduce(k.max, shares.values) > _HEADROOM) | is_edge)):
            k.comment("Weigh again, with offsets that follow the maxima")
            kept = masked(scores, visible())
            factors = self._follow(kept.reduce("max", 1))
            self._shares *= evolve(self._shares, registers=factors.registers)
            rescale(factors)
            for variable, value in zip((weights, shares), self._weigh(kept), strict=True):
                variable.set(value)
        self._shares += shares
        return weights

    def first_probabilities(self, scores: Fragment, visible: Visible) -> Fragment:
        """The same for a first step that is written apart, which always needs the maxima and has nothing to rescale."""
        kept = masked(self._capped(scores), visible)
        self._follow(kept.reduce("max", 1))
        weights, shares = self._weigh(kept)
        self._shares.set(shares)
        return weights

    def _capped(self, scores: Fragment) -> Fragment:
        return scores if self._slope is None else (scores * self._slope).map(functools.partial(_tanh, self._k))

    def _exponents(self, scores: Fragment) -> Fragment:
        return scores.map(self._k.fma, self._rates, self.offsets)

    def _weigh(self, scores: Fragment) -> tuple[Fragment, Fragment]:
        weights = self._exponents(scores).map(functools.partial(power, self._k))
        return weights.to(self._dtype), weights.fold("add", 1)

    def _follow(self, largest: Fragment) -> Fragment:
        """Move the offsets of rows whose maximum has grown, and return the factor of each row's earlier weights.

        The rounding of a huge offset would overflow the weights. There the rate goes up to a power of two, which makes
        the offset exact, and moves a weight no further than the rounding of such scores does.
        """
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
        return evolve(self.offsets, registers=tuple(factors))


def normalise(
    k: Builder, options: Options, given: Given, offset: Reg[f32], total: Reg[f32], head: Reg[u32]
) -> tuple[Reg[f32], Reg[f32] | None]:
    """The factor that finishes a row of the output, and the row's log-sum-exp if that is asked for.

    The head's sink joins the row as one more logit, whose value is zero. A row that has seen nothing gets 0 and -inf.
    """
    factor = tensor_scale(k, given["v_scale"]) if options.is_quantized else None
    if options.sinks:
        sink = k.ld(given["sinks"] + head) * LOG2_E
        joined = k.min(offset, -sink)
        shrink = power(k, joined - offset)
        offset, total = joined, k.fma(total, shrink, power(k, joined + sink))
        factor = shrink if factor is None else shrink * factor
    inverse = k.selp(_inverse(k, total), 0.0, total != 0.0)
    lse = (k.lg2(total) - offset) * math.log(2) if options.lse else None
    return inverse if factor is None else inverse * factor, lse
