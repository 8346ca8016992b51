"""The exceptions that ptxgen raises, and the suggestions that their messages make."""

import difflib
import linecache
import re
from collections.abc import Iterable
from typing import NamedTuple

__all__ = [
    "BuildError",
    "DriverError",
    "InputError",
    "KernelFault",
    "NoGpuError",
    "ParseError",
    "PtxgenError",
    "SpellingError",
    "TargetError",
    "ToolError",
    "UnsupportedError",
]


class Location(NamedTuple):
    """A line of a Python file."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def quote(self, kernel: str = "") -> str:
        """Return the file and line number, with the text of that line below them."""
        source = linecache.getline(self.file, self.line).strip()
        return f"{self}:" + (f" in kernel '{kernel}'" if kernel else "") + (f"\n    {source}" if source else "")


class PtxgenError(Exception):
    """The base of every error that ptxgen raises. `where` quotes the Python or PTX line at fault, if there is one."""

    def __init__(self, message: str, where: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.where = where

    def __str__(self) -> str:
        return f"{self.where}\n{self.message}" if self.where else self.message

    def render(self) -> str:
        """Return the error as the command line prints it: its place, its kind and its message."""
        headline = f"{type(self).__name__}: {self.message}"
        return f"{self.where}\n{headline}" if self.where else headline

    def as_json(self) -> dict[str, str]:
        """Return the error's `kind`, `where` and `message`, as the commands print them with `--json`."""
        return {"kind": type(self).__name__, "where": self.where, "message": self.message}


class InputError(PtxgenError, ValueError):
    """A name, an argument or a file that was given to ptxgen cannot be used."""


class ParseError(InputError):
    """A text that was given as PTX does not have PTX's syntax."""


class BuildError(PtxgenError):
    """A kernel breaks a rule of PTX or of the builder."""


class TargetError(BuildError):
    """A kernel needs an instruction, a feature or more shared memory than its target has."""


class SpellingError(BuildError):
    """PTX has no instruction with that name and those qualifiers."""


class UnsupportedError(BuildError):
    """The PTX may be valid, but the instruction table, the simulator or `ptxgen lift` does not cover it."""


class KernelFault(PtxgenError):
    """The simulator stopped a kernel that did something illegal."""


class ToolError(PtxgenError):
    """One of NVIDIA's tools is missing, or refused its input."""


class NoGpuError(PtxgenError):
    """There is no CUDA driver, or it has no GPU that ptxgen can use."""


class DriverError(PtxgenError):
    """A CUDA driver call failed; `status` is its `CUresult`."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def nearest(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the choice that `name` may be a misspelling of. A number is another value, and never a misspelling."""
    if re.fullmatch(r"[-+\d.,()\s]*", name[:200]):
        return None
    folded = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(name.lower()[:200], folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def unknown(kind: str, name: object, choices: Iterable[object]) -> InputError:
    """Return the error for a name that is not among `choices`. It lists them, and suggests one that is close."""
    names = [str(choice) for choice in choices]
    guess = nearest(str(name), names)
    hint = f" Did you mean {guess!r}?" if guess else ""
    known = f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
    return InputError(f"Unknown {kind} {name!r}.{hint}\n{known}")
