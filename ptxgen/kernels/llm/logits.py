"""A row of logits as the kernels that choose tokens read it: ranking its tokens, and selecting among them."""

import operator
from collections.abc import Callable
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.formats.names import FloatName, float_type
from ptxgen.isa.types import f32, s32, u32, u64
from ptxgen.kernels.activations import LOG2_E
from ptxgen.kernels.llm.collectives import across_block, running_sum
from ptxgen.kernels.llm.rows import RUN
from ptxgen.tiles.copy import TiledCopy
from ptxgen.tiles.tensor import GlobalTensor

MAX_VOCABULARY = 2**24

_DIGIT = 10
THREADS = 1 << _DIGIT
_INDEX_BITS = 28
_INDEX = (1 << _INDEX_BITS) - 1
_SIGN = 1 << 31

Weight = Callable[[Reg[f32]], Reg[u32]]
Visit = Callable[[Reg[f32], Reg[u64]], None]


def rank_of(k: Builder, value: Reg[f32], index: Reg[u32]) -> Reg[u64]:
    """A number that orders tokens by logit, then by lowest index. The zeros are equal, and NaN is above all."""
    bits = (value + 0.0).view(u32)
    ordered = k.selp(bits ^ ((bits.view(s32) >> 31).view(u32) | _SIGN), 2**32 - 1, value == value)
    return k.mad_wide(ordered, 1 << _INDEX_BITS, k.cvt(u64, index ^ _INDEX))


def value_of(k: Builder, rank: Reg[u64]) -> Reg[f32]:
    ordered = k.cvt(u32, rank >> _INDEX_BITS)
    return k.selp(ordered ^ _SIGN, ~ordered, ordered >= _SIGN).view(f32)


def index_of(k: Builder, rank: Reg[u64]) -> Reg[u32]:
    return ~k.cvt(u32, rank) & _INDEX


def slice_of(k: Builder, vocabulary: Reg[u32], number: Reg[u32]) -> tuple[Reg[u32], Reg[u32]]:
    """The first token of a slice and the one after its last, where a row is cut into `nctaid.y` slices."""
    length = ((vocabulary - 1) // (k.nctaid.y * RUN) + 1) * RUN
    return (first := k.min(number * length, vocabulary)), k.min(first + length, vocabulary)


def odds(k: Builder, value: Reg[f32], top: Reg[f32], rate: Reg[f32]) -> Reg[f32]:
    """A token's probability relative to that of the likeliest, whose logit is `top`."""
    return k.ex2((value - top) * rate, ftz=True)


def rate_of(k: Builder, temperature: Reg[f32]) -> Reg[f32]:
    """What turns a difference of logits into a power of two."""
    return k.min(LOG2_E / temperature, FORMATS[f32].largest)


class Logits:
    """The row `ctaid.x` as one block reads it: all of it or, with `split`, the slice `ctaid.y`."""

    def __init__(
        self,
        k: Builder,
        logits: Ptr[Any],
        vocabulary: Reg[u32],
        dtype: FloatName,
        align: int,
        threads: int = THREADS,
        split: bool = False,
    ) -> None:
        element: Any = float_type(dtype)
        self._k, self._threads = k, threads
        self.first, self._end = slice_of(k, vocabulary, k.ctaid.y) if split else (k.mov(u32, 0), vocabulary)
        self._row = logits.view(element).row(k.ctaid.x, vocabulary * (element.bits // 8))
        self._tensor = GlobalTensor.of(k, self._row, (1, self._end), (0, 1), align=align)
        self._copy = TiledCopy.row_major(element, (1, threads * RUN), threads, self._tensor.align).get_slice(k)

    def at(self, index: Reg[u32]) -> Reg[f32]:
        return self._k.convert(f32, self._k.ld(self._row + index))

    def each(self, least: Callable[[], Reg[f32]], visit: Visit) -> None:
        """Call `visit(value, rank)` for each of a thread's tokens, except those whose logit is below `least()`."""
        k, size = self._k, self._threads * RUN
        with k.for_(self.first, self._end, size) as start:
            values = self._copy.load(self._tensor.narrow(1, start, size, multiple=RUN)).to(f32)
            bound = least()
            for value, (_, column) in zip(values.values, values.coordinates(), strict=True):
                with k.if_(k.setp("geu", value, bound) & (column < self._end - start)):
                    visit(value, rank_of(k, value, start + column))

    def best(self) -> Reg[u64]:
        """The highest rank, in every thread."""
        k = self._k
        best = k.var(u64, 0, name="best")
        self.each(lambda: value_of(k, best), lambda _, rank: best.set(k.max(best, rank)))
        return across_block(k, best, k.max, self._threads)

    def total(self, floor: Reg[u64], weight: Callable[[Reg[f32]], Reg[Any]], type_: Any = f32) -> Reg[Any]:
        """The sum of the weights, which are of `type_`, of the tokens that rank at `floor` or above."""
        k = self._k
        total, least = k.var(type_, 0), value_of(k, floor)
        self.each(lambda: least, lambda value, rank: total.set(total + k.selp(weight(value), 0, rank >= floor)))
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
            k.red("max", members + bin_, index_of(k, rank), when=counts)

        with k.loop():
            k.st(sums + k.tid.x, 0)
            k.st(members + k.tid.x, 0)
            k.bar_sync()
            least = value_of(k, k.max(lowest, floor))
            self.each(lambda: least, count)
            k.bar_sync()
            own = k.ld(sums + k.tid.x)
            through, total = running_sum(k, own)
            goal = k.selp(k.max(k.min(target(total), total), 1), wanted, wanted == 0)
            with k.if_((through - own < goal) & (goal <= through)):
                index = k.ld(members + k.tid.x)
                value = self.at(index)
                k.st(chosen, rank_of(k, value, index))
                k.st(left, k.selp(goal - (through - own), 0, weight(value) != own))
            k.bar_sync()
            found.set(k.ld(chosen))
            wanted.set(k.ld(left))
            k.break_(when=wanted == 0)
            lowest.set(found >> shift << shift)
            shift -= _DIGIT
        return found


def random_number(k: Builder, seed: Reg[u64], row: Reg[u32], step: Reg[u32]) -> Reg[u32]:
    """Two rounds of SplitMix64: one for the seed, and one for the row and the step."""

    def mixed(x: Reg[u64]) -> Reg[u64]:
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            x = (x ^ (x >> shift)) * factor
        return x ^ (x >> 31)

    number = k.pack([step, row]).view(u64)
    return k.cvt(u32, mixed(mixed(seed) + (number + 1) * 0x9E3779B97F4A7C15) >> 32)


def publish(k: Builder, tokens: Ptr[u32], rank: Reg[u64], positions: Ptr[u32] | None, added: Reg[u32]) -> None:
    """Store the row's token, and add `added` to its position if `positions` is given."""
    with k.if_(k.tid.x == 0):
        k.st(tokens + k.ctaid.x, index_of(k, rank))
        if positions:
            k.st(positions + k.ctaid.x, k.ld(positions + k.ctaid.x) + added)
