"""`ptxgen diff`."""

import difflib
import itertools
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ptxgen.cli.gen import folder_contents
from ptxgen.cli.resolve import build_catalogue, say
from ptxgen.errors import InputError
from ptxgen.files import read_text
from ptxgen.isa.targets import get_target

_SHOWN_LINES = 200


def diff(folder: Annotated[Path, typer.Argument(help="A folder that `ptxgen gen --all` wrote.")]) -> None:
    """Compare golden files with today's output."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}; `ptxgen gen --all -o DIR` makes one.")
    targets = sorted(path for path in folder.glob("sm_*") if path.is_dir())
    if not targets:
        raise InputError(f"{folder} has no folder named for a target, such as sm_120a; give the folder above those.")
    results = [result for target in targets for result in _compare(target)]
    if findings := [result for result in results if result]:
        options = " ".join(f"--target {target.name}" for target in targets)
        say("\n".join(findings))
        say(f"To accept today's output: ptxgen gen --all {options} -o {shlex.quote(str(folder))}")
        raise typer.Exit(1)
    say(f"All {len(results)} files match.")


def _compare(folder: Path) -> list[str | None]:
    """A finding, or None, for each file."""
    today = folder_contents(build_catalogue(get_target(folder.name))[0])
    stored = {path.name for path in folder.iterdir() if path.suffix in (".ptx", ".json")}
    return [_finding(folder / name, today.get(name)) for name in sorted(stored | set(today))]


def _finding(path: Path, today: str | None) -> str | None:
    if today is None:
        return f"{path} belongs to no kernel of this target; delete it."
    if not path.exists():
        return f"{path} is missing."
    lines = difflib.unified_diff(read_text(path).splitlines(), today.splitlines(), str(path), "today", lineterm="")
    shown = list(itertools.islice(lines, _SHOWN_LINES))
    if not shown:
        return None
    print(*shown, sep="\n")
    return f"{path} differs" + (f"; the diff is cut at {_SHOWN_LINES} lines." if next(lines, None) else ".")
