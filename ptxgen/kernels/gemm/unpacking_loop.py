"""The weight-only main loop on `wgmma`: 16-bit rows by quantised weights, which are unpacked in registers."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from attrs import evolve

from ptxgen.errors import InputError
from ptxgen.isa.chips import Chip
from ptxgen.isa.table import exists_on
from ptxgen.isa.targets import Target
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.options import Config, Operation
from ptxgen.kernels.gemm.plan import Problem
from ptxgen.kernels.gemm.schedule import Work
from ptxgen.kernels.gemm.warpgroup_loop import MOST_TOTALS, WGMMA, Operands, WarpgroupLoop, accumulator_of
from ptxgen.kernels.gemm.zero_points import Unpacker
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.partition import Partition
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.thread import WARPGROUP
from ptxgen.tiles.wgmma import ROWS, ThreadWgmma, WarpgroupMma

_HEIGHTS = 8, 16, 32, 64, 96, 128, 192, 256
_LEAST_STAGES = 4


def unpacks_on_wgmma(target: Target, a: str, b: str, out_dtype: str) -> bool:
    """Return whether this main loop can multiply those kinds of operand."""
    return UnpackingLoop(target, Operation(a=a, b=b, out_dtype=out_dtype), Config())._takes_operands()


class UnpackingLoop(WarpgroupLoop):
    """Computes the transposed tile, since only the first operand of `wgmma` may come from registers.

    A tile's rows of A are then the instruction's columns, of which it takes any multiple of 8. A slice of the weights
    is unpacked while the slice before it is multiplied.
    """

    _MOST_STAGES = 8

    @classmethod
    def offers(cls, target: Target, operation: Operation, problem: Problem, chip: Chip) -> Iterator[Config]:
        """The lowest tile that holds all the rows, and with more rows those that waste the fewest."""
        if not cls(target, operation, Config(tile_m=128))._takes_operands():
            return
        counts = {ceil_div(problem.m, most) for most in (256, 128, 64)}
        for rows in {next(rows for rows in _HEIGHTS if rows * count >= problem.m) for count in counts}:
            for columns in (128, 256, 64):
                yield from cls._variants(target, operation, rows, columns)

    @property
    def _offered_store(self) -> str:
        """Beside a TMA store, a thread loads the transposed residual value by value, which spills in a tall tile."""
        return "direct" if self.operation.residual != "none" and self._totals > MOST_TOTALS // 2 else self.best_store

    def _takes_operands(self) -> bool:
        fits = self.unpacks and self.b.bits in (4, 8) and self.run != 16 and not self.out_group
        return fits and exists_on(WGMMA, self.target)

    def is_asked_for(self) -> bool:
        return self.config.pipeline == "wgmma" and self.unpacks

    def _with_tile(self) -> Self:
        self.require_exact_unpacking()
        return self.but(tile_n=self.config.tile_n or 128)

    def _with_tile_k(self) -> Self:
        depths = [self.config.tile_k] if self.config.tile_k else [256, 128, 64]
        if not 64 <= depths[0] <= 256:
            raise InputError(f"For wgmma on quantised weights, tile_k is 64, 128 or 256; not {depths[0]}.")
        *deeper, shallowest = (self.but(tile_k=depth) for depth in depths)
        return next((plan for plan in deeper if plan.fitting_stages >= _LEAST_STAGES), shallowest)

    def _fits_registers(self) -> bool:
        splits = self.config.tile_m >= 16 or not self.is_multicast("a")  # Each block fetches eights of rows.
        most = MOST_TOTALS // 2 if self.run else MOST_TOTALS
        return self.config.tile_n in (ROWS, 2 * ROWS, 4 * ROWS) and self._totals <= most and splits

    @property
    def threads(self) -> int:
        return WARPGROUP * min(2, ceil_div(self.config.tile_n, ROWS))

    @property
    def passes(self) -> int:
        return 1

    @property
    def operand_reads(self) -> tuple[int, int]:
        return self.products * self.config.tile_n // ROWS, 1

    @property
    def slice_k(self) -> int:
        """A stage has at least two slices, so that one's registers are written while the other's are read."""
        is_light = self.products * self.config.tile_n <= 2 * ROWS and self.config.tile_k >= 128
        return min(64 if is_light else 32, self.run or 64)

    def _tiled(self, pieces: int) -> WarpgroupMma:
        shape = self.config.tile_n, self.config.tile_m, self.slice_k
        return WarpgroupMma(self.a.element, shape, (self.threads // WARPGROUP, 1))

    def upright(self, accumulator: Fragment) -> Fragment:
        return accumulator.T

    @property
    def result(self) -> Partition:
        return accumulator_of(self._tiled(1)).T

    def operands_of(
        self,
        mma: ThreadWgmma,
        stage: Sequence[SharedTile],
        matrices: Sequence[Matrix],
        work: Work,
        number: int,
        unpacker: Unpacker,
    ) -> list[Operands]:
        depth, half, found = self.slice_k, self.a.element, list[Operands]()
        place = 0, number % (self.config.tile_k // depth)
        rows = matrices[0].values_in(stage).local_tile((self.config.tile_m, depth), place)
        for matrix in matrices[1:]:
            codes = matrix.values_in(stage).local_tile(mma.tiled.a.shape, place)
            weights = unpacker.widened(
                matrix, _nibbles(mma, codes) if self.b.bits == 4 else mma.load(mma.tiled.a, codes)
            )
            if group := self.b.inner_group:
                held = weights.partition.coarsened((self.config.tile_n, depth // group))
                scales = matrix.scales_in(stage, work)[: held.shape[0]]
                column = number * depth // group % scales.shape[1] // held.shape[1]
                weights *= mma.load(held, scales.local_tile(held.shape, (0, column))).to(half)
            found.append((weights, rows))
        return found


def _nibbles(mma: ThreadWgmma, codes: SharedTile) -> Fragment:
    """Load a 4-bit A operand, in which each of a row's four threads has one byte of every word.

    All four load the same 16 bytes, and each picks its own from them.
    """
    thread, own = mma._thread, mma.tiled.a.by_rows
    k, lines = thread.k, np.unique(own.values[:, 0])
    values = np.stack(np.meshgrid(lines, np.arange(own.shape[1]), indexing="ij"), axis=-1).reshape(-1, 2)
    whole = mma.load(Partition(own.shape, own.threads * (1, 0), values), codes)
    selector, words = thread.once("byte", lambda: thread.index % 4 * 0x11 + 0x40), whole.registers
    pairs = [k.prmt(low, high, selector) for low, high in zip(words[::2], words[1::2], strict=True)]
    picked = [k.prmt(low, high, 0x5410) for low, high in zip(pairs[::2], pairs[1::2], strict=True)]
    return evolve(whole, partition=own, registers=tuple(picked))
