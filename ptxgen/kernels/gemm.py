"""The NVFP4 GEMM: a `cp.async` pipeline that feeds block-scaled MMAs."""

from typing import Any, Literal

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.formats.names import FloatName, float_type
from ptxgen.isa.types import f32, u8, u32
from ptxgen.kernels.gemm_copy import Copier, Matrix
from ptxgen.kernels.gemm_tiling import TILE_K, Tiling
from ptxgen.kernels.gemm_warp import WarpTile
from ptxgen.layout.scales import ceil_div

TILE_M = 128

_MMA = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"


@kernel(block=lambda tile_n, **_: Tiling(TILE_M, tile_n).threads)
def gemm_nvfp4(
    k: Builder,
    out: Ptr[Any],
    a_data: Ptr[u8],
    a_scales: Ptr[u8],
    a_tensor_scale: Ptr[f32],
    b_data: Ptr[u8],
    b_scales: Ptr[u8],
    b_tensor_scale: Ptr[f32],
    m: Reg[u32],
    n: Reg[u32],
    depth: Reg[u32],
    *,
    out_dtype: FloatName = "bf16",
    tile_n: Literal[128, 256] = 256,
    stages: Literal[2, 3, 4, 5] = 3,
) -> None:
    """out[m, n] = a[m, depth] @ b[n, depth].T on NVFP4 operands, with block-scaled tensor cores."""
    k.require(_MMA)
    tiles = Tiling(TILE_M, tile_n)
    k.comment("This block's tile; neighbouring blocks share their rows of B")
    block, tiles_down = k.ctaid.x, ceil_div(m, TILE_M)
    a = Matrix(a_data, a_scales, m, block % tiles_down * TILE_M)
    b = Matrix(b_data, b_scales, n, block // tiles_down * tile_n)
    shared = k.shared(u8, stages * tiles.stage_bytes, align=128, dynamic=True)

    copier = Copier(k, tiles, shared, a, b, depth)
    for stage in range(stages):
        k.comment(f"Fill stage {stage}")
        copier.fill(stage)
    warp = WarpTile(k, tiles, shared)
    k.comment("Wait for the first tile")
    k.cp_async_wait_group(stages - 1)
    k.bar_sync()
    warp.load(stage=0, k_slice=0)

    # One trip round the loop visits every stage, so that all addresses within it are a register plus a constant.
    k_left = k.var(depth, name="k_left")
    with k.loop():
        for stage in range(stages):
            k.comment(f"Stage {stage}: load its second slice, multiply its first")
            warp.load(stage, k_slice=1)
            warp.multiply(k_slice=0)
            # ptxas does not move the barrier up past this branch, so those loads are done by the time it is reached.
            k.break_(when=k_left <= (stage + 1) * TILE_K)
            k.comment("Past the barrier the next stage has landed, and this one is in registers and free to refill")
            k.cp_async_wait_group(stages - 2)
            k.bar_sync()
            if stage == 0:
                copier.advance(stages)
            copier.fill(stage)
            warp.load((stage + 1) % stages, k_slice=0)
            warp.multiply(k_slice=1)
        k_left -= stages * TILE_K
    k.comment("The last slice")
    warp.multiply(k_slice=1)

    k.comment("Apply the tensor scales and store")
    alpha = k.ld(a_tensor_scale, nc=True) * k.ld(b_tensor_scale, nc=True)
    warp.store(out.view(float_type(out_dtype)), a, b, alpha)
    k.cp_async_wait_group(0)
