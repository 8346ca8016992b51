"""Asynchronous copies."""

from collections.abc import Iterator

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import AMPERE, BLACKWELL, RUBIN, Needs, only, since
from ptxgen.isa.rows.words import COMPLETE_TX, CTA_GROUP, HINT, POLICY, PREFETCH, SCOPE, SHARED

_BULK = since("8.0", 90)
_TO_OWN_BLOCK = since("8.6", 90)
_DATACENTER = only("8.6", "100f 110f")
_SIZE = "size:u32(0..1048560..16)"
_MULTICAST = "[.multicast::cluster|multicast::cluster::32b]"
_BLOCKS = "blocks:u16?multicast::cluster, more_blocks:u32?multicast::cluster::32b"
_RANKS = "1d|2d|3d|4d|5d"
_EDITABLE = only("8.3", "90a 100f 110f 120f")

# Ranks, mode, coordinates, and the operand that follows them.
_LOAD_MODES = (
    (_RANKS, "[.tile]", "R", ""),
    ("2d", ".tile::gather4", "5", ""),
    ("3d|4d|5d", ".im2col", "R", "offsets:u16*R-2, "),
    ("3d|4d|5d", ".im2col::w|im2col::w::128", "R", "offsets:u16*2, "),
)
_STORE_MODES = ((_RANKS, "[.tile]", "R"), ("3d|4d|5d", ".im2col_no_offs", "R"))
_NEWER_MODES = dict.fromkeys(["tile::gather4", "im2col::w", "im2col::w::128"], _DATACENTER)


def _tensor_loads(to: str, multicast: str, needs: Needs, also: dict[str, Needs]) -> Iterator[Form]:
    for ranks, mode, count, offsets in _LOAD_MODES:
        yield Form(
            f"cp.async.bulk.tensor .{ranks}.{to}.global{mode}.{COMPLETE_TX}{multicast}[.{CTA_GROUP}]{HINT}",
            f"dst:[S]/128, src:<s32*{count}>, mbarrier:[S]/8, {offsets}{_BLOCKS}, {POLICY}",
            needs,
            also,
        )


FAMILIES = (
    Family(
        "cp.async",
        "Copy from global to shared memory in the background. Only `src_size` bytes are read, or none where "
        "`ignore_src` holds; the rest become zeros.",
        *(
            Form(
                f"cp.async .{cache}.{SHARED}.global{HINT}{PREFETCH}",
                f"dst:[S]/size, src:[S2]/size, size:#u32({size}), {tail}, {POLICY}",
                AMPERE,
                note="The manual has `.shared::cta` from PTX 7.8 on; ptxas takes it from the start.",
            )
            for cache, size in (("cg", "16"), ("ca", "4/8/16"))
            for tail in ("src_size:u32(0..16)?", "ignore_src:%pred?")
        ),
        also={
            "shared::cta": AMPERE,
            "ignore_src": since("7.5"),
            **dict.fromkeys(["L2::64B", "L2::128B", "L2::256B"], since("7.4")),
        },
    ),
    Family(
        "cp.async groups",
        "Close a group of this thread's copies; wait until at most the latest `pending` groups are in flight; or "
        "have an mbarrier track the copies so far.",
        Form("cp.async.commit_group|wait_all", "", AMPERE),
        Form("cp.async.wait_group", "pending:#u32", AMPERE),
        Form(f"cp.async.mbarrier.arrive [.noinc][.{SHARED}].b64", "mbarrier:[S]/8", AMPERE),
    ),
    Family(
        "Bulk copies",
        "Copy `size` bytes in the background. `blocks` is a mask of the cluster's blocks that get a copy.",
        Form(
            f"cp.async.bulk .shared::cta.global.{COMPLETE_TX}{HINT}[.ignore_oob]",
            f"dst:[S]/16, src:[S2]/16, {_SIZE}, left:u32(0..15)?ignore_oob, right:u32(0..15)?ignore_oob, "
            f"mbarrier:[S]/8, {POLICY}",
            _TO_OWN_BLOCK,
        ),
        Form(
            f"cp.async.bulk .shared::cluster.global.{COMPLETE_TX}{_MULTICAST}{HINT}",
            f"dst:[S]/16, src:[S2]/16, {_SIZE}, mbarrier:[S]/8, {_BLOCKS}, {POLICY}",
            _BULK,
        ),
        Form(
            f"cp.async.bulk .shared::cluster.shared::cta.{COMPLETE_TX}",
            f"dst:[S]/16, src:[S2]/16, {_SIZE}, mbarrier:[S]/8",
            _BULK,
        ),
        Form(
            f"cp.async.bulk .global.shared::cta.bulk_group{HINT}[.cp_mask]",
            f"dst:[S]/16, src:[S2]/16, {_SIZE}, {POLICY}, byte_mask:u16?cp_mask",
            _BULK,
        ),
        also={"ignore_oob": since("9.2"), "cp_mask": since("8.6", 100), "multicast::cluster::32b": RUBIN},
    ),
    Family(
        "Bulk reductions",
        "Combine `size` bytes of shared memory into the destination, in the background.",
        *(
            Form(
                f"cp.reduce.async.bulk .shared::cluster.shared::cta.{COMPLETE_TX}.{op}",
                f"dst:[S]/16, src:[S2]/16, {_SIZE}, mbarrier:[S]/8",
                _BULK,
            )
            for op in ("and|or|xor.b32", "add.u32|s32|u64", "min|max.u32|s32", "inc|dec.u32")
        ),
        *(
            Form(
                f"cp.reduce.async.bulk .global.shared::cta.bulk_group{HINT}.{op}",
                f"dst:[S]/16, src:[S2]/16, {_SIZE}, {POLICY}",
                _BULK,
            )
            for op in (
                "and|or|xor.b32|b64",
                "add.u32|s32|u64|f32|f64",
                "add.noftz.f16|bf16|f32",
                "min|max.u32|s32|u64|s64|f16|bf16",
                "inc|dec.u32",
            )
        ),
        also={"noftz f32": since("9.4")},
    ),
    Family(
        "Tensor copies",
        "Copy or reduce a box of a tensor in the background; a tensor operand is a tensor map and coordinates.",
        *_tensor_loads(
            "shared::cta", "", _TO_OWN_BLOCK, {"tile::gather4": since("8.6", 100), "im2col::w": since("8.6", 100)}
        ),
        *_tensor_loads("shared::cluster", _MULTICAST, _BULK, {}),
        *(
            Form(
                f"cp.async.bulk.tensor .{ranks}.global.shared::cta{mode}.bulk_group{HINT}",
                f"dst:<s32*{count}>, src:[S2]/128, {POLICY}",
                _BULK,
            )
            for ranks, mode, count in (*_STORE_MODES, ("2d", ".tile::scatter4", "5"))
        ),
        *(
            Form(
                f"cp.reduce.async.bulk.tensor .{ranks}.global.shared::cta.add|min|max|inc|dec|and|or|xor{mode}"
                f".bulk_group{HINT}",
                f"dst:<s32*{count}>, src:[S2]/128, {POLICY}",
                _BULK,
            )
            for ranks, mode, count in _STORE_MODES
        ),
        also=_NEWER_MODES
        | dict.fromkeys(["tile::scatter4", *CTA_GROUP.split("|")], _DATACENTER)
        | {"multicast::cluster::32b": RUBIN},
    ),
    Family(
        "Bulk prefetches",
        "Bring bytes, or a box of a tensor, into L2.",
        Form(
            "cp.async.bulk.prefetch .L2.global[.L2::cache_hint|L2::evict_last]", f"src:[S]/16, {_SIZE}, {POLICY}", _BULK
        ),
        *(
            Form(
                f"cp.async.bulk.prefetch.tensor .{ranks}.L2.global{mode}[.L2::cache_hint|L2::evict_last]",
                f"src:<s32*{count}>, {offsets}{POLICY}",
                _BULK,
            )
            for ranks, mode, count, offsets in _LOAD_MODES
        ),
        also=_NEWER_MODES | {"L2::evict_last": RUBIN},
    ),
    Family(
        "Bulk groups",
        "Close a group of this thread's bulk copies, or wait until at most `pending` groups are in flight. With "
        "`.read`, wait only until their sources have been read.",
        Form("cp.async.bulk.commit_group", "", _BULK),
        Form("cp.async.bulk.wait_group [.read]", "pending:#u32", _BULK),
        Form("cp.async.bulk.wait_group .sync_restrict::proxy::async", "pending:#u32", since("9.5", 90)),
    ),
    Family(
        "Tensor maps",
        "Change a field of a tensor map, or publish one that was made in shared memory.",
        *(
            Form(
                f"tensormap.replace .tile.{field}[.global|shared::cta].b1024.{type_}", f"a:[S]/128, {value}", _EDITABLE
            )
            for field, type_, value in (
                ("global_address", "b64", "value:b64"),
                ("rank", "b32", "value:b32(0..4)"),
                ("box_dim|global_dim|element_stride", "b32", "value:b32"),
                ("global_stride", "b64", "value:b64"),
                ("elemtype", "b32", "value:#b32(0..12)"),
                ("interleave_layout", "b32", "value:#b32(0..2)"),
                ("swizzle_mode", "b32", "value:#b32(0..3)"),
                ("swizzle_atomicity", "b32", "value:#b32(0..3)"),
                ("fill_mode", "b32", "value:#b32(0..1)"),
            )
            for value in [f"axis:#u32(0..4), {value}" if "dim" in field or "stride" in field else value]
        ),
        Form(
            "tensormap.replace .tile.elemtype[.global|shared::cta].b1024.b32",
            "a:[S]/128, value:#b32(13..15)",
            BLACKWELL & since("8.7"),
        ),
        Form(
            "tensormap.replace .tile.swizzle_mode[.global|shared::cta].b1024.b32",
            "a:[S]/128, value:#b32(4)",
            only("8.8", "103a 107a"),
        ),
        Form(
            f"tensormap.cp_fenceproxy .global.shared::cta.tensormap::generic.release.{SCOPE}.sync.aligned",
            "dst:[S]/128, src:[S2]/128, size:#u32(128)",
            since("8.3", 90),
        ),
        also={"swizzle_atomicity": BLACKWELL},
    ),
)
