"""What an operand is: its elements, and where in the product its scales apply."""

from collections.abc import Sequence
from functools import lru_cache

from attrs import frozen

from ptxgen.errors import InputError, unknown
from ptxgen.formats.elements import ELEMENTS, Element
from ptxgen.formats.schemes import SCHEMES, VALUES, Block, Scheme, get_scheme
from ptxgen.tiles.elements import bits_in_tile

HALVES = "bf16", "f16"
LONGEST_RUN = 128
"""The most of K that is summed before scales are applied to the sum."""


@frozen
class Kind:
    """Interleaved scales are inner: they apply to the elements. Plain ones are outer: they apply to sums."""

    text: str
    element: Element
    scheme: Scheme | None = None

    @property
    def bits(self) -> int:
        return bits_in_tile(self.element)

    @property
    def is_half(self) -> bool:
        return self.element.name in HALVES

    @property
    def inner_group(self) -> int:
        """0 where it has no inner scales."""
        return (
            self.scheme.granularity[1] or 0
            if self.scheme and self.scheme.layout == "interleaved" and not self.is_half
            else 0
        )

    @property
    def outer(self) -> Block | None:
        return self.scheme.granularity if self.scheme and self.scheme.layout == "plain" else None

    @property
    def outer_group(self) -> int:
        """0 where no outer scale changes along K."""
        return (self.outer and self.outer[1]) or 0

    @property
    def scale(self) -> Element:
        assert self.scheme
        return ELEMENTS[self.scheme.scale]

    @property
    def has_scales(self) -> bool:
        return bool(self.inner_group or self.outer)

    @property
    def two_level(self) -> bool:
        return bool(self.scheme and self.scheme.two_level)

    @property
    def has_zeros(self) -> bool:
        """Whether a zero point lies after each outer scale."""
        return bool(self.scheme and self.scheme.zero_point)

    def row_bytes(self, depth: int) -> int:
        """Rows are padded with zeros to this."""
        return -(-depth * self.bits // 128) * 16


def named_scheme(text: str, what: str, floats: Sequence[str]) -> Scheme:
    """For a parameter that may also be one of `floats`."""
    if (start := text.partition(",")[0].strip().lower()) not in (*SCHEMES, *VALUES):
        raise unknown(what, start, [*floats, *SCHEMES, *VALUES])
    return get_scheme(text)


@lru_cache(maxsize=1024)
def kind_of(text: str) -> Kind:
    """From "bf16", "f16", a scheme, or "SCHEME as bf16": its codes, times any inner scales, already widened."""
    if text in HALVES:
        return Kind(text, ELEMENTS[text])
    name, _, half = text.partition(" as ")
    if name in ("f32", "float32") or half not in ("", *HALVES):
        raise InputError(f"A GEMM's operand is bf16, f16 or a scheme such as nvfp4, not {text!r}.")
    scheme = named_scheme(name, "operand", HALVES)
    group = scheme.granularity[1]
    if scheme.axis != -1 or (group and group not in (16, 32, 64) and group % LONGEST_RUN):
        raise InputError(
            f"A GEMM takes values packed along K, in groups of 16, 32, 64, a multiple of {LONGEST_RUN} or a whole row; "
            f'not {scheme}.\nRestore it first, with ops.dequantize(q, out_dtype="bfloat16").'
        )
    if scheme.layout == "tma" or scheme.packed_scales:
        raise InputError(f'A GEMM takes scales in the "plain" or the "interleaved" layout, unpacked; not {scheme}.')
    if scheme.zero_point and half:
        raise InputError(f"Widened codes have had their zero points subtracted, so name {text} without them.")
    return Kind(text, ELEMENTS[half] if half else scheme.values.element, scheme)
