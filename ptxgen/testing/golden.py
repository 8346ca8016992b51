"""Where a test's golden files are kept, and comparing a program with one."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import pytest

from ptxgen.errors import InputError
from ptxgen.files import read_text, write_files
from ptxgen.ir.diff.report import compare
from ptxgen.ir.program import Program

FOLDER = "ptx_golden"
UPDATE = "--ptx-update"

_LONGEST = 100
_SEPARATOR = "@"


def _file_safe(text: str) -> str:
    """Return `text` as part of a file name. If it has to be changed it gains a digest, so that names stay distinct."""
    safe = re.sub(r"[^\w.\[\]=,+-]", "_", text, flags=re.ASCII)[:_LONGEST]
    return safe if safe == text else f"{safe}~{hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}"


def folder_of(module: Path) -> Path:
    return module.parent / FOLDER / module.stem


def owner_name(test: pytest.Item) -> str:
    """Return the text with which the names of a test's golden files begin."""
    classes = [node.name for node in test.listchain() if isinstance(node, pytest.Class)]
    return _file_safe(".".join([*classes, test.name]))


def owner_of(file: Path) -> str:
    return file.stem.partition(_SEPARATOR)[0]


class Golden:
    """The value of the `ptx_golden` fixture: call it with a program to compare that with the test's golden file."""

    def __init__(self, test: pytest.Item, *, update: bool) -> None:
        self._test, self._update = test, update
        self.used: list[Path] = []
        self.written: list[Path] = []

    def __call__(self, program: Program | str, name: str | None = None) -> None:
        """Fail the test unless `program` equals its golden file, apart from the names of registers and labels.

        `name` tells apart several files of one test. With `--ptx-update`, the file is written instead.
        """
        __tracebackhide__ = True
        try:
            problem = self._problem(program, name)
        except InputError as error:
            problem = error.render()
        if problem:
            pytest.fail(problem, pytrace=False)

    def _problem(self, program: Program | str, name: str | None) -> str | None:
        if not isinstance(program, Program | str):
            raise InputError(f"ptx_golden takes kernel.build(target), or PTX text; not {program!r}.")
        suffix = "" if name is None else _SEPARATOR + _file_safe(str(name))
        path = folder_of(self._test.path) / f"{owner_name(self._test)}{suffix}.ptx"
        if path in self.used:
            raise InputError(f"This test has used {path.name} already; give each call its own name=.")
        self.used.append(path)
        today = Program(program if isinstance(program, str) else program.ptx, "today")
        _ = today.module  # What is not PTX must not become a golden file.
        if self._update:
            self._write(path, today.ptx)
            return None
        if not path.exists():
            return f"The golden file {path} is missing. To write it: pytest {UPDATE}"
        try:
            difference = compare(Program.read(path), today)
        except InputError as error:
            return f"{error.render()}\nTo write the golden file again: pytest {UPDATE}"
        return f"The PTX has changed.\n{difference.render()}\nIf that is meant: pytest {UPDATE}" if difference else None

    def _write(self, path: Path, ptx: str) -> None:
        with suppress(InputError):
            if read_text(path) == ptx:
                return
        write_files({path: ptx.encode()})
        self.written.append(path)
