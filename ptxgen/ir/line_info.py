"""`.loc` lines, which point Nsight at the Python behind each instruction."""

from collections.abc import Mapping
from urllib.parse import quote

from ptxgen.errors import Location


def add_line_info(ptx: str, origins: Mapping[int, Location]) -> tuple[str, dict[int, Location]]:
    """Return the PTX with `.file` and `.loc` lines added, and `origins` renumbered for that text."""
    files = {file: number for number, file in enumerate(dict.fromkeys(o.file for o in origins.values()), 1)}
    lines: list[str] = []
    moved, current = {}, None
    for number, text in enumerate(ptx.splitlines(), 1):
        if origin := origins.get(number):
            if origin != current:
                lines.append(f"    .loc {files[origin.file]} {origin.line} 0")
            moved[len(lines) + 1] = current = origin
        elif text == "{":
            current = None
        lines.append(text)
    lines += ["", *(f'.file {number} "{_quoted(file)}"' for file, number in files.items())]
    return "\n".join(lines) + "\n", moved


def _quoted(path: str) -> str:
    """Return a path as a PTX string. ptxas takes only ASCII and has no escapes, so other characters are not exact."""
    return quote(path.replace("\\", "/"), " !#$%&'()*+,/:;<=>?@[]^`{|}", errors="surrogateescape")
