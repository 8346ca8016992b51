"""Video instructions."""

from collections.abc import Iterator

from ptxgen.isa.forms import Family, Form

_TYPE = ".u32|s32"
_TEST = ".eq|ne|lt|le|gt|ge"
_SOURCES = "a:D@part, b:T@part"
_SUM_IN_32_BITS = "ptxas forms the result in 32 bits before a `.min` or `.max`, where the manual keeps 34."


def _scalar(pattern: str, result: str) -> Iterator[Form]:
    yield Form(pattern, f"d:{result}@part = {_SOURCES}, c:b32?")
    yield Form(f"{pattern}.add|min|max", f"d:{result} = {_SOURCES}, c:b32", note=_SUM_IN_32_BITS * ("vadd" in pattern))


def _packed(lanes: int, parts: str) -> Iterator[Form]:
    names = "|".join(f"v{name}{lanes}" for name in ("add", "sub", "avrg", "absdiff", "min", "max"))
    sources = f"a:%D@{parts}, b:%T@{parts}, c:%b32"
    yield Form(f"{names} {_TYPE * 3}[.sat|add]", f"d:C@mask{lanes} = {sources}")
    yield Form(f"vset{lanes} {_TYPE * 2}{_TEST}[.add]", f"d:u32@mask{lanes} = {sources}")


FAMILIES = (
    Family(
        "Scalar video instructions",
        "Compute on a byte, a half or the whole of `a` and `b` without overflow, and with `.sat` clamp the result. "
        "Then combine it with `c`, or, if `d` has a selector, put it in that part of `c`. "
        "The types are those of `d`, `a` and `b`.",
        *_scalar(f"vadd|vsub|vabsdiff|vmin|vmax {_TYPE * 3}[.sat]", "C"),
        *_scalar(f"vshl|vshr {_TYPE * 2}.u32[.sat].clamp|wrap", "C"),
        *_scalar(f"vset {_TYPE * 2}{_TEST}", "u32"),
    ),
    Family(
        "Video multiply-add",
        "`a * b + c`, shifted right by 7 or 15 if asked. Either the product or `c` may be negated, or `.po` adds one.",
        Form(
            f"vmad {_TYPE * 3}[.po][.sat][.shr7|shr15]",
            "d:C = a:-D@part, b:-T@part, c:-b32",
            note="ptxas reads whole unsigned words as signed, which shows in a shifted or saturated result.",
        ),
    ),
    Family(
        "Packed video instructions",
        "Compute on two halves or four bytes at once, each chosen from those of both `a` and `b`. The results in the "
        "mask of `d` replace those parts of `c`, or with `.add` are added to `c`.",
        *_packed(2, "halves"),
        *_packed(4, "bytes"),
    ),
)
