"""The main loop on Hopper's `wgmma`, which reads both operands from the stages itself."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Self, get_args

from ptxgen.builder.builder import Builder
from ptxgen.errors import InputError
from ptxgen.formats.elements import ELEMENTS
from ptxgen.isa.chips import Chip
from ptxgen.isa.table import exists_on, require_on
from ptxgen.isa.targets import Target
from ptxgen.kernels.dependent import wait_for_inputs
from ptxgen.kernels.gemm.epilogue import Epilogue
from ptxgen.kernels.gemm.feed import TmaFeed
from ptxgen.kernels.gemm.kinds import LONGEST_RUN
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.options import Columns, Config, Operation
from ptxgen.kernels.gemm.plan import FEW_ROWS, FP8, Plan, Problem, native_atom
from ptxgen.kernels.gemm.runs import Totals
from ptxgen.kernels.gemm.schedule import Work, schedule_for
from ptxgen.kernels.gemm.zero_points import Unpacker
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.partition import Partition
from ptxgen.tiles.ring import Ring
from ptxgen.tiles.roles import Roles
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.thread import WARPGROUP
from ptxgen.tiles.tma_store import Pieces, TmaStore, pieces_of
from ptxgen.tiles.wgmma import ROWS, ThreadWgmma, WarpgroupMma

WGMMA = "wgmma.fence.sync.aligned"
MOST_TOTALS = 128
"""The registers of a thread that hold results."""
_MOST_WITH_RUNS = 204
"""The registers that the totals, a run's accumulator and the scales may take together, of a consumer's 232."""
_ODD_WIDTHS = 2
"""How many tile widths that are no power of two are offered for a problem."""

Operands = tuple[SharedTile | Fragment, SharedTile]

_pieces = lru_cache(maxsize=256)(pieces_of)


@lru_cache(maxsize=256)
def accumulator_of(tiled: WarpgroupMma) -> Partition:
    """Return `tiled.c`, as one object for all the candidates with that tile, which then share what follows from it."""
    return tiled.c


class WarpgroupLoop(Plan):
    """A producer warp fills a ring by TMA, and one or two consumer warpgroups multiply its stages.

    Each step's products start before those of the step before are waited for, except at the end of a run.
    """

    _MOST_STAGES = 6

    @classmethod
    def offers(cls, target: Target, operation: Operation, problem: Problem, chip: Chip) -> Iterator[Config]:
        """Widths that are powers of two, and those that best fill the last wave; each with and without clusters."""
        if problem.m <= FEW_ROWS or not cls(target, operation, Config(tile_m=128))._takes_operands():
            return
        for rows in (128, 256, 64):

            def busiest(columns: int, rows: int = rows) -> int:
                """The work of the busiest SM, where a tile's fixed costs are worth 16 columns."""
                tiles = ceil_div(problem.m, rows) * ceil_div(problem.n, columns) * problem.batches
                return ceil_div(tiles, chip.sms) * (columns + 16)

            plans = [cls(target, operation, Config(tile_m=rows, tile_n=n)) for n in get_args(Columns)[1:]]
            widths = [plan.config.tile_n for plan in plans if plan._fits_registers()]
            odd = sorted((width for width in widths if width.bit_count() > 1), key=busiest)
            for columns in [*(width for width in (256, 128, 64) if width in widths), *odd[:_ODD_WIDTHS]]:
                yield from cls._variants(target, operation, rows, columns)

    @classmethod
    def _variants(cls, target: Target, operation: Operation, rows: Any, columns: Any) -> Iterator[Config]:
        tile = cls(target, operation, Config(tile_m=rows, tile_n=columns, pipeline="wgmma"))
        for down, across in [(1, 1), (2, 1), (1, 2)]:
            yield tile.but(cluster_m=down, cluster_n=across, store=tile._offered_store).config

    @property
    def _offered_store(self) -> str:
        return self.best_store

    def _takes_operands(self) -> bool:
        is_plain = native_atom(self.a, self.b, self.target) and not self.a.inner_group
        return bool(is_plain) and exists_on(WGMMA, self.target) and self.run in (0, LONGEST_RUN)

    def is_asked_for(self) -> bool:
        pipeline, rows = self.config.pipeline, self.config.tile_m
        return pipeline == "wgmma" or (pipeline == "auto" and FEW_ROWS < rows <= 128 and self._takes_operands())

    def completed(self) -> Self:
        require_on(WGMMA, self.target)
        if not self._takes_operands():
            raise InputError(f'wgmma cannot feed this tile of {self.a.text} by {self.b.text}; use pipeline="auto".')
        if self.cluster > 2:
            raise InputError("A cluster has two blocks, along M or along N; make the other side 1.")
        self.require_store()
        plan = self.but(pipeline="wgmma", unroll=self.config.unroll or 1)._with_tile()
        if not plan._fits_registers():
            raise plan.no_tile()
        return plan._with_tile_k().with_stages(plan._MOST_STAGES)

    def _with_tile(self) -> Self:
        widest = 256 // self.products // (2 if self.run else 1) * 128 // max(128, self.config.tile_m)
        return self.but(tile_n=self.config.tile_n or (min(widest, 128) if self.config.tile_m < 128 else widest))

    def _with_tile_k(self) -> Self:
        depth = self.config.tile_k or 1024 // self.a.bits
        if not 512 <= depth * self.a.bits <= 1024:
            raise InputError(
                f"tile_k is at least two MMAs and 16 bytes deep, and for TMA at most 128 bytes; not {depth}."
            )
        if self.passes > 1 and depth != self.run:
            raise self.no_tile()
        return self.but(tile_k=depth)

    @property
    def _totals(self) -> int:
        """The registers of a thread that hold results."""
        return self.config.tile_m * self.config.tile_n * self.products // self.threads

    @property
    def passes(self) -> int:
        """With runs, in how many parts a step is multiplied, so that a run's accumulator fits beside the totals."""
        is_tight = 2 * self._totals > MOST_TOTALS and 2 * self._totals + self._scale_registers > _MOST_WITH_RUNS
        return 2 if self.run and is_tight else 1

    @property
    def _scale_registers(self) -> int:
        """The registers for the scales of a run, with their addresses."""
        count, m, n = 0, self.config.tile_m, self.config.tile_n
        for kind, size, lines, copies in [(self.a, m, 4 * m // self.threads, 1), (self.b, n, n // 4, self.products)]:
            if kind.outer and kind.outer_group:
                unit = math.gcd(kind.outer[0] or size, size)
                count += 3 * copies * min(lines, size // unit)
        return count

    def _fits_registers(self) -> bool:
        m, n = self.config.tile_m, self.config.tile_n
        if m not in (ROWS, 2 * ROWS, 4 * ROWS) or self._totals > MOST_TOTALS or (self.out_group and n.bit_count() > 1):
            return False
        is_halved = self.operation.gated or n == 256
        return self.passes == 1 or (is_halved and self._totals * 3 // 2 + self._scale_registers <= _MOST_WITH_RUNS)

    @property
    def threads(self) -> int:
        return WARPGROUP * min(2, ceil_div(self.config.tile_m, ROWS))

    @property
    def has_narrow_adder(self) -> bool:
        return self.a.element.name in FP8

    @property
    def operand_reads(self) -> tuple[int, int]:
        return self.products * self.pieces, self.config.tile_m // ROWS

    def rate(self, chip: Chip) -> float:
        return chip.half_rate if self.a.is_half else chip.fp8_rate if self.has_narrow_adder else chip.int8_rate

    @property
    def band(self) -> int:
        """The tiles in flight then cover a square of the result, which reads the fewest rows of both operands."""
        return 16 if self.config.tile_n > self.config.tile_m else 8

    @property
    def pieces(self) -> int:
        """Into how many instructions a product's columns are cut."""
        return max(1, self.passes // self.products)

    @property
    def slice_k(self) -> int:
        """The depth that one group of `wgmma` instructions covers."""
        return self.config.tile_k

    def _tiled(self, pieces: int) -> WarpgroupMma:
        shape = self.config.tile_m, self.config.tile_n // pieces, self.slice_k
        return WarpgroupMma((self.a.element, self.b.element), shape, (self.threads // WARPGROUP, 1))

    def upright(self, accumulator: Fragment) -> Fragment:
        """Return an accumulator with the rows of A as its rows."""
        return accumulator

    @property
    def result(self) -> Partition:
        """The partition of a tile of the result."""
        return accumulator_of(self._tiled(1))

    @cached_property
    def _store_pieces(self) -> Pieces:
        return _pieces(self.operation.out_dtype, self.result)

    @property
    def out_piece(self) -> SharedLayout:
        return self._store_pieces.layout

    @property
    def least_store_bytes(self) -> int:
        """Two buffers for each warp, so that it fills one while TMA reads the other."""
        if self.config.store != "tma":
            return 0
        return min(2, len(self._store_pieces.origins)) * self._store_pieces.buffer_bytes

    def emit(self, k: Builder, given: Mapping[str, Any]) -> None:
        config, by_tma = self.config, None
        schedule, matrices = schedule_for(k, self, given), Matrix.each(k, self, given)
        feed = TmaFeed(k, self, given, matrices)
        if config.store == "tma":
            buffers = (self.shared_room - config.stages * self.stage_bytes) // self._store_pieces.buffer_bytes
            by_tma = TmaStore(k, given["out_map"], self.operation.out_dtype, self.result, rank=3, buffers=buffers)
        layouts = [*self.stage.values()]
        ring = Ring(k, layouts, config.stages, self.threads, multicast=self.cluster > 1, fenced=self.unpacks)
        with k.if_(k.tid.x == self.threads):
            feed.prefetch(schedule)
            if by_tma:
                by_tma.prefetch()
        wait_for_inputs(k)

        roles = Roles(k, consumers=self.threads)
        with roles.producer():
            with schedule.items() as work:
                feed.fill(ring, work)
            if self.cluster > 1:
                ring.finish()
        with roles.consumers():
            mma = self._tiled(self.pieces).get_slice(k)
            with schedule.items() as work:
                totals = self._multiply(k, mma, ring, matrices, work)
                schedule.join(work, totals)
                Epilogue(k, self, given, matrices, by_tma).store(work, totals)
            if by_tma:
                by_tma.finish()

    def operands_of(
        self,
        mma: ThreadWgmma,
        stage: Sequence[SharedTile],
        matrices: Sequence[Matrix],
        work: Work,
        number: int,
        unpacker: Unpacker,
    ) -> list[Operands]:
        """Return the two operands of each piece of each product, for the iteration's slice with that number."""
        a, *weights = (matrix.values_in(stage) for matrix in matrices)
        shape = mma.tiled.columns, self.slice_k
        return [(a, b.local_tile(shape, (piece, None))) for b in weights for piece in range(self.pieces)]

    def _multiply(
        self, k: Builder, mma: ThreadWgmma, ring: Ring, matrices: Sequence[Matrix], work: Work
    ) -> list[Fragment]:
        """Return the totals of each product."""
        cursor, per_stage, per_run = ring.consumer, self.config.tile_k // self.slice_k, self.run // self.slice_k
        accumulators = [mma.zeros() for _ in range(self.products * self.pieces // self.passes)]
        results = [self.upright(accumulator) for accumulator in accumulators]
        if self.run:
            results = [mma.full(self.result, ELEMENTS["f32"], 0).var("total") for _ in range(self.products)]
        totals = Totals(k, self, matrices, work, results, self.pieces)
        unpacker = Unpacker(k, self, matrices[1:], work, results[0])
        with k.for_(work.iterations) as iteration:
            is_holding = not self.run  # Whether the stage before this one is still being read.
            for number in range(self.iteration_k // self.slice_k):
                if number % per_stage == 0:
                    cursor.wait()
                    stage = cursor.tiles
                starts_run, ends_run = (bool(per_run) and n % per_run == 0 for n in (number, number + 1))
                ends_stage = (number + 1) % per_stage == 0
                operands = self.operands_of(mma, stage, matrices, work, number, unpacker)
                for first in range(0, len(operands), len(accumulators)):
                    for piece, accumulator in enumerate(accumulators, first):
                        is_last = accumulator is accumulators[-1]
                        mma.start(accumulator, *operands[piece], add=not starts_run, commit=is_last)
                    mma.wait(0 if ends_run else 1)
                    if is_holding:
                        cursor.release(behind=1, when=None if number else iteration != 0)
                    is_holding = ends_stage and not ends_run
                    if ends_stage and ends_run and piece == len(operands) - 1:
                        cursor.release()
                    if ends_run:
                        totals.add(dict(enumerate(map(self.upright, accumulators), first)))
                if ends_run:
                    totals.advance()
                    unpacker.advance()
                if ends_stage:
                    cursor.advance()
        if not self.run:
            mma.wait()
            cursor.release(behind=1)
        return results
