"""The simulator's profile and trace, as tables."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ptxgen.errors import Location

if TYPE_CHECKING:
    from ptxgen.sim.profiler import LineCounts
    from ptxgen.sim.tracer import Assignment


def _source(origin: Location | None) -> str:
    return f"  ({Path(origin.file).name}:{origin.line})" if origin else ""


def print_profile(lines: "Mapping[int, LineCounts]") -> None:
    def row(first: object, *cells: object) -> str:
        return f"{first!s:>6}" + "".join(f"{cell or '':>15}" for cell in cells)

    figures = {
        n: (c.warps, c.threads, c.bank_conflicts, c.sectors_used, c.sectors_moved) for n, c in sorted(lines.items())
    }
    print(row("line", "warp runs", "thread runs", "bank conflicts", "sectors used", "sectors moved"), " instruction")
    for line, cells in figures.items():
        print(
            row(line, *(f"{cell:.12g}" * bool(cell) for cell in cells)),
            f" {lines[line].spelling}{_source(lines[line].origin)}",
        )
    print(row("total", *(f"{sum(column):.12g}" for column in zip(*figures.values(), strict=True))))


def print_trace(assignments: "Iterable[Assignment]") -> None:
    for line, origin, register, value, bits in assignments:
        print(f"{line:>6}  {register} = {value} ({bits:#x}){_source(origin)}")
