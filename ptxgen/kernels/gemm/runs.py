"""Totals of f32 that sums over runs of K are added to, each times its outer scales."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32, u32
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.schedule import Work
from ptxgen.tiles.fragment import Fragment

Factor = Fragment | Reg[f32]


def merged(factors: Sequence[Factor]) -> list[Factor]:
    """The same product in the fewest factors: single numbers go into a row or a column of them."""
    lines = [factor for factor in factors if isinstance(factor, Fragment)]
    rest: list[Any] = [*(factor for factor in factors if isinstance(factor, Reg)), *lines[:1]]
    return [functools.reduce(operator.mul, rest), *lines[1:]] if rest else []


class Totals:
    """`parts` are the accumulators of each B, with the rows of A as their rows. Without runs they are the totals."""

    def __init__(self, k: Builder, plan: Plan, matrices: Sequence[Matrix], work: Work, parts: list[Fragment]) -> None:
        self._k, self._run, self._matrices, self._work, self._parts = k, plan.run, matrices, work, parts
        self.sums = parts
        if plan.run:
            self.sums = [part.map(lambda _: k.mov(f32, 0.0)).var("total") for part in parts]
            self._position = k.var(u32, work.first_trip * plan.trip_k, name="k")
            self._factors = [[x.var() if isinstance(x, Fragment) else k.var(x) for x in each] for each in self._load()]

    def _load(self) -> list[list[Factor]]:
        a, *weights = (
            [matrix.outer_scales(self.sums[0], self._work, self._position)] if matrix.kind.outer_group else []
            for matrix in self._matrices
        )
        return [merged([*a, *b]) for b in weights]

    def add_run(self) -> None:
        """The next run's scales are asked for at once, so that they arrive while it is multiplied."""
        for total, part, factors in zip(self.sums, self._parts, self._factors, strict=True):
            values = functools.reduce(operator.mul, factors[:-1], part.to(f32))
            total.set(values.map(self._k.fma, factors[-1], total) if factors else values + total)
        self._position += self._run
        for held, following in zip(self._factors, self._load(), strict=True):
            for variable, value in zip(held, following, strict=True):
                variable.set(value)  # type: ignore[arg-type]
