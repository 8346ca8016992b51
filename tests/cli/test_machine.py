"""`doctor`, `selftest` and `bench`."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.paths import ROOT

from ptxgen import TARGETS
from ptxgen.diagnostics.selftest import all_trials, run_trials
from ptxgen.diagnostics.workloads import WORKLOADS
from ptxgen.isa.targets import get_target
from ptxgen.kernels import CATALOGUE
from ptxgen.runtime.cuda import Gpu
from ptxgen.sim.semantics import fragments
from ptxgen.toolchain.ptxas import assemble


def report():
    return json.loads(Path("ptxgen-selftest.json").read_text())


def test_doctor_lists_each_gpu_with_its_features(cli, driver):
    driver.state.gpus, driver.state.version, driver.state.sm[:3] = 3, 12080, [90, 120, 70]
    found = json.loads(cli("doctor --json").out)
    hopper, blackwell, volta = found["gpus"]
    assert found["driver"] == {"cuda": "12.8", "newest_ptx": "8.7"}
    assert (hopper["target"], "wgmma" in hopper["features"], "wgmma" in blackwell["features"]) == (
        "sm_90a",
        True,
        False,
    )
    assert "needs sm_75" in volta["problem"]
    assert Path(found["tools"]["ptxas"]["path"]).exists()
    assert "Stand-in GPU, sm_120a, 4 SMs, 1.0 GiB" in cli("doctor").out


def test_doctor_says_why_there_is_no_gpu(cli, driver):
    driver.state.gpus = 0
    code, out, _ = cli("doctor")
    assert (code, "CUDA_VISIBLE_DEVICES" in out, "run on the CPU simulator" in out) == (0, True, True)


@pytest.mark.full
def test_without_a_gpu_the_selftest_says_so_and_the_simulator_agrees_with_the_host(cli):
    code, _, err = cli("selftest")
    assert (code, err.startswith("No GPU is tested"), report()["gpu"], report()["failures"]) == (0, True, None, [])
    assert (report()["passed"]["conversion"], report()["passed"]["kernel"]) == (240, len(CATALOGUE))
    assert report()["passed"]["matrix"] > 400


@pytest.mark.parametrize(
    ("target", "step"),
    [
        ("sm_90a", 23),
        ("sm_120a", 29),
        *(
            pytest.param(t.name, 1, marks=pytest.mark.full)
            for t in TARGETS
            if t.name in ("sm_75", "sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a")
        ),
    ],
)
def test_the_trials_assemble_and_pass(target, step):
    trials = dict(list(all_trials(get_target(target)).items())[::step])
    assert [outcome[:2] for outcome in run_trials(trials, get_target(target), None) if outcome.problem] == []
    assert all(assemble(make().program).cubin for make in trials.values())


def test_the_selftest_passes_on_a_gpu(cli, device):
    if not isinstance(device, Gpu):
        pytest.skip("this is the simulator")
    assert cli("selftest --device cuda").code == 0, report()["failures"]


def test_a_wrong_simulator_is_found(cli, monkeypatch):
    right = fragments.operand_bytes
    monkeypatch.setattr(fragments, "operand_bytes", lambda registers, halves: right(registers[::-1], halves))
    assert cli("selftest --only m16n8k16.row.col.f32.bf16").code == 1
    assert all(failure["problem"].startswith("On the simulator") for failure in report()["failures"])


def test_a_gpu_that_differs_is_reported_with_the_ptx(cli, driver, monkeypatch):
    assert cli("selftest -d cuda --only nvfp4").code == 0
    assert (report()["gpu"], len(driver.launches)) == ("cuda:0", sum("nvfp4" in name for name in CATALOGUE))
    driver.state.idle = 1
    monkeypatch.setattr("ptxgen.runtime.array.np.empty", np.zeros)
    code, _, err = cli("selftest -d cuda --only 'f32 to e4m3'")
    assert (code, "3 failed" in err, "attach it to a bug" in err) == (1, True, True)
    assert "On the GPU" in report()["failures"][0]["problem"]
    assert "cvt.rn.satfinite.e4m3x2.f32" in report()["failures"][0]["ptx"]


def test_the_selftest_stops_when_the_context_is_lost(cli, driver, gpu):
    driver.state.sticky = 700
    assert cli("selftest -d cuda --only 'f32 to e4m3'").code == 1
    assert (len(report()["failures"]), report()["not_run"]) == (1, 2)


def test_every_library_kernel_has_a_workload():
    assert WORKLOADS.keys() == CATALOGUE.keys()


def test_bench_times_the_kernel_alone_between_its_events(cli, driver):
    code, out, err = cli("bench gemm_nvfp4 -d cuda --shape 8,8,64 -p tile_n=128 --runs 3 --json")
    # The stand-in counts each piece of work as a millisecond, so the clearing of the cache is left out.
    assert json.loads(out)["microseconds"]["gemm_nvfp4"] == {"median": 1000, "fastest": 1000, "slowest": 1000}
    assert (code, len(driver.launches), json.loads(out)["operations"]) == (0, 5 + 3, 2 * 8 * 8 * 64)
    assert "torch is left out" in err or "torch _scaled_mm" in out


def test_bench_takes_a_users_kernel_with_its_arguments(cli, driver):
    line = f"bench {ROOT}/tests/support/samples.py:add -d cuda --runs 1"
    assert "--grid BLOCKS --arg OUT --arg X --arg VALUE --arg COUNT" in cli(line).err
    assert "takes a count of elements" in cli(f"{line} --grid 1 -a many -a 32 -a 0.5 -a 32").err
    assert "1000.0 µs" in cli(f"{line} --grid 1 -a 32 -a 32:float32 -a 0.5 -a 32").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-d sim", "No time is printed without a GPU"),
        ("-d cuda:3", "No time is printed without a GPU"),
        ("-d cuda --shape 8,8", "is 3 sizes"),
        ("-d cuda --shape 8,8,8", "multiple of 32"),
    ],
)
def test_bench_refuses_to_print_a_time(cli, driver, options, message):
    code, out, err = cli(f"bench gemm_nvfp4 {options}")
    assert (code, out, message in err) == (2, "", True)


def test_bench_takes_the_shape_of_an_array_for_a_described_map(cli, driver):
    Path("mine.py").write_text(
        "from ptxgen import *\n@kernel(block=32)\n"
        "def f(k, x: TensorMap):\n    k.describe(x, element=b16, box=(8, 64), swizzle=128)"
    )
    assert "1000.0 µs" in cli("bench mine.py:f -d cuda --runs 1 --grid 1 -a 256x64").out
