"""How commands print patches, and the simulator's profile and trace."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from attrs import asdict

from ptxgen.errors import Location

if TYPE_CHECKING:
    from ptxgen.sim.profiler import LineCounts
    from ptxgen.sim.tracer import Assignment


def print_patch(text: str) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for line in text.split("\n"):
        colour = {"+": "green", "-": "red", "@": "cyan"}.get(line[:1])
        print(typer.style(line, colour) if coloured and colour else line)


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


def profile_rows(lines: "Mapping[int, LineCounts]") -> list[dict[str, object]]:
    return [{"line": n, **asdict(c), "origin": c.origin and str(c.origin)} for n, c in sorted(lines.items())]


def trace_rows(assignments: "Iterable[Assignment]") -> list[dict[str, object]]:
    """Return a trace for JSON. Values are text, since JSON has no NaN."""
    return [a._asdict() | {"origin": a.origin and str(a.origin), "value": str(a.value)} for a in assignments]


def print_trace(assignments: "Iterable[Assignment]") -> None:
    for line, origin, register, value, bits in assignments:
        print(f"{line:>6}  {register} = {value} ({bits:#x}){_source(origin)}")
