"""Widening the codes of weights to 16 bits, less their zero points if they have any."""

from collections.abc import Sequence

from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import vector
from ptxgen.isa.types import f32, u32
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.schedule import Work
from ptxgen.layout.nested import Index
from ptxgen.tiles.elements import biased_integers, integer_bias
from ptxgen.tiles.fragment import Fragment


class Unpacker:
    """Holds each B's zero points for the current run of K. `total` is a tile's result, whose columns are B's rows.

    Narrow codes are widened by taking a bias off, so the zero point joins that bias and costs no instruction per code.
    """

    def __init__(self, k: Builder, plan: Plan, weights: Sequence[Matrix], work: Work, total: Fragment) -> None:
        self._k, self._run, self._half, self._work, self._total = k, plan.run, plan.a.element, work, total
        having = [matrix for matrix in weights if matrix.kind.has_zeros]
        self._offsets: dict[Matrix, Fragment] = {}
        self._next: dict[Matrix, Fragment] = {}
        if having and plan.b.outer_group:
            self._position = k.var(u32, work.first_iteration * plan.iteration_k, name="zeros_k")
            self._offsets = {x: self._offset(x, self._load(x, self._position)).var() for x in having}
            self._position += self._run
            self._next = {x: self._load(x, self._position).var() for x in having}
        else:
            self._offsets = {x: self._offset(x, self._load(x, 0)) for x in having}

    def _load(self, matrix: Matrix, position: Index) -> Fragment:
        zeros, total = matrix.outer_scales(self._total, self._work, position, zeros=True), self._total
        return (
            zeros
            if isinstance(zeros, Fragment)
            else Fragment.of(total._thread, total.partition.coarsened((1, 1)), [zeros])
        )

    def _offset(self, matrix: Matrix, zeros: Fragment) -> Fragment:
        """Return a column of what is subtracted from each row's widened codes. It is exact in 16 bits."""
        bits = matrix.kind.bits
        return (zeros.T.to(f32) + (integer_bias(bits, self._half.ptx) if bits < 8 else 0.0)).to(self._half)

    def widened(self, matrix: Matrix, codes: Fragment) -> Fragment:
        """Return a slice of a B's codes in A's type."""
        if matrix not in self._offsets:
            return codes.to(self._half)
        k, half = self._k, self._half
        if codes.bits < 8:
            pairs = [pair for word in codes.registers for pair in biased_integers(k, word, codes.bits, half.ptx)]
            wide = evolve(codes, element=half, registers=tuple(pairs[: len(codes.partition) // 2]))
        else:
            wide = codes.to(half)
        both, pair = (
            zip(wide._spread(self._offsets[matrix]).registers, wide.registers, strict=True),
            vector(half.ptx, 2),
        )
        return evolve(wide, registers=tuple(k.fma(zero.view(pair), -1.0, x.view(pair)).view(u32) for zero, x in both))

    def advance(self) -> None:
        """Move on to the next run, whose zero points were loaded a run ago, and load those of the run after it."""
        if self._next:
            self._position += self._run
        for matrix, following in self._next.items():
            self._offsets[matrix].set(self._offset(matrix, following))
            following.set(self._load(matrix, self._position))
