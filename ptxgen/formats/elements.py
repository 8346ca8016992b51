"""The element types, as data. Other libraries' types are held by name, so that this module imports none of them."""

from enum import IntEnum

from attrs import frozen

from ptxgen.isa.types import TYPES, Type


class Code(IntEnum):
    """DLPack's type codes, named as in dlpack.h after `kDL`."""

    Int = 0
    UInt = 1
    Float = 2
    Bfloat = 4
    Complex = 5
    Bool = 6
    Float8_e4m3fn = 10
    Float8_e5m2 = 12
    Float8_e8m0fnu = 14
    Float6_e2m3fn = 15
    Float6_e3m2fn = 16
    Float4_e2m1fn = 17


@frozen(repr=False)
class Element:
    """A type of number, such as bf16 or e2m1, that is `bits` wide.

    `stored_as` names the type that memory holds it as, and `ptx` is its type in a kernel. `lanes` is the number of
    values in a packed type, such as 2 for e2m1x2.
    """

    name: str
    bits: int
    stored_as: str
    ptx: Type
    lanes: int = 1

    def __repr__(self) -> str:
        return self.name


@frozen
class Names:
    """The names that other libraries have for a type that memory can hold, or None where one lacks the type."""

    numpy: str
    dlpack: tuple[int, int, int]
    safetensors: str | None
    in_torch: bool = True


NAMES = {
    **{f"f{n}": Names(f"float{n}", (Code.Float, n, 1), f"F{n}") for n in (64, 32, 16)},
    "bf16": Names("bfloat16", (Code.Bfloat, 16, 1), "BF16"),
    "e4m3": Names("float8_e4m3fn", (Code.Float8_e4m3fn, 8, 1), "F8_E4M3"),
    "e5m2": Names("float8_e5m2", (Code.Float8_e5m2, 8, 1), "F8_E5M2"),
    "ue8m0": Names("float8_e8m0fnu", (Code.Float8_e8m0fnu, 8, 1), "F8_E8M0"),
    # One to a byte. safetensors has these three only packed.
    "e2m3": Names("float6_e2m3fn", (Code.Float6_e2m3fn, 6, 1), None, in_torch=False),
    "e3m2": Names("float6_e3m2fn", (Code.Float6_e3m2fn, 6, 1), None, in_torch=False),
    "e2m1": Names("float4_e2m1fn", (Code.Float4_e2m1fn, 4, 1), None, in_torch=False),
    "e2m1x2": Names("float4_e2m1fn_x2", (Code.Float4_e2m1fn, 4, 2), "F4"),
    **{f"s{n}": Names(f"int{n}", (Code.Int, n, 1), f"I{n}") for n in (8, 16, 32, 64)},
    **{f"u{n}": Names(f"uint{n}", (Code.UInt, n, 1), f"U{n}") for n in (8, 16, 32, 64)},
    "bool": Names("bool", (Code.Bool, 8, 1), "BOOL"),
}

_SUB_BYTE = {"e2m3": 6, "e3m2": 6, "e2m1": 4}
_OTHERS = (
    Element("flex32", 32, "f32", TYPES["f32"]),
    Element("tf32", 32, "f32", TYPES["tf32"]),
    Element("ue4m3", 8, "e4m3", TYPES["e4m3"]),
    Element("bool", 8, "bool", TYPES["u8"]),
    Element("bool_u8", 8, "u8", TYPES["u8"]),
    Element("bool_u32", 32, "u32", TYPES["u32"]),
    *(Element(f"s{bits}", bits, "s8", TYPES["s8"]) for bits in (4, 2)),
)

ELEMENTS = {
    **{n: Element(n, _SUB_BYTE.get(n, TYPES[n].bits), n, TYPES[n], TYPES[n].lanes) for n in NAMES if n in TYPES},
    **{element.name: element for element in _OTHERS},
}
