"""`ptxgen isa`."""

import json
import operator
from functools import reduce
from typing import Annotated, Any

import typer

from ptxgen.cli.resolve import AsJson, say
from ptxgen.errors import BuildError
from ptxgen.isa.needs import Needs
from ptxgen.isa.search import search
from ptxgen.isa.special import SPECIAL_REGISTERS
from ptxgen.isa.table import find, lookup


def isa(
    parts: Annotated[
        list[str], typer.Argument(metavar="SPELLING...", help="A whole spelling or special register, or parts of one.")
    ],
    as_json: AsJson = False,
) -> None:
    """Show which targets and PTX version have an instruction."""
    parts = [part.strip().removesuffix(";") for part in parts]
    spelling = ".".join(parts)
    if spelling in SPECIAL_REGISTERS:
        type_, needs = SPECIAL_REGISTERS[spelling]
        print(json.dumps(_facts(needs)) if as_json else f"{spelling}: {type_}\n  {needs.describe()}")
    elif variants := find(spelling):
        if as_json:
            print(json.dumps(_facts(reduce(operator.or_, (variant.needs for variant in variants)))))
            return
        lines = (f"{v.spelling} {', '.join(v.slots)}".rstrip() + f"\n  {v.needs.describe()}" for v in variants)
        notes = (f"  {variant.form.note}" for variant in variants if variant.form.note)
        print(*dict.fromkeys(lines), *dict.fromkeys(notes), sep="\n")
    else:
        _list_matches(parts, as_json)


def _facts(needs: Needs) -> dict[str, Any]:
    return {"targets": [target.name for target in needs.floors], "ptx": str(needs.ptx)}


def _list_matches(parts: list[str], as_json: bool) -> None:
    rows = list(search(parts))
    if as_json:
        print(json.dumps([{"pattern": f.text, "operands": f.operands, **_facts(f.reach)} for _, f in rows], indent=2))
    else:
        for _, form in rows:
            print(f"{form.text}\n  {'; '.join(form.describe())}")
    if not rows:
        try:
            lookup(".".join(parts))
        except BuildError as error:
            say(error.message)
        raise typer.Exit(1)
