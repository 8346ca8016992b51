"""The peer: GEMMs on Triton's `tl.dot` and `tl.dot_scaled`, compiled with no GPU. They have no edge masks."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


class Operands(NamedTuple):
    """`format` is as `dot_scaled` names it."""

    stored: str
    bits: int
    format: str = ""
    group: int = 0
    scale: str = "u8"


KINDS = {
    "nvfp4": Operands("u8", 4, "e2m1", 16, "fp8e4nv"),
    "mxfp4": Operands("u8", 4, "e2m1", 32),
    "mxfp8": Operands("fp8e4nv", 8, "e4m3", 32),
    "fp8": Operands("fp8e4nv", 8),
    "int8": Operands("i8", 8),
    "bf16": Operands("bf16", 16),
}


class Config(NamedTuple):
    """With `tma`, tensor descriptors load the operands and any interleaved scales."""

    tile_m: int = 128
    tile_n: int = 256
    tile_k: int = 128
    stages: int = 3
    interleaved: bool = True
    tma: bool = False
    specialised: bool = False
    """Whether Triton gives the copies and the MMAs warps of their own."""

    @property
    def warps(self) -> int:
        return self.tile_m * self.tile_n // 4096


@triton.jit
def _scale_pointers(scales, first, steps, rows: tl.constexpr, groups: tl.constexpr, interleaved: tl.constexpr):
    if interleaved:  # A step has an atom of 512 bytes for each 128 rows and 4 groups.
        blocks = first // 128 + tl.arange(0, rows // 128)
        pointers = scales + blocks[:, None] * (steps * (128 * groups)) + tl.arange(0, 128 * groups)[None, :]
    else:
        pointers = scales + (first + tl.arange(0, rows))[:, None] * (steps * groups) + tl.arange(0, groups)[None, :]
    return pointers


@triton.jit
def _by_rows(scales, rows: tl.constexpr, groups: tl.constexpr, interleaved: tl.constexpr):
    if interleaved:
        scales = scales.reshape(rows // 128, groups // 4, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(rows, groups)
    return scales


@triton.jit
def _gemm(
    out,
    a,
    a_scales,
    b,
    b_scales,
    n,
    steps,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    width: tl.constexpr,
    groups: tl.constexpr,
    format: tl.constexpr,
    interleaved: tl.constexpr,
    tma: tl.constexpr,
    specialised: tl.constexpr,
):
    top, left = tl.program_id(0) * tile_m, tl.program_id(1) * tile_n
    rows, columns, along_k = top + tl.arange(0, tile_m), left + tl.arange(0, tile_n), tl.arange(0, width)
    if not tma:  # Given the steps and not the depth, Triton knows that rows are aligned.
        a += rows[:, None] * (steps * width) + along_k[None, :]
        b += columns[None, :] * (steps * width) + along_k[:, None]
        if groups:
            a_scales = _scale_pointers(a_scales, top, steps, tile_m, groups, interleaved)
            b_scales = _scale_pointers(b_scales, left, steps, tile_n, groups, interleaved)
    total = tl.zeros((tile_m, tile_n), out.dtype.element_ty)
    for step in tl.range(steps, warp_specialize=specialised):
        if tma:
            x, w = a.load([top, step * width]), b.load([left, step * width]).T
        else:
            x, w = tl.load(a), tl.load(b)
            a += width
            b += width
        if groups:
            if tma:
                of_x = a_scales.load([top // 128, step * (groups // 2), 0])
                of_w = b_scales.load([left // 128, step * (groups // 2), 0])
            else:
                of_x, of_w = tl.load(a_scales), tl.load(b_scales)
                a_scales += 128 * groups if interleaved else groups
                b_scales += 128 * groups if interleaved else groups
            of_x, of_w = _by_rows(of_x, tile_m, groups, interleaved), _by_rows(of_w, tile_n, groups, interleaved)
            total = tl.dot_scaled(x, of_x, format, w, of_w, format, total)
        else:
            total = tl.dot(x, w, total, out_dtype=total.dtype)
    tl.store(out + rows[:, None] * n + columns[None, :], total)


def compiled(kind: str, sm: int, config: Config) -> tuple[str, int]:
    """The PTX and the shared bytes. Its arguments: out, a, a_scales, b, b_scales, N, K / tile_k."""
    operands, (tile_m, tile_n, tile_k, stages, interleaved, tma, specialised) = KINDS[kind], config
    width, groups = tile_k * min(8, operands.bits) // 8, operands.group and tile_k // operands.group
    signature = {"out": "*i32" if kind == "int8" else "*fp32"}
    for name, rows in [("a", tile_m), ("b", tile_n)]:
        signature[name] = f"tensordesc<{operands.stored}[{rows},{width}]>" if tma else f"*{operands.stored}"
        atoms = f"tensordesc<{operands.scale}[{rows // 128},{groups // 2},256]>"
        signature[f"{name}_scales"] = atoms if tma and groups else f"*{operands.scale}"
    constants = {"tile_m": tile_m, "tile_n": tile_n, "width": width, "groups": groups, "format": operands.format}
    constants |= {"interleaved": interleaved, "tma": tma, "specialised": specialised}
    signature |= {"n": "i32", "steps": "i32"} | dict.fromkeys(constants, "constexpr")
    hinted = (position for position, text in enumerate([*signature.values()][:6]) if "tensordesc" not in text)
    made = triton.compile(
        ASTSource(_gemm, signature, constants, {(position,): [["tt.divisibility", 16]] for position in hinted}),
        target=GPUTarget("cuda", sm, 32),
        options={"num_warps": config.warps, "num_stages": stages, "enable_fp_fusion": True},
    )
    return str(made.asm["ptx"]), made.metadata.shared
