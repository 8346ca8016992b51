"""`ptxgen layout`."""

import ast
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ptxgen.cli.resolve import AsJson, sizes
from ptxgen.errors import InputError, unknown
from ptxgen.files import write_files

if TYPE_CHECKING:
    from ptxgen.diagnostics.pictures import Picture

_OPERANDS = "a", "b", "c", "scale_a", "scale_b", "metadata"
_LONGEST = 200


def layout(
    what: Annotated[
        str, typer.Argument(metavar="ATOM|TILE", help="An MMA, a tile such as 8x64, or a layout such as (8,4):(4,1).")
    ],
    operand: Annotated[str | None, typer.Argument(help=f"Of an MMA: {', '.join(_OPERANDS)}. Default: a.")] = None,
    shape: Annotated[str | None, typer.Option(metavar="M,N,K", help="Repeat the MMA over a tile.")] = None,
    warps: Annotated[str | None, typer.Option(metavar="M,N", help="The warps that share that tile.")] = None,
    element: Annotated[
        str | None, typer.Option("--element", "-e", help="Draw the shared-memory banks of a tile of this type.")
    ] = None,
    swizzle: Annotated[
        str | None,
        typer.Option(metavar="B,M,S", help="The swizzle, or none. Default: for a tile, the one that suits ldmatrix."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.svg", help="Write the picture to this SVG file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Draw which lane and register holds each element of an operand, or the banks of a shared tile."""
    from rich.console import Console

    is_tile = bool(re.match(r"\s*[(\d]", what))
    if any((operand, shape, warps) if is_tile else (element, swizzle)):
        raise InputError("An operand, --shape and --warps are for an MMA; --element and --swizzle are for a tile.")
    if output and {output.suffix.lower(), output.resolve().suffix.lower()} != {".svg"}:
        raise InputError(f"A picture is written as SVG; name it FILE.svg, not {output.resolve().name!r}.")
    picture = _tile(what, element, swizzle) if is_tile else _operand(what, (operand or "a").lower(), shape, warps)
    if output:
        write_files({output: picture.svg().encode()})
    if as_json:
        cells = [[cell.text for cell in row] for row in picture.cells]
        print(json.dumps({"title": picture.title, "legend": picture.legend, "run": picture.run, "cells": cells}))
    elif not output:
        Console().print(picture.text(), soft_wrap=True)


def _counts(option: str, text: str, count: int) -> list[int]:
    if len(found := sizes(option, text, count)) != count:
        raise InputError(f"{option} takes {count} numbers, not {text!r}.")
    return found


def _operand(name: str, operand: str, shape: str | None, warps: str | None) -> "Picture":
    from ptxgen.diagnostics import pictures
    from ptxgen.tiles import MmaAtom, TiledMma

    if operand not in _OPERANDS:
        raise unknown("operand", operand, _OPERANDS)
    atom, (down, across) = MmaAtom(name), _counts("--warps", warps or "1,1", 2)
    m, n, depth = (
        _counts("--shape", shape, 3) if shape else (atom.shape[0] * down, atom.shape[1] * across, atom.shape[2])
    )
    for sides in [(m, n), (m, depth), (n, depth)]:
        pictures.require_drawable(*sides)
    return pictures.of_operand(TiledMma(atom, (m, n, depth), (down, across)), operand)


def _tile(text: str, element: str | None, swizzle: str | None) -> "Picture":
    from ptxgen.diagnostics import pictures
    from ptxgen.layout import Layout, Swizzle, SwizzledLayout
    from ptxgen.tiles import SharedLayout

    if "(" not in text:
        rows, columns = _counts("A tile", text, 2)
        plain = Layout((rows, columns), (columns, 1))
        if element and swizzle is None:
            return pictures.of_banks(SharedLayout.row_major(element, (rows, columns)))
    else:
        try:
            if not re.fullmatch(rf"([\s(),:]|\d{{1,7}}\b){{1,{_LONGEST}}}", text, re.ASCII):
                raise ValueError
            plain = Layout(*(ast.literal_eval(part.strip()) for part in text.split(":")))
        except (ValueError, SyntaxError, TypeError):
            raise InputError(
                f"A layout is SHAPE:STRIDE, such as (8,(4,2)):(4,(1,32)); not {text[:_LONGEST]!r}."
            ) from None
    if plain.rank != 2:
        raise InputError(f"A picture has rows and columns, so it takes a layout of two modes, not {plain}.")
    chosen: Layout | SwizzledLayout = plain
    if swizzle not in (None, "none"):
        if sum(counts := _counts("--swizzle", swizzle or "", 3)) > 32:
            raise InputError(f"A swizzle works within 32 bits, which {swizzle} does not.")
        chosen = SwizzledLayout(Swizzle(*counts), plain)
    return pictures.of_banks(SharedLayout(element, chosen)) if element else pictures.of_offsets(chosen)
