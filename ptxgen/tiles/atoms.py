"""The forms of `mma.sync`, each with the partitions of its operands."""

import re
from functools import cache, cached_property
from typing import Any

from attrs import frozen

from ptxgen.builder.calls import vocabulary
from ptxgen.errors import InputError
from ptxgen.formats.elements import Element
from ptxgen.isa.forms import Variant, role
from ptxgen.isa.table import find, instructions, nearest_spelling
from ptxgen.layout import fragments
from ptxgen.layout.layout import Layout
from ptxgen.tiles.elements import bits_in_tile, element_of

_NAMES = "mma", "mma.sp::ordered_metadata", "mma.sp"


@cache
def all_spellings() -> tuple[str, ...]:
    """Return the spellings of `mma` whose C and D have the same type, so that they can accumulate."""
    forms = dict.fromkeys(form for name in _NAMES for _, form in instructions()[name])
    spellings = (".".join((name, *words)) for form in forms for name, words in form.choices())
    return tuple(spelling for spelling in spellings if not spelling.endswith("f32.f16.f16.f16"))


@cache
def _variant(text: str) -> Variant:
    if (found := find(text)) and found[0].spelling in all_spellings():
        return found[0]
    words = [word for word in text.split(".") if word]
    types = [word for word in words if role(word) == "type" and not word.startswith("ue")]

    def matches(spelling: str) -> bool:
        theirs = spelling.replace("kind::", "").replace("scale_vec::", "").split(".") + spelling.split(".")
        inputs = [word for word in spelling.split(".") if role(word) == "type"][1:3]
        return set(words) <= set(theirs) and inputs in ((types * 2)[:2], types[1:3])

    if not (found_spellings := list(filter(matches, all_spellings()))):
        guess = nearest_spelling(text) if text.startswith("mma.") and not found else None
        raise InputError(
            f"{text!r} names no mma.sync that accumulates in one type."
            + (f" The nearest is {guess}." if guess else "")
            + '\nGive its spelling, or its shape and input types, as "m16n8k16.bf16" or "m16n8k64.e2m1.ue4m3".'
        )
    return find(
        min(found_spellings, key=lambda spelling: (".f32." not in spelling, ".row.col" not in spelling, len(spelling)))
    )[0]


@frozen(slots=False, repr=False)
class MmaAtom:
    """One `mma.sync` instruction, with the layouts of its operands.

    Name it by its full spelling, or by its shape, its input types and whatever else sets it apart, as in
    "m16n8k16.bf16" or "m16n8k32.e4m3.e5m2". The accumulator is f32 wherever the name leaves that open.
    """

    spelling: str

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.spelling, str):
            raise InputError(f'An MMA atom is named by text such as "m16n8k16.bf16", not by {self.spelling!r}.')
        object.__setattr__(self, "spelling", _variant(self.spelling).spelling)

    def __repr__(self) -> str:
        return self.spelling

    @cached_property
    def _words(self) -> tuple[str, ...]:
        return _variant(self.spelling).qualifiers

    @cached_property
    def _types(self) -> list[str]:
        return [word for word in self._words if role(word) == "type"]

    @cached_property
    def _instruction_shape(self) -> str:
        return next(word for word in self._words if re.match(r"m\d", word))

    @cached_property
    def _quartered(self) -> bool:
        return (self._instruction_shape, self._types[1]) == ("m8n8k4", "f16")

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The M, N and K of one instruction."""
        return (16, 16, 4) if self._quartered else tuple(map(int, re.findall(r"\d+", self._instruction_shape)))

    @cached_property
    def elements(self) -> dict[str, Element]:
        """The element type of "a", "b", "c" and, with block scaling, "scale"."""
        return dict(zip(("a", "b", "c", "scale"), map(element_of, self._types[1:]), strict=False))

    @property
    def is_sparse(self) -> bool:
        """Whether this is an `mma.sp`, which takes half of A's elements and metadata that places them."""
        return self.spelling.startswith("mma.sp")

    @cached_property
    def in_bytes(self) -> bool:
        """Whether the instruction takes each element in a byte, even an e2m1."""
        return any(word.endswith("f8f6f4") for word in self._words)

    @cached_property
    def groups(self) -> int:
        """The number of scales that a row has along K, or 0 without block scaling."""
        given = (int(word[-2]) for word in self._words if word.startswith("scale_vec::"))
        return next(given, 1 if self.in_bytes else 2) if "block_scale" in self._words else 0

    def per_register(self, operand: str) -> int:
        """Return how many elements of the operand "a", "b" or "c" one register holds."""
        return 4 if self.in_bytes and operand != "c" else max(1, 32 // bits_in_tile(self.elements[operand]))

    def operand(self, name: str) -> tuple[Layout, tuple[int, int]]:
        """Return the layout of "a", "b", "c" or "metadata", and that operand's shape.

        The layout maps (lane, value) to `row + rows * column`. A sparse A has only its kept half of K.
        """
        m, n, k = self.shape
        if name == "metadata":
            per_register = self.per_register("a")
            groups = k // {1: 2, 8: 8}.get(per_register, 4)
            return fragments.metadata(groups, wide=per_register <= 2), (m, groups)
        if name == "c":
            in_f32 = self._types[0] == "f32"
            return fragments.quartered_accumulator(in_f32=in_f32) if self._quartered else fragments.accumulator(m), (
                m,
                n,
            )
        shape = (m, k >> self.is_sparse) if name == "a" else (n, k)
        if self._quartered:
            order = [word for word in self._words if role(word) == "layout"][name == "b"]
            return fragments.quartered_operand(name == "a", along_k=(order == "row") == (name == "a")), shape
        return fragments.operand(*shape, self.per_register(name)), shape

    @cached_property
    def call(self) -> tuple[str, str, dict[str, Any]]:
        """The name of the builder's method for this instruction, its first argument, and its keywords."""
        variant, options = _variant(self.spelling), dict[str, Any]()
        for word in self._words:
            if not role(word) and word not in ("sync", "aligned", "block_scale", self._instruction_shape):
                options.update([vocabulary.option(word)])
        options |= {"types": tuple(self._types[1:3]), "to": self._types[0]}
        options |= {"layout": tuple(word for word in self._words if role(word) == "layout")}
        options |= (("op", word) for word in self._words if word in ("and", "xor"))
        options |= (("scale_type", name) for name in self._types[4:])
        return re.sub(r"\.|::", "_", variant.name), self._instruction_shape, options
