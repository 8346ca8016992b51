"""From the warps' partial sums to the result: activation(alpha * a @ b.T + bias) * (alpha * a @ up.T) + residual."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg, Var
from ptxgen.isa.types import f32, pred, u32
from ptxgen.kernels.activations import ACTIVATIONS
from ptxgen.kernels.gemv.rows import Rows
from ptxgen.kernels.gemv.scales import left_over
from ptxgen.kernels.gemv.share import Share
from ptxgen.kernels.gemv.sums import Sums

_CELLS = list(itertools.product(range(2), repeat=2))
"""A fragment's rows of weights and of activations, in its order."""


class Cell(NamedTuple):
    """Where one sum of a fragment belongs."""

    weight_row: Reg[u32]
    """In the stack of matrices."""
    row: Reg[u32]
    column: Reg[u32]
    exists: Reg[pred]


class Epilogue:
    """A thread finishes a fragment at a time. What the first one needs is loaded before the main loop."""

    def __init__(self, share: Share, given: Mapping[str, Any], sums: Sums, rows: Rows) -> None:
        self._share, self._given, self._sums, self._rows = share, given, sums, rows
        k, plan = share.k, share.plan
        self._count = share.count * sums.per_tile
        self._loaded: dict[tuple[str, int], Var[Any]] = {}
        self._tensor_scales = {}
        for name in plan.matrices if plan.kind.two_level else ():
            own = share.matrix * given[f"{name}_scale_stride"]
            self._tensor_scales[name] = k.ld(given[f"{name}_tensor_scale"] + own)
        self._load(k.tid.x)

    def _cells(self, number: Reg[u32]) -> list[Cell]:
        share, m, at, found = self._share, self._given["m"], self._sums.position(number), []
        for down, across in _CELLS:
            weight_row, row = share.tile(at.tile) + at.weight_row + down * share.plan.row_stride, at.row + across
            column = weight_row - share.origin
            exists = (number < self._count) & (column < share.n) & (row < m)
            found.append(Cell(weight_row, share.k.ctaid.y * m + row, column, exists))
        return found

    def _at(self, name: str, cell: Cell) -> Ptr[Any]:
        matrix: Ptr[Any] = self._given[name]
        return matrix.row(cell.row, self._share.n * (matrix.element.bits // 8)) + cell.column

    def _load(self, number: Reg[u32]) -> None:
        given, k, plan = self._given, self._share.k, self._share.plan

        def load(key: tuple[str, int], source: Ptr[Any], when: Reg[pred]) -> None:
            if key not in self._loaded:
                self._loaded[key] = k.var(source.element, 0)
            k.ld(source, out=self._loaded[key], when=when)

        for index, (cell, (down, across)) in enumerate(zip(self._cells(number), _CELLS, strict=True)):
            if "residual" in given:
                load(("residual", index), self._at("residual", cell), cell.exists)
            if "bias" in given and not across:
                own = cell.weight_row if plan.options.indexed else cell.column
                load(("bias", down), given["bias"] + own, cell.exists)
            if plan.kind.outer and not plan.outer_group and not across:
                block, _ = plan.kind.outer
                for name in plan.matrices:
                    scales = given[f"{name}_scales"].view(plan.kind.scale.ptx)
                    load((name, down), scales + (cell.weight_row // block if block else 0), cell.exists)

    def _operand(self, name: str, index: int) -> Reg[f32] | None:
        loaded = self._loaded.get((name, index))
        return None if loaded is None else self._share.k.convert(f32, loaded)

    def run(self) -> None:
        """Finish and store the block's results, once every warp has stored its sums."""
        k, plan = self._share.k, self._share.plan
        with k.for_(k.tid.x, self._count, plan.threads) as number:
            products = [self._scaled(number, matrix) for matrix in range(len(plan.matrices))]
            for index, cell in enumerate(self._cells(number)):
                value = products[0][index]
                if (bias := self._operand("bias", _CELLS[index][0])) is not None:
                    value = value + bias
                value = ACTIVATIONS[plan.options.activation](k, value)
                if plan.options.gated:
                    value = value * products[1][index]
                if (residual := self._operand("residual", index)) is not None:
                    value = value + residual
                out = self._at("out", cell)
                k.st(out, k.convert(out.element, value), when=cell.exists)
            if plan.options.tiles * self._sums.per_tile > plan.threads:
                self._load(number + plan.threads)

    def _scaled(self, number: Reg[u32], matrix: int) -> list[Reg[f32]]:
        """Return a fragment's totals, times every factor that holds along all of K."""
        plan = self._share.plan
        name, common = plan.matrices[matrix], self._given["alpha"]
        if name in self._tensor_scales:
            common = common * self._tensor_scales[name]
        by_row = self._rows.inverse_rms(self._sums.position(number).row) if plan.norms_sums else None
        values = []
        for (down, across), value in zip(_CELLS, self._sums.total(number, matrix), strict=True):
            value = value if left_over(plan) == 1 else value * left_over(plan)
            value = value if by_row is None else value * by_row[across]
            scale = self._operand(name, down)
            values.append(value * (common if scale is None else common * scale))
        return values
