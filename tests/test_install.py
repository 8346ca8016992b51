"""The core alone, installed outside the checkout. `make check-wheel` runs the wheel's tests."""

import os
import subprocess
import sys

import pytest
from support.paths import ROOT

pytestmark = pytest.mark.full

MATMUL = """
import sys
import numpy as np
import ptxgen
from ptxgen import ops

assert ptxgen.__file__.startswith(sys.prefix), ptxgen.__file__
x, w = np.random.default_rng(0).normal(size=(2, 40, 128)).astype("float32")
qx, qw = ops.quantize(x, "nvfp4", device="sim"), ops.quantize(w, "nvfp4", device="sim")
y = np.asarray(ops.matmul(qx, qw, device="sim"), float)
exact = np.asarray(ops.dequantize(qx), float) @ np.asarray(ops.dequantize(qw), float).T
print(np.linalg.norm(y - exact) / np.linalg.norm(exact))
"""
USERS_TEST = """
from ptxgen.kernels import absmax

def test_it(ptx_golden, device):
    ptx_golden(absmax.build(device.target))
"""


def succeed(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """Runs a command of a new environment, in a folder of its own, with none of this machine's tools in reach."""
    folder = tmp_path_factory.mktemp("user")
    if request.param == "wheel":
        succeed(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT)  # It makes the wheel from the sdist.
        (source,) = folder.glob("dist/*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    programs = folder / "venv/bin"
    succeed(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    succeed(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-compile", source, "pytest")

    def run(program, *arguments):
        environment = {"PATH": str(programs), "HOME": str(folder), "PTXGEN_DEVICE": "sim"}
        return subprocess.run(
            [programs / program, *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )

    run.folder = folder
    return run


def test_it_generates_and_runs_the_nvfp4_gemm_with_no_nvidia_package(installed):
    packages = [path.name for path in installed.folder.glob("venv/lib/*/site-packages/*.dist-info")]
    assert [name.partition("-")[0] for name in packages if name.startswith(("ptxgen", "cuda", "nvidia"))] == ["ptxgen"]
    done = installed("ptxgen", *"gen gemm_nvfp4 --target sm_120a --header -o gemm.ptx".split())
    assert done.returncode == 0, done.stderr
    assert "mxf4nvf4" in (installed.folder / "gemm.ptx").read_text()
    assert "gemm_nvfp4_load" in (installed.folder / "gemm.h").read_text()
    done = installed("python", "-c", MATMUL)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 2**-8  # The result is rounded to bf16.


@pytest.mark.parametrize(
    ("line", "extra"),
    [("gen absmax -t sm_80 --cubin -o k.ptx", "cuda"), ("quantize some/model -s nvfp4 -o out", "models")],
)
def test_a_missing_extra_is_named(installed, line, extra):
    done = installed("ptxgen", *line.split())
    assert (done.returncode, f"`{extra}` extra" in done.stderr) == (2, True), done.stderr


def test_pytest_finds_the_plugin(installed):
    (installed.folder / "test_mine.py").write_text(USERS_TEST)
    assert installed("pytest", "test_mine.py", "-k", "sim", "--ptx-update").returncode == 0
    assert ".entry absmax" in (installed.folder / "ptx_golden/test_mine/test_it[sim].ptx").read_text()
