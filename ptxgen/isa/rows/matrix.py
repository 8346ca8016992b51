"""Warp-level matrix instructions."""

import re
from collections.abc import Iterator

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import AMPERE, BLACKWELL, HOPPER, Needs, only, since
from ptxgen.isa.rows.words import ROUND, SHARED, UNLISTED

_FP8 = "e4m3|e5m2"
_F8F6F4 = f"{_FP8}|e3m2|e2m3|e2m1"
_SM_120 = only("8.7", "120f")
_ANY_KIND = only("8.6", "100f 110f 120f")
_SUB_BYTE = dict.fromkeys(["e3m2", "e2m3", "e2m1"], _SM_120)
_SELECTOR = "On m16n8k32 with f32 sums, `mma.sp` passes ptxas with the selectors 2 and 3, which the manual forbids."
_FP8_KIND = "The manual has `.kind` on the sm_120 family alone; with fp8, ptxas takes it from sm_100 on."
_SPACE = f"[.{SHARED}]"
_UNPACKING = "b8x16.b6x16_p32|b4x16_p64"

# How many bits an element takes in a fragment, by the first type that a row names.
_BITS = {"f64": 32, "tf32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "u8": 8, "e2m1": 4, "u4": 4, "b1": 1}
_SUMS = {"f16": ("f16x2", 2), "f32": ("f32", 1), "s32": ("s32", 1), "f64": ("f64", 1)}


def _fragments(shape: str, inputs: str, sums: str, sparsity: int = 1) -> str:
    """Return the operands of an `mma`. A warp holds each matrix once, spread evenly over its lanes."""
    m, n, k = map(int, re.findall(r"\d+", shape))
    bits, word = _BITS[inputs.partition("|")[0]], "f64" if inputs == "f64" else "%b32"
    register, lanes = _SUMS[sums]
    total = f"{register}*{m * n // 32 // lanes}"
    return f"d:{total} = a:{word}*{m * k * bits // 1024 // sparsity}, b:{word}*{n * k * bits // 1024}, c:{total}"


def _mma(
    shapes: str, inputs: str, sums: str, needs: Needs, before: str = "", after: str = "", note: str = ""
) -> Iterator[Form]:
    for shape in shapes.split():
        for total in sums.split():
            types = f"{total}.{inputs}.{inputs}.{total}"
            yield Form(
                f"mma .sync.aligned.{shape}.row.col{before}.{types}{after}",
                _fragments(shape, inputs, total),
                needs,
                note=note,
            )


def _sparse(
    shapes: str, inputs: str, sums: str, needs: Needs, before: str = "", ordered: bool = False, note: str = ""
) -> Iterator[Form]:
    for shape in shapes.split():
        for total in sums.split():
            operands = _fragments(shape, inputs, total, 2)
            # With two registers of A, fewer threads of a group supply the metadata, so more can be chosen from.
            wide = _BITS[inputs.partition("|")[0]] >= 16
            selectors = (3 if wide else 1) if "a:%b32*2" in operands else (1 if wide else 0)
            yield Form(
                f"mma.{'sp|' * (not ordered)}sp::ordered_metadata "
                f".sync.aligned.{shape}.row.col{before}.{total}.{inputs}.{inputs}.{total}",
                f"{operands}, metadata:%b32, selector:#u32(0..{selectors})",
                needs,
                note=note,
            )


def _block_scaled(sparsity: int) -> Iterator[Form]:
    name, metadata = ("mma", "") if sparsity == 1 else ("mma.sp::ordered_metadata", "metadata:%b32, selector:#u32(0), ")
    fp4 = _SM_120 if sparsity == 1 else only("8.7", "120a 121a")
    for k, kind, scale_vec, inputs, scale, byte_ids, needs in (
        (64, "mxf4nvf4", ".scale_vec::4X", "e2m1", "ue4m3", "0", fp4),
        (64, "mxf4nvf4", ".scale_vec::4X", "e2m1", "ue8m0", "0", fp4 & since("9.1")),
        (64, "mxf4nvf4", ".scale_vec::2X", "e2m1", "ue8m0", "0/2", fp4),
        (64, "mxf4", "[.scale_vec::2X]", "e2m1", "ue8m0", "0/2", fp4),
        (32, "mxf8f6f4", "[.scale_vec::1X]", _F8F6F4, "ue8m0", "0..3", _SM_120),
    ):
        shape = f"m16n8k{k * sparsity}"
        yield Form(
            f"{name} .sync.aligned.{shape}.row.col.kind::{kind}.block_scale{scale_vec}"
            f".f32.{inputs}.{inputs}.f32.{scale}",
            f"{_fragments(shape, inputs, 'f32', sparsity)}, {metadata}"
            f"scale_a:%b32, select_a:{{u16+({byte_ids});u16+(0..1)}}, "
            f"scale_b:%b32, select_b:{{u16+({byte_ids});u16+(0..3)}}",
            needs,
        )


FAMILIES = (
    Family(
        "ldmatrix",
        "Load matrices of 16-byte rows; lane `i` gives the address of row `i`. `.b8x16` spreads 16 packed "
        "elements of 4 or 6 bits over 16 bytes.",
        Form(f"ldmatrix .sync.aligned.m8n8.x1|x2|x4[.trans]{_SPACE}.b16", "d:b32*V = row:[S]/16", since("6.5")),
        Form(f"ldmatrix .sync.aligned.m16n16.x1|x2.trans{_SPACE}.b8", "d:b32*2V = row:[S]/16", BLACKWELL),
        Form(f"ldmatrix .sync.aligned.m16n16.x1|x2.trans{_SPACE}.{_UNPACKING}", "d:b32*2V = row:[S]/16", BLACKWELL),
        Form(f"ldmatrix .sync.aligned.m8n16.x1|x2|x4{_SPACE}.{_UNPACKING}", "d:b32*V = row:[S]/16", BLACKWELL),
        Form(
            f"ldmatrix .sync.aligned.m8n16.x1|x2|x4{_SPACE}.s8.s4",
            "d:b32*V = row:[S]/8",
            only("9.4", "90a 100f 110f 120f"),
        ),
    ),
    Family(
        "stmatrix",
        "Store matrices of 16-byte rows; lane `i` gives the address of row `i`.",
        Form(f"stmatrix .sync.aligned.m8n8.x1|x2|x4[.trans]{_SPACE}.b16", "row:[S]/16, values:%b32*V", HOPPER),
        Form(f"stmatrix .sync.aligned.m16n8.x1|x2|x4.trans{_SPACE}.b8", "row:[S]/16, values:%b32*V", BLACKWELL),
    ),
    Family(
        "movmatrix",
        "Transpose an 8x8 matrix of 16-bit elements across a warp.",
        Form("movmatrix .sync.aligned.m8n8.trans.b16", "d:b32 = a:%b32", since("7.8")),
    ),
    Family(
        "mma on floats",
        "D = A B + C across a warp.",
        *_mma("m16n8k8", "f16", "f16 f32", since("6.5")),
        *_mma("m16n8k16", "f16", "f16 f32", AMPERE),
        *_mma("m16n8k8 m16n8k16", "bf16", "f32", AMPERE),
        *_mma("m16n8k4 m16n8k8", "tf32", "f32", AMPERE),
        *_mma("m8n8k4", "f64", "f64", AMPERE, after=f"[.{ROUND}]"),
        *_mma("m16n8k4 m16n8k8 m16n8k16", "f64", "f64", HOPPER, after=f"[.{ROUND}]"),
        *(  # Each quarter of the warp does a product of its own.
            Form(
                f"mma .sync.aligned.m8n8k4.row|col.row|col.{types}", f"d:{d} = a:%b32*2, b:%b32*2, c:{c}", since("6.4")
            )
            for types, d, c in (
                ("f16.f16.f16.f16", "f16x2*4", "f16x2*4"),
                ("f32.f16.f16.f32", "f32*8", "f32*8"),
                ("f32.f16.f16.f16", "f32*8", "f16x2*4"),
            )
        ),
    ),
    Family(
        "mma on fp8",
        "D = A B + C across a warp.",
        *_mma("m16n8k32", _FP8, "f32", since("8.4", 89)),
        *_mma("m16n8k32", _FP8, "f16", since("8.7", 89)),
        *_mma("m16n8k16", _FP8, "f16 f32", since("8.7", 89)),
    ),
    Family(
        "mma on fp8, fp6 and fp4",
        "D = A B + C across a warp. Each element takes a byte; an e2m1 lies in its bits 2 to 5.",
        *_mma("m16n8k32", _F8F6F4, "f32", _ANY_KIND, ".kind::f8f6f4", note=_FP8_KIND),
        *_mma("m16n8k32", _F8F6F4, "f16", _ANY_KIND & since("8.7"), ".kind::f8f6f4", note=_FP8_KIND),
        also=_SUB_BYTE,
    ),
    Family(
        "mma with block scaling",
        "D = (A * scale_a) (B * scale_b) + C across a warp; a selector is (byte id, thread id).",
        *_block_scaled(1),
    ),
    Family(
        "mma on integers",
        "D = A B + C across a warp. On single bits, the product is `.xor` or `.and`.",
        *_mma("m8n8k16", "u8|s8", "s32", since("6.5"), "[.satfinite]"),
        *_mma("m16n8k16 m16n8k32", "u8|s8", "s32", AMPERE, "[.satfinite]"),
        *_mma("m8n8k32", "u4|s4", "s32", since("6.5"), "[.satfinite]"),
        *_mma("m16n8k32 m16n8k64", "u4|s4", "s32", AMPERE, "[.satfinite]"),
        *_mma("m8n8k128", "b1", "s32", since("7.0"), after=".xor|and.popc"),
        *_mma("m16n8k128 m16n8k256", "b1", "s32", AMPERE, after=".xor|and.popc"),
        also={"and": since("7.1", 80)},
    ),
    Family(
        "Sparse mma",
        "As `mma`, with half of A's elements. `metadata` gives their places; `selector` picks the lanes holding it.",
        *_sparse("m16n8k16 m16n8k32", "f16", "f16 f32", since("7.1", 80), note=_SELECTOR),
        *_sparse("m16n8k16 m16n8k32", "bf16", "f32", since("7.1", 80)),
        *_sparse("m16n8k8 m16n8k16", "tf32", "f32", since("7.1", 80)),
        *_sparse("m16n8k32 m16n8k64", "u8|s8", "s32", since("7.1", 80), "[.satfinite]"),
        *_sparse("m16n8k64 m16n8k128", "u4|s4", "s32", since("7.1", 80), "[.satfinite]"),
        *_sparse("m16n8k64", _FP8, "f32", since("8.4", 89)),
        *_sparse("m16n8k64", _F8F6F4, "f16 f32", _ANY_KIND, ".kind::f8f6f4", ordered=True, note=_FP8_KIND),
        *_sparse("m16n8k64", _FP8, "f16", _SM_120, ordered=True, note=UNLISTED),
        *_block_scaled(2),
        also={"mma.sp::ordered_metadata": since("8.5"), "f16 kind::f8f6f4": _SM_120, **_SUB_BYTE},
    ),
)
