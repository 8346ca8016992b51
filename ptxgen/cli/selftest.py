"""`ptxgen selftest`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ptxgen.cli.replacing import require_replaceable
from ptxgen.cli.reports import progress_bar
from ptxgen.cli.resolve import AsJson, DeviceName, say
from ptxgen.errors import InputError
from ptxgen.files import write_files
from ptxgen.isa.targets import DEFAULT_TARGET

REPORT_FORMAT = 1

_SHOWN, _WITH_PTX = 10, 20


def selftest(
    device: DeviceName = None,
    only: Annotated[str, typer.Option(metavar="TEXT", help="Run the trials whose names hold this.")] = "",
    output: Annotated[Path, typer.Option("--output", "-o", help="The report.")] = Path("ptxgen-selftest.json"),
    as_json: AsJson = False,
) -> None:
    """Run every conversion, MMA layout and library kernel on the GPU, and compare with the simulator."""
    from ptxgen.diagnostics.machine import survey
    from ptxgen.diagnostics.selftest import all_trials, run_trials
    from ptxgen.runtime.select import open_device
    from ptxgen.runtime.simulator import Simulator

    require_replaceable(output, '"not_run"')
    chosen = open_device(device, DEFAULT_TARGET)
    gpu, machine = None if isinstance(chosen, Simulator) else chosen, survey()
    trials = {name: trial for name, trial in all_trials(chosen.target).items() if only in name}
    if not trials:
        raise InputError(f"No trial on {chosen.target} has {only!r} in its name; try conversion, matrix or kernel.")
    compared = f"{gpu} against the simulator, and that" if gpu else f"No GPU is tested: {chosen}"
    say(f"{compared} against the host's references, in {len(trials)} trials.")

    outcomes = []
    with progress_bar("Testing") as progress:
        for outcome in run_trials(trials, chosen.target, gpu):
            outcomes.append(outcome)
            progress(len(outcomes), len(trials))
    failures = [outcome for outcome in outcomes if outcome.problem]
    passed = Counter(outcome.name.partition(":")[0] for outcome in outcomes if not outcome.problem)
    report = {
        "format": REPORT_FORMAT,
        "gpu": gpu and gpu.name,
        "target": chosen.target.name,
        "only": only,
        "passed": passed,
        "not_run": len(trials) - len(outcomes),
        "failures": [{**each._asdict(), "ptx": each.ptx if n < _WITH_PTX else None} for n, each in enumerate(failures)],
        "machine": machine,
    }
    for failure in failures[:_SHOWN]:
        say(f"{failure.name}\n  {failure.problem}")
    left = f", and {report['not_run']} were not run after a fault" * bool(report["not_run"])
    say(f"{passed.total()} passed and {len(failures)} failed{left}.")
    write_files({output: json.dumps(report, indent=2).encode() + b"\n"})
    if as_json:
        print(json.dumps(report, indent=2))
    say(f"The report is {output}" + ("; attach it to a bug." if failures else "."))
    raise typer.Exit(bool(failures))
