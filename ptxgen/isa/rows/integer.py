"""Integer arithmetic."""

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import only, since
from ptxgen.isa.rows.words import BINARY, INTEGER, SIGNED, TERNARY, UNARY

_WIDENING = "s16|s32|u16|u32"
_WORDS = "u32|s32|u64|s64"
_PAIRS = since("8.0", 90)
_BYTES = only("9.2", "107f 120f")
_ALSO_SM_107 = "The manual names the sm_120 family alone."

FAMILIES = (
    Family(
        "Integer add and subtract",
        "The result wraps, unless `.sat` clamps it. `.cc` sets the carry flag, and `addc` and `subc` read it.",
        Form(f"add|sub .{INTEGER}", BINARY),
        Form("add|sub .sat.s32", BINARY),
        Form("add .u16x2|s16x2", BINARY, _PAIRS),
        Form("add .sat.u16x2|s16x2|u32", BINARY, _BYTES, note=_ALSO_SM_107),
        Form("add|sub [.sat].u8x4|s8x4", BINARY, _BYTES, note=_ALSO_SM_107),
        Form(f"add|sub .cc.{_WORDS}", BINARY),
        Form(f"addc|subc [.cc].{_WORDS}", BINARY),
    ),
    Family(
        "Integer multiply",
        "Give the low half of the product (`.lo`), its high half (`.hi`) or all of it (`.wide`). `mad` adds `c`.",
        Form(f"mul.lo|hi .{INTEGER}", BINARY),
        Form(f"mul.wide .{_WIDENING}", "d:W = a:T, b:T"),
        Form(f"mad.lo|hi .{INTEGER}", TERNARY),
        Form(f"mad.lo|hi .cc.{_WORDS}", TERNARY),
        Form(f"madc.lo|hi [.cc].{_WORDS}", TERNARY),
        Form(f"mad.wide .{_WIDENING}", "d:W = a:T, b:T, c:W"),
        Form("mad|mad24.hi .sat.s32", TERNARY),
        Form("mul24.lo|hi .u32|s32", BINARY),
        Form("mad24.lo|hi .u32|s32", TERNARY),
    ),
    Family(
        "Carry-less multiply",
        "Give one half of the product of two polynomials over GF(2), plus `c`.",
        Form("clmad.lo|hi .u64", TERNARY, since("9.3", 80)),
    ),
    Family(
        "Integer divide",
        "Give the quotient, rounded toward zero, or the remainder.",
        Form(f"div|rem .{INTEGER}", BINARY),
    ),
    Family(
        "Integer sign and extremes",
        "Negate, or take a magnitude, minimum or maximum. `.relu` clamps a negative result to zero; `sad` is `c + |a"
        " - b|`.",
        Form(f"abs|neg .{SIGNED}", UNARY),
        Form("neg .s8x4", UNARY, _BYTES, note=_ALSO_SM_107),
        Form(f"min|max .{INTEGER}", BINARY),
        Form("min|max .u16x2|s16x2", BINARY, _PAIRS),
        Form("min|max .relu.s16x2|s32", BINARY, _PAIRS),
        Form("min|max .u8x4", BINARY, _BYTES, note=_ALSO_SM_107),
        Form("min|max [.relu].s8x4", BINARY, _BYTES, note=_ALSO_SM_107),
        Form(f"sad .{INTEGER}", TERNARY),
    ),
    Family(
        "Dot products",
        "Add to `c` the products of four bytes with four bytes, or of two halves with two bytes.",
        *(
            Form(f"{name} .{types}", f"d:{total} = a:D, b:T, c:{total}")
            for name in ("dp4a", "dp2a.lo|hi")
            for types, total in [("u32.u32", "u32"), ("u32.s32", "s32"), ("s32.u32|s32", "s32")]
        ),
    ),
)
