"""Arithmetic, logic, comparisons and moves."""

from ptxgen.isa.forms import AMPERE, Family, Form, Needs

_SIGNED = "s16|s32|s64"
_UNSIGNED = "u16|u32|u64"
_INTEGER = f"{_SIGNED}|{_UNSIGNED}"
_BITS = "b16|b32|b64"
_WIDENING = "s16|s32|u16|u32"

_UNARY = "d:T = a:T"
_BINARY = "d:T = a:T, b:T"
_TERNARY = "d:T = a:T, b:T, c:T"

_COMPARISONS = (
    f"setp.eq|ne.{_BITS}",
    f"setp.eq|ne|lt|le|gt|ge.{_INTEGER}",
    "setp.eq|ne|lt|le|gt|ge|equ|neu|ltu|leu|gtu|geu|num|nan.f32",
)

FAMILIES = (
    Family(
        "integer",
        "Integer arithmetic. It wraps, and division rounds toward zero.",
        Form(f"add|sub|div|rem|min|max.{_INTEGER}", _BINARY),
        Form(f"abs|neg.{_SIGNED}", _UNARY),
        Form(f"mul.lo.{_INTEGER}", _BINARY),
        Form(f"mul.hi.{_WIDENING}", _BINARY),
        Form(f"mul.wide.{_WIDENING}", "d:W = a:T, b:T"),
        Form(f"mad.lo.{_INTEGER}", _TERNARY),
        Form(f"mad.wide.{_WIDENING}", "d:W = a:T, b:T, c:W"),
    ),
    Family(
        "float",
        "Single-precision arithmetic. Without `.rn`, ptxas may fuse a `mul` and an `add`.",
        Form("add|sub|mul[.rn].f32", _BINARY),
        Form("fma.rn.f32", _TERNARY),
        Form("div.rn|full.f32", _BINARY),
        Form("rcp|sqrt.rn.f32", _UNARY),
        Form("ex2.approx.f32", _UNARY),
        Form("abs|neg.f32", _UNARY),
        Form("min|max.f32", _BINARY),
        Form("min|max.NaN.f32", _BINARY, AMPERE),
        Form("min|max[.NaN].f32", _TERNARY, Needs("8.8", sm=100)),
    ),
    Family(
        "logic",
        "Bitwise logic, shifts, bit fields and byte permutes.",
        Form(f"and|or|xor.pred|{_BITS}", _BINARY),
        Form(f"not.pred|{_BITS}", _UNARY),
        Form(f"shl.{_BITS}", "d:T = a:T, b:u32"),
        Form(f"shr.{_BITS}|{_INTEGER}", "d:T = a:T, b:u32"),
        Form("bfe.u32|s32", "d:T = a:T, start:u32(0..255), length:u32(0..255)"),
        Form("prmt.b32", _TERNARY),
    ),
    Family(
        "compare",
        "Compare into a predicate, and select by one.",
        *(Form(pattern, f"p:{result} = a:T, b:T") for pattern in _COMPARISONS for result in ("pred", "pred|pred")),
        Form(f"selp.{_BITS}|{_INTEGER}|f32|f64", "d:T = a:T, b:T, c:pred"),
    ),
    Family(
        "mov",
        "Copy, take an address, pack or unpack; the first element of a vector is the lowest.",
        Form(f"mov.pred|{_BITS}|{_INTEGER}|f32|f64", _UNARY),
        Form("mov.b32|u32|b64|u64", "d:T = a:&"),
        *(
            Form(f"mov.{whole}", operands)
            for whole, parts in [("b16", "b8*2"), ("b32", "b16*2"), ("b32", "b8*4"), ("b64", "b32*2"), ("b64", "b16*4")]
            for operands in (f"d:T = a:{parts}", f"d:{parts} = a:T")
        ),
    ),
)
