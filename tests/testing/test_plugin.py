"""The plugin, in pytest runs of a user's project."""

import pytest

TESTS = """
import numpy as np
import pytest
from ptxgen import Ptr, f32, kernel

@kernel(block=32, grid=1)
def double(k, x: Ptr[f32]):
    value = k.ld(x + k.tid.x)
    k.st(x + k.tid.x, value + value)

@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_ptx(ptx_golden, target):
    ptx_golden(double.build(target))

class TestNamed:
    def test_two(self, ptx_golden):
        ptx_golden(double.build("sm_75"), "old")
        ptx_golden(double.build("sm_89").ptx, name="new")
"""
FILES = ["TestNamed.test_two@new.ptx", "TestNamed.test_two@old.ptx", "test_ptx[sm_80].ptx", "test_ptx[sm_90].ptx"]
OPTIONS = "-p ptxgen.testing -p xdist.plugin --import-mode=importlib --assert=plain".split()


class Project:
    def __init__(self, pytester):
        self.pytester, self.folder = pytester, pytester.path / "ptx_golden/test_mine"

    def write(self, text):
        self.pytester.makepyfile(test_mine=text)

    def run(self, *arguments):
        """Its exit code, and what it printed."""
        done = self.pytester.runpytest_inprocess(*OPTIONS, *arguments)
        return done.ret, done.stdout.str() + done.stderr.str()

    def files(self):
        return sorted(path.name for path in self.folder.iterdir())


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (project := Project(pytester)).write(TESTS)
    return project


@pytest.fixture
def pinned(project):
    assert project.run("--ptx-update")[0] == 0
    return project


def test_a_missing_file_fails_until_the_flag_writes_it(project):
    code, out = project.run()
    assert (code, "test_ptx[sm_80].ptx is missing" in out, project.folder.exists()) == (1, True, False)
    assert "golden files written" in project.run("--ptx-update")[1]
    assert (project.files(), project.run()[0]) == (FILES, 0)


def test_one_added_instruction_fails_with_one_changed_line(pinned):
    pinned.write(TESTS.replace("    k.st(", "    value = value * 3.0\n    k.st("))
    code, out = pinned.run("-k", "sm_80", "-rN")
    assert code == 1
    assert [line.split()[:2] for line in out.splitlines() if line.startswith(("+ ", "- "))] == [["+", "mul.rn.f32"]]
    assert "(+1 mul.rn.f32)" in out


def test_a_file_saved_on_windows_passes_and_is_left_alone_and_a_damaged_one_fails(pinned):
    path = pinned.folder / FILES[2]
    path.write_bytes(saved := path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert (pinned.run()[0], pinned.run("--ptx-update")[0], path.read_bytes()) == (0, 0, saved)
    path.write_text("<<<<<<< HEAD")
    code, out = pinned.run()
    assert (code, f"{FILES[2]}:1:" in out) == (1, True)
    assert (pinned.run("--ptx-update")[0], pinned.run()[0]) == (0, 0)


@pytest.mark.parametrize(
    ("checking", "updating"), [("", ""), ("-n 2", ""), pytest.param("", "-n 2", marks=pytest.mark.full)]
)
def test_orphans_fail_the_run_and_the_flag_deletes_just_them(pinned, checking, updating):
    (gone := pinned.folder.parent / "test_gone").mkdir()
    (gone / "test_a.ptx").touch()
    (pinned.folder / "notes.txt").touch()
    pinned.write(TESTS.replace(', "sm_90"', "").replace('ptx_golden(double.build("sm_75"), "old")', ""))
    code, out = pinned.run(*checking.split())
    listed = [line.rpartition("/")[2] for line in out.splitlines() if line.endswith(".ptx")]
    assert (code, listed) == (1, ["test_a.ptx", FILES[1], FILES[3]])
    assert pinned.run("--ptx-update", *updating.split())[0] == 0
    assert (pinned.files(), gone.exists()) == ([FILES[0], "notes.txt", FILES[2]], False)


@pytest.mark.parametrize(
    ("arguments", "old", "new"),
    [
        (["-k", "sm_80"], "", ""),
        (["test_mine.py::test_ptx[sm_80]"], "", ""),
        (["--collect-only"], "test_two", "test_renamed"),
        (["--setup-only"], "", ""),
        ([], "class TestNamed", "@pytest.mark.skip\nclass TestNamed"),
        ([], "import pytest", "import pytest; pytest.importorskip('absent')"),
        (
            ["--continue-on-collection-errors"],
            "    def test_two",
            "    @pytest.mark.parametrize('a', [1])\n    def test_two",
        ),
        (["-x"], "    value = k", "    assert False; value = k"),
    ],
    ids=["-k", "node", "collect-only", "setup-only", "skip", "module-skip", "class-error", "failure"],
)
def test_a_test_that_did_not_run_to_its_end_keeps_its_files(pinned, arguments, old, new):
    pinned.write(TESTS.replace(old, new))
    pinned.run("--ptx-update", *arguments)
    assert pinned.files() == FILES


def test_a_rerun_of_the_last_failures_keeps_the_other_files(pinned):
    (pinned.folder / FILES[2]).unlink()
    assert (pinned.run()[0], pinned.run("--lf", "--ptx-update")[0], pinned.files()) == (1, 0, FILES)


def test_any_id_or_name_gets_a_file_of_its_own_inside_the_folder(project):
    names = ["../../up", "a/b", "a\\b", "a_b", "a@b", "é", "x" * 300, "x" * 301]
    project.write(
        TESTS.split("@pytest")[0] + f"@pytest.mark.parametrize('name', {names})\n"
        "def test_it(ptx_golden, name): ptx_golden(double.build('sm_80'), name)"
    )
    assert (project.run("--ptx-update")[0], project.run()[0]) == (0, 0)
    assert len(project.files()) == len(list(project.pytester.path.rglob("*.ptx"))) == 8


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ptx_golden(double)", "takes kernel.build(target)"),
        ("ptx_golden('hello')", "Expected '.version'"),
        ("[ptx_golden(double.build(t)) for t in ('sm_80', 'sm_90')]", "its own name="),
    ],
)
def test_a_misuse_is_named_even_while_updating(project, body, message):
    project.write(TESTS.split("@pytest")[0] + f"def test_it(ptx_golden): {body}")
    code, out = project.run("--ptx-update")
    assert (code, message in out) == (1, True)


ON_DEVICE = """
def test_runs(device):
    device.load(double.build(device.target)).launch(x := device.array(np.ones(32, "float32")))
    assert (x.numpy() == 2).all()
    print("ran on", device.name)

def test_reads_what_nothing_wrote(device):
    device.load(double.build(device.target)).launch(device.empty(32, "f32"))
"""


def test_the_device_is_the_sanitised_simulator_and_then_a_gpu(project, driver):
    project.write(TESTS.split("@pytest")[0] + ON_DEVICE)
    _, out = project.run("-s", "--ptx-target", "sm_89")
    assert ("ran on sim:sm_89" in out, "ran on cuda:0" in out) == (True, True)
    assert "FAILED test_mine.py::test_reads_what_nothing_wrote[sim]" in out
    assert "1 failed, 3 passed" in out
    assert "scheduler.py" not in out
    assert "scheduler.py" in project.run("--full-trace", "--tb=short", "-k", "wrote and sim")[1]


def test_without_a_gpu_its_half_is_skipped(project, driver):
    driver.state.gpus = 0
    project.write(TESTS.split("@pytest")[0] + ON_DEVICE)
    assert "1 passed, 1 skipped" in project.run("-k", "test_runs")[1]


def test_an_unknown_target_is_a_usage_error(project):
    code, out = project.run("--ptx-target", "sm_99")
    assert (code, "Unknown target 'sm_99'" in out) == (pytest.ExitCode.USAGE_ERROR, True)


UNFENCED = """
import numpy as np
from ptxgen import Ptr, kernel, u32

@kernel(block=1, grid=1)
def unfenced(k, x: Ptr[u32]):
    k.st(tile := k.shared(u32, 4), [k.mov(u32, 1)] * 4)
    k.st(x, 2)
    k.fence_proxy("async", space="shared::cta")
    k.cp_async_bulk(x, tile, 16)
    k.cp_async_bulk_commit_group()
    k.cp_async_bulk_wait_group(0)

def test_it(ptx_simulator):
    ptx_simulator.load(unfenced.build("sm_90")).launch(np.zeros(4, "u4"))
"""


def test_the_sanitiser_is_strict_only_where_the_project_asks(project):
    project.write(UNFENCED)
    assert project.run()[0] == 0
    project.pytester.makeini("[pytest]\nptx_strict = true")
    code, printed = project.run()
    assert (code, "no proxy fence" in printed) == (1, True)
