"""How a tile lies in shared memory."""

import math
from collections.abc import Sequence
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
SWIZZLE_SPANS = 128, 64, 32
"""The row widths, in bytes, that TMA and the tensor cores can swizzle."""
SWIZZLE_ROWS = 8
"""A swizzle repeats after this many rows."""


@checked(BuildError)
@frozen(repr=False)
class SharedLayout:
    """How a tile of `element` lies in shared memory.

    `layout` maps (row, column) to an offset in elements, perhaps through a swizzle.
    """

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
        """Return a row-major layout, swizzled so that reading `piece` bytes of each row meets no bank conflict.

        The default of 16 bytes suits `ldmatrix` and TMA.
        """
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
    def panels(cls, element: Any, shape: Shape, swizzle: int | None = None) -> "SharedLayout":
        """Return a layout of any width for TMA and `wgmma`: swizzled panels, `swizzle` bytes wide, one after another.

        By default the panels are the widest of 128, 64 and 32 bytes that divide a row. A tile of one panel is the same
        as `row_major`.
        """
        (rows, columns), bits = static_shape(shape), bits_in_tile(element_of(element))
        spans = [span for span in SWIZZLE_SPANS if columns * bits % (8 * span) == 0 and swizzle in (None, span)]
        if not spans:
            wanted = f"swizzle={swizzle}" if swizzle else "any"
            raise BuildError(
                f"A panel is 32, 64 or 128 bytes wide, and rows of {columns} {element} do not divide into {wanted}; "
                "pad the rows, or use SharedLayout.row_major."
            )
        width = 8 * spans[0] // bits
        panel = cls.row_major(element, (rows, width))
        if width == columns:
            return panel
        if rows % SWIZZLE_ROWS:
            raise BuildError(f"A tile of several panels has a multiple of {SWIZZLE_ROWS} rows, not {rows}.")
        assert isinstance(panel.layout, SwizzledLayout)
        whole = Layout((rows, (width, columns // width)), (width, (1, rows * width)))
        return cls(element, SwizzledLayout(panel.layout.swizzle, whole))

    @classmethod
    def scales(cls, element: Any, shape: Shape) -> "SharedLayout":
        """Return the interleaved layout of block scales of [rows, groups], padded to whole atoms."""
        return cls(element, interleaved(*static_shape(shape)))

    def __repr__(self) -> str:
        return f"{self.layout} of {self.element}"

    @property
    def bits(self) -> int:
        """The bits that one element takes in memory, where fp6 takes a byte."""
        return bits_in_tile(self.element)

    @property
    def plain(self) -> Layout:
        """The layout without its swizzle."""
        return self.layout.layout if isinstance(self.layout, SwizzledLayout) else self.layout

    @property
    def shape(self) -> Shape:
        """The rows and columns of the tile."""
        return self.plain[0].size, self.plain[1].size

    @property
    def byte_swizzle(self) -> Swizzle:
        """The swizzle as it acts on offsets in bytes."""
        if not isinstance(self.layout, SwizzledLayout) or not (swizzle := self.layout.swizzle).bits:
            return NO_SWIZZLE
        return Swizzle(swizzle.bits, swizzle.base + self.bits.bit_length() - 4, swizzle.shift)

    @property
    def nbytes(self) -> int:
        """The bytes of shared memory that the tile takes."""
        swizzle = self.byte_swizzle
        size = -(-self.plain.cosize * self.bits // 8)
        return size + -size % (1 << swizzle.base + swizzle.bits)

    @property
    def alignment(self) -> int:
        """The bytes that the tile's address must be a multiple of, since TMA and `wgmma` swizzle by the address."""
        return min(1024, max(BANKS_BYTES, self.byte_swizzle.period))

    @property
    def tma_swizzle(self) -> int | None:
        """The `swizzle` of a tensor map whose boxes land in this layout; None if TMA cannot write the layout."""
        (rows, columns), swizzle = self.shape, self.byte_swizzle
        if not swizzle.bits:
            return 0 if self.plain == Layout((rows, columns), (columns, 1)) else None
        span = VECTOR_BYTES << swizzle.bits
        fits = span in SWIZZLE_SPANS and columns * self.bits % (8 * span) == 0
        if not fits or (columns * self.bits > 8 * span and rows % SWIZZLE_ROWS):
            return None
        return span if self == SharedLayout.panels(self.element, self.shape, span) else None

    def byte_offset(self, row: int, column: int) -> int:
        """Return an element's offset in bytes before the swizzle, as TMA and matrix descriptors take it."""
        return int(self.plain(row, column)) * self.bits // 8

    def bit_offsets(self, coordinates: Table, *, swizzled: bool = True) -> Table:
        """Return the offset in bits of each (row, column) in an array of coordinates."""
        offsets = (self.layout if swizzled else self.plain)(coordinates[..., 0], coordinates[..., 1])
        return (offsets + 0 * coordinates[..., 0]) * self.bits


def arrange(layouts: Sequence[SharedLayout]) -> tuple[list[int], int]:
    """Return the offset of each tile within a stage, and the bytes from one stage to the next."""
    if not layouts:
        raise BuildError("A pipeline takes a list with a SharedLayout for each tile of a stage.")
    starts, end = [], 0
    for layout in layouts:
        starts.append(end + -end % layout.alignment)
        end = starts[-1] + layout.nbytes
    return starts, end + -end % max(layout.alignment for layout in layouts)
