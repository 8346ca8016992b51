"""From a tile's totals to its part of the result."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.isa.types import f32
from ptxgen.kernels.activations import ACTIVATIONS
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.runs import merged
from ptxgen.kernels.gemm.schedule import Work
from ptxgen.kernels.quantized_store import QuantizedOutput
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.tensor import GlobalTensor
from ptxgen.tiles.tma_store import TmaStore


class Epilogue:
    """Stores `activation(alpha * a @ b.T + bias) * (alpha * a @ up.T) + residual`.

    With `by_tma`, a store of rank 3 over `out_map`, results leave through shared memory while the next tile starts.
    """

    def __init__(
        self,
        k: Builder,
        plan: Plan,
        given: Mapping[str, Any],
        matrices: Sequence[Matrix],
        by_tma: TmaStore | None = None,
    ) -> None:
        self._k, self._plan, self._given, self._matrices, self._by_tma = k, plan, given, matrices, by_tma
        self._align = max(plan.operation.align, plan.out_group)

    def store(self, work: Work, totals: Sequence[Fragment]) -> None:
        """`totals`, one for each B, start at the work's row and column. They may be narrower than a tile."""
        k, operation = self._k, self._plan.operation
        k.comment("Scale the totals, finish them and store them")
        values = self._finished(work, totals)
        if not self._by_tma:
            self._store_directly(work, values)
            return
        if operation.residual != "none":  # It may be the result's own memory, which TMA is about to write.
            k.fence_proxy("async", space="global")
        values = values.to(operation.out_dtype)
        if not operation.grouped:
            self._by_tma.store(values, (work.batch, work.row - work.begin, work.column))
            return
        is_whole = (work.row >= work.begin) & (work.row + values.shape[0] <= work.end)
        with k.if_(is_whole):
            self._by_tma.store(values, (0, work.row, work.column))
        with k.if_(~is_whole):  # A tensor map knows nothing of where a group ends.
            self._store_directly(work, values)

    def _columns(self, tensor: GlobalTensor, work: Work, values: Fragment) -> GlobalTensor:
        width = values.shape[1]
        return tensor.narrow(1, work.column, width, multiple=math.gcd(width, self._plan.config.tile_n))

    def _tile_of(self, name: str, work: Work, values: Fragment, element: Any = None) -> GlobalTensor:
        shape = work.end, self._given["n"]
        whole = GlobalTensor.of(self._k, self._given[name], shape, element=element, align=self._align)
        tile = self._columns(whole.narrow(0, work.row, values.shape[0]), work, values)
        return tile._without_first(0, work.begin - work.row) if self._plan.starts_early else tile

    def _scaled(self, work: Work, total: Fragment, b: Matrix) -> Fragment:
        factors = [*self._matrices[0].final_scales(total, work), *b.final_scales(total, work), self._given["alpha"]]
        return functools.reduce(operator.mul, merged(total, factors), total.to(f32))

    def _finished(self, work: Work, totals: Sequence[Fragment]) -> Fragment:
        k, operation, given = self._k, self._plan.operation, self._given
        values = self._scaled(work, totals[0], self._matrices[1])
        if operation.bias != "none":
            own = given["bias"] + k.mul_wide(work.batch, given["n"]) if operation.grouped else given["bias"]
            bias = GlobalTensor.of(k, own, (1, given["n"]), (0, 1), align=self._align)
            values += values.load_matching(self._columns(bias, work, values)).to(f32)
        values = values.map(functools.partial(ACTIVATIONS[operation.activation], k))
        if operation.gated:
            values *= self._scaled(work, totals[1], self._matrices[2])
        if operation.residual != "none":
            residual = self._tile_of("residual", work, values)
            if not self._by_tma:  # The lanes trade values for the store anyway.
                values = values.widened(residual.align)
                values = values.retile(values.partition.by_rows)
            values += values.load_matching(residual).to(f32)
        return values

    def _store_directly(self, work: Work, values: Fragment) -> None:
        plan, given = self._plan, self._given
        tile = self._tile_of("out", work, values, scheme := plan.out_scheme)
        if not scheme:
            values.store(tile)
            return
        rows = given["m"] * (1 if plan.operation.grouped else given["batches"])
        out = QuantizedOutput(scheme, given["out_scales"], given.get("out_tensor_scale"), rows, given["n"])
        out.store(values, tile, work.row, work.column, work.end, work.begin if plan.starts_early else None)
