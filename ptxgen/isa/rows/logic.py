"""Logic, bit fields, comparisons and moves."""

from collections.abc import Iterator

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import EVERYWHERE, HOPPER, RUBIN, Needs, since
from ptxgen.isa.rows.words import BINARY, BITS, INTEGER, SIGNED, UNARY, UNLISTED, UNSIGNED

_ORDER = "eq|ne|lt|le|gt|ge"
_FLOAT_ORDER = f"{_ORDER}|equ|neu|ltu|leu|gtu|geu|num|nan"
_ANY = f"{BITS}|{INTEGER}|f32|f64"
_TESTS = {BITS: "eq|ne", SIGNED: _ORDER, UNSIGNED: f"{_ORDER}|lo|ls|hi|hs", "f64": _FLOAT_ORDER}
_PARTS = [("b16", "b8*2"), ("b32", "b16*2"), ("b32", "b8*4"), ("b64", "b32*2"), ("b64", "b16*4")]
_PARTS += [("b128", "b64*2"), ("b128", "b32*4")]


def _compare(
    name: str, tests: str, rest: str, result: str, needs: Needs = EVERYWHERE, note: str = ""
) -> Iterator[Form]:
    yield Form(f"{name} .{tests}{rest}", f"{result} = a:T, b:T", needs, note=note)
    yield Form(
        f"{name} .{tests}.and|or|xor{rest}", f"{result} = a:T, b:T, c:{'%' * ('bf16' in rest)}pred", needs, note=note
    )


FAMILIES = (
    Family(
        "Logic",
        "Operate on each bit. `cnot` is C's `!`. The table of `lop3` is the wanted function applied to 0xF0, 0xCC "
        "and 0xAA.",
        Form(f"and|or|xor .pred|{BITS}", BINARY),
        Form(f"not .pred|{BITS}", UNARY),
        Form(f"cnot .{BITS}", UNARY),
        Form("lop3 .b32", "d:T = a:T, b:b32, c:b32, table:#u32(0..255)"),
        Form("lop3 .or|and.b32", "d:T|pred = a:T, b:b32, c:b32, table:#u32(0..255), q:pred", since("8.2")),
    ),
    Family(
        "Shifts",
        "An amount past the width shifts everything out. `shf` shifts the 64 bits of `b:a`.",
        Form(f"shl .{BITS}", "d:T = a:T, b:u32"),
        Form(f"shr .{BITS}|{INTEGER}", "d:T = a:T, b:u32"),
        Form("shf.l|r .clamp|wrap.b32", "d:T = a:T, b:T, c:u32"),
    ),
    Family(
        "Bit counts",
        "Count set bits or leading zeros, find the highest bit or the nth, or reverse the bits.",
        Form("popc|clz .b32|b64", "d:u32 = a:T"),
        Form("bfind [.shiftamt].u32|s32|u64|s64", "d:u32 = a:T"),
        Form("fns .b32", "d:u32 = mask:T, base:u32(0..31), offset:s32"),
        Form("brev .b32|b64", UNARY),
    ),
    Family(
        "Bit fields",
        "Extract a field, insert `a` as a field of `b`, extend a field's sign or zeros, or make a field's mask.",
        Form("bfe .u32|s32|u64|s64", "d:T = a:T, start:u32(0..255), length:u32(0..255)"),
        Form("bfi .b32|b64", "d:T = a:T, b:T, start:u32(0..255), length:u32(0..255)"),
        Form("szext .clamp|wrap.u32|s32", "d:T = a:T, length:u32", since("7.6")),
        Form("bmsk .clamp|wrap.b32", "d:u32 = start:u32, length:u32", since("7.6")),
    ),
    Family(
        "Byte permutes",
        "Each nibble of `selectors` picks one of the eight bytes of `b:a`; its top bit spreads that byte's sign.",
        Form("prmt .b32[.f4e|b4e|rc8|ecl|ecr|rc16]", "d:T = a:T, b:T, selectors:b32"),
    ),
    Family(
        "Compare into predicates",
        "Compare `a` with `b`. The second result is the opposite of the first, or for a packed pair that of the "
        "upper half. `c` is combined with each result.",
        *(form for types, tests in _TESTS.items() for form in _compare("setp", tests, f".{types}", "p:pred|pred?")),
        *_compare("setp", _FLOAT_ORDER, "[.ftz].f32", "p:pred|pred?"),
        *_compare("setp", _FLOAT_ORDER, "[.ftz].f16", "p:pred"),
        *_compare("setp", _FLOAT_ORDER, "[.ftz].f16x2", "p:pred|pred"),
        *_compare("setp", _FLOAT_ORDER, ".bf16", "p:pred", HOPPER),
        *_compare("setp", _FLOAT_ORDER, ".bf16x2", "p:pred|pred", HOPPER),
    ),
    Family(
        "Compare into values",
        "Compare `a` with `b`. True is 1.0 in a float, and all ones in an integer.",
        *(f for types, tests in _TESTS.items() for f in _compare("set", tests, f".u32|s32|f32|f16.{types}", "d:D")),
        *(f for types, tests in _TESTS.items() for f in _compare("set", tests, f".bf16.{types}", "d:D", HOPPER)),
        *_compare("set", _FLOAT_ORDER, "[.ftz].u32|s32|f32|f16.f32", "d:D"),
        *_compare("set", _FLOAT_ORDER, "[.ftz].f16.f16", "d:D"),
        *_compare("set", _FLOAT_ORDER, "[.ftz].f16x2.f16x2", "d:D"),
        *_compare("set", _FLOAT_ORDER, "[.ftz].u16|s16|u32|s32.f16", "d:D", since("6.5")),
        *_compare("set", _FLOAT_ORDER, "[.ftz].u32|s32.f16x2", "d:D", since("6.5")),
        *_compare("set", _FLOAT_ORDER, ".bf16.f16|f32", "d:D", HOPPER),
        *_compare("set", _FLOAT_ORDER, ".bf16.bf16", "d:D", HOPPER, UNLISTED),
        *_compare("set", _FLOAT_ORDER, ".u16|s16|u32|s32.bf16", "d:D", HOPPER),
        *_compare("set", _FLOAT_ORDER, ".bf16x2|u32|s32.bf16x2", "d:D", HOPPER),
        Form(f"set .{_ORDER}.s8x4|s16x2", BINARY, RUBIN),
        Form(f"set .{_ORDER}|lo|ls|hi|hs.u8x4|u16x2", BINARY, RUBIN),
    ),
    Family(
        "Select",
        "Give `a` where `c` holds, or for `slct` where `c` is not negative; else give `b`.",
        Form(f"selp .{_ANY}", "d:T = a:T, b:T, c:pred"),
        Form(f"slct .{_ANY}.s32", "d:D = a:D, b:D, c:T"),
        Form(f"slct [.ftz].{_ANY}.f32", "d:D = a:D, b:D, c:T"),
    ),
    Family(
        "Moves",
        "Copy, take an address, pack or unpack; the first element of a vector is the lowest.",
        Form(f"mov .pred|{_ANY}|b128", UNARY),
        Form("mov .v2|v4.b16|b32|u16|u32|s16|s32|f32", "d:T*V = a:T*V"),
        Form("mov .v2.b64|u64|s64|f64", "d:T*V = a:T*V"),
        Form("mov .b32|u32|s32|b64|u64|s64", "d:T = a:&"),
        *(
            Form(f"mov .{whole}", operands)
            for whole, parts in _PARTS
            for operands in (f"d:T = a:{parts}", f"d:{parts} = a:T")
        ),
        also={"b128": since("8.3")},
    ),
)
