"""`ptxgen run`."""

import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ptxgen.cli.reports import print_profile, print_trace, profile_rows, trace_rows
from ptxgen.cli.resolve import AsJson, DeviceName, say, sizes
from ptxgen.errors import InputError, KernelFault
from ptxgen.files import write_files
from ptxgen.isa.targets import Target
from ptxgen.progress import progress_bar

if TYPE_CHECKING:
    from ptxgen.runtime.device import Device


def run(
    case_file: Annotated[
        Path, typer.Argument(metavar="CASE.json", help="A case file: PTX, a launch and its arguments.")
    ],
    device: DeviceName = None,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="Look for races, undefined values and divergent barriers.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Sanitise, and also require the fences that compilers leave out.")
    ] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Count runs, bank conflicts and sectors by line.")] = False,
    trace: Annotated[str | None, typer.Option(metavar="%r1,%f2", help="Print each value of these registers.")] = None,
    thread: Annotated[str, typer.Option(metavar="X,Y,Z", help="The thread to trace.")] = "0",
    block: Annotated[str, typer.Option(metavar="X,Y,Z", help="The block of that thread.")] = "0",
    max_steps: Annotated[int | None, typer.Option(min=1, help="The simulator's limit on instructions.")] = None,
    sums: Annotated[
        str | None, typer.Option(metavar="exact|fast", help="Sum in the tensor cores as the chip does, or in f64.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save each buffer here, as argN.npy.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run the launch that a case file describes, and compare its buffers with the expected results."""
    from ptxgen.runtime.case import Case, Label
    from ptxgen.runtime.simulator import Simulator
    from ptxgen.sim.tracer import Trace

    if trace is None and (thread, block) != ("0", "0"):
        raise InputError("--thread and --block choose what to trace; name the registers with --trace.")
    traced = trace is not None and Trace(trace, sizes("--thread", thread), sizes("--block", block))
    case = Case.read(case_file)
    saved = {label: output / f"arg{label}.npy" for label in case.buffers} if output else {}
    if clashes := [path for path in saved.values() if path.resolve() in case.files]:
        raise InputError(f"{clashes[0]} is a file of the case, so it is not replaced; give -o another folder.")
    options = {
        "sanitize": "strict" if strict else sanitize,
        "profile": profile,
        "trace": traced,
        "max_steps": max_steps,
        "sums": sums,
    }
    chosen = _device(device, case.program.target, {name: value for name, value in options.items() if value})

    def report(expected: dict[Label, str | None], fault: KernelFault | None = None) -> None:
        assignments, lines = (chosen.last_trace, chosen.last_profile) if isinstance(chosen, Simulator) else ([], {})
        if as_json:
            facts: dict[str, object] = {
                "ok": not (fault or any(expected.values())),
                "entry": case.entry,
                "device": chosen.name,
            }
            facts |= {"fault": fault and fault.as_json(), "differences": expected}
            print(json.dumps(facts | {"profile": profile_rows(lines), "trace": trace_rows(assignments)}, indent=2))
            return
        print_trace(assignments)
        if profile and not fault:
            print_profile(lines)

    try:
        with progress_bar(f"Running {case.entry}"), redirect_stdout(sys.stderr if as_json else sys.stdout):
            buffers = case.run(chosen)
    except KernelFault as fault:
        report({}, fault)  # The trace shows the way to it.
        raise
    write_files({path: _npy(buffers[label]) for label, path in saved.items()})

    differences = {
        label: buffer.expectation.difference(buffers[label])
        for label, buffer in case.buffers.items()
        if buffer.expectation
    }
    report(differences)
    for position, difference in differences.items():
        if difference:
            say(f"Argument {position}: {difference}")
    matched = sum(difference is None for difference in differences.values())
    say(f"Ran {case.entry} on {chosen}: {matched} of {len(differences)} expected buffers match.")
    raise typer.Exit(matched < len(differences))


def _device(name: str | None, target: Target, simulator_options: dict[str, Any]) -> "Device":
    from ptxgen.runtime.select import open_device, requested_name, requested_sums
    from ptxgen.runtime.simulator import Simulator

    if not simulator_options:
        return open_device(name, target)
    name = requested_name(name) or "sim"
    if name.startswith("cuda"):
        raise InputError(
            "--sanitize, --strict, --profile, --trace, --sums and --max-steps need the simulator; pass --device sim."
        )
    return Simulator(open_device(name, target).target, **{"sums": requested_sums(), **simulator_options})


def _npy(values: Any) -> bytes:
    import numpy as np

    from ptxgen.formats.dtypes import from_ml_dtypes

    file = io.BytesIO()
    np.save(file, values.view(f"u{values.itemsize}") if from_ml_dtypes(values.dtype) else values)
    return file.getvalue()
