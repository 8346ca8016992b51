"""`ptxgen bench --all`."""

import json
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import workers

from ptxgen import ops
from ptxgen.diagnostics.scoreboard import measuring, report, timing
from ptxgen.diagnostics.scoreboard.cases import Case, Contest, Maker
from ptxgen.diagnostics.scoreboard.supervising import measure
from ptxgen.errors import PtxgenError

SETTINGS = report.Settings("sim", (), True, 2, 60)


def rows_of(monkeypatch, *cases, timed=False):
    """Runs a worker in this process."""
    known = {}
    monkeypatch.setattr(measuring, "all_cases", lambda small: cases)
    worker = measuring.Worker(SETTINGS, known, lambda message: None)
    worker._is_timed = timed
    worker.run()
    return [report.row_of(case.name, known) for case in cases]


def doubling(make, ours):
    peers = {"broken": lambda x: 1 / 0, "slow": lambda x: lambda: x + x, "fast": lambda x: lambda: 2 * x}
    return Contest([make.normal(8)], lambda x: lambda: ours(x), peers, lambda x: 2 * x, nbytes=32)


def test_a_wrong_result_or_a_failing_case_or_peer_loses_nothing_else(monkeypatch):
    times = iter([5.0, 4.0, 3.0, 8.0, 6.0, 2.0])
    monkeypatch.setattr(timing, "in_graph", lambda calls: (next(times, 1.0), calls[0]()))
    monkeypatch.setattr(timing, "copy_rate", lambda *_: 16.0)
    monkeypatch.setattr(torch.cuda, "synchronize", list)
    sides = {
        "wrong": lambda x: 3 * x,
        "right": lambda x: x + x,
        "nan": lambda x: x * torch.nan,
        "raises": lambda x: x.no,
    }
    cases = [Case("no inputs", lambda make: 1 / 0, ()), *(Case(name, doubling, (f,)) for name, f in sides.items())]
    no_inputs, wrong, right, nan, raises = rows = rows_of(monkeypatch, *cases, timed=True)
    assert (right["microseconds"], right["speed"], right["floor_microseconds"], right["failed"]) == (8, 0.25, 2, None)
    assert "speed 0.25  floor 0.25  error 0.0e+00  | broken left out  | slow 6.0  | fast 2.0" in report.line_of(right)
    assert ("is wrong" in wrong["failed"], wrong["speed"], "is wrong" in nan["failed"]) == (True, None, True)
    assert ("ZeroDivisionError" in no_inputs["failed"], raises["peers"]["fast"]) == (True, {"microseconds": 1.0})
    json.dumps(rows, allow_nan=False)


def test_each_candidate_is_launched_checked_and_compared_with_the_default(monkeypatch, runners):
    def product(make):
        x, w = make.normal(24, 64), make.normal(32, 64)
        return Contest([w], lambda w: lambda: ops.matmul(x, w), {}, lambda w: x.float() @ w.float().T)

    times = iter([9.0, 6.0, 4.0])
    monkeypatch.setattr(timing, "in_graph", lambda calls: (next(times), calls[0]()))
    monkeypatch.setattr(timing, "copy_rate", lambda *_: 1.0)
    monkeypatch.setattr(torch.cuda, "synchronize", list)
    (row,) = rows_of(monkeypatch, Case("product", product, ()), timed=True)
    default, other = (each["kernel"] for each in row["candidates"])
    assert [str(runner.launch) for runner in runners] == [default] * 4 + [other] * 2
    assert (row["default_over_best"], report.failures_of(row)) == (1.5, [])


def test_a_short_graph_is_made_longer_and_its_result_must_come_from_a_replay(monkeypatch):
    clock, made = count(), []

    def event(enable_timing):
        return SimpleNamespace(record=list, at=(at := next(clock)), elapsed_time=lambda end: 0.1 * (end.at - at))

    fakes = {"Stream": object, "CUDAGraph": lambda: SimpleNamespace(replay=list), "Event": event, "synchronize": list}
    for name, fake in (fakes | {"stream": nullcontext, "graph": lambda graph, stream: nullcontext()}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    microseconds, result = timing.in_graph([lambda: made.append(1) or torch.ones(2)] * 2)
    assert (microseconds, len(made), result.tolist()) == (pytest.approx(100 / 20), 2 * (4 + 20), [0, 0])
    assert timing.on_host([lambda: 7])[1] == 7
    assert timing.copy_rate("cpu", 64) == pytest.approx(128 / 5)


def test_after_a_crash_or_a_hang_another_process_goes_on():
    known, settings = {}, SETTINGS._replace(only=("crash", "first", "hang", "last"), seconds=2)
    list(measure(settings, workers.unreliable, known))
    crash, first, hang, last = known.values()
    assert first == last == {"error": 0.0, "microseconds": 1.0}
    assert ("code 7" in crash["failed"], "after 2 seconds" in hang["failed"], hang["error"]) == (True, True, 0.0)
    with pytest.raises(PtxgenError, match="without measuring anything"):
        list(measure(settings, workers.stillborn, {}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--all -d sim", "No time is printed without a GPU"),
        ("--all rmsnorm", "takes no kernel"),
        ("", "Name a kernel, or pass --all"),
        ("rmsnorm --small", "go with --all"),
        ("--all --small --only gemm", "The names begin with matmul"),
        ("--all --small -o mine.json", "was not written by ptxgen"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(cli, options, message):
    Path("mine.json").write_text("{}")
    done = cli(f"bench {options}")
    assert (done.code, message in done.err, [path.read_text() for path in Path().iterdir()]) == (2, True, ["{}"])


@pytest.mark.full
def test_every_small_case_is_right_on_the_simulator_and_none_has_a_time(cli, monkeypatch):
    monkeypatch.delenv("PTXGEN_SANITIZE")
    done = cli("bench --all --small --candidates 1 --device sim:sm_90a --json")
    document = json.loads(done.out)
    assert (done.code, document["complete"], document) == (0, True, json.loads(Path("ptxgen-bench.json").read_text()))
    assert [row["case"] for row in document["cases"]] == [case.name for case in measuring.all_cases(small=True)]
    assert {(row["microseconds"], row["error"] <= row["tolerance"]) for row in document["cases"]} == {(None, True)}


@pytest.mark.full
def test_at_full_size_each_case_has_its_references_shape():
    for case in measuring.all_cases(small=False):
        contest = case.contest(Maker("meta", 0), *case.arguments)
        first = contest.inputs[0]
        assert contest.checked(contest.ours(first)()).shape == contest.reference(first).shape, case.name


@pytest.mark.full
def test_a_gpu_times_a_small_case_and_its_peer(cli, ptx_gpu):
    if not torch.cuda.is_available():
        pytest.skip("it needs a CUDA build of torch")
    done = cli(f"bench --all --small --only embedding --device {ptx_gpu.name} --json")
    (row,) = json.loads(done.out)["cases"]
    assert (done.code, row["speed"] > 0, row["floor_microseconds"] > 0) == (0, True, True)
