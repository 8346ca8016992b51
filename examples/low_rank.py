"""A fused GEMM that the catalogue lacks: a low-rank adapter, whose middle result never leaves the registers."""

import ml_dtypes
import numpy as np

import ptxgen
from ptxgen import Builder, Ptr, Reg, bf16, kernel, u32
from ptxgen.tiles import GlobalTensor, Pipeline, SharedLayout, TiledMma

ROWS, RANK, STEP = 64, 32, 64
DOWN = TiledMma("m16n8k16.bf16", (ROWS, RANK, STEP), warps=(4, 1))
UP = TiledMma("m16n8k16.bf16", (ROWS, STEP, RANK), warps=(4, 1))


@kernel(block=DOWN.threads, grid=f"cdiv(m, {ROWS})")
def low_rank(
    k: Builder, out: Ptr[bf16], x: Ptr[bf16], down: Ptr[bf16], up: Ptr[bf16], m: Reg[u32], width: Reg[u32]
) -> None:
    """out = x + relu(x @ down.T) @ up.T, for down of [32, width] and up of [width, 32]; width is a multiple of 8."""
    rows, results = (
        GlobalTensor.of(k, p, (m, width), align=8).local_tile((ROWS, STEP), (k.ctaid.x, None)) for p in (x, out)
    )
    first, second, steps = DOWN.get_slice(k), UP.get_slice(k), (width + (STEP - 1)) // STEP
    sums = first.zeros()

    pipeline = Pipeline(k, [SharedLayout.row_major(bf16, (n, STEP)) for n in (ROWS, RANK)], 3, DOWN.threads)
    with pipeline.loop([rows, GlobalTensor.of(k, down, (RANK, width), align=8)], steps) as (a, b):
        first.accumulate(sums, first.load(DOWN.a, a), first.load(DOWN.b, b))

    hidden = sums.map(lambda value: k.max(value, 0.0)).to(bf16).retile(UP.a)
    with k.for_(steps) as step:
        weights = GlobalTensor.of(k, up, (width, RANK)).local_tile((STEP, RANK), (step, 0))
        y = second.product(hidden, second.load(UP.b, weights))
        y += y.load_matching(rows.local_tile((ROWS, STEP), (None, step))).to("f32")
        y.store(results.local_tile((ROWS, STEP), (None, step)))


def main(m: int = 70, width: int = 200) -> float:
    """Gives the relative error."""
    device, random = ptxgen.get_device(), np.random.default_rng(0)
    arrays = [random.normal(size=s).astype(ml_dtypes.bfloat16) for s in [(m, width), (RANK, width), (width, RANK)]]
    out = device.empty((m, width), "bf16")
    device.load(low_rank.build(device.target)).launch(out, *map(device.array, arrays), m, width)
    x, down, up = (array.astype(float) for array in arrays)
    exact = x + np.maximum(x @ down.T, 0) @ up.T
    return float(np.linalg.norm(out.numpy().astype(float) - exact) / np.linalg.norm(exact))


if __name__ == "__main__":
    print(f"Relative error, with bf16 rounding: {main():.1e}")
