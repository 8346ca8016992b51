"""Tensor-core instructions and their loads."""

from ptxgen.isa.forms import Family, Form, Needs


def _block_scaled(shape: str, kind: str, scale_vec: str, inputs: str, scale: str, byte_ids: str) -> Form:
    return Form(
        f"mma.sync.aligned.{shape}.row.col.kind::{kind}.block_scale{scale_vec}.f32.{inputs}.{inputs}.f32.{scale}",
        "d:f32*4 = a:b32*4, b:b32*2, c:f32*4, "
        f"scale_a:b32, select_a:{{u16({byte_ids});u16(0..1)}}, scale_b:b32, select_b:{{u16({byte_ids});u16(0..3)}}",
        Needs("8.7", families=(120,)),
    )


FAMILIES = (
    Family(
        "ldmatrix",
        "Load 8x8 matrices of 16-bit elements; each group of eight lanes gives the row addresses of one.",
        Form("ldmatrix.sync.aligned.m8n8.x1|x2|x4[.trans].shared.b16", "d:b32*V = a:[shared]", Needs("6.5")),
    ),
    Family(
        "mma with block scaling",
        "D = (A * scale_a) (B * scale_b) + C across a warp; a selector is {byte id, thread id}.",
        _block_scaled("m16n8k64", "mxf4nvf4", ".scale_vec::4X", "e2m1", "ue4m3", "0"),
        _block_scaled("m16n8k64", "mxf4nvf4", ".scale_vec::2X", "e2m1", "ue8m0", "0/2"),
        _block_scaled("m16n8k32", "mxf8f6f4", "[.scale_vec::1X]", "e4m3|e5m2", "ue8m0", "0..3"),
    ),
)
