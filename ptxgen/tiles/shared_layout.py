"""How a tile lies in shared memory."""

import math
from typing import Any

from attrs import field, frozen

from ptxgen.errors import BuildError
from ptxgen.formats.elements import Element
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import is_static
from ptxgen.layout.scales import interleaved
from ptxgen.layout.swizzle import NO_SWIZZLE, Swizzle, SwizzledLayout
from ptxgen.signatures import checked
from ptxgen.tiles.elements import bits_in_tile, element_of
from ptxgen.tiles.partition import Shape, Table, static_shape
from ptxgen.tiles.words import VECTOR_BYTES

BANKS_BYTES = 128


@checked(BuildError)
@frozen(repr=False)
class SharedLayout:
    """`layout` maps (row, column) to an offset in elements, perhaps through a swizzle."""

    _MADE_BY = "such as SharedLayout.row_major(bf16, (64, 64))"

    element: Element = field(converter=element_of)
    layout: Layout | SwizzledLayout = field()

    @layout.validator
    def _check(self, _: Any, layout: Any) -> None:
        plain = self.plain
        constant = isinstance(plain, Layout) and all(is_static(n) and n >= 0 for leaf in plain.leaves for n in leaf)
        if not constant or plain.rank != 2:
            raise BuildError(f"A shared tile takes a Layout of two constant modes, not {layout}; see row_major.")
        if isinstance(layout, SwizzledLayout) and layout.swizzle.bits and self.bits << layout.swizzle.base < 8:
            raise BuildError(f"{layout.swizzle} would split the bytes of {self.element}; raise its base.")

    @classmethod
    def row_major(cls, element: Any, shape: Shape, piece: int = VECTOR_BYTES) -> "SharedLayout":
        """Swizzled so that reading `piece` bytes of each row meets no bank conflict. 16 suits `ldmatrix` and TMA."""
        (rows, columns), bits = static_shape(shape), bits_in_tile(element_of(element))
        if columns * bits % 8 or piece not in (16, 32, 64, 128):
            raise BuildError(
                f"Rows fill whole bytes and a piece is 16 to 128; not {columns} of {element}, and {piece}."
            )
        layout, unit = Layout((rows, columns), (columns, 1)), math.gcd(columns * bits // 8, 1 << 30)
        if min(unit, BANKS_BYTES) <= piece:
            return cls(element, layout)
        sizes = min(unit, BANKS_BYTES) // piece, 8 * piece // bits, max(unit, BANKS_BYTES) // piece
        return cls(element, SwizzledLayout(Swizzle(*(size.bit_length() - 1 for size in sizes)), layout))

    @classmethod
    def scales(cls, element: Any, shape: Shape) -> "SharedLayout":
        """Block scales of [rows, groups] in the interleaved layout, padded to its atoms."""
        return cls(element, interleaved(*static_shape(shape)))

    def __repr__(self) -> str:
        return f"{self.layout} of {self.element}"

    @property
    def bits(self) -> int:
        return bits_in_tile(self.element)

    @property
    def plain(self) -> Layout:
        return self.layout.layout if isinstance(self.layout, SwizzledLayout) else self.layout

    @property
    def shape(self) -> Shape:
        return self.plain[0].size, self.plain[1].size

    @property
    def byte_swizzle(self) -> Swizzle:
        if not isinstance(self.layout, SwizzledLayout) or not (swizzle := self.layout.swizzle).bits:
            return NO_SWIZZLE
        return Swizzle(swizzle.bits, swizzle.base + self.bits.bit_length() - 4, swizzle.shift)

    @property
    def nbytes(self) -> int:
        swizzle = self.byte_swizzle
        size = -(-self.plain.cosize * self.bits // 8)
        return size + -size % (1 << swizzle.base + swizzle.bits)

    @property
    def alignment(self) -> int:
        """The swizzles of TMA and `wgmma` go by the address, and so repeat from a multiple of this."""
        return min(1024, max(BANKS_BYTES, self.byte_swizzle.period))

    @property
    def tma_swizzle(self) -> int | None:
        """The `swizzle` of a tensor map whose boxes land in this layout; None if there is none."""
        (rows, columns), swizzle = self.shape, self.byte_swizzle
        if self.plain != Layout((rows, columns), (columns, 1)):
            return None
        span = VECTOR_BYTES << swizzle.bits
        return (
            0
            if not swizzle.bits
            else span
            if (swizzle.base, swizzle.shift, columns * self.bits) == (4, 3, 8 * span)
            else None
        )

    def bit_offsets(self, coordinates: Table, *, swizzled: bool = True) -> Table:
        offsets = (self.layout if swizzled else self.plain)(coordinates[..., 0], coordinates[..., 1])
        return (offsets + 0 * coordinates[..., 0]) * self.bits
