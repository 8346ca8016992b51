import shlex
import sys
from typing import NamedTuple

import pytest

from ptxgen.cli import main


class Done(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        with pytest.raises(SystemExit) as done:
            main(shlex.split(line))
        return Done(done.value.code, *capfd.readouterr())

    return run
