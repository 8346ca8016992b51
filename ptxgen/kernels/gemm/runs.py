"""Totals in f32, to which the accumulator of each run of K is added, times its outer scales."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32, u32
from ptxgen.kernels.gemm.matrix import Factor, Matrix
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.schedule import Work
from ptxgen.tiles.fragment import Fragment


def merged(values: Fragment, factors: Sequence[Factor]) -> list[Factor]:
    """Return f32 factors with the same product, that take the fewest multiplications to apply to `values`.

    Single numbers go into a column or a row of factors. A column and a row become one table, if that is coarse.
    """
    lines = [factor.to(f32) for factor in factors if isinstance(factor, Fragment)]
    numbers = [values.k.convert(f32, factor) for factor in factors if isinstance(factor, Reg)]
    first: list[Any] = [*numbers, *lines[:1]]
    if not first:
        return []
    product = functools.reduce(operator.mul, first)
    if len(lines) == 2 and 2 * len(lines[0].partition) * len(lines[1].partition) <= len(values.partition):
        table = values.partition.coarsened((lines[0].shape[0], lines[1].shape[1]))
        return [Fragment.full(values._thread, table, lines[0].element, 0)._spread(product) * lines[1]]
    return [product, *lines[1:]]


class Totals:
    """Adds runs to `totals`, which are variables with the rows of A as their rows, one for each B.

    Each total is cut into `pieces` along N, which are numbered through all the totals.
    """

    def __init__(
        self, k: Builder, plan: Plan, matrices: Sequence[Matrix], work: Work, totals: list[Fragment], pieces: int = 1
    ) -> None:
        self._k, self._run, self._a, self._work = k, plan.run, matrices[0], work
        if plan.run:
            width = plan.config.tile_n // pieces
            self._pieces = [
                (total[:, left : left + width], b, evolve(work, column=work.column + left))
                for total, b in zip(totals, matrices[1:], strict=True)
                for left in range(0, plan.config.tile_n, width)
            ]
            self._position = k.var(u32, work.first_iteration * plan.iteration_k, name="k")
            self._held = [[x.var() if isinstance(x, Fragment) else k.var(x) for x in each] for each in self._load()]

    def _load(self) -> list[list[Factor]]:
        """The scales at the current position, as they are stored: A's, and then B's for each piece."""
        sources = [(self._pieces[0][0], self._a, self._work), *self._pieces]
        return [
            [matrix.outer_scales(total, work, self._position)] if matrix.kind.outer_group else []
            for total, matrix, work in sources
        ]

    def add(self, accumulators: Mapping[int, Fragment]) -> None:
        """Add the accumulators of the current run, given by the numbers of their pieces."""
        for number, accumulator in accumulators.items():
            total = self._pieces[number][0]
            factors = merged(total, [*self._held[0], *self._held[1 + number]])
            values = functools.reduce(operator.mul, factors[:-1], accumulator.to(f32).retile(total.partition))
            total.set(values.map(self._k.fma, factors[-1], total) if factors else values + total)

    def advance(self) -> None:
        """Move on to the next run. Nothing uses its scales until it has been multiplied, which hides their latency."""
        self._position += self._run
        for held, following in zip(self._held, self._load(), strict=True):
            for variable, value in zip(held, following, strict=True):
                variable.set(value)  # type: ignore[arg-type]
