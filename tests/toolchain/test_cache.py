import os
import signal
import subprocess
import sys

import pytest
from attrs import evolve
from support.paths import ROOT
from support.samples import add

from ptxgen.errors import ToolError
from ptxgen.isa.targets import get_target
from ptxgen.toolchain import cache
from ptxgen.toolchain.assemblers import get_assembler
from ptxgen.toolchain.ptxas import assemble

SM_80, PROGRAM = get_target("sm_80"), add.build("sm_80")
IN_A_PROCESS = """from support.samples import add
from ptxgen.toolchain import assemblers, cache
program = add.build("sm_80")
print(cache.cached_assembly(assemblers.get_assembler("ptxas"), program, program.target).cubin.hex())"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PTXGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    return tmp_path / "cubins"


@pytest.fixture
def runs(folder):
    """How many times ptxas has run, after asking the cache once more."""
    made = []

    def ask(program=PROGRAM, target=SM_80, **changes):
        counted = get_assembler("ptxas")._replace(assemble=lambda *given: made.append(1) or assemble(*given), **changes)
        assert (
            cache.cached_assembly(counted, program, target).cubin == assemble(program, target).cubin
            or program.has_line_info
        )
        return len(made)

    return ask


def test_the_key_is_everything_that_changes_a_cubin(runs):
    assert [runs(), runs(), runs(evolve(PROGRAM, source="elsewhere.ptx"))] == [1, 1, 1]
    assert runs(evolve(PROGRAM, ptx=PROGRAM.ptx.replace("add.rn", "sub.rn"))) == 2
    assert [runs(target=get_target("sm_89")), runs(PROGRAM.with_line_info())] == [3, 4]
    assert [runs(build="another"), runs(name="nvjitlink"), runs()] == [5, 6, 6]


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-1], lambda d: d[:900] + b"?" + d[901:], bytes.upper])
def test_a_damaged_entry_is_rebuilt(folder, runs, damage):
    runs()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [runs(), runs()] == [2, 2]


def test_an_entry_under_anothers_name_is_not_believed(folder, runs):
    runs(), runs(target=get_target("sm_89"))
    first, second = folder.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])
    assert runs() == 3


def test_a_folder_that_cannot_be_written_only_costs_time(folder, runs):
    folder.write_text("in the way")
    assert [runs(), runs()] == [1, 2]


def test_processes_fill_it_at_once(folder):
    processes = [subprocess.Popen([sys.executable, "-c", IN_A_PROCESS], stdout=subprocess.PIPE) for _ in range(4)]
    assert {bytes.fromhex(process.communicate()[0].decode()) for process in processes} == {assemble(PROGRAM).cubin}
    assert len(list(folder.iterdir())) == 1


def test_a_kill_in_the_middle_of_a_write_leaves_only_a_draft_which_is_swept_up(folder, runs):
    dying = """import os, pathlib
def half(path, data):
    open(path, "wb", 0).write(data[: len(data) // 2]), os.kill(os.getpid(), 9)
pathlib.Path.write_bytes = half
"""
    assert subprocess.run([sys.executable, "-c", dying + IN_A_PROCESS]).returncode == -signal.SIGKILL
    (draft,) = folder.iterdir()
    os.utime(draft, (0, 0))
    assert [runs(), runs(), draft.exists()] == [1, 1, False]


def test_the_entries_used_longest_ago_make_room(folder, runs, monkeypatch):
    runs()
    (oldest,) = folder.iterdir()
    os.utime(oldest, (0, 0))
    (folder / "notes.txt").write_text("not ours")
    monkeypatch.setattr(cache, "MAX_BYTES", oldest.stat().st_size * 3 // 2)
    runs(target=get_target("sm_89"))
    assert (oldest.exists(), len(list(folder.iterdir()))) == (False, 2)


def test_nvjitlink_reports_usage_and_errors_as_ptxas_does():
    link = get_assembler("nvjitlink").assemble
    assert link(PROGRAM, SM_80).usage == assemble(PROGRAM).usage
    with pytest.raises(ToolError, match=r"(?s)nvJitLink refused it for sm_80.*globl"):
        link(evolve(PROGRAM, ptx=PROGRAM.ptx.replace("ld.global", "ld.globl")), SM_80)
