"""Tensor memory and its MMA."""

import itertools
from collections.abc import Iterator

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import RUBIN, only, since
from ptxgen.isa.rows.words import CTA_GROUP

_TMEM = only("8.6", "100f 110f")
_COLUMNS = "columns:u32(32/64/128/256/512)"
_USES = ("fill", "use", "lastuse", "discard")
_COLLECTOR = "|".join(f"collector::a::{use}" for use in _USES)
_WS_COLLECTOR = "|".join(f"collector::b{buffer}::{use}" for buffer in range(4) for use in _USES)
_PLAIN_KINDS = "kind::f16|kind::tf32|kind::f8f6f4|kind::i8"
_SCALES = {
    "mxf8f6f4": "[.scale_vec::1X|block32]",
    "mxf4": "[.scale_vec::2X|block32]",
    "mxf4nvf4": ".scale_vec::2X|scale_vec::4X|block16|block32",
}
_MMA_NEEDS = {
    "kind::i8": only("8.6", "100a 110a"),
    "input_scale": only("8.6", "100f"),
    **dict.fromkeys(["scale_vec::1X", "scale_vec::2X", "scale_vec::4X"], only("8.6", "100a 103a 107a 110a")),
    **dict.fromkeys(["block16", "block32"], since("8.8")),
    "kind::mxf4nvf4": since("8.7"),
    **dict.fromkeys(["tcgen05.mma.sp kind::mxf4", "tcgen05.mma.sp kind::mxf4nvf4"], only("8.6", "100a 103a 107a 110a")),
}

# Shape, registers for each repeat, and whether the halves lie apart.
_SHAPES = (("16x64b|32x32b", 1, False), ("16x128b", 2, False), ("16x256b", 4, False), ("16x32bx2", 1, True))


def _repeats(least: int, most: int) -> str:
    return "|".join(f"x{1 << power}" for power in range(8) if least <= 1 << power <= most)


def _moves() -> Iterator[Form]:
    for shape, each, split in _SHAPES:
        start, offset = f".sync.aligned.{shape}.{_repeats(1, 128 // each)}", ", offset:#u32" * split
        yield Form(f"tcgen05.ld {start}[.pack::16b].b32", f"d:b32*{each}V = a:[tmem]{offset}", _TMEM)
        yield Form(f"tcgen05.st {start}[.unpack::16b].b32", f"a:[tmem]{offset}, values:%b32*{each}V", _TMEM)
    for (shape, offset), types in itertools.product(
        (("32x32b", ""), ("16x32bx2", ", offset:#u32")), ("[.abs][.NaN].f32", ".u32|s32")
    ):
        yield Form(
            f"tcgen05.ld.red .sync.aligned.{shape}.{_repeats(2, 128)}.min|max{types}",
            f"d:b32*V, total:T = a:[tmem]{offset}",
            only("8.8", "103f 110f"),
        )


def _mmas() -> Iterator[Form]:
    for sparse, a in itertools.product((False, True), ("u64", "[tmem]")):
        sp, metadata = (".sp", "metadata:[tmem], ") if sparse else ("", "")
        start = f"d:[tmem], a:{a}, b:u64, {metadata}descriptor:u32"
        shifts = [f"[.{_COLLECTOR}]"] + [".ashift[.collector::a::lastuse|collector::a::discard]"] * (a != "u64")
        for group, shift, kinds in itertools.product((1, 2), shifts, ("kind::f16|kind::tf32", "kind::f8f6f4|kind::i8")):
            scale = ", input_scale:#u32(0..15)?" * ("f16" in kinds)
            operands = f"{start}, disabled_lanes:%u32*{4 * group}?, add_d:pred{scale}"
            yield Form(f"tcgen05.mma{sp} .cta_group::{group}.{kinds}{shift}", operands, _TMEM)
        for kind, scales in _SCALES.items():
            yield Form(
                f"tcgen05.mma{sp} .{CTA_GROUP}.kind::{kind}.block_scale{scales}[.{_COLLECTOR}]",
                f"{start}, scale_a:[tmem], scale_b:[tmem], add_d:pred",
                _TMEM,
                note="The manual has `.scale_vec` on sm_100a alone.",
            )
        operands = f"{start}, add_d:pred, zero_columns:u64?"
        yield Form(f"tcgen05.mma.ws{sp} .cta_group::1.{_PLAIN_KINDS}[.{_WS_COLLECTOR}]", operands, _TMEM)


FAMILIES = (
    Family(
        "tcgen05 allocation",
        "Allocate and free columns of tensor memory.",
        Form(f"tcgen05.alloc [.exclusive].{CTA_GROUP}.sync.aligned[.shared::cta].b32", f"dst:[S]/4, {_COLUMNS}", _TMEM),
        Form(f"tcgen05.dealloc [.exclusive].{CTA_GROUP}.sync.aligned.b32", f"address:u32, {_COLUMNS}", _TMEM),
        Form(f"tcgen05.relinquish_alloc_permit .{CTA_GROUP}.sync.aligned", "", _TMEM),
        also={"exclusive": since("9.4")},
    ),
    Family(
        "tcgen05 moves",
        "Move data between tensor memory and registers or shared memory.",
        *_moves(),
        *(
            Form(f"tcgen05.cp .{CTA_GROUP}.{shape}{unpacking}", "dst:[tmem], descriptor:u64", _TMEM)
            for shape in ("128x256b|4x256b|128x128b", "64x128b.warpx2::02_13|warpx2::01_23", "32x128b.warpx4")
            for unpacking in ("", ".b8x16.b6x16_p32|b4x16_p64")
        ),
        Form(f"tcgen05.shift .{CTA_GROUP}.down", "a:[tmem]", only("8.6", "100a 103a 107a 110a")),
    ),
    Family("tcgen05 mma", "D = A B + D in tensor memory, issued by one thread.", *_mmas(), also=_MMA_NEEDS),
    Family(
        "tcgen05 ordering",
        "Wait for moves, order them around a barrier, or have an mbarrier track the operations so far.",
        Form("tcgen05.wait::ld|wait::st .sync.aligned", "", _TMEM),
        Form("tcgen05.fence::before_thread_sync|fence::after_thread_sync", "", _TMEM),
        Form(
            f"tcgen05.commit .{CTA_GROUP}.mbarrier::arrive::one[.sync_restrict::shared::read::mma::a]"
            "[.shared::cluster][.multicast::cluster|multicast::cluster::32b].b64",
            "mbarrier:[S]/8, blocks:u16?multicast::cluster, more_blocks:u32?multicast::cluster::32b",
            _TMEM,
            {"multicast::cluster::32b": RUBIN, "sync_restrict::shared::read::mma::a": RUBIN},
        ),
    ),
)
