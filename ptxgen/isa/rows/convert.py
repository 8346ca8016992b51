"""Conversions."""

from ptxgen.isa.forms import AMPERE, Family, Form, Needs

_INTEGER = "s8|s16|s32|s64|u8|u16|u32|u64"
_FP8 = Needs("8.1", sm=89)
_FP4 = Needs("8.6", families=(100, 110, 120))

FAMILIES = (
    Family(
        "cvt",
        "Convert one value. Floats saturate when they become integers.",
        Form(f"cvt.{_INTEGER}.{_INTEGER}", "d:D+ = a:T+"),
        Form(f"cvt.rn.f32.{_INTEGER}", "d:D = a:T+"),
        Form("cvt.rni|rzi|rmi|rpi.s32|u32|f32.f32", "d:D+ = a:T"),
        Form("cvt.rn.f16.f32", "d:D+ = a:T"),
        Form("cvt.rn.bf16.f32", "d:D = a:T", AMPERE),
        Form("cvt.rn.f32.f64", "d:D = a:T"),
        Form("cvt.f64.f32", "d:D = a:T"),
        Form("cvt.f32.f16", "d:D = a:T+"),
        Form("cvt.f32.bf16", "d:D = a:T", Needs("7.1", sm=80)),
    ),
    Family(
        "cvt to a pair",
        "Round two floats into one packed pair; `a` lands in the upper half.",
        Form("cvt.rn[.relu].f16x2|bf16x2.f32", "d:D = a:T, b:T", AMPERE),
        Form("cvt.rn.satfinite[.relu].e4m3x2|e5m2x2.f32", "d:b16 = a:T, b:T", _FP8),
        Form("cvt.rn.satfinite[.relu].e2m1x2.f32", "d:b8 = a:T, b:T", _FP4),
    ),
    Family(
        "cvt from a pair",
        "Widen a packed pair, exactly.",
        Form("cvt.rn[.relu].f16x2.e4m3x2|e5m2x2", "d:D = a:b16", _FP8),
        Form("cvt.rn[.relu].f16x2.e2m1x2", "d:D = a:b8", _FP4),
    ),
)
