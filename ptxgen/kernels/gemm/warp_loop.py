"""The main loop on `mma.sync`. A slice's fragments are loaded while the one before it is multiplied."""

from collections.abc import Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.runs import Totals
from ptxgen.kernels.gemm.schedule import Work
from ptxgen.layout.scales import ATOM_COLUMNS
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.pipeline import Pipeline


def warp_loop(k: Builder, plan: Plan, pipeline: Pipeline, matrices: Sequence[Matrix], work: Work) -> list[Fragment]:
    tiled, mma, depth = plan.tiled, plan.tiled.get_slice(k), plan.slice_k
    slices, per_stage, per_run = plan.trip_k // depth, plan.options.tile_k // depth, plan.run // depth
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
        for sums, w in zip(parts, matrices[1:], strict=True):
            operands, order, options = dict(codes), (w, x) if plan.swapped else (x, w), dict[str, Any]()
            if plan.unpacks:
                operands[w] = codes[w].to(x.kind.element)
                operands[w] = operands[w] * factors[w].to(x.kind.element) if factors else operands[w]
            elif tiled.atom.groups:
                options["scales"] = tuple(factors[each] for each in order) if factors else ones
                options["first_group"] = number % per_word * tiled.atom.groups if factors else 0
            earlier = None if per_run and number % per_run == 0 else sums
            sums.set(mma.product(operands[order[0]], operands[order[1]], earlier, **options))
        if per_run and (number + 1) % per_run == 0:
            totals.add_run()

    parts = [mma.zeros() for _ in matrices[1:]]
    totals = Totals(k, plan, matrices, work, [part.T if plan.swapped else part for part in parts])
    if tiled.atom.groups and not plan.a.inner_group:
        ones = mma.full(tiled.scale_a, "ue8m0", 1.0), mma.full(tiled.scale_b, "ue8m0", 1.0)
    values, scales = _buffers(load_values(0), 2), _buffers(load_scales(0), 1 + (per_word == 1))
    trips_left = k.var(work.trips, name="trips_left")
    with k.loop():
        for number in range(slices):
            k.comment(f"Load the slice after {number}, and multiply that one")
            following = (number + 1) % slices
            if not following:
                # ptxas does not move a barrier up past this branch, so the loads before it are done by then.
                trips_left -= 1
                k.break_(when=trips_left == 0)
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
    return totals.sums


def _buffers(first: dict[Matrix, Fragment], count: int) -> list[dict[Matrix, Fragment]]:
    return [{matrix: fragment.var() for matrix, fragment in first.items()} for _ in range(count)]


def _fill(buffer: dict[Matrix, Fragment], loaded: dict[Matrix, Fragment]) -> None:
    for matrix, fragment in loaded.items():
        buffer[matrix].set(fragment)
