"""Choosing the next token. A block takes a row of logits."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.formats.names import FloatName, float_type
from ptxgen.isa.types import f32, s32, u32, u64
from ptxgen.kernels.activations import LOG2_E
from ptxgen.kernels.llm.collectives import across_block, running_sum
from ptxgen.kernels.llm.limits import Align
from ptxgen.kernels.llm.rows import RUN
from ptxgen.kernels.llm.softmax import power
from ptxgen.tiles.copy import TiledCopy
from ptxgen.tiles.tensor import GlobalTensor

MAX_VOCABULARY = 2**24

_DIGIT = 10
THREADS = 1 << _DIGIT
_INDEX_BITS = 28
_INDEX = (1 << _INDEX_BITS) - 1
_SIGN = 1 << 31
_WHOLE = 2.0**31
"""What the kept tokens weigh together. Whole weights add up alike in any order."""

Weight = Callable[[Reg[f32]], Reg[u32]]


def _rank(k: Builder, value: Reg[f32], index: Reg[u32]) -> Reg[u64]:
    """It orders tokens by their logits, and then by the lowest index. The zeros are equal, and NaN is above all."""
    bits = (value + 0.0).view(u32)
    ordered = k.selp(bits ^ ((bits.view(s32) >> 31).view(u32) | _SIGN), 2**32 - 1, value == value)
    return k.mad_wide(ordered, 1 << _INDEX_BITS, k.cvt(u64, index ^ _INDEX))


def _value_of(k: Builder, rank: Reg[u64]) -> Reg[f32]:
    ordered = k.cvt(u32, rank >> _INDEX_BITS)
    return k.selp(ordered ^ _SIGN, ~ordered, ordered >= _SIGN).view(f32)


def _index_of(k: Builder, rank: Reg[u64]) -> Reg[u32]:
    return ~k.cvt(u32, rank) & _INDEX


class _Logits:
    def __init__(self, k: Builder, logits: Ptr[Any], vocabulary: Reg[u32], dtype: FloatName, align: int) -> None:
        element: Any = float_type(dtype)
        self._k, self._vocabulary = k, vocabulary
        self._row = logits.view(element).row(k.ctaid.x, vocabulary * (element.bits // 8))
        self._tensor = GlobalTensor.of(k, self._row, (1, vocabulary), (0, 1), align=align)
        self._copy = TiledCopy.row_major(element, (1, THREADS * RUN), THREADS, self._tensor.align).get_slice(k)

    def each(self, least: Callable[[], Reg[f32]], visit: Callable[[Reg[f32], Reg[u64]], None]) -> None:
        """`visit(value, rank)` for a thread's tokens, but for those below `least()`."""
        k, size = self._k, THREADS * RUN
        with k.for_(0, self._vocabulary, size) as start:
            values = self._copy.load(self._tensor.narrow(1, start, size, multiple=size)).to(f32)
            bound = least()
            for value, (_, column) in zip(values.values, values.coordinates(), strict=True):
                with k.if_(k.setp("geu", value, bound) & (column < self._vocabulary - start)):
                    visit(value, _rank(k, value, start + column))

    def best(self) -> Reg[u64]:
        k = self._k
        best = k.var(u64, 0, name="best")
        self.each(lambda: _value_of(k, best), lambda _, rank: best.set(k.max(best, rank)))
        return across_block(k, best, k.max, THREADS)

    def total(self, floor: Reg[u64], weight: Callable[[Reg[f32]], Reg[f32]]) -> Reg[f32]:
        """Of the tokens that rank at `floor` or above."""
        k = self._k
        total, least = k.var(f32, 0.0), _value_of(k, floor)
        self.each(lambda: least, lambda value, rank: total.set(total + k.selp(weight(value), 0.0, rank >= floor)))
        return across_block(k, total, operator.add, THREADS)

    def select(self, floor: Reg[u64], weight: Weight, target: Callable[[Reg[u32]], Reg[u32]]) -> Reg[u64]:
        """The rank at which the weights, summed from the best token down, reach `target(their total)`.

        Each pass over the row sorts the candidates into bins by one digit of their ranks, and keeps the bin where that
        happens. It ends when one token makes up the bin.
        """
        k = self._k
        sums, members = k.shared(u32, THREADS), k.shared(u32, THREADS)
        chosen, left = k.shared(u64, 1), k.shared(u32, 1)
        lowest, found = k.var(u64, 0), k.var(u64, 0)
        shift, wanted = k.var(u32, 32 + _INDEX_BITS - _DIGIT), k.var(u32, 0)

        def count(value: Reg[f32], rank: Reg[u64]) -> None:
            digit, amount = (rank - lowest) >> shift, weight(value)
            counts, bin_ = (digit < THREADS) & (rank >= floor) & (amount > 0), k.cvt(u32, digit) ^ (THREADS - 1)
            k.red("add", sums + bin_, amount, when=counts)
            k.red("max", members + bin_, _index_of(k, rank), when=counts)

        with k.loop():
            k.st(sums + k.tid.x, 0)
            k.st(members + k.tid.x, 0)
            k.bar_sync()
            least = _value_of(k, k.max(lowest, floor))
            self.each(lambda: least, count)
            k.bar_sync()
            own = k.ld(sums + k.tid.x)
            through, total = running_sum(k, own)
            goal = k.selp(k.max(k.min(target(total), total), 1), wanted, wanted == 0)
            with k.if_((through - own < goal) & (goal <= through)):
                index = k.ld(members + k.tid.x)
                value = k.convert(f32, k.ld(self._row + index))
                k.st(chosen, _rank(k, value, index))
                k.st(left, k.selp(goal - (through - own), 0, weight(value) != own))
            k.bar_sync()
            found.set(k.ld(chosen))
            wanted.set(k.ld(left))
            k.break_(when=wanted == 0)
            lowest.set(found >> shift << shift)
            shift -= _DIGIT
        return found


def _random(k: Builder, seed: Reg[u64], step: Reg[u32]) -> Reg[u32]:
    """Two rounds of SplitMix64: one for the seed, and one for the row and the step."""

    def mixed(x: Reg[u64]) -> Reg[u64]:
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            x = (x ^ (x >> shift)) * factor
        return x ^ (x >> 31)

    number = k.pack([step, k.ctaid.x]).view(u64)
    return k.cvt(u32, mixed(mixed(seed) + (number + 1) * 0x9E3779B97F4A7C15) >> 32)


def _publish(k: Builder, tokens: Ptr[u32], rank: Reg[u64], positions: Ptr[u32] | None, added: Reg[u32]) -> None:
    with k.if_(k.tid.x == 0):
        k.st(tokens + k.ctaid.x, _index_of(k, rank))
        if positions:
            k.st(positions + k.ctaid.x, k.ld(positions + k.ctaid.x) + added)


@kernel(block=THREADS, grid=1)
def argmax(
    k: Builder,
    tokens: Ptr[u32],
    logits: Ptr[Any],
    positions: Ptr[u32],
    vocabulary: Reg[u32],
    added: Reg[u32],
    *,
    dtype: FloatName = "f32",
    align: Align = 8,
    advance: bool = False,
) -> None:
    """Find each row's largest logit, the first of equals, and perhaps advance the row's position."""
    _publish(k, tokens, _Logits(k, logits, vocabulary, dtype, align).best(), positions if advance else None, added)


@kernel(block=THREADS, grid=1, requires="redux.sync.add.u32")
def sample(
    k: Builder,
    tokens: Ptr[u32],
    logits: Ptr[Any],
    positions: Ptr[u32],
    vocabulary: Reg[u32],
    added: Reg[u32],
    seed: Reg[u64],
    temperature: Reg[f32],
    top_k: Reg[u32],
    top_p: Reg[f32],
    *,
    dtype: FloatName = "f32",
    align: Align = 8,
    advance: bool = False,
) -> None:
    """Draw a token from each row of logits, by a seed and the row's position, with a temperature, top-k and top-p."""
    row, random = _Logits(k, logits, vocabulary, dtype, align), _random(k, seed, k.ld(positions + k.ctaid.x))
    chosen = k.var(row.best(), name="chosen")
    top = _value_of(k, chosen)
    with k.if_((temperature > 0.0) & (abs(top) < math.inf)):
        rate, floor = k.min(LOG2_E / temperature, FORMATS[f32].largest), k.var(u64, 0, name="floor")

        def odds(value: Reg[f32]) -> Reg[f32]:
            return power(k, (value - top) * rate)

        def share(unit: Reg[f32], value: Reg[f32]) -> Reg[u32]:
            return k.cvt(u32, odds(value) * unit, rounding="rni")

        with k.if_((top_k > 0) & (top_k < vocabulary)):
            k.comment("Top-k")
            floor.set(row.select(floor, lambda _: k.mov(u32, 1), lambda _: top_k))
        weight = functools.partial(share, _WHOLE / row.total(floor, odds))
        with k.if_(top_p < 1.0):
            k.comment("Top-p")
            floor.set(row.select(floor, weight, lambda total: k.cvt(u32, k.cvt(f32, total) * top_p, rounding="rpi")))
        k.comment("The draw")
        chosen.set(row.select(floor, weight, lambda total: k.mul_hi(random, total) + 1))
    _publish(k, tokens, chosen, positions if advance else None, added)
