"""What all commands share: help, completion, and how they behave in a terminal, in a pipe and when stopped."""

import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from subprocess import PIPE

import pytest
import typer
from support.paths import ROOT
from support.running import module

from ptxgen.cli import app

COMMANDS = typer.main.get_command(app).commands
PTXGEN = [sys.executable, "-m", "ptxgen"]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_of_a_command_has_examples_that_it_takes(cli, name):
    done = cli(f"{name} --help")
    examples = re.findall(rf"^ +ptxgen {name}\b(.*)", done.out.partition("Examples:")[2], re.MULTILINE)
    assert (done.code, bool(examples)) == (0, True)
    for example in examples:
        COMMANDS[name].make_context(name, shlex.split(example))


def test_the_manual_has_every_command():
    assert set(re.findall(r"^\| `ptxgen (\w+)", (ROOT / "docs/cli.md").read_text(), re.MULTILINE)) == set(COMMANDS)


def test_the_version_is_the_installed_one(cli):
    assert cli("--version") == (0, f"ptxgen {version('ptxgen')}\n", "")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("di", "diff"),
        ("gen absm", "absmax"),
        ("check k.ptx --target sm_12", "sm_120 sm_120a sm_120f sm_121 sm_121a sm_121f"),
        ("run c.json -d sim:sm_7", "sim:sm_75"),
    ],
)
def test_the_shell_is_offered_commands_kernels_targets_and_devices(cli, monkeypatch, typed, offered):
    monkeypatch.setenv("_PTXGEN_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"ptxgen {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert cli("").out.split() == offered.split()


@pytest.mark.parametrize("line", ["isa add.f32", "gen absmax -t sm_80 -o /dev/stdout"])
def test_a_closed_pipe_ends_it_quietly(line):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PTXGEN, *line.split()], stdout=writer, stderr=PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_full_standard_output_is_an_error_without_a_traceback():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*PTXGEN, "isa", "add.f32"], stdout=full, stderr=PIPE)
    assert (done.returncode, done.stderr) == (2, b"OSError: [Errno 28] No space left on device\n")


def test_ctrl_c_ends_it_quietly_with_nothing_written(tmp_path):
    (tmp_path / "slow.py").write_text("print('started', flush=True)\nwhile True: pass")
    with subprocess.Popen(
        [*PTXGEN, *"gen slow.py:k -t sm_80 -o k.ptx".split()],
        cwd=tmp_path,
        stderr=PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job would ignore it.
    ) as process:
        assert process.stderr.readline() == b"started\n"
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait(), os.listdir(tmp_path)) == (b"", 130, ["slow.py"])


def in_terminal(line, **environment):
    master, slave = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
    with subprocess.Popen([*PTXGEN, *line.split()], stdout=slave, stderr=slave, env=environment):
        os.close(slave)
        shown = b""
        with suppress(OSError):
            while piece := os.read(master, 4096):
                shown += piece
    os.close(master)
    return shown.decode()


def test_colour_and_progress_are_for_a_terminal_alone(cli, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    Path("a.ptx").write_text(module("bar.sync 0;"))
    Path("b.ptx").write_text(module("bar.sync 1;"))
    assert "\x1b[32m+    bar.sync 1;" in in_terminal("diff a.ptx b.ptx")
    assert "\x1b" not in in_terminal("diff a.ptx b.ptx", NO_COLOR="1")
    assert "Generating" in in_terminal("gen absmax -t sm_80 -o out/")
    for line in ("diff a.ptx b.ptx", "gen absmax -t sm_80 -o out/", "--help", "gen --nonsense"):
        assert not re.search("\x1b|Generating", "".join(cli(line)[1:]))


def test_running_out_of_memory_is_a_refusal(cli, monkeypatch):
    monkeypatch.setattr("ptxgen.builder.kernel.Kernel.build", lambda *_, **__: bytearray(1 << 62))
    done = cli("gen absmax -t sm_80 -o out/")
    assert (done.code, "ran out of memory" in done.err) == (2, True)
