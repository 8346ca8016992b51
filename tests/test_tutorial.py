"""The manual, followed as a new user would."""

import ctypes
import re
from pathlib import Path

import numpy as np
from support.native import host_library
from support.pages import blocks, save_files
from support.paths import ROOT

TUTORIAL, SHIPPING = ROOT / "docs/first-kernel.md", ROOT / "docs/shipping.md"


def follow(cli, page):
    save_files(page, Path())
    lines = [line.partition("#")[0] for block in blocks(page, "sh") for line in block.splitlines()]
    assert {cli(line.removeprefix("ptxgen")).code for line in lines} == {0}


def test_the_tests_pass_and_find_each_mistake_as_the_page_says(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    save_files(TUTORIAL, pytester.path)
    options, kernel = ["-p", "ptxgen.testing", "-k", "not gpu"], pytester.path / "centre.py"
    pytester.runpytest_inprocess(*options, "--ptx-update").assert_outcomes(passed=2)
    source, said = kernel.read_text(), ""
    mistakes = re.findall(r"^\| `(.+)` \| `(.+)` \| `(.+)` \|$", TUTORIAL.read_text(), re.MULTILINE)
    assert len(mistakes) == 3
    for old, new, message in mistakes:
        kernel.write_text(source.replace(old, new))
        done = pytester.runpytest_inprocess(*options)
        done.assert_outcomes(failed=2)
        assert message in done.stdout.str()
        said += done.stdout.str()
    assert re.sub(r"\d", "", blocks(TUTORIAL, "diff")[0]) in re.sub(r"\d", "", said)


def test_the_kernel_runs_from_c(cli, driver, gpu):
    follow(cli, TUTORIAL)
    library = host_library(driver, blocks(TUTORIAL, "c")[0], "-I.")
    out, x, bias = gpu.zeros((2, 2), "bf16"), gpu.array(np.float32([[1, 2], [8, 3]])), gpu.array(np.float32([0, 1]))
    assert library.centre_once(*(ctypes.c_uint64(array.address) for array in (out, x, bias)), 2, 2) == 0
    assert out.numpy().tolist() == [[-1, 1], [2, -2]]


def test_the_build_file_builds(cli):
    follow(cli, SHIPPING)
    assert sorted(path.name for path in Path("build").glob("*.h")) == ["quantize_nvfp4.h", "to_mxfp4.h"]
    assert "scheme=mxfp4, dtype=f32" in Path("build/sm_90a/to_mxfp4.ptx").read_text()
