"""Warpgroup matrix instructions."""

from collections.abc import Iterator

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import only, since

_SM_90A = only("8.0", "90a")
_UNALIGNED = "The manual requires `.aligned`; ptxas does not."
_COLUMNS = range(8, 257, 8)
_INTEGER_COLUMNS = [n for n in _COLUMNS if n < 32 or n % 16 == 0]
_SUMS = {"f16": "f16x2*N/4", "f32": "f32*N/2", "s32": "s32*N/2"}
_SIGNS = ", scale_a:#s32(1/-1), scale_b:#s32(1/-1)"

# K, the types of the sums, the qualifiers around them, and the highest selector of the sparse form.
_KINDS = (
    (16, "f16 f32", ".{}.f16.f16", 1),
    (16, "f32", ".{}.bf16.bf16", 1),
    (8, "f32", ".{}.tf32.tf32", 1),
    (32, "f16 f32", ".{}.e4m3|e5m2.e4m3|e5m2", 0),
    (32, "s32", "[.satfinite].{}.u8|s8.u8|s8", 0),
    (256, "s32", ".{}.b1.b1.and.popc", None),
)


def _forms(sparse: bool) -> Iterator[Form]:
    for k, sums, types, selectors in _KINDS:
        if sparse and selectors is None:
            continue
        shapes = "|".join(f"m64n{n}k{k << sparse}" for n in (_INTEGER_COLUMNS if sums == "s32" else _COLUMNS))
        metadata = f"metadata:%b32, selector:#u32(0..{selectors}), " if sparse else ""
        for total in sums.split():
            for a, transposable in (("u64", "ab"), ("%b32*4", "b")):
                transposes = "".join(f", trans_{name}:#u32(0..1)" for name in transposable) if k == 16 else ""
                yield Form(
                    f"wgmma.mma_async{'.sp' * sparse} .sync[.aligned].{shapes}{types.format(total)}",
                    f"d:{_SUMS[total]} = a:{a}, b:u64, {metadata}scale_d:pred{_SIGNS * (sums != 's32')}{transposes}",
                    _SM_90A & since("8.2") if sparse else _SM_90A,
                    {"u8 s8": since("8.4")},
                    _UNALIGNED,
                )


FAMILIES = (
    Family(
        "wgmma",
        "D = A B + D across four warps, in the background; without `scale_d`, D = A B. `b` is the descriptor of a "
        "matrix in shared memory, and `a` is one too or a fragment.",
        *_forms(sparse=False),
    ),
    Family("Sparse wgmma", "As `wgmma.mma_async`, with half of A's elements.", *_forms(sparse=True)),
    Family(
        "wgmma groups",
        "`fence` must come before the first `wgmma`, and again after other instructions access its registers. "
        "`commit_group` closes a group, and `wait_group` waits until at most `pending` groups are running.",
        Form("wgmma.fence|commit_group .sync[.aligned]", "", _SM_90A, note=_UNALIGNED),
        Form("wgmma.wait_group .sync[.aligned]", "pending:#u32", _SM_90A, note=_UNALIGNED),
    ),
)
