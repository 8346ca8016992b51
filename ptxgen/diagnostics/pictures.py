"""Pictures of layouts: who holds each element of an operand, and which banks each element of a shared tile is in."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from attrs import frozen
from rich.text import Text

from ptxgen.errors import InputError
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.layout import Layout, SwizzledLayout
from ptxgen.tiles.mma import TiledMma
from ptxgen.tiles.partition import Table
from ptxgen.tiles.shared_layout import BANKS_BYTES, SharedLayout

MAX_ELEMENTS = 1 << 16
_COLOURS = "#ffd6d6", "#ffe8c2", "#fbf8b8", "#d2f5cd", "#c6f0f2", "#d3dfff", "#e8d6ff", "#e4e4e4"
_LETTER, _LINE = 8, 20
"""The width of a letter and the height of a line, in pixels."""


class Cell(NamedTuple):
    text: str
    colour: int


@frozen
class Picture:
    """A grid of labelled, coloured cells. Each cell stands for `run` neighbouring columns."""

    title: str
    legend: str
    cells: Sequence[Sequence[Cell]]
    run: int

    def _grid(self) -> list[list[Cell]]:
        """Return the cells with the numbers of the rows and columns added, which have the colour -1."""
        starts = range(0, self.run * len(self.cells[0]), self.run)
        top = [Cell(f"{start}-{start + self.run - 1}" if self.run > 1 else str(start), -1) for start in starts]
        return [[Cell("", -1), *top], *([Cell(str(number), -1), *row] for number, row in enumerate(self.cells))]

    def _widths(self) -> list[int]:
        side, *others = (max(len(cell.text) for cell in column) + 2 for column in zip(*self._grid(), strict=True))
        return [side, *[max(others)] * len(others)]

    def text(self) -> Text:
        lines, widths = [Text(self.title), Text(self.legend), Text()], self._widths()
        for row in self._grid():
            styles = ("dim" if cell.colour < 0 else f"black on {_COLOURS[cell.colour % 8]}" for cell in row)
            texts = (cell.text.center(width) for cell, width in zip(row, widths, strict=True))
            lines.append(Text.assemble(*zip(texts, styles, strict=True)))
        return Text("\n").join(lines)

    def svg(self) -> str:
        grid, edges = self._grid(), (_LETTER * np.cumsum([0, *self._widths()])).tolist()
        width = max(edges[-1], _LETTER * max(len(self.title), len(self.legend))) + _LETTER
        size = {"width": str(width), "height": str(_LINE * (len(grid) + 2) + 8)}
        root = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font:13px monospace")

        def add(parent: ElementTree.Element, tag: str, text: str | None = None, **attributes: object) -> None:
            ElementTree.SubElement(parent, tag, {key: str(value) for key, value in attributes.items()}).text = text

        add(root, "rect", fill="white", **size)
        for number, line in enumerate([self.title, self.legend]):
            add(root, "text", line, x=4, y=15 + _LINE * number)
        for number, row in enumerate(grid, 2):
            group = ElementTree.SubElement(
                root, "g", {"text-anchor": "middle", "transform": f"translate(0 {_LINE * number})"}
            )
            group.tail = "\n"
            for (text, colour), left, right in zip(row, edges, edges[1:], strict=False):
                if colour >= 0:
                    add(group, "rect", x=left, width=right - left - 1, height=_LINE - 1, fill=_COLOURS[colour % 8])
                add(group, "text", text, x=(left + right) // 2, y=14)
        return ElementTree.tostring(root, encoding="unicode") + "\n"


def require_drawable(rows: int, columns: int) -> None:
    if rows * columns > MAX_ELEMENTS:
        raise InputError(f"A picture has at most {MAX_ELEMENTS} elements, not {rows}x{columns}; draw a smaller tile.")


def _run(keys: Table) -> int:
    """The longest runs of columns that have one key."""
    rows, columns = keys.shape
    alike = (
        n for n in range(1, columns + 1) if columns % n == 0 and not np.ptp(keys.reshape(rows, -1, n), axis=2).any()
    )
    return max(alike)


def of_operand(tiled: TiledMma, operand: str) -> Picture:
    """Return a picture of the thread and register that hold each element. Of several threads, it shows the first."""
    atom, partition = tiled.atom, getattr(tiled, operand)
    per_register = atom.per_register(operand) if operand in atom.elements else 8 if operand == "metadata" else 4
    threads, values = (np.full(partition.shape, -1) for _ in range(2))
    for thread, places in reversed(list(enumerate(partition.coordinates))):
        threads[tuple(places.T)], values[tuple(places.T)] = thread, np.arange(len(partition))
    run, in_warps = _run(threads * len(partition) + values // per_register), len(partition.threads) > WARP_SIZE

    def cell(thread: int, value: int) -> Cell:
        warp, lane = divmod(thread, WARP_SIZE)
        return Cell(f"w{warp} " * in_warps + f"L{lane} r{value // per_register}", warp if in_warps else lane)

    cells = [list(map(cell, *row)) for row in zip(threads[:, ::run].tolist(), values[:, ::run].tolist(), strict=True)]
    packing = f", which holds {per_register} from its low bits up" * (per_register > 1)
    return Picture(str(atom), f"{partition}. " + "w: warp, " * in_warps + f"L: lane, r: register{packing}", cells, run)


def of_banks(layout: SharedLayout) -> Picture:
    require_drawable(*layout.shape)
    offsets = layout.bit_offsets(np.moveaxis(np.indices(layout.shape), 0, -1)) // 8
    unit = 16 if _run(offsets // 16) * layout.bits == 128 else max(4, layout.bits // 8)
    run = _run(offsets // unit)
    firsts = (offsets[:, ::run] // unit * unit % BANKS_BYTES // 4).tolist()
    cells = [[Cell(f"b{n}" + f"-{n + unit // 4 - 1}" * (unit > 4), n // 4) for n in row] for row in firsts]
    units = offsets[:, ::run] // unit  # Rows that read the same one share an access.
    columns = (column for top in range(0, len(units), 8) for column in units[top : top + 8].T)
    worst = max(np.bincount(np.unique(column) * unit % BANKS_BYTES).max() for column in columns)
    verdict = "have no conflict" if worst == 1 else f"conflict {worst} ways"
    return Picture(f"The banks of {layout}", f"b: banks. Down a column, eight rows {verdict}.", cells, run)


def of_offsets(layout: Layout | SwizzledLayout) -> Picture:
    plain = layout.layout if isinstance(layout, SwizzledLayout) else layout
    require_drawable(*(shape := (plain[0].size, plain[1].size)))
    offsets = (layout(*np.indices(shape)) + np.zeros(shape, int)).tolist()
    return Picture(
        str(layout), "The offset of each element", [[Cell(str(n), n % 8) for n in row] for row in offsets], 1
    )
