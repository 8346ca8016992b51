"""An NVFP4 GEMM for the B200: persistent pairs of blocks, TMA, block-scaled `tcgen05` MMAs and a TMA store."""

import numpy as np

import ptxgen
from ptxgen import Builder, Reg, TensorMap, bf16, f32, kernel, ops, u32
from ptxgen.tiles import Accumulators, MappedTensor, Ring, Roles, Scheduler, Tcgen05Mma, TensorMemory, TmaStore

TILE_N, TILE_K, STAGES = 256, 256, 5
TILED = Tcgen05Mma("e2m1", (256, TILE_N, TILE_K), scales="ue4m3")  # Each block of a pair has 128 of the rows.


@kernel(block=192, cluster=2)
def blackwell_gemm(
    k: Builder,
    out: TensorMap,
    a: TensorMap,
    b: TensorMap,
    a_scales: TensorMap,
    b_scales: TensorMap,
    alpha: Reg[f32],
    m: Reg[u32],
    n: Reg[u32],
    depth: Reg[u32],
) -> None:
    """out = alpha * a @ b.T. N is a multiple of 8, and the depth of 32."""
    tensors = [MappedTensor(k, *each) for each in zip((a, b, a_scales, b_scales), TILED.layouts, strict=True)]
    ring, memory = Ring(k, TILED.layouts, STAGES, consumers=0, pair=True), TensorMemory(k, pair=True)
    mma = TILED.get_slice(memory)
    accumulators = Accumulators(memory, f32, TILED.tile)
    result = TmaStore(k, out, bf16, accumulators.partition)
    roles, scheduler = Roles(k, producer=64, consumers=128), Scheduler(k, (m, n), TILED.tile)

    with roles.producers():
        with roles.producer_thread(0):  # Each block loads its rows of A, and half of B.
            with scheduler.tiles() as tile, k.for_(0, depth, TILE_K) as position, ring.fill() as stage:
                stage[0].load(tensors[0], (tile.row, position))
                stage[1].load(tensors[1], (tile.column + mma.rank * (TILE_N // 2), position))
                stage[2].load(tensors[2], (tile.row, position // TILED.group))
                stage[3].load(tensors[3], (tile.column, position // TILED.group))
            ring.finish()

        with (  # One thread of the pair issues its MMAs.
            roles.producer_thread(1),
            k.if_(mma.rank == 0),
            scheduler.tiles(),
            accumulators.fill() as accumulator,
            k.for_(0, depth, TILE_K) as position,
            ring.drain() as stage,
        ):
            mma.start(accumulator, *stage, add=position > 0)

    with roles.consumers():  # The epilogue of one tile runs while the next is multiplied.
        with scheduler.tiles() as tile, accumulators.drain() as (column, part):
            result.store(part * alpha, (tile.row, tile.column + column))
        result.finish()
        memory.free()


def main(m: int = 300, n: int = 264, depth: int = 576, blocks: int = 2) -> float:
    """Return the relative error. A B200 takes 148 `blocks`, one for each SM; any even number gives the same result."""
    device, random = ptxgen.get_device(), np.random.default_rng(0)
    if device.target.sm not in range(100, 120):
        device = ptxgen.get_device("sim:sm_100a")
    x, w = (ops.quantize(random.standard_normal((rows, depth), np.float32), "nvfp4") for rows in (m, n))
    values = [device.array(q.data) for q in (x, w)]
    scales = [device.array(q.stored_scales.reshape(-(-q.shape[0] // 128), -1)) for q in (x, w)]
    out, alpha = device.empty((m, n), "bf16"), float(x.global_scale * w.global_scale)
    device.load(blackwell_gemm.build(device.target)).launch(out, *values, *scales, alpha, m, n, depth, grid=blocks)
    exact = ops.dequantize(x).astype(float) @ ops.dequantize(w).astype(float).T
    return float(np.linalg.norm(out.numpy().astype(float) - exact) / np.linalg.norm(exact))


if __name__ == "__main__":
    print(f"Relative error, with bf16 rounding: {main():.1e}")
