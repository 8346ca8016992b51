"""Floating-point arithmetic."""

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import AMPERE, HOPPER, only, since
from ptxgen.isa.rows.words import BINARY, ROUND, TERNARY, UNARY, UNLISTED

_HALF = "f16|f16x2"
_BRAIN = "bf16|bf16x2"
_MIXED = since("8.6", 100)
_FP8 = "e4m3x4|e5m2x4"
_NARROW = f"{_FP8}|e3m2x4|e2m3x4|e2m1x4|e2m1p4x4|ue8m0x4"
_QUADS = only("9.4", "100a 103a")

FAMILIES = (
    Family(
        "Float add, subtract and multiply",
        "Without a rounding qualifier, ptxas may fuse a `mul` and an `add`. `.sat` clamps to [0, 1].",
        Form(f"add|sub|mul [.{ROUND}][.ftz][.sat].f32", BINARY),
        Form(f"add|sub|mul [.{ROUND}].f64", BINARY),
        Form(f"add|sub|mul [.rn][.ftz][.sat].{_HALF}", BINARY),
        Form(f"add|sub|mul [.rn].{_BRAIN}", BINARY, HOPPER),
        Form(f"add|sub|mul [.{ROUND}][.ftz].f32x2", BINARY, _MIXED),
        Form(f"add|sub [.{ROUND}][.sat].f32.f16|bf16", "d:D = a:T, b:D", _MIXED),
        Form(f"add|sub [.rn][.satfinite].{_FP8}.{_NARROW}", "d:D = a:T, b:D", _QUADS),
        Form(f"mul [.rn][.satfinite].{_FP8}.{_NARROW}.{_NARROW}", "d:C = a:D, b:T", _QUADS),
    ),
    Family(
        "Fused multiply-add",
        "`a * b + c`, rounded once. `.oob` reads a tensor copy's out-of-bounds NaN as zero.",
        Form(f"fma|mad .{ROUND}[.ftz][.sat].f32", TERNARY),
        Form(f"fma|mad .{ROUND}.f64", TERNARY),
        Form(f"fma .rn[.ftz][.sat|relu].{_HALF}", TERNARY),
        Form(f"fma .rn[.relu].{_BRAIN}", TERNARY, AMPERE),
        Form(f"fma .rn.oob[.relu].{_HALF}|{_BRAIN}", TERNARY, since("8.1", 90)),
        Form(f"fma .rn.oob.sat.{_HALF}", TERNARY, since("8.1", 90), note=UNLISTED),
        Form(f"fma .{ROUND}[.ftz].f32x2", TERNARY, _MIXED),
        Form(f"fma .{ROUND}[.sat].f32.f16|bf16", "d:D = a:T, b:T, c:D", _MIXED),
        Form(f"fma [.rn][.satfinite].{_FP8}.{_NARROW}.{_NARROW}", "d:C = a:D, b:T, c:C", _QUADS),
        also={"relu": AMPERE},
    ),
    Family(
        "Division and roots",
        "Divide, or take a reciprocal or a square root: correctly rounded, or faster with `.approx` or `.full`.",
        Form(f"div .{ROUND}|approx|full[.ftz].f32", BINARY),
        Form(f"div .{ROUND}.f64", BINARY),
        Form(f"rcp|sqrt .{ROUND}|approx[.ftz].f32", UNARY),
        Form(f"rcp|sqrt .{ROUND}.f64", UNARY),
        Form("rcp .approx.ftz.f64", UNARY),
        Form("rsqrt .approx[.ftz].f32|f64", UNARY),
    ),
    Family(
        "Transcendentals",
        "The results are approximate. `ex2` and `lg2` have base two; with `.2pi`, an angle is in turns.",
        Form("sin|cos|lg2|ex2 .approx[.ftz].f32", UNARY),
        Form("sin|cos .approx.2pi.ftz.f32", UNARY, since("9.5")),
        Form(f"ex2 .approx.{_HALF}", UNARY, since("7.0")),
        Form(f"ex2 .approx.ftz.{_BRAIN}", UNARY, HOPPER),
        Form(f"tanh .approx.f32|{_HALF}", UNARY, since("7.0")),
        Form(f"tanh .approx.{_BRAIN}", UNARY, HOPPER),
    ),
    Family(
        "Float sign",
        "Negate or take the magnitude; `copysign` gives `b` the sign of `a`.",
        Form(f"abs|neg [.ftz].f32|{_HALF}", UNARY, also={"abs f16": since("6.5"), "abs f16x2": since("6.5")}),
        Form("abs|neg .f64", UNARY),
        Form(f"abs|neg .{_BRAIN}", UNARY, AMPERE),
        Form("copysign .f32|f64", BINARY),
    ),
    Family(
        "Float extremes",
        "A NaN is ignored, unless `.NaN` is given. `.abs` compares magnitudes, and `.xorsign` gives the product's "
        "sign.",
        Form("min|max [.ftz][.NaN].f32", BINARY),
        Form("min|max .f64", BINARY),
        Form(f"min|max [.ftz][.NaN].{_HALF}", BINARY, AMPERE),
        Form(f"min|max [.NaN].{_BRAIN}", BINARY, AMPERE),
        Form(f"min|max [.ftz][.NaN].xorsign.abs.f32|{_HALF}", BINARY, since("7.2", 86)),
        Form(f"min|max [.NaN].xorsign.abs.{_BRAIN}", BINARY, since("7.2", 86)),
        Form("min|max [.ftz][.NaN][.abs].f32", TERNARY, since("8.8", 100)),
        also={"NaN": AMPERE},
    ),
    Family(
        "Float classes",
        "Test whether a float is finite, infinite, a NaN, normal or subnormal.",
        Form("testp .finite|infinite|number|notanumber|normal|subnormal.f32|f64", "p:pred = a:T"),
    ),
)
