"""What a launch of a GEMM needs beside its operands: a grid, room for partial sums, and tensor maps."""

from typing import NamedTuple

from attrs import frozen

from ptxgen.errors import InputError
from ptxgen.formats.schemes import MAX_EXTENT
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.launch import Boxes
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.scales import copied_shape

MAX_WIDTH = 2**28
"""Of N and K, so that the bytes of a row fit in an s32."""


class Problem(NamedTuple):
    m: int
    n: int
    depth: int
    batches: int = 1

    def checked(self) -> "Problem":
        rows = max(self.m, self.n) * self.batches
        tiles = ceil_div(self.m, 8) * ceil_div(self.n, 32) * self.batches
        if max(rows, tiles) > MAX_EXTENT - 256 or max(self.n, self.depth) > MAX_WIDTH:
            raise InputError(
                f"{self.batches} products of {self.m}x{self.n}x{self.depth} are past the limits of 2^28 for N and K, "
                "2^31 rows in all and 2^39 results; split them."
            )
        return self


@frozen
class Tiling:
    """`grid` blocks share the last `split_tiles` tiles along K, and take the others whole."""

    plan: Plan
    problem: Problem
    grid: int
    split_tiles: int = 0

    @staticmethod
    def tiles_of(plan: Plan, problem: Problem) -> int:
        return ceil_div(problem.m, plan.options.tile_m) * ceil_div(problem.n, plan.options.tile_n) * problem.batches

    @property
    def tiles(self) -> int:
        return self.tiles_of(self.plan, self.problem)

    @property
    def trips(self) -> int:
        """Round the main loop, for one tile."""
        return max(1, ceil_div(self.problem.depth, self.plan.trip_k))

    @property
    def share(self) -> int:
        """A block's trips in the tiles that are split."""
        return ceil_div(self.split_tiles * self.trips, self.grid)

    @property
    def sharers(self) -> int:
        """The blocks that have a share."""
        return self.split_tiles and ceil_div(self.split_tiles * self.trips, self.share)

    @property
    def busy_blocks(self) -> int:
        return min(self.grid, max(self.tiles - self.split_tiles, self.sharers))

    @property
    def partials(self) -> int:
        """How many f32 the argument of that name holds."""
        options = self.plan.options
        return (self.grid + self.split_tiles) * options.tile_m * options.tile_n * (1 + options.gated)

    @property
    def counters(self) -> int:
        return self.split_tiles * self.plan.threads // WARP_SIZE

    @property
    def maps(self) -> dict[str, Boxes]:
        """By the name of its argument."""
        plan, problem, found = self.plan, self.problem, {}
        for name, layout in plan.stage.items() if plan.has_producer else ():
            kind, _ = plan.operands[operand := name.removesuffix("_scales")]
            rows, size = problem.batches * (problem.m if operand == "a" else problem.n), max(1, layout.bits // 8)
            if name == operand:
                shape = rows, kind.row_bytes(problem.depth) // size
            else:
                shape = copied_shape(rows, ceil_div(problem.depth, kind.inner_group))
            box = layout.shape[0], layout.shape[1] * layout.bits // (8 * size)
            found[f"{name}_map"] = Boxes(name, f"u{8 * size}", shape, box, layout.tma_swizzle or 0)
        return found
