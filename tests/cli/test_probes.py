"""Recording and replaying probes. The stand-in's GPU is the simulator, so only `tests/recordings` can witness bits."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.paths import ROOT

from ptxgen import Program, Simulator
from ptxgen.diagnostics.probes import all_probes
from ptxgen.diagnostics.recordings import Recording
from ptxgen.isa.targets import get_target
from ptxgen.toolchain.ptxas import assemble

NONE_YET = pytest.param(None, marks=pytest.mark.skip("no GPU's recording has been added to tests/recordings"))


def report():
    return json.loads(Path("ptxgen-selftest.json").read_text())


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/recordings/*.npz")) or [NONE_YET], ids=str)
def test_the_simulator_gives_the_bits_that_a_gpu_returned(cli, path):
    assert cli(f"selftest --replay {path}").code == 0, report()["failures"]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("sm_90a", 211),
        *(pytest.param(name, 29, marks=pytest.mark.full) for name in ("sm_75", "sm_90a", "sm_100a", "sm_120a")),
    ],
)
def test_the_probes_assemble_and_read_nothing_that_is_undefined(name, step):
    probes, sim = list(all_probes(get_target(name))), Simulator(name, sanitize="strict")
    assert len({probe.name for probe in probes}) == len(probes) > 1000
    for probe in [*probes[::step], next(probe for probe in reversed(probes) if "mma" in probe.name)]:
        assert assemble(Program(probe.ptx, "probe.ptx")).cubin
        assert probe.run(sim).shape == probe.blank.shape
    division = next(probe for probe in probes if probe.name.startswith("div.s32"))
    assert {0, 2**31, 2**32 - 1} <= set(division.inputs[1].tolist())


def test_a_recording_replays_without_its_gpu_and_one_wrong_bit_is_found(cli, driver):
    assert cli("selftest -d cuda --record card.npz --only 'probe: copysign'").code == 0
    assert (report()["passed"], report()["gpu"], len(driver.launches)) == ({"probe": 2}, "cuda:0", 2)
    assert cli("selftest --replay card.npz").code == 0
    assert (report()["gpu"], report()["probes"]["recorded_on"], len(driver.launches)) == (None, "Stand-in GPU", 2)

    recording = Recording.read(Path("card.npz"))
    (probe, out), (other, wrong) = recording.results
    a, b = probe.inputs.astype("u4")
    assert out[0].tolist() == (a & 0x80000000 | b & 0x7FFFFFFF).tolist()
    wrong[0, 7] ^= 1
    changed = [(probe, out), (other, wrong), (other._replace(name="sin.approx.f32"), wrong)]
    Path("changed.npz").write_bytes(recording._replace(results=changed).to_bytes())
    assert cli("selftest --replay changed.npz").code == 1
    (failure,) = report()["failures"]
    assert failure["problem"].startswith(f"1 of 256 results differ; for {other.inputs[0, 7]:#x}, ")
    assert list(report()["probes"]["approximate"]) == ["probe: sin.approx.f32"]

    whole = Path("card.npz").read_bytes()
    for damaged in (whole[:-30], whole[:200] + b"?" * 9 + whole[209:], b"notes"):
        Path("card.npz").write_bytes(damaged)
        assert "is not a whole recording" in cli("selftest --replay card.npz").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--record new.npz", "cannot make one"),
        ("--record mine.npz -d cuda", "not written by ptxgen"),
        ("--replay mine.npz", "it holds no probe"),
        ("--replay mine.npz -d sim", "leave out"),
        ("--record new.npz -o new.npz", "a file each"),
    ],
)
def test_nothing_but_a_gpu_records_and_nothing_is_lost(cli, options, message):
    np.savez("mine.npz", x=1)
    code, _, err = cli(f"selftest {options}")
    assert (code, message in err, Path("new.npz").exists(), np.load("mine.npz").files) == (2, True, False, ["x"])
