"""A plan applied to a problem: its grid, its room for partial sums, and its tensor maps."""

from functools import lru_cache

from attrs import frozen

from ptxgen.isa.targets import WARP_SIZE
from ptxgen.kernels.gemm.plan import Plan, Problem
from ptxgen.kernels.launch import Boxes
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.mapped import box_of
from ptxgen.tiles.scales import copied_shape
from ptxgen.tiles.shared_layout import SharedLayout


def as_dense(problem: Problem) -> Problem:
    """Return the dense problem that a grouped one is planned as. Its batches are the groups that can have rows."""
    groups = max(1, min(problem.batches, problem.m))
    return problem._replace(m=ceil_div(problem.m, groups), batches=groups)


@lru_cache(maxsize=1024)
def _box(layout: SharedLayout, parts: int) -> tuple[tuple[int, int], int]:
    """The box that fills a layout, in bytes where the element is narrower, and its swizzle."""
    height, width = box_of(layout, parts)
    return (height, width * layout.bits // max(8, layout.bits)), layout.tma_swizzle or 0


@frozen
class Tiling:
    """`grid` blocks share the last `split_tiles` tiles along K, and take the others whole."""

    plan: Plan
    problem: Problem
    grid: int
    split_tiles: int = 0

    @staticmethod
    def tiles_of(plan: Plan, problem: Problem) -> int:
        """Return the number of tiles, spare ones included. For a grouped GEMM it is what random groups would have."""
        config = plan.config
        height, across = config.tile_m * config.cluster_m, ceil_div(problem.n, config.tile_n * config.cluster_n)
        if not plan.operation.grouped:
            return ceil_div(problem.m, height) * problem.batches * across * plan.cluster
        groups = as_dense(problem).batches
        ragged_ends = groups - 1 if plan.starts_early else groups // 2
        return max(groups, ceil_div(problem.m, height) + ragged_ends) * across * plan.cluster

    @property
    def tiles(self) -> int:
        return self.tiles_of(self.plan, self.problem)

    @property
    def iterations(self) -> int:
        """The number of iterations of the main loop for one tile."""
        return max(1, ceil_div(self.problem.depth, self.plan.iteration_k))

    @property
    def share(self) -> int:
        """The number of iterations that each block takes of the tiles that are split."""
        return ceil_div(self.split_tiles * self.iterations, self.grid)

    @property
    def sharers(self) -> int:
        """The number of blocks that have a share."""
        return self.split_tiles and ceil_div(self.split_tiles * self.iterations, self.share)

    @property
    def busy_blocks(self) -> int:
        return min(self.grid, max(self.tiles - self.split_tiles, self.sharers))

    @property
    def partials(self) -> int:
        """The number of f32 in the argument of that name."""
        config = self.plan.config
        return (self.grid + self.split_tiles) * config.tile_m * config.tile_n * self.plan.products

    @property
    def counters(self) -> int:
        return self.split_tiles * self.plan.threads // WARP_SIZE

    @property
    def maps(self) -> dict[str, Boxes]:
        """The tensor maps, by the names of their arguments."""
        plan, (m, n, depth, batches), found = self.plan, self.problem, {}
        results = 1 if plan.operation.grouped else batches
        for name, layout in plan.stage.items() if plan.has_producer else ():
            kind, _ = plan.operands[operand := name.removesuffix("_scales")]
            rows, size = results * m if operand == "a" else batches * n, max(1, layout.bits // 8)
            if name == operand:
                shape = rows, kind.row_bytes(depth) // size
            else:
                shape = copied_shape(rows, ceil_div(depth, kind.inner_group))
            box, swizzle = _box(layout, plan.cluster if plan.is_multicast(name) else 1)
            found[f"{name}_map"] = Boxes(name, f"u{8 * size}", shape, box, swizzle)
        if plan.config.store == "tma":
            box, swizzle = _box(plan.out_piece, 1)
            found["out_map"] = Boxes("out", plan.operation.out_dtype, (results, m, n), (1, *box), swizzle)
        return found

    def __str__(self) -> str:
        config, split = self.plan.config, f", {self.split_tiles} split along K" * bool(self.split_tiles)
        extras = f" in clusters of {config.cluster_m}x{config.cluster_n}" * (self.plan.cluster > 1)
        stages = f"{config.stages} stages by {config.pipeline}" + ", a TMA store" * (config.store == "tma")
        tile = f"{config.tile_m}x{config.tile_n}x{config.tile_k}"
        return f"{tile}, {stages}, {self.tiles} tiles on {self.grid} blocks{extras}{split}"
