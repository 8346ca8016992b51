"""Bringing block scales in the interleaved layout through a pipeline."""

from typing import Any
from weakref import WeakKeyDictionary

from attrs import field, frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.emitter import Emitter
from ptxgen.builder.pointers import Ptr, TensorMap
from ptxgen.errors import BuildError
from ptxgen.formats.elements import Element
from ptxgen.isa.types import u64
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import Index, ceil_div, is_static
from ptxgen.layout.scales import ATOM, ATOM_COLUMNS, ATOM_ROWS
from ptxgen.signatures import checked
from ptxgen.tiles.elements import element_of
from ptxgen.tiles.partition import Shape, static_shape
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.tensor import GlobalTensor

_UNITS = ATOM.size // 8
"""An atom is copied as this many u64, since a box of TMA has at most 256 elements in a row."""
_WITHIN_ATOMS: WeakKeyDictionary[Emitter, list["BlockScales"]] = WeakKeyDictionary()
"""For each kernel that is being built, the scales with a strip that may start inside an atom."""


def _is_known_multiple(k: Builder, value: Index, unit: int) -> bool:
    return (value if is_static(value) else k._emitter.multiples.get(value._name, 1)) % unit == 0


def _require_multiple(k: Builder, what: str, value: Index, unit: int) -> None:
    if _is_known_multiple(k, value, unit):
        return
    if is_static(value):
        raise BuildError(
            f"Interleaved scales are copied in atoms of {ATOM_ROWS} rows by {ATOM_COLUMNS} groups, so this strip's "
            f"first {what} must be a multiple of {unit}, not {value}; start the tile there."
        )
    k.trap(when=value % unit != 0)


def copied_shape(rows: Index, groups: Index) -> tuple[Index, Index]:
    """Return the shape in which scales of [rows, groups] are copied: a matrix of u64, one row for each row of atoms."""
    return ceil_div(rows, ATOM_ROWS), ceil_div(groups, ATOM_COLUMNS) * _UNITS


@checked(BuildError)
@frozen
class BlockScales:
    """The interleaved block scales of one operand in one stage of a pipeline: a tile of [rows, groups].

    They are copied in whole atoms of 128 rows by 4 groups. `layout` and `strip` feed the pipeline, and `view` reads
    them.
    """

    element: Element = field(converter=element_of)
    shape: Shape = field(converter=static_shape)

    @property
    def layout(self) -> SharedLayout:
        """The `SharedLayout` that a stage holds these scales in, as they are copied."""
        rows, units = copied_shape(*self.shape)
        return SharedLayout(u64, Layout((rows, units), (units, 1)))

    def strip(
        self,
        k: Builder,
        scales: Ptr[Any],
        shape: tuple[Index, Index],
        row: Index,
        group: Index = 0,
        *,
        tensor_map: TensorMap | None = None,
    ) -> GlobalTensor:
        """Return the strip that a pipeline cuts these tiles from: the scales of `shape`, from `row` and `group` on.

        Scales are copied in whole atoms, so `row` is a multiple of 128, or of the tile's rows if those are fewer, and
        `group` is a multiple of 4. Any other number is refused here, and any other register traps on the device.
        """
        _require_multiple(k, "row", row, min(ATOM_ROWS, self.shape[0]))
        _require_multiple(k, "group", group, ATOM_COLUMNS)
        if self.shape[0] < ATOM_ROWS and not _is_known_multiple(k, row, ATOM_ROWS):
            _WITHIN_ATOMS.setdefault(k._emitter, []).append(self)
        whole = GlobalTensor.of(k, scales, copied_shape(*shape), element=u64, align=2, tensor_map=tensor_map)
        start = group // ATOM_COLUMNS * _UNITS
        rows = whole.narrow(0, row // ATOM_ROWS, self.layout.shape[0]).clamped(0)
        return rows.narrow(1, start, whole.shape[1] - start, multiple=2)

    def view(self, tile: SharedTile, row: Index | None = None) -> SharedTile:
        """Return a stage's tile as scales of [rows, groups], with the groups rounded up to a multiple of four.

        A tile of under 128 rows needs the `row` that was given to `strip`, to find its place in the atom.
        """
        if row is None and any(self is other for other in _WITHIN_ATOMS.get(tile.pointer._region.emitter, ())):
            raise BuildError(
                f"The strip of these {self.shape[0]} rows of scales may start inside an atom of {ATOM_ROWS}; "
                "give view the same row as strip."
            )
        row = 0 if row is None else row
        rows, groups = self.shape[0], self.shape[1] + -self.shape[1] % ATOM_COLUMNS
        scales = tile.view(SharedLayout.scales(self.element, (rows, groups)))
        return scales if rows >= ATOM_ROWS else scales.local_tile((rows, groups), (row % ATOM_ROWS // rows, 0))
