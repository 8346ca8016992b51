"""The main loop on `tcgen05`, which one thread issues and whose accumulators lie in tensor memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Self

from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.tensor_memory import TCGEN05
from ptxgen.errors import InputError
from ptxgen.isa.chips import Chip
from ptxgen.isa.descriptors import TENSOR_LANES
from ptxgen.isa.table import exists_on, require_on
from ptxgen.isa.targets import WARP_SIZE, Target
from ptxgen.isa.types import pred, u32
from ptxgen.kernels.dependent import wait_for_inputs
from ptxgen.kernels.gemm.epilogue import Epilogue
from ptxgen.kernels.gemm.feed import TmaFeed
from ptxgen.kernels.gemm.kinds import LONGEST_RUN, Kind
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.options import Config, Operation
from ptxgen.kernels.gemm.plan import FEW_ROWS, Plan, Problem, native_atom
from ptxgen.kernels.gemm.runs import Totals
from ptxgen.kernels.gemm.schedule import Schedule, Work, schedule_for
from ptxgen.layout.scales import ATOM_ROWS
from ptxgen.tiles.accumulators import Accumulators
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.ring import Ring
from ptxgen.tiles.roles import Roles
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.tcgen05 import Tcgen05Mma, ThreadTcgen05
from ptxgen.tiles.tensor_memory import Order, TensorMemory, tensor_partition
from ptxgen.tiles.thread import WARPGROUP
from ptxgen.tiles.tma_store import TmaStore
from ptxgen.tiles.wgmma import WIDEST

_INT8_MMA = "tcgen05.mma.cta_group::1.kind::i8"
_PRODUCERS = 2 * WARP_SIZE
"""One warp fills the stages, and one issues the MMAs."""
_MOST_STAGES = 8
_STAGE_ROW_BITS = 1024
_MOST_TOTALS = 128
"""The registers of an epilogue thread that may hold totals, one for each column of the tile."""
_NARROWEST_PART = 32
_BOOKKEEPING_BYTES = 64
"""The shared memory for the accumulators' barriers and for the address of tensor memory."""


def multiplies_on_tcgen05(a: Kind, b: Kind, target: Target) -> bool:
    """Return whether this main loop takes both operands as they are stored."""
    is_alike = a.element.bits == b.element.bits != 6  # Mixed widths and fp6 would need padded tiles.
    is_coarse = all(kind.outer_group % LONGEST_RUN == 0 for kind in (a, b))
    needed = _INT8_MMA if a.element.name == "s8" else TCGEN05
    return exists_on(needed, target) and is_alike and is_coarse and bool(native_atom(a, b, target))


class TensorMemoryLoop(Plan):
    """One thread fills a ring by TMA, another issues the MMAs, and a warpgroup drains the accumulators.

    With `cluster_m=2` the two blocks are a pair: each holds half of B's tile, and one issues the MMAs of both.
    """

    @classmethod
    def offers(cls, target: Target, operation: Operation, problem: Problem, chip: Chip) -> Iterator[Config]:
        """Pairs and single blocks at several widths. Few rows are left to `mma.sync`, where that takes the operands."""
        plan = cls(target, operation, Config())
        if multiplies_on_tcgen05(plan.a, plan.b, target) and (problem.m > FEW_ROWS or plan.a.inner_group):
            plan = plan.but(tile_m=TENSOR_LANES, pipeline="tcgen05", store=plan.best_store)
            for blocks in (2, 1) if problem.m > TENSOR_LANES else (1,):
                for columns in (256, 192, 128, 64, 32):
                    yield plan.but(tile_n=columns, cluster_m=blocks).config

    def is_asked_for(self) -> bool:
        """`auto` means this loop only for block scales, which no `mma.sync` of these targets takes."""
        is_only_way = bool(self.a.inner_group) and multiplies_on_tcgen05(self.a, self.b, self.target)
        return self.config.pipeline == "tcgen05" or (self.config.pipeline == "auto" and is_only_way)

    def completed(self) -> Self:
        asked = self.config
        require_on(TCGEN05, self.target)
        if not multiplies_on_tcgen05(self.a, self.b, self.target):
            raise InputError(f'tcgen05 cannot multiply {self.a.text} by {self.b.text} here; use pipeline="auto".')
        if asked.cluster_n > 1:
            raise InputError("On tcgen05 a cluster is a pair of blocks along M; use cluster_n=1.")
        self.require_store()
        if asked.tile_k not in (0, depth := _STAGE_ROW_BITS // self.a.bits):
            raise InputError(f"On tcgen05 a stage has 128 bytes of a row, so tile_k is {depth}; not {asked.tile_k}.")
        widest = self._widest_in_registers if self._holds_totals else WIDEST // self.products
        plan = self.but(pipeline="tcgen05", tile_n=asked.tile_n or widest, tile_k=depth, unroll=asked.unroll or 1)
        columns, unit = plan.config.tile_n, ATOM_ROWS if self.a.inner_group else _NARROWEST_PART
        if asked.tile_m != TENSOR_LANES or columns % unit or columns > widest:
            raise InputError(
                f"On tcgen05 this GEMM has a tile_m of 128, and a tile_n that is a multiple of {unit} up to {widest}; "
                f"not {asked.tile_m}x{columns}."
            )
        return plan.with_stages(_MOST_STAGES)

    @property
    def _holds_totals(self) -> bool:
        """Whether a whole tile is brought into registers, to add runs or other blocks' parts to it."""
        return bool(self.run) or self.config.split

    @property
    def _has_many_scales(self) -> bool:
        """Whether each row of B has a scale of its own for every run. Those take many registers."""
        return bool(self.b.outer_group and self.b.outer and self.b.outer[0] == 1)

    @property
    def _widest_in_registers(self) -> int:
        """The widest tile whose totals fit in registers."""
        return _MOST_TOTALS // self.products // (2 if self._has_many_scales else 1)

    @property
    def threads(self) -> int:
        return WARPGROUP

    @property
    def block(self) -> int:
        return WARPGROUP + _PRODUCERS

    @property
    def blocks(self) -> int:
        """One block takes all of an SM's tensor memory."""
        return 1

    @property
    def can_split(self) -> bool:
        return super().can_split and self.config.tile_n <= self._widest_in_registers

    @property
    def has_narrow_adder(self) -> bool:
        return False

    @property
    def b_parts(self) -> int:
        return self.config.cluster_m

    @property
    def operand_reads(self) -> tuple[int, int]:
        return self.products, 1

    def rate(self, chip: Chip) -> float:
        if self.a.element.name == "s8":
            return chip.int8_rate
        return {16: chip.half_rate, 8: chip.fp8_rate, 4: chip.fp4_rate}[self.a.bits]

    @property
    def band(self) -> int:
        """The tiles in flight then cover a square of the result, which reads the fewest rows of both operands."""
        return 16 if self.config.tile_n > self.config.tile_m else 8

    def is_multicast(self, name: str) -> bool:
        return False

    @cached_property
    def _tiled(self) -> Tcgen05Mma:
        shape = TENSOR_LANES * self.cluster, self.config.tile_n, self.config.tile_k
        return Tcgen05Mma((self.a.element, self.b.element), shape, scales=self.a.scale if self.a.inner_group else None)

    @property
    def _part_width(self) -> int:
        """The number of columns that the epilogue works on at a time."""
        is_wide = self.config.tile_n % (2 * _NARROWEST_PART) == 0 and not (self._holds_totals or self.operation.gated)
        return _NARROWEST_PART << is_wide

    @property
    def _order(self) -> Order:
        """A thread that quantises needs whole groups of a row. Otherwise it loads less with fewer columns."""
        return "rows" if self.out_scheme and not self.run else "mma"

    @property
    def out_piece(self) -> SharedLayout:
        return SharedLayout.panels(self.operation.out_dtype, (WARP_SIZE, self._part_width))

    @property
    def least_store_bytes(self) -> int:
        buffers = WARPGROUP // WARP_SIZE * self.out_piece.nbytes if self.config.store == "tma" else 0
        return buffers + _BOOKKEEPING_BYTES

    def emit(self, k: Builder, given: Mapping[str, Any]) -> None:
        config, tiled, by_tma = self.config, self._tiled, None
        schedule, matrices = schedule_for(k, self, given), Matrix.each(k, self, given)
        feed = TmaFeed(k, self, given, matrices)
        with k.if_(k.tid.x == self.threads):
            feed.prefetch(schedule)
        # Tiles that must be aligned to 1,024 bytes come first, so that no padding follows the barriers.
        if config.store == "tma":
            part = tensor_partition(tiled.accumulator.bits, self._part_width, self._order)
            by_tma = TmaStore(k, given["out_map"], self.operation.out_dtype, part, rank=3)
        ring = Ring(k, [*self.stage.values()], config.stages, 0, pair=tiled.pair)
        memory = TensorMemory(k, pair=tiled.pair)
        mma, shape = tiled.get_slice(memory), (TENSOR_LANES, config.tile_n * self.products)
        accumulators = Accumulators(memory, tiled.accumulator, shape, width=self._part_width, order=self._order)
        wait_for_inputs(k)

        roles = Roles(k, producer=_PRODUCERS, consumers=self.threads)
        with roles.producers():
            with roles.producer_thread(0):
                with schedule.items() as work:
                    feed.fill(ring, work)
                ring.finish()
            with roles.producer_thread(1), k.if_(mma.rank == 0), schedule.items() as work:
                self._multiply(k, mma, ring, accumulators, matrices, work)
        with roles.consumers():
            epilogue = Epilogue(k, self, given, matrices, by_tma)
            with schedule.items() as work:
                if self._holds_totals:
                    self._store_totals(epilogue, schedule, work, self._totals(k, accumulators, matrices, work))
                else:
                    with accumulators.drain_each(self.products) as (column, parts):
                        is_wanted = work.column + column < given["n"]
                        with k.if_(is_wanted if work.is_spare is None else is_wanted & ~work.is_spare):
                            epilogue.store(evolve(work, column=work.column + column), parts)
            if by_tma:
                by_tma.finish()
            memory.free()

    def _multiply(
        self,
        k: Builder,
        mma: ThreadTcgen05,
        ring: Ring,
        accumulators: Accumulators,
        matrices: Sequence[Matrix],
        work: Work,
    ) -> None:
        """Issue the work's MMAs, into one accumulator or into a fresh one for each run."""
        width, depth = self.config.tile_n, self.config.tile_k
        steps = self.run // depth if self.run else work.iterations * (self.iteration_k // depth)
        each_run = k.for_(work.iterations * (self.iteration_k // self.run)) if self.run else nullcontext()
        with each_run, accumulators.fill() as accumulator:
            left = k.var(u32, steps, name="steps")  # There is at least one, and counting down is the shortest loop.
            adds = k.var(pred, False, name="adds")
            with k.loop():
                with ring.drain() as stage:
                    for number, b in enumerate(matrices[1:]):
                        both, own = (matrices[0], b), accumulator.columns(number * width, width)
                        scales = [matrix.scales_in(stage, work) for matrix in both if matrix.kind.inner_group]
                        mma.start(own, both[0].values_in(stage), b.values_in(stage), *scales, add=adds)
                adds.set(True)
                left -= 1
                k.break_(when=left == 0)

    def _totals(self, k: Builder, accumulators: Accumulators, matrices: Sequence[Matrix], work: Work) -> list[Fragment]:
        """Return variables with the work's totals for each B, having released its accumulators."""
        width, part = self.config.tile_n, self._part_width
        if not self.run:
            with accumulators.take() as tile:
                results = [tile.columns(n * width, width).load(self._order).var("total") for n in range(self.products)]
            return results
        results = [accumulators.zeros(width) for _ in range(self.products)]
        totals = Totals(k, self, matrices, work, results, width // part)
        with k.for_(work.iterations * (self.iteration_k // self.run)):
            with accumulators.take() as tile:
                for number in range(self.products * width // part):
                    totals.add({number: tile.columns(number * part, part).load(self._order)})
            totals.advance()
        return results

    def _store_totals(self, epilogue: Epilogue, schedule: Schedule, work: Work, totals: list[Fragment]) -> None:
        schedule.join(work, totals)
        for left in range(0, self.config.tile_n, self._part_width):
            parts = [total[:, left : left + self._part_width] for total in totals]
            epilogue.store(evolve(work, column=work.column + left), parts)
