"""`ptxgen selftest`."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import typer

from ptxgen.cli.replacing import require_replaceable
from ptxgen.cli.resolve import AsJson, DeviceName, say
from ptxgen.errors import DriverError, InputError, NoGpuError
from ptxgen.files import write_files
from ptxgen.isa.targets import DEFAULT_TARGET, Target
from ptxgen.progress import progress_bar

if TYPE_CHECKING:
    from ptxgen.diagnostics.recordings import Recording
    from ptxgen.diagnostics.selftest import Outcome

REPORT_FORMAT = 1

_SHOWN, _WITH_PTX = 10, 20
_Item = TypeVar("_Item")


class _Run(NamedTuple):
    gpu: str | None
    target: Target
    outcomes: "list[Outcome]"
    not_run: int
    probes: dict[str, Any] | None = None


def selftest(
    device: DeviceName = None,
    only: Annotated[str, typer.Option(metavar="TEXT", help="Run only the trials whose names contain this text.")] = "",
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the JSON report.")] = Path(
        "ptxgen-selftest.json"
    ),
    as_json: AsJson = False,
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Run the probes instead: save the GPU's bits here, and replay them."),
    ] = None,
    replay: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Compare the simulator with a recording. It needs no GPU.")
    ] = None,
) -> None:
    """Run every conversion, MMA layout and library kernel on the GPU, and compare with the simulator."""
    from ptxgen.diagnostics.machine import survey
    from ptxgen.diagnostics.recordings import Recording

    require_replaceable(output, '"not_run"')
    if replay and (record or device):
        raise InputError("--replay runs on the simulator of the recording's target; leave out --record and --device.")
    if record and record.resolve() == output.resolve():
        raise InputError("The recording and the report need a file each; give -o another name.")
    machine = survey()
    if replay:
        run = _replay(Recording.read(replay), only)
    else:
        run = _record(device, only, record) if record else _trials(device, only)

    failures = [outcome for outcome in run.outcomes if outcome.problem]
    passed = Counter(outcome.name.partition(":")[0] for outcome in run.outcomes if not outcome.problem)
    report = {
        "format": REPORT_FORMAT,
        "gpu": run.gpu,
        "target": run.target.name,
        "only": only,
        "passed": passed,
        "not_run": run.not_run,
        "failures": [{**each._asdict(), "ptx": each.ptx if n < _WITH_PTX else None} for n, each in enumerate(failures)],
        "machine": machine,
        **({"probes": run.probes} if run.probes else {}),
    }
    for failure in failures[:_SHOWN]:
        say(f"{failure.name}\n  {failure.problem}")
    left = f", and {run.not_run} were not run after a fault" * bool(run.not_run)
    say(f"{passed.total()} passed and {len(failures)} failed{left}.")
    write_files({output: json.dumps(report, indent=2).encode() + b"\n"})
    if as_json:
        print(json.dumps(report, indent=2))
    say(f"The report is {output}" + ("; attach it to a bug." if failures else "."))
    raise typer.Exit(bool(failures))


def _with_progress(title: str, items: Iterable[_Item], total: int) -> list[_Item]:
    done = []
    with progress_bar(title) as progress:
        for item in items:
            done.append(item)
            progress(len(done), total)
    return done


def _trials(device: str | None, only: str) -> _Run:
    from ptxgen.diagnostics.selftest import all_trials, run_trials
    from ptxgen.runtime.select import open_device
    from ptxgen.runtime.simulator import Simulator

    chosen = open_device(device, DEFAULT_TARGET)
    gpu = None if isinstance(chosen, Simulator) else chosen
    trials = {name: trial for name, trial in all_trials(chosen.target).items() if only in name}
    if not trials:
        raise InputError(f"No trial on {chosen.target} has {only!r} in its name; try conversion, matrix or kernel.")
    compared = f"{gpu} against the simulator, and that" if gpu else f"No GPU is tested: {chosen}"
    say(f"{compared} against the host's references, in {len(trials)} trials.")
    outcomes = _with_progress("Testing", run_trials(trials, chosen.target, gpu), len(trials))
    if gpu:
        say("To hold the simulator to this GPU's exact bits, run: ptxgen selftest --record recording.npz")
    return _Run(gpu.name if gpu else None, chosen.target, outcomes, len(trials) - len(outcomes))


def _record(device: str | None, only: str, path: Path) -> _Run:
    """A probe that the driver refuses, as an old one does new instructions, is left out of the recording."""
    from ptxgen.diagnostics.probes import all_probes
    from ptxgen.diagnostics.recordings import Recording
    from ptxgen.diagnostics.selftest import Outcome
    from ptxgen.driver.status import STICKY
    from ptxgen.runtime.cuda import Gpu
    from ptxgen.runtime.select import get_device, requested_name

    require_replaceable(path, "|launch.npy")
    if not isinstance(gpu := get_device(requested_name(device) or "cuda"), Gpu):
        raise NoGpuError(f"A recording is what hardware returned, so {gpu} cannot make one; pass --device cuda.")
    probes = [probe for probe in all_probes(gpu.target) if only in f"probe: {probe.name}"]
    if not probes:
        raise InputError(f"No probe on {gpu.target} has {only!r} in its name; try an instruction, such as div or mma.")
    recording, refused, faults = Recording(gpu._backend.context.name, []), {}, []
    with progress_bar("Recording") as progress:
        for done, probe in enumerate(probes, 1):
            try:
                recording.results.append((probe, probe.run(gpu)))
            except DriverError as error:
                if error.status in STICKY:
                    faults.append(Outcome(f"probe: {probe.name}", error.render(), probe.ptx))
                    break
                refused[probe.name] = error.message
            progress(done, len(probes))
    if not recording.results:
        raise DriverError(f"No probe ran on {gpu}.\n{faults[0].problem if faults else next(iter(refused.values()))}")
    write_files({path: recording.to_bytes()})
    say(f"{path} holds {len(recording.results)} probes" + f"; the driver refused {len(refused)}" * bool(refused) + ".")
    run = _replay(recording, "")
    return _Run(
        gpu.name, run.target, faults + run.outcomes, len(probes) - done, {**(run.probes or {}), "refused": refused}
    )


def _replay(recording: "Recording", only: str) -> _Run:
    from ptxgen.diagnostics.recordings import is_approximate, replay

    results, target = [each for each in recording.results if only in f"probe: {each[0].name}"], recording.target
    if not results:
        raise InputError(f"No probe of the recording has {only!r} in its name.")
    say(f"The simulator against what {recording.gpu} ({target}) returned, in {len(results)} probes.")
    outcomes = _with_progress("Replaying", replay(results, target), len(results))
    inexact = {each.name: each.problem for each in outcomes if each.problem and is_approximate(each.name)}
    if inexact:
        say(f"{len(inexact)} approximate instructions differ, which is allowed; the report lists them.")
    others = [outcome for outcome in outcomes if outcome.name not in inexact]
    return _Run(None, target, others, 0, {"recorded_on": recording.gpu, "approximate": inexact})
