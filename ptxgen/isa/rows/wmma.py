"""The older warp-level matrix interface, whose fragments have no stated layout."""

import itertools
import re
from collections.abc import Iterator

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import AMPERE, EVERYWHERE, Needs, since
from ptxgen.isa.rows.words import ROUND, SHARED

_CLASSIC = "m16n16k16 m8n32k16 m32n8k16"
_SPACE = f"[.global|{SHARED}]"

# Shapes, input types, their bits, the types of the sums, and where they exist.
_KINDS: tuple[tuple[str, str, int, str, Needs], ...] = (
    (_CLASSIC, "f16", 16, "f16 f32", EVERYWHERE),
    (_CLASSIC, "s8 u8", 8, "s32", EVERYWHERE),
    (_CLASSIC, "bf16", 16, "", AMPERE),
    ("m16n16k8", "tf32", 32, "f32", AMPERE),
    ("m8n8k4", "f64", 32, "f64", AMPERE),
    ("m8n8k32", "s4 u4", 4, "s32", EVERYWHERE),
    ("m8n8k128", "b1", 1, "s32", EVERYWHERE),
)


def _inputs(shape: str, type_: str, bits: int) -> tuple[str, str]:
    m, n, k = map(int, re.findall(r"\d+", shape))
    word = "f64" if type_ == "f64" else "%b32"
    a, b = (8, 8) if type_ == "f16" else (m * k * bits // 1024, n * k * bits // 1024)
    return f"{word}*{a}", f"{word}*{b}"


def _sums(shape: str, type_: str) -> str:
    m, n, _ = map(int, re.findall(r"\d+", shape))
    return "f16x2*4" if type_ == "f16" else f"{type_}*{m * n // 32}"


def _forms() -> Iterator[Form]:
    for shapes, inputs, bits, sums, needs in _KINDS:
        layouts = ("row", "col") if bits < 8 else ("row|col", "row|col")
        for shape in shapes.split():
            fragments = _inputs(shape, inputs, bits)
            for name, layout, fragment in zip("ab", layouts, fragments, strict=True):
                pattern = f"wmma.load.{name} .sync.aligned.{layout}.{shape}{_SPACE}.{inputs.replace(' ', '|')}"
                yield Form(pattern, f"d:{fragment} = a:[S]/32, stride:u32?", needs)
            for total in sums.split():
                rest, fragment = f".sync.aligned.row|col.{shape}{_SPACE}.{total}", _sums(shape, total)
                yield Form(f"wmma.load.c {rest}", f"d:{fragment} = a:[S]/32, stride:u32?", needs)
                yield Form(f"wmma.store.d {rest}", f"a:[S]/32, values:{fragment}, stride:u32?", needs)
            start = f"wmma.mma {'.xor|and.popc' * (bits == 1)}.sync.aligned.{'.'.join(layouts)}.{shape}"
            for d, c, each in itertools.product((sums or "f32").split(), (sums or "f32").split(), inputs.split()):
                options = f"[.{ROUND}]" if each == "f64" else "[.satfinite]" if bits in (4, 8) else ""
                types = f".{d}.{c}" if each == "f16" else f".{d}.{each}.{each}.{c}"
                operands = f"d:{_sums(shape, d)} = a:{fragments[0]}, b:{fragments[1]}, c:{_sums(shape, c)}"
                yield Form(f"{start}{types}{options}", operands, needs, {"and": since("7.1", 80)})


FAMILIES = (
    Family("wmma", "Load, multiply and store whole tiles. The builder has no methods for these; use `mma`.", *_forms()),
)
