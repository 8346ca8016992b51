"""The NVFP4 GEMM for sm_120a, from the public API: `gemm_nvfp4` with `pipeline=cp_async`, less its options."""

from typing import Any

import numpy as np

import ptxgen
from ptxgen import Builder, Ptr, Reg, bf16, f32, kernel, ops, u32
from ptxgen.tiles import BlockScales, Fragment, GlobalTensor, Pipeline, SharedLayout, TiledMma

TILE_M, TILE_N, TILE_K, SLICE_K, GROUP = 128, 256, 128, 64, 16
TILED = TiledMma("m16n8k64.e2m1.4X.ue4m3", (TILE_M, TILE_N, SLICE_K), warps=(2, 4))
VALUES = [SharedLayout.row_major("e2m1", (rows, TILE_K)) for rows in (TILE_M, TILE_N)]
SCALES = [BlockScales("ue4m3", (rows, TILE_K // GROUP)) for rows in (TILE_M, TILE_N)]


@kernel(block=TILED.threads, grid=(f"cdiv(m, {TILE_M})", f"cdiv(n, {TILE_N})"))
def nvfp4_gemm(
    k: Builder,
    out: Ptr[bf16],
    a: Ptr[Any],
    a_scales: Ptr[Any],
    b: Ptr[Any],
    b_scales: Ptr[Any],
    alpha: Reg[f32],
    m: Reg[u32],
    n: Reg[u32],
    depth: Reg[u32],
) -> None:
    """out = alpha * a @ b.T. N is a multiple of 8, and the depth of 32."""
    mma, row, column = TILED.get_slice(k), k.ctaid.x, k.ctaid.y
    pipeline = Pipeline(k, [*VALUES, *(each.layout for each in SCALES)], stages=3, threads=TILED.threads)
    strips = [
        GlobalTensor.of(k, a, (m, depth), element="e2m1", align=32).local_tile((TILE_M, TILE_K), (row, None)),
        GlobalTensor.of(k, b, (n, depth), element="e2m1", align=32).local_tile((TILE_N, TILE_K), (column, None)),
        SCALES[0].strip(k, a_scales, (m, depth // GROUP), row * TILE_M),
        SCALES[1].strip(k, b_scales, (n, depth // GROUP), column * TILE_N),
    ]

    def load(number: int) -> list[Fragment]:
        """One of the two slices of the current stage."""
        x, w, of_x, of_w = pipeline.tiles
        tiles = x, w, SCALES[0].view(of_x), SCALES[1].view(of_w)
        partitions = TILED.a, TILED.b, TILED.scale_a, TILED.scale_b
        return [mma.load(p, tile.local_tile(p.shape, (0, number))) for p, tile in zip(partitions, tiles, strict=True)]

    def reload(fragments: list[Fragment], number: int) -> None:
        for variable, value in zip(fragments, load(number), strict=True):
            variable.set(value)

    def multiply(x: Fragment, w: Fragment, of_x: Fragment, of_w: Fragment) -> None:
        mma.accumulate(sums, x, w, scales=(of_x, of_w))

    sums, steps = mma.zeros(), k.var((depth + (TILE_K - 1)) // TILE_K)
    with pipeline.run([strips[0].clamped(0), strips[1].clamped(0), *strips[2:]], steps.get()):
        # Each slice is loaded while the one before it is multiplied, even across the barrier in `advance`.
        first, second = ([fragment.var() for fragment in load(0)] for _ in range(2))
        with k.loop():
            reload(second, 1)
            multiply(*first)
            steps -= 1
            k.break_(when=steps == 0)
            pipeline.advance()
            reload(first, 0)
            multiply(*second)
        pipeline.finish()
        multiply(*second)
    (sums * alpha).store(GlobalTensor.of(k, out, (m, n), align=8).local_tile((TILE_M, TILE_N), (row, column)))


def main(m: int = 130, n: int = 264, depth: int = 576) -> float:
    """Gives the relative error."""
    device, random = ptxgen.get_device(), np.random.default_rng(0)
    x, w = (ops.quantize(random.standard_normal((rows, depth), np.float32), "nvfp4") for rows in (m, n))
    operands = [device.array(part) for q in (x, w) for part in (q.data, q.stored_scales)]
    out, alpha = device.empty((m, n), "bf16"), float(x.global_scale * w.global_scale)
    device.load(nvfp4_gemm.build(device.target)).launch(out, *operands, alpha, m, n, depth)
    exact = ops.dequantize(x).astype(float) @ ops.dequantize(w).astype(float).T
    return float(np.linalg.norm(out.numpy().astype(float) - exact) / np.linalg.norm(exact))


if __name__ == "__main__":
    print(f"Relative error, with bf16 rounding: {main():.1e}")
