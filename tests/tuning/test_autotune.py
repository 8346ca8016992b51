"""The autotuner and the timing function. The stand-in driver counts each launch as a millisecond."""

import tomllib

import numpy as np
import pytest
from support.samples import add, load

from ptxgen import Ptr, Reg, Simulator, f32, kernel, u32
from ptxgen.errors import DriverError, InputError, NoGpuError, ToolError
from ptxgen.tuning import Times, autotune, measure, search

STEP = 1.0


@kernel(block=lambda threads, **_: threads)
def bump(k, x: Ptr[f32], count: Reg[u32], *, threads: int = 32, step: float = 0.0, room: int = 0):
    assert threads != 33, "an odd block"
    if room:
        k.st(k.shared(u32, room, dynamic=True), count)
    i = k.ctaid.x * threads + k.tid.x
    k.ret(when=i >= count)
    k.st(x + i, k.ld(x + i) + (step or STEP))


@kernel(block=32, max_registers=24)
def hoard(k, x: Ptr[f32], *, live: int):
    values = [k.ld(x + i + k.tid.x) for i in range(live)]
    k.bar_sync()
    for i, value in enumerate(values):
        k.st(x + i + k.tid.x, value * value)


def tune(device, choices, count=128, **options):
    x = options.pop("x", None) or device.array(np.ones(count, "f4"))
    return autotune(bump, choices, [x, count], grid=lambda params: -(-count // params["threads"]), **options)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PTXGEN_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def times(monkeypatch):
    """The medians that the next candidates are given, after one real launch each."""
    queue = []

    def timed(gpu, work, runs):
        work()
        return Times(queue.pop(0), 0, 9)

    monkeypatch.setattr(search, "time_on", timed)
    return queue


def test_the_fastest_of_those_that_build_fit_and_agree_is_chosen(gpu, times, capsys):
    times += [5, 3, 4]
    choices = [{"threads": 32}, {"threads": 33}, {"threads": 2048}, {"room": 1 << 20}, {"step": 2.0}]
    x = gpu.array(np.ones(128, "f4"))
    result = tune(gpu, [*choices, {"threads": 64}, {"step": 1.001}, {"threads": 64}], x=x)
    assert (result.params, result.timed, result.checked, result.cached) == ({"threads": 64}, True, True, False)
    reasons = [each.dropped for each in result.candidates]
    assert [reason is None for reason in reasons] == [True, False, False, False, False, True, True]
    assert all(
        word in reason for word, reason in zip(["odd block", "2048", "shared", "3.0"], reasons[1:5], strict=True)
    )
    assert x.numpy().tolist() == [1] * 128
    assert "* threads=64" in capsys.readouterr().err


def test_a_candidate_that_spills_is_dropped(sim, gpu, monkeypatch):
    def dropped(device, **options):
        result = autotune(hoard, {"live": [64, 2]}, [device.zeros(96, "f32")], grid=1, runs=1, **options)
        return [each.dropped for each in result.candidates]

    def absent(name):
        raise ToolError(name)

    assert "It spills" in dropped(sim)[0]
    assert dropped(sim, allow_spills=True) == [None, None]
    monkeypatch.setattr(search, "get_assembler", absent)
    assert ["spills" in (reason or "") for reason in dropped(gpu)] == [True, False]


def test_the_choice_is_kept_by_gpu_problem_and_code(driver, gpu, times, monkeypatch, tmp_path):
    def measured(**options):
        times[:] = [5, 4]
        result = tune(gpu, {"threads": [32, 64]}, **options)
        assert (result.params, result.cached) == ({"threads": 64}, bool(times))
        return not result.cached

    assert [measured(), measured(), measured(count=64), measured(cache=False)] == [True, False, True, True]
    monkeypatch.setitem(globals(), "STEP", 2.0)
    assert [measured(), measured()] == [True, False]
    monkeypatch.setattr(gpu._backend.context, "name", "Another GPU")
    assert measured()
    for damage in (b"", b"\xff" * 99):
        for entry in (tmp_path / "cache/tuned").iterdir():
            entry.write_bytes(damage)
        assert measured()


def test_without_a_gpu_the_candidates_are_listed_and_nothing_is_timed(capsys, tmp_path):
    sim = Simulator(profile=True)
    result = tune(sim, {"threads": np.array([33, 64, 32]), "step": 1.0})
    assert (result.params, result.timed, sim.last_profile) == ({"threads": 64, "step": 1.0}, False, {})
    assert "Nothing was timed" in (table := capsys.readouterr().err)
    assert "µs" not in table
    with pytest.raises(InputError, match="no choice to write"):
        result.write(tmp_path / "kernels.toml")
    checked = tune(Simulator(sanitize=True), {"step": [1.0, 1.5]}, check=True, quiet=True)
    assert ("disagrees" in checked.candidates[1].dropped, capsys.readouterr().err) == (True, "")


def test_the_choice_goes_into_a_build_file_that_gen_takes(cli, gpu, times, tmp_path):
    times += [5, 4]
    result, path = tune(gpu, {"threads": [32, 64]}), tmp_path / "kernels.toml"
    result.write(path)
    assert cli(f"gen {path} -o built").code == 0
    assert gpu.load_best("built", "bump").manifest.params["threads"] == 64
    text = (
        '# Mine.\r\ntargets = ["sm_80"]\r\n[kernels.fast]\r\nkernel = "a.py:bump"\r\nparams = {step = 2.0}  # Why.\r\n'
    )
    path.write_text("\ufeff" + text + "[kernels.quantize]\n")
    result.write(path, "fast")
    assert tomllib.loads(kept := path.read_text())["kernels"]["fast"]["params"] == {"step": 2, "threads": 64}
    assert ("# Mine." in kept, "# Why." in kept) == (True, True)
    for name, message in [("quantize", "builds quantize, not"), ("a b", "use a letter")]:
        with pytest.raises(InputError, match=message):
            result.write(path, name)
    assert path.read_text() == kept
    path.write_text("notes")
    with pytest.raises(InputError, match="not a TOML build file"):
        result.write(path)


def test_a_fault_names_its_candidate(driver, gpu):
    with pytest.raises(DriverError, match="The candidate threads=32 faulted"):
        autotune(bump, {"threads": [32]}, [256, 32], grid=1, device=gpu)


@pytest.mark.parametrize(
    ("choices", "options", "message"),
    [
        ({"thread": [32]}, {}, "Did you mean 'threads'"),
        ({"threads": []}, {}, "at least one choice"),
        ([32, 64], {}, "at least one choice"),
        ({"threads": range(10**12), "room": range(99)}, {}, "more than 1024"),
        ({"threads": [33]}, {}, "Every candidate was dropped.*\n  threads=33: AssertionError an odd block"),
        ({}, {"runs": 0}, "runs must be"),
        ({}, {"tolerance": -1}, "tolerance must be"),
        ({}, {"outputs": ["x"]}, "Output 0 must be an array"),
    ],
)
def test_bad_input_is_refused(sim, choices, options, message):
    with pytest.raises(InputError, match=message):
        tune(sim, choices, **options)


def test_measure_times_the_work_alone_and_only_on_a_gpu(driver, gpu):
    x = gpu.zeros(32, "f32")
    work = load(gpu, add).prepare(x, x, 1.0, 32, grid=1)
    assert measure(lambda: (work(), work()), runs=3, device=gpu) == (2000, 2000, 2000)
    assert x.numpy()[0] == 2 * (5 + 3)
    with pytest.raises(NoGpuError, match="Nothing is timed on sim"):
        measure(work)
    with pytest.raises(InputError, match="takes a function"):
        measure(None, device=gpu)
