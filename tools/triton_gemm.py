"""The peer: an NVFP4 GEMM on Triton's `tl.dot_scaled`, compiled with no GPU. It has no edge masks."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TILE_M = TILE_K = 128


@triton.jit  # type: ignore[untyped-decorator]
def _scale_pointers(
    scales: tl.tensor, first_row: tl.tensor, depth: tl.tensor, rows: tl.constexpr, interleaved: tl.constexpr
) -> tl.tensor:
    if interleaved:  # Two atoms of 512 bytes for each 128 rows.
        blocks = first_row // 128 + tl.arange(0, rows // 128)
        pointers = scales + blocks[:, None] * (depth * 8) + tl.arange(0, 1024)[None, :]
    else:
        pointers = scales + (first_row + tl.arange(0, rows))[:, None] * (depth // 16) + tl.arange(0, 8)[None, :]
    return pointers


@triton.jit  # type: ignore[untyped-decorator]
def _load_scales(pointers: tl.tensor, rows: tl.constexpr, interleaved: tl.constexpr) -> tl.tensor:
    scales = tl.load(pointers)
    if interleaved:
        scales = scales.reshape(rows // 128, 2, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(rows, 8)
    return scales


@triton.jit  # type: ignore[untyped-decorator]
def _gemm(
    out: tl.tensor,
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    n: tl.tensor,
    steps: tl.tensor,
    tile_n: tl.constexpr,
    interleaved: tl.constexpr,
) -> None:
    depth = steps * 128  # Passed this way, Triton knows that rows are aligned.
    first_row, first_column = tl.program_id(0) * 128, tl.program_id(1) * tile_n
    rows, columns, along_k = first_row + tl.arange(0, 128), first_column + tl.arange(0, tile_n), tl.arange(0, 64)
    a += rows[:, None] * (steps * 64) + along_k[None, :]
    b += columns[None, :] * (steps * 64) + along_k[:, None]
    a_scales = _scale_pointers(a_scales, first_row, depth, 128, interleaved)
    b_scales = _scale_pointers(b_scales, first_column, depth, tile_n, interleaved)
    total = tl.zeros((128, tile_n), tl.float32)
    for _ in range(steps):
        scale_a, scale_b = _load_scales(a_scales, 128, interleaved), _load_scales(b_scales, tile_n, interleaved)
        total = tl.dot_scaled(tl.load(a), scale_a, "e2m1", tl.load(b), scale_b, "e2m1", total)
        a += 64
        b += 64
        a_scales += 1024 if interleaved else 8
        b_scales += 1024 if interleaved else 8
    tl.store(out + rows[:, None] * n + columns[None, :], total)


def triton_ptx(tile_n: int, warps: int, stages: int, interleaved: bool) -> str:
    """Its arguments: out, a, a_scales, b, b_scales, N, K / 128."""
    pointers = {"out": "*fp32", "a": "*u8", "a_scales": "*fp8e4nv", "b": "*u8", "b_scales": "*fp8e4nv"}
    constants = {"tile_n": tile_n, "interleaved": interleaved}
    signature = pointers | {"n": "i32", "steps": "i32"} | dict.fromkeys(constants, "constexpr")
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(pointers) + 1)}
    compiled = triton.compile(
        ASTSource(_gemm, signature, constants, aligned),
        target=GPUTarget("cuda", 120, 32),
        options={"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True},
    )
    return str(compiled.asm["ptx"])
