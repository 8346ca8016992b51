"""The main loop on `wgmma`, which reads the stages itself."""

from collections.abc import Sequence

from ptxgen.builder.builder import Builder
from ptxgen.kernels.gemm.matrix import Matrix
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.runs import Totals
from ptxgen.kernels.gemm.schedule import Work
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.tma_pipeline import TmaPipeline
from ptxgen.tiles.wgmma import WarpgroupMma


def warpgroup_loop(
    k: Builder, plan: Plan, pipeline: TmaPipeline, matrices: Sequence[Matrix], work: Work
) -> list[Fragment]:
    """A step's products are started before the last step's are waited for, except at the end of a run."""
    shape = plan.options.tile_m, plan.options.tile_n, plan.options.tile_k
    mma = WarpgroupMma((plan.a.element, plan.b.element), shape, plan.threads // 128).get_slice(k)
    parts = [mma.zeros() for _ in matrices[1:]]
    totals, steps = Totals(k, plan, matrices, work, parts), plan.trip_k // plan.options.tile_k
    trips_left, before = k.var(work.trips, name="trips_left"), k.var(pipeline.tiles[0].pointer, name="stage_before")
    with k.loop():
        for step in range(steps):
            if step:
                pipeline.wait()
            a, *weights = pipeline.tiles
            for part, b in zip(parts, weights, strict=True):
                mma.start(part, a, b, add=bool(step) or not plan.run, commit=part is parts[-1])
            held = pipeline.hold()
            if step or not plan.run:
                k.wgmma_wait_group(1)
                pipeline.release(before, when=None if step else trips_left != work.trips)
            before.set(held)
        if plan.run:
            k.wgmma_wait_group(0)
            pipeline.release(before)
            totals.add_run()
        trips_left -= 1
        k.break_(when=trips_left == 0)
        pipeline.wait()
    if not plan.run:
        k.wgmma_wait_group(0)
        pipeline.release(before)
    return totals.sums
