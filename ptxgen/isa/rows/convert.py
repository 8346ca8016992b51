"""Conversions."""

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import AMPERE, BLACKWELL, HOPPER, RUBIN, only, since
from ptxgen.isa.rows.words import ROUND, UNLISTED
from ptxgen.isa.types import TYPES, integer_range

_INTEGER = "s8|s16|s32|s64|u8|u16|u32|u64"
_WHOLE = "rni|rzi|rmi|rpi"
_FP8 = "e4m3x2|e5m2x2"
_SUB_BYTE = "e2m1x2|e2m3x2|e3m2x2"
_HAS_FP8 = since("8.1", 89) | HOPPER
_STOCHASTIC = only("8.7", "100a 103a 107a")
_FIXED_POINT = only("9.1", "100a 103a 107a 110a 120a 121a")
_ONE_SCALE = "scale:%b8?scaled::n1::ue8m0"
_TWO_SCALES = "scale:%b16?scaled::n2::ue8m0"
_NARROWING = "rn|rz.satfinite[.relu][.pzo][.scaled::n1::ue8m0]"
_TURING = "For `.f16`, ptxas takes this on sm_75 too; the manual does not say so."
_AMPERE = "The manual has `.rm`, `.rp` and `.ftz` here from sm_90 on; ptxas takes them on sm_80."
_NO_PZO = "The manual allows `.pzo` here; ptxas does not."
_NEWEST = {"rz": RUBIN, "pzo": RUBIN, "scaled::n1::ue8m0": RUBIN}


def _overflowing(to: str) -> str:
    """Return the integer types that have values outside the range of `to`."""
    limits = integer_range(TYPES[to])
    ranges = {name: integer_range(TYPES[name]) for name in _INTEGER.split("|")}
    return "|".join(name for name, values in ranges.items() if values[0] not in limits or values[-1] not in limits)


FAMILIES = (
    Family(
        "Convert integers",
        "Extend or truncate, or with `.sat` clamp. Floats always clamp when they become integers.",
        Form(f"cvt .{_INTEGER}.{_INTEGER}", "d:D+ = a:T+"),
        *(Form(f"cvt .sat.{to}.{_overflowing(to)}", "d:D+ = a:T+") for to in _INTEGER.split("|")),
        Form(f"cvt .{_WHOLE}[.ftz][.sat].{_INTEGER}.f32", "d:D+ = a:T+"),
        Form(f"cvt .{_WHOLE}[.sat].{_INTEGER}.f16|f64", "d:D+ = a:T+"),
        Form(f"cvt .{_WHOLE}.{_INTEGER}.bf16", "d:D = a:T", HOPPER),
        Form(f"cvt .{ROUND}[.ftz][.sat].f32.{_INTEGER}", "d:D+ = a:T+"),
        Form(f"cvt .{ROUND}[.sat].f16|f64.{_INTEGER}", "d:D+ = a:T+"),
        Form(f"cvt .{ROUND}.bf16.{_INTEGER}", "d:D = a:T", HOPPER),
    ),
    Family(
        "Convert floats",
        "`.rni`, `.rzi`, `.rmi` and `.rpi` round to a whole number. `.sat` clamps to [0, 1], and `.satfinite` to the"
        " finite range.",
        Form(f"cvt [.{_WHOLE}][.ftz][.sat].f32.f32", "d:D+ = a:T+"),
        *(Form(f"cvt [.{_WHOLE}][.sat].{same}.{same}", "d:D+ = a:T+") for same in ("f16", "f64")),
        Form(f"cvt [.{_WHOLE}].bf16.bf16", "d:D = a:T", HOPPER),
        Form("cvt [.ftz][.sat].f32.f16", "d:D+ = a:T+"),
        Form("cvt [.ftz][.sat].f64.f32", "d:D+ = a:T+"),
        Form("cvt [.sat].f64.f16", "d:D+ = a:T+"),
        Form("cvt [.ftz].f32.bf16", "d:D = a:T", since("7.1", 80), {"ftz": HOPPER}),
        Form("cvt .f64.bf16", "d:D = a:T", HOPPER),
        Form(f"cvt .{ROUND}.f64.bf16", "d:D = a:T", HOPPER, note=UNLISTED),
        Form(f"cvt .{ROUND}[.ftz][.sat].f16.f32", "d:D+ = a:T+"),
        Form(f"cvt .{ROUND}[.ftz][.sat].f32.f64", "d:D+ = a:T+"),
        Form(f"cvt .{ROUND}[.sat].f16.f64", "d:D+ = a:T+"),
        Form(f"cvt .{ROUND}[.ftz].bf16.f32", "d:D = a:T", AMPERE, note=_AMPERE),
        Form(f"cvt .{ROUND}.bf16.f64", "d:D = a:T", HOPPER),
        Form(f"cvt [.{ROUND}].bf16.f16", "d:D = a:T", HOPPER),
        Form(f"cvt [.{ROUND}].f16.bf16", "d:D = a:T", HOPPER),
        Form("cvt .rn|rz.pzo.f16|bf16.f32", "d:D = a:T", RUBIN),
        Form("cvt .rn|rz.relu[.satfinite][.pzo].f16|bf16.f32", "d:D = a:T", AMPERE),
        Form("cvt .rn|rz.satfinite[.pzo].f16|bf16.f32", "d:D = a:T", also={"bf16": AMPERE}, note=_TURING),
        Form(f"cvt .{ROUND}[.ftz].f32.bf16", "d:D = a:T", since("7.1", 80), {"ftz": HOPPER}, UNLISTED),
        Form("cvt .rna[.satfinite].tf32.f32", "d:D = a:T", AMPERE),
        Form(
            "cvt .rn|rz[.satfinite][.relu][.pzo].tf32.f32", "d:D = a:T", HOPPER, {"satfinite tf32": since("8.6", 100)}
        ),
        also={"satfinite": since("8.1"), "pzo": RUBIN},
    ),
    Family(
        "Round into pairs",
        "Round two floats into one register, with `a` in the upper half. `.pzo` makes every zero positive, and the "
        "sources are first divided by `scale`.",
        Form(
            "cvt .rn|rz[.relu][.satfinite][.pzo].f16x2|bf16x2.f32",
            "d:D = a:T, b:T",
            AMPERE,
            {"satfinite": since("8.1", 80), "pzo": RUBIN},
        ),
        Form(f"cvt .{_NARROWING}.{_FP8}.f32", f"d:D = a:T, b:T, {_ONE_SCALE}", _HAS_FP8, _NEWEST),
        Form(f"cvt .{_NARROWING}.{_SUB_BYTE}.f32", f"d:D = a:T, b:T, {_ONE_SCALE}", BLACKWELL, _NEWEST),
        Form(f"cvt .{_NARROWING}.{_FP8}.f16x2", f"d:D = a:T, {_ONE_SCALE}", _HAS_FP8, _NEWEST),
        Form(f"cvt .{_NARROWING}.{_FP8}.bf16x2", f"d:D = a:T, {_ONE_SCALE}", BLACKWELL & since("9.1"), _NEWEST),
        Form(
            f"cvt .{_NARROWING}.{_SUB_BYTE}.f16x2|bf16x2", f"d:D = a:T, {_ONE_SCALE}", BLACKWELL & since("9.1"), _NEWEST
        ),
        Form("cvt .rz|rp[.satfinite].ue8m0x2.f32", "d:D = a:T, b:T", BLACKWELL),
        Form("cvt .rz|rp[.satfinite].ue8m0x2.bf16x2", "d:D = a:T", BLACKWELL),
        *(
            Form(f"cvt .{qualifiers}.{source}", f"d:D = {values}, {_ONE_SCALE}", RUBIN)
            for source, values in (("f32", "a:T, b:T"), ("f16x2|bf16x2", "a:T"))
            for qualifiers in ("rn|rz|rp[.satfinite].ue5m3x2", "rn|rz[.satfinite].scaled::n1::ue8m0.ue5m3x2")
        ),
        *(
            Form(
                f"cvt .rn|rz.satfinite[.relu][.scaled::n2::ue8m0].s2f6x2.{source}",
                f"d:D = {values}, {_TWO_SCALES}",
                _FIXED_POINT,
                {"rz": RUBIN},
            )
            for source, values in (("f32", "a:T, b:T"), ("bf16x2", "a:T"))
        ),
    ),
    Family(
        "Widen pairs",
        "Convert a packed pair to a wider one. This is exact, unless multiplying by `scale` takes a result out of "
        "range.",
        Form(f"cvt .rn[.relu].f16x2.{_FP8}", "d:D = a:T", _HAS_FP8),
        Form(f"cvt .rn[.relu].f16x2.{_SUB_BYTE}", "d:D = a:T", BLACKWELL),
        Form("cvt .rn.f16x2.ue5m3x2", "d:D = a:T", RUBIN),
        Form("cvt .rn.bf16x2.ue8m0x2", "d:D = a:T", BLACKWELL),
        *(
            Form(f"cvt .rn{relu}[.satfinite][.scaled::n2::ue8m0].bf16x2.{source}", f"d:D = a:T, {_TWO_SCALES}", needs)
            for relu, source, needs in (
                ("[.relu]", f"{_FP8}|{_SUB_BYTE}", BLACKWELL & since("9.2")),
                ("[.relu]", "s2f6x2", _FIXED_POINT),
                ("", "ue5m3x2", RUBIN),
            )
        ),
    ),
    Family(
        "Round stochastically",
        "Round after adding `random` to the bits that are dropped. The first source goes in the highest bits.",
        *(
            Form(f"cvt .rs[.relu]{types}.f32", f"d:D = {values}, random:%b32", _STOCHASTIC, note=_NO_PZO)
            for types, values in (
                ("[.satfinite].f16x2|bf16x2", "a:T, b:T"),
                (".satfinite.e4m3x4|e5m2x4|e2m3x4|e3m2x4|e2m1x4", "a:T*4"),
            )
        ),
    ),
    Family(
        "Pack integers",
        "Clamp `a` and `b` and pack them, `b` lowest; the rest of the word comes from the low bits of `c`.",
        Form("cvt.pack .sat.u16|s16.s32", "d:u32 = a:s32, b:s32", since("6.5")),
        Form("cvt.pack .sat.u8|s8|u4|s4|u2|s2.s32.b32", "d:u32 = a:s32, b:s32, c:b32", since("6.5")),
    ),
)
