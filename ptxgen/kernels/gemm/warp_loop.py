"""The main loop on `mma.sync`. A slice's fragments are loaded while the one before it is multiplied."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from ptxgen.builder.builder import Builder
from ptxgen.builder.tensor_memory import TCGEN05
from ptxgen.errors import InputError
from ptxgen.isa.chips import Chip
from ptxgen.isa.table import exists_on, needs_of, require_on
from ptxgen.isa.targets import WARP_SIZE, Target, target_named
from ptxgen.isa.types import f32
from ptxgen.kernels.dependent import can_overlap, wait_for_inputs
from ptxgen.kernels.gemm.epilogue import Epilogue
from ptxgen.kernels.gemm.kinds import Kind
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.options import Config, Operation
from ptxgen.kernels.gemm.plan import FEW_ROWS, FP8, Plan, Problem, native_atom
from ptxgen.kernels.gemm.runs import Totals
from ptxgen.kernels.gemm.schedule import Work, schedule_for
from ptxgen.kernels.gemm.tensor_memory_loop import multiplies_on_tcgen05
from ptxgen.kernels.gemm.zero_points import Unpacker
from ptxgen.layout.layout import Layout
from ptxgen.layout.scales import ATOM_COLUMNS, band_order
from ptxgen.tiles.atoms import MmaAtom
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.mma import TiledMma
from ptxgen.tiles.pipeline import Feed, Pipeline
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.thread import WARPGROUP
from ptxgen.tiles.tma_pipeline import TmaPipeline

_NEEDS = {"cp_async": "cp.async.commit_group", "tma": "setmaxnreg.inc.sync.aligned.u32"}
_WARP_ROWS = 64
"""The most rows, and the most columns, of one warp's accumulator."""


class WarpLoop(Plan):
    """Four or eight warps load their fragments from stages that `cp.async` or TMA fills."""

    @classmethod
    def offers(cls, target: Target, operation: Operation, problem: Problem, chip: Chip) -> Iterator[Config]:
        """With few rows, a tile holds them all. The pipeline is left open, so these are the kernels' defaults."""
        heights = [rows for rows in (8, 16, 32, 64) if rows >= problem.m] if problem.m <= FEW_ROWS else (128, 64)
        for rows in heights:
            yield from (Config(tile_m=rows, tile_n=columns) for columns in (256, 128, 64))  # type: ignore[arg-type]

    def is_asked_for(self) -> bool:
        return True

    def completed(self) -> Self:
        plan, asked, a, b = self, self.config, self.a, self.b
        lacks_block_scaling = a.inner_group and not exists_on(self.atom.spelling, self.target)
        if lacks_block_scaling and asked.pipeline == "auto" and multiplies_on_tcgen05(a, b, target_named("sm_100a")):
            # Either instruction would do, so an error names the targets of both.
            either = needs_of(self.atom.spelling) | needs_of(TCGEN05)
            either.require(f"A block-scaled MMA for {a.text}", self.target)
        for spelling in (self.atom.spelling, _NEEDS.get(asked.pipeline, _NEEDS["cp_async"])):
            require_on(spelling, self.target)
        alike, few = a.bits == b.bits, asked.tile_m <= FEW_ROWS
        if asked.pipeline == "auto":
            by_tma = alike and not (few or self.widens_fp8) and exists_on(_NEEDS["tma"], self.target)
            plan = plan.but(pipeline="tma" if by_tma else "cp_async")
        elif not {"cp_async": True, "tma": alike}.get(asked.pipeline):
            raise InputError(f'{asked.pipeline} cannot feed this tile of {a.text} by {b.text}; use pipeline="auto".')
        if self.cluster > 1 or asked.store == "tma":
            raise InputError(f"A GEMM fed by {plan.config.pipeline} has no clusters and no TMA store; leave them open.")
        if not asked.tile_n:
            widest = 8 * WARP_SIZE * self.most_accumulators // max(128, asked.tile_m)
            plan = plan.but(tile_n=min(widest, 128) if asked.tile_m < 128 else widest)
        if not asked.tile_k:
            plan = plan._with_tile_k()
        depth = plan.config.tile_k
        is_too_deep = plan.has_producer and depth * a.bits > 1024
        if depth < 2 * plan.slice_k or depth * min(a.bits, b.bits) < 128 or is_too_deep:
            raise InputError(
                f"tile_k is at least two MMAs and 16 bytes deep, and for TMA at most 128 bytes; not {depth}."
            )
        if not asked.unroll:
            plan = plan.but(unroll=2 if plan.has_producer and a.inner_group and a.bits == 4 else 1)
        assert plan.warps
        return plan.with_stages(6 if plan.has_producer else 4)

    def _with_tile_k(self) -> Self:
        a, b, few, room = self.a.bits, self.b.bits, self.config.tile_m <= FEW_ROWS, self.target.max_shared
        row_bits = 1024 if few or a != b or room > 128 << 10 else 512
        plan = self.but(tile_k=min(256, max(row_bits // (b if few else max(a, b)), 256 // min(a, b))))
        while plan.config.tile_k > 2 * plan.slice_k and plan.stage_bytes > room // (4 if few else 2):
            plan = plan.but(tile_k=plan.config.tile_k // 2)
        return plan

    @cached_property
    def swapped(self) -> bool:
        """Whether B is the MMA's first operand. The second comes in eights of rows, and is loaded in longer runs."""
        return self.b.bits < self.a.bits or (self.a.bits == self.b.bits and self.config.tile_m <= FEW_ROWS)

    @cached_property
    def atom(self) -> MmaAtom:
        a, b = self.a, self.b
        self.require_exact_unpacking()
        first, second = (b, a) if self.swapped else (a, b)
        if not (name := f"m16n8k16.{a.element}" if self.unpacks else native_atom(first, second, self.target)):
            raise InputError(f'No MMA multiplies {a.text} by {b.text}. Make A bf16 or f16, or "{a.text} as bf16".')
        return MmaAtom(name)

    @property
    def has_narrow_adder(self) -> bool:
        return self.atom.elements["a"].name in FP8 and not self.atom.groups

    @property
    def slice_k(self) -> int:
        """The depth of the fragments that are loaded at a time."""
        return min(32, self.run or 32) if self.unpacks else self.atom.shape[2]

    @property
    def widens_fp8(self) -> bool:
        """From Hopper up to the sm_120 family, ptxas makes conversions and f16 MMAs of an fp8 `mma.sync`."""
        return self.atom.elements["a"].name in FP8 and 90 <= self.target.family < 120

    @property
    def most_accumulators(self) -> int:
        """The number of registers that a thread can give to one product's accumulator without spilling."""
        budget = 128 // self.products
        if self.run or self.a.bits != self.b.bits:  # The totals, or the unpacked operand, take as many.
            budget //= 2
        if self.widens_fp8:
            budget //= 2
        return budget

    @cached_property
    def warps(self) -> tuple[int, int]:
        """The number of warps along M and along N: the split that loads and unpacks least."""
        m, n, group = self.config.tile_m, self.config.tile_n, self.out_group
        count = max(4, m * n // (WARP_SIZE * self.most_accumulators))
        least_m, least_n = (8, 16) if self.swapped else (16, 8)
        splits = [
            (down, count // down)
            for down in (1, 2, 4, 8)
            if down <= count <= 8
            and least_m <= m // down <= _WARP_ROWS
            and max(least_n, group) <= n * down // count <= _WARP_ROWS
            and m * n >= count * WARP_SIZE * group
        ]
        if not splits or (m * n).bit_count() > 1:
            raise self.no_tile()
        return min(splits, key=lambda split: m // split[0] + n // split[1] * (self.products + 2 * self.unpacks))

    @property
    def threads(self) -> int:
        return WARP_SIZE * math.prod(self.warps)

    @property
    def operand_reads(self) -> tuple[int, int]:
        return self.warps[1], self.warps[0]

    def rate(self, chip: Chip) -> float:
        element = self.atom.elements["a"]
        if element.bits == 16 or self.widens_fp8:
            return chip.half_rate * chip.warp_mma_part
        narrow = chip.fp4_rate if element.bits == 4 and not self.atom.in_bytes else chip.fp8_rate
        return (chip.int8_rate if element.name == "s8" else narrow) * chip.warp_mma_part

    def layout_of(self, kind: Kind, rows: int) -> SharedLayout:
        piece = max(16, self.slice_k * kind.bits // 8) if self.a.bits != self.b.bits else 16
        return SharedLayout.row_major(kind.element, (rows, self.config.tile_k), piece)

    @cached_property
    def tiled(self) -> TiledMma:
        """The product of one slice, in the MMA's own order of operands."""
        (down, across), m, n = self.warps, self.config.tile_m, self.config.tile_n
        run, rows = max(8 if m <= FEW_ROWS else 16, self.out_group), list[Layout | None]([None, None])
        if self.a.inner_group and self.b.inner_group:  # A run along N is a sector of results, or a group of them.
            rows = [
                band_order(m, m // down, 8, paired=not self.swapped),
                band_order(n, n // across, run, paired=self.swapped),
            ]
        # Where widths differ, each thread takes neighbouring elements of K, so that one load brings it whole words.
        per_register, run = 2 if self.unpacks else 4, self.slice_k // 4
        along_k = Layout((per_register, 4, run // per_register), (1, run, per_register))
        turn = slice(None, None, -1 if self.swapped else 1)
        order = *rows[turn], along_k if self.a.bits != self.b.bits else None
        return TiledMma(self.atom, (*[m, n][turn], self.slice_k), list(self.warps)[turn], order)

    def emit(self, k: Builder, given: Mapping[str, Any]) -> None:
        schedule = schedule_for(k, self, given)
        stages = k, [*self.stage.values()], self.config.stages, self.threads
        pipeline = TmaPipeline(*stages, blocks=self.blocks) if self.has_producer else Pipeline(*stages)
        if can_overlap(k) and not self.operation.grouped:
            with k.if_(k.tid.x >= self.block - WARPGROUP), schedule.first() as work:
                for matrix in Matrix.each(k, self, given)[1:]:
                    matrix.prefetch(work)
        wait_for_inputs(k)
        matrices = Matrix.each(k, self, given)

        def feed(work: Work) -> Feed:
            strips, every = zip(*(strip for matrix in matrices for strip in matrix.strips(work)), strict=True)
            return Feed(strips, work.iterations * (self.iteration_k // self.config.tile_k), every)

        with pipeline.run_each(schedule.items, feed) as work:
            totals = _multiply(k, self, pipeline, matrices, work)
            schedule.join(work, totals)
            Epilogue(k, self, given, matrices).store(work, totals)


def _multiply(k: Builder, plan: WarpLoop, pipeline: Pipeline, matrices: Sequence[Matrix], work: Work) -> list[Fragment]:
    """Return the totals of each product, with the rows of A as their rows."""
    tiled, mma, depth = plan.tiled, plan.tiled.get_slice(k), plan.slice_k
    slices, per_stage, per_run = plan.iteration_k // depth, plan.config.tile_k // depth, plan.run // depth
    # Scales that serve several slices have one set of registers, which is loaded when the last of those is done.
    per_word = ATOM_COLUMNS // tiled.atom.groups if tiled.atom.groups else 1
    partitions = {matrix: tiled.a if matrix.axis == plan.swapped else tiled.b for matrix in matrices}

    def load_values(number: int) -> dict[Matrix, Fragment]:
        loaded = {}
        for matrix, partition in partitions.items():
            tile = matrix.values_in(pipeline.tiles).local_tile(partition.shape, (0, number % per_stage))
            is_narrower = matrix.kind.bits < max(plan.a.bits, plan.b.bits)
            loaded[matrix] = mma.load(partition.by_rows if is_narrower else partition, tile)
        return loaded

    def load_scales(number: int) -> dict[Matrix, Fragment]:
        loaded = {}
        for matrix, partition in partitions.items():
            if group := matrix.kind.inner_group:
                if tiled.atom.groups:
                    held = tiled.scale_a if partition is tiled.a else tiled.scale_b
                else:
                    held = partition.coarsened((partition.shape[0], depth // group))
                tile = matrix.scales_in(pipeline.tiles, work)[: held.shape[0]]
                column = number * depth // group % tile.shape[1] // held.shape[1]
                loaded[matrix] = mma.load(held, tile.local_tile(held.shape, (0, column)))
        return loaded

    def multiply(number: int) -> None:
        codes, factors, x = values[number % 2], scales[number % len(scales)], matrices[0]
        for accumulator, w in zip(parts, matrices[1:], strict=True):
            operands, order, options = dict(codes), (w, x) if plan.swapped else (x, w), dict[str, Any]()
            if plan.unpacks:
                operands[w] = unpacker.widened(w, codes[w])
                operands[w] = operands[w] * factors[w].to(x.kind.element) if factors else operands[w]
            elif tiled.atom.groups:
                options["scales"] = tuple(factors[each] for each in order) if factors else ones
                options["first_group"] = number % per_word * tiled.atom.groups if factors else 0
            earlier = None if per_run and number % per_run == 0 else accumulator
            accumulator.set(mma.product(operands[order[0]], operands[order[1]], earlier, **options))
        if per_run and (number + 1) % per_run == 0:
            totals.add(dict(enumerate(upright)))
            totals.advance()
            unpacker.advance()

    parts = [mma.zeros() for _ in matrices[1:]]
    upright = [part.T if plan.swapped else part for part in parts]
    results = [part.map(lambda _: k.mov(f32, 0.0)).var("total") for part in upright] if plan.run else upright
    totals, unpacker = Totals(k, plan, matrices, work, results), Unpacker(k, plan, matrices[1:], work, results[0])
    if tiled.atom.groups and not plan.a.inner_group:
        ones = mma.full(tiled.scale_a, "ue8m0", 1.0), mma.full(tiled.scale_b, "ue8m0", 1.0)
    values, scales = _buffers(load_values(0), 2), _buffers(load_scales(0), 1 + (per_word == 1))
    iterations_left = k.var(work.iterations, name="iterations_left")
    with k.loop():
        for number in range(slices):
            k.comment(f"Load the slice after {number}, and multiply that one")
            following = (number + 1) % slices
            if not following:
                # ptxas does not move a barrier up past this branch, so the loads before it are done by then.
                iterations_left -= 1
                k.break_(when=iterations_left == 0)
            if following % per_stage == 0:
                pipeline.advance()
            _fill(values[following % 2], load_values(following))
            if per_word == 1:
                _fill(scales[following % 2], load_scales(following))
            multiply(number)
            if per_word > 1 and following % per_word == 0:
                _fill(scales[0], load_scales(following))
    k.comment("The last slice")
    pipeline.finish()
    multiply(slices - 1)
    return results


def _buffers(first: dict[Matrix, Fragment], count: int) -> list[dict[Matrix, Fragment]]:
    return [{matrix: fragment.var() for matrix, fragment in first.items()} for _ in range(count)]


def _fill(buffer: dict[Matrix, Fragment], loaded: dict[Matrix, Fragment]) -> None:
    for matrix, fragment in loaded.items():
        buffer[matrix].set(fragment)
