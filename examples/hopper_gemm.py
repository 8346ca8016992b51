"""A warp-specialised bf16 GEMM for the H100: persistent clusters, TMA with multicast, `wgmma` and a TMA store."""

import ml_dtypes
import numpy as np

import ptxgen
from ptxgen import Builder, Reg, TensorMap, bf16, kernel, u32
from ptxgen.tiles import MappedTensor, Ring, Roles, Scheduler, SharedLayout, TmaStore, WarpgroupMma

TILE_M, TILE_N, TILE_K, STAGES = 128, 256, 64, 4
TILED = WarpgroupMma(bf16, (TILE_M, TILE_N, TILE_K), warpgroups=(2, 1))
A_TILE, B_TILE = SharedLayout.panels(bf16, (TILE_M, TILE_K)), SharedLayout.panels(bf16, (TILE_N, TILE_K))


@kernel(block=TILED.threads + 128, cluster=2, min_blocks=1)
def hopper_gemm(
    k: Builder, out: TensorMap, a: TensorMap, b: TensorMap, m: Reg[u32], n: Reg[u32], depth: Reg[u32]
) -> None:
    """out = a @ b.T. N and the depth are multiples of 8."""
    a_tensor, b_tensor = MappedTensor(k, a, A_TILE), MappedTensor(k, b, B_TILE, multicast=True)
    result = TmaStore(k, out, bf16, TILED.c, buffers=2)
    ring = Ring(k, [A_TILE, B_TILE], STAGES, consumers=TILED.threads, multicast=True, fenced=False)
    roles, scheduler = Roles(k, consumers=TILED.threads), Scheduler(k, (m, n), (TILE_M, TILE_N))

    with roles.producer():
        with scheduler.tiles() as tile, k.for_(0, depth, TILE_K) as position, ring.fill() as (a_stage, b_stage):
            a_stage.load(a_tensor, (tile.row, position))
            b_stage.load(b_tensor, (tile.column, position))
        ring.finish()

    with roles.consumers():
        mma = TILED.get_slice(k)
        with scheduler.tiles() as tile:
            accumulator = mma.zeros()
            with k.for_(0, depth, TILE_K), ring.drain() as (a_tile, b_tile):
                mma.accumulate(accumulator, a_tile, b_tile)
            result.store(accumulator, (tile.row, tile.column))
        result.finish()


def main(m: int = 300, n: int = 264, depth: int = 328, blocks: int = 4) -> float:
    """Return the relative error. An H100 takes 132 `blocks`, one for each SM; any even number gives the same result."""
    device, random = ptxgen.get_device(), np.random.default_rng(0)
    if device.target.name != "sm_90a":
        device = ptxgen.get_device("sim:sm_90a")
    x, w = (random.standard_normal((rows, depth)).astype(ml_dtypes.bfloat16) for rows in (m, n))
    out, gemm = device.empty((m, n), "bf16"), device.load(hopper_gemm.build(device.target))
    gemm.launch(out, device.array(x), device.array(w), m, n, depth, grid=blocks)
    exact = x.astype(float) @ w.astype(float).T
    return float(np.linalg.norm(out.numpy().astype(float) - exact) / np.linalg.norm(exact))


if __name__ == "__main__":
    print(f"Relative error, with bf16 rounding: {main():.1e}")
