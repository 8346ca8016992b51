"""The producer of the main loops that stand on a `Ring`: it fills the stages by TMA."""

from collections.abc import Mapping, Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.schedule import Schedule, Work
from ptxgen.layout.nested import Index
from ptxgen.layout.scales import ATOM_COLUMNS, ATOM_ROWS
from ptxgen.tiles.mapped import MappedTensor
from ptxgen.tiles.ring import Ring
from ptxgen.tiles.scales import copied_shape


class TmaFeed:
    """Copies each tile of `plan.stage` through the tensor map `NAME_map`."""

    def __init__(self, k: Builder, plan: Plan, given: Mapping[str, Any], matrices: Sequence[Matrix]) -> None:
        self._k, self._plan, self._matrices = k, plan, matrices
        self.tensors = {
            name: MappedTensor(k, given[f"{name}_map"], layout, multicast=plan.is_multicast(name), typed=False)
            for name, layout in plan.stage.items()
        }

    def corners(self, work: Work, step: Index) -> dict[str, tuple[Index, Index]]:
        """Return where each tile of a stage starts in its tensor, at one of the work's steps along K."""
        position, found = work.first_iteration * self._plan.iteration_k + step * self._plan.config.tile_k, {}
        for matrix in self._matrices:
            first = own = matrix.first_row(work)
            if matrix.axis and (parts := self._plan.b_parts) > 1:
                own = first + self._k.special("%cluster_ctarank") * (matrix.tile_rows // parts)
            found[matrix.name] = own, position
            if group := matrix.kind.inner_group:
                atom = position // (group * ATOM_COLUMNS)
                found[f"{matrix.name}_scales"] = first // ATOM_ROWS, atom * copied_shape(1, 1)[1]
        return found

    def prefetch(self, schedule: Schedule) -> None:
        """From one thread, ahead of the dependent wait: fetch the tensor maps, and the first weights into L2."""
        for tensor in self.tensors.values():
            tensor.prefetch()
        if self._plan.operation.grouped:  # Which weights come first depends on the offsets, which are an input.
            return
        with schedule.first() as work, self._k.for_(self._plan.config.stages) as step:
            corners = self.corners(work, step)
            for matrix in self._matrices[1:]:
                self.tensors[matrix.name].prefetch(corners[matrix.name])

    def fill(self, ring: Ring, work: Work) -> None:
        """From one thread, fill a stage for each of the work's steps."""
        k, plan = self._k, self._plan
        for matrix in self._matrices:
            if matrix.kind.inner_group:  # As in `BlockScales.strip`: a batch must not start inside an atom of scales.
                k.trap(when=matrix.first_row(work) % min(ATOM_ROWS, matrix.tile_rows) != 0)
        with k.for_(work.iterations * (plan.iteration_k // plan.config.tile_k)) as step, ring.fill() as tiles:
            for tile, (name, corner) in zip(tiles, self.corners(work, step).items(), strict=True):
                tile.load(self.tensors[name], corner)
