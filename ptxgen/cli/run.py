"""`ptxgen run`."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ptxgen.cli.reports import print_profile, print_trace
from ptxgen.cli.resolve import DeviceName, say, sizes
from ptxgen.errors import InputError
from ptxgen.files import write_files
from ptxgen.isa.targets import Target

if TYPE_CHECKING:
    from ptxgen.runtime.device import Device


def run(
    case_file: Annotated[Path, typer.Argument(metavar="CASE.json", help="The PTX, the launch and its arguments.")],
    device: DeviceName = None,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="Look for races, undefined values and divergent barriers.")
    ] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Count runs, bank conflicts and sectors by line.")] = False,
    trace: Annotated[str | None, typer.Option(metavar="%r1,%f2", help="Print each value of these registers.")] = None,
    thread: Annotated[str, typer.Option(metavar="X,Y,Z", help="The thread to trace.")] = "0",
    block: Annotated[str, typer.Option(metavar="X,Y,Z", help="The block of that thread.")] = "0",
    max_steps: Annotated[int | None, typer.Option(min=1, help="The simulator's limit on instructions.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save each buffer here, as argN.npy.")] = None,
) -> None:
    """Launch a case, and compare its buffers with what it expects."""
    from ptxgen.runtime.case import Buffer, Case
    from ptxgen.runtime.simulator import Simulator
    from ptxgen.sim.tracer import Trace

    if trace is None and (thread, block) != ("0", "0"):
        raise InputError("--thread and --block choose what to trace; name the registers with --trace.")
    traced = trace is not None and Trace(trace, sizes("--thread", thread), sizes("--block", block))
    case = Case.read(case_file)
    options = {"sanitize": sanitize, "profile": profile, "trace": traced, "max_steps": max_steps}
    chosen = _device(device, case.program.target, {name: value for name, value in options.items() if value})
    try:
        buffers = case.run(chosen)
    finally:
        if isinstance(chosen, Simulator) and traced:  # It shows the way to a fault, too.
            print_trace(chosen.last_trace)
    if output:
        write_files({output / f"arg{position}.npy": _npy(values) for position, values in buffers.items()})
    if profile and isinstance(chosen, Simulator):
        print_profile(chosen.last_profile)

    differences = {
        position: argument.expectation.difference(buffers[position])
        for position, argument in enumerate(case.arguments)
        if isinstance(argument, Buffer) and argument.expectation
    }
    for position, difference in differences.items():
        if difference:
            say(f"Argument {position}: {difference}")
    matched = sum(difference is None for difference in differences.values())
    say(f"Ran {case.entry} on {chosen}: {matched} of {len(differences)} expected buffers match.")
    raise typer.Exit(matched < len(differences))


def _device(name: str | None, target: Target, simulator_options: dict[str, Any]) -> "Device":
    from ptxgen.runtime.select import open_device, requested_name
    from ptxgen.runtime.simulator import Simulator

    if not simulator_options:
        return open_device(name, target)
    name = requested_name(name) or "sim"
    if name.startswith("cuda"):
        raise InputError("--sanitize, --profile, --trace and --max-steps need the simulator; pass --device sim.")
    return Simulator(open_device(name, target).target, **simulator_options)


def _npy(values: Any) -> bytes:
    import numpy as np

    from ptxgen.formats.dtypes import from_ml_dtypes

    file = io.BytesIO()
    np.save(file, values.view(f"u{values.itemsize}") if from_ml_dtypes(values.dtype) else values)
    return file.getvalue()
