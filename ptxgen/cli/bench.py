"""`ptxgen bench`."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ptxgen.cli.resolve import AsJson, DeviceName, Params, build, say, sizes
from ptxgen.cli.workloads import made_up
from ptxgen.errors import InputError, NoGpuError
from ptxgen.ir.program import Argument, Manifest

if TYPE_CHECKING:
    from ptxgen.diagnostics.workloads.base import Job, Peer
    from ptxgen.runtime.cuda import Gpu

_RUNS, _CANDIDATES, _SECONDS, _REPORT = 100, 8, 120, Path("ptxgen-bench.json")
_COUNTS = "`ptxgen check` counts registers and spills, and `ptxgen run --profile` bank conflicts and sectors."


def bench(
    kernel: Annotated[
        str | None, typer.Argument(metavar="KERNEL", help="A library kernel, or file.py:function.")
    ] = None,
    params: Params = None,
    shape: Annotated[str | None, typer.Option(metavar="M,N,K", help="The problem size, for a library kernel.")] = None,
    grid: Annotated[str | None, typer.Option(metavar="X,Y,Z", help="The grid of your own kernel.")] = None,
    arguments: Annotated[
        list[str] | None,
        typer.Option("--arg", "-a", help="The next argument: a number, or SHAPE[:DTYPE] for an array of zeros."),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, max=10_000, help="How many launches to time.")] = _RUNS,
    everything: Annotated[
        bool, typer.Option("--all", help="Check and time every operation beside PyTorch's, and write a report.")
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="With --all: only the cases whose names contain this.")
    ] = None,
    small: Annotated[
        bool, typer.Option("--small", help="With --all: tiny shapes, which the simulator can check too.")
    ] = False,
    candidates: Annotated[
        int, typer.Option(min=1, help="With --all: how many of a case's kernels to compare with its default.")
    ] = _CANDIDATES,
    timeout: Annotated[
        int, typer.Option(min=1, max=86_400, help="With --all: the seconds after which one figure is given up.")
    ] = _SECONDS,
    output: Annotated[Path, typer.Option("--output", "-o", help="With --all: where to write the report.")] = _REPORT,
    device: DeviceName = None,
    as_json: AsJson = False,
) -> None:
    """Time one kernel on a GPU with a cold L2 cache, or with --all every operation, beside torch."""
    if everything:
        if kernel or params or shape or grid or arguments or runs != _RUNS:
            raise InputError("--all has its own cases, and takes no kernel or its options; choose some with --only.")
        raise typer.Exit(not _bench_all(device, only or [], small, candidates, timeout, output, as_json))
    if kernel is None or only or small or (candidates, timeout, output) != (_CANDIDATES, _SECONDS, _REPORT):
        raise InputError("Name a kernel, or pass --all; --only, --small, --candidates, --timeout and -o go with --all.")
    _bench_one(kernel, params, shape, grid, arguments, runs, device, as_json)


def _bench_all(
    device: str | None, only: list[str], small: bool, candidates: int, seconds: int, output: Path, as_json: bool
) -> bool:
    from ptxgen.cli.scoreboard import run_scoreboard
    from ptxgen.diagnostics.scoreboard.report import Settings
    from ptxgen.runtime.select import get_device

    chosen = get_device(device) if small else _gpu(device, "--small checks the results there, on tiny shapes.")
    return run_scoreboard(Settings(chosen.name, tuple(only), small, candidates, seconds), output, as_json)


def _bench_one(
    kernel: str,
    params: Params,
    shape: str | None,
    grid: str | None,
    arguments: list[str] | None,
    runs: int,
    device: str | None,
    as_json: bool,
) -> None:
    from ptxgen.diagnostics.trial import on_device
    from ptxgen.diagnostics.workloads import WORKLOADS
    from ptxgen.ops.launching import chip_of, runner_for
    from ptxgen.runtime.timing import time_on

    gpu = _gpu(device)
    program = build(kernel, gpu.target, params)
    manifest = program.manifest
    assert manifest
    job, size = None, list[int]()
    if kernel in WORKLOADS and not (grid or arguments):
        job, size = made_up(kernel, chip_of(gpu), manifest, params, shape)
        given, runner = {name: on_device(gpu, x) for name, x in job.given.items()}, runner_for(gpu, job.launch)
        work = runner.function.prepare(*(values := runner.values(given)), grid=job.launch.grid)
    else:
        blocks = _own_grid(manifest, shape, grid, arguments or [])
        values = [on_device(gpu, x) for x in map(_argument, manifest.arguments, arguments or [])]
        work = gpu.load(program).prepare(*values, grid=blocks)
    times, operations = {manifest.entry: time_on(gpu, work, runs)}, job.operations if job else 0
    if job and (peer := _peer(job, given)):
        times[f"torch {peer[0]}"] = time_on(gpu, peer[1], runs)

    moved = sum(getattr(value, "nbytes", 0) for value in values)
    if as_json:
        report = {"device": str(gpu), "shape": size, "runs": runs, "bytes": moved, "operations": operations}
        print(json.dumps(report | {"microseconds": {name: each._asdict() for name, each in times.items()}}, indent=2))
        return
    print(f"On {gpu}{f', at {size}' * bool(size)}: the median of {runs} runs, each with a cold L2 cache")
    for name, (median, fastest, slowest) in times.items():
        amount, unit = (operations / 1e6, "TFLOP/s") if operations else (moved / 1e3, "GB/s")
        rate = f"  {amount / median:.4g} {unit}" if median else ""
        print(f"{name:<28}{median:10.1f} µs ({fastest:.1f} to {slowest:.1f}){rate}")


def _gpu(name: str | None, way_out: str = _COUNTS) -> "Gpu":
    from ptxgen.runtime.cuda import Gpu
    from ptxgen.runtime.select import get_device, requested_name

    refusal = "No time is printed without a GPU, since the simulator's says nothing of one."
    try:
        gpu = get_device(requested_name(name) or "cuda")
    except NoGpuError as error:
        raise NoGpuError(f"{refusal} {str(error).splitlines()[0]}\n{way_out}") from None
    if not isinstance(gpu, Gpu):
        raise NoGpuError(f"{refusal} Pass --device cuda.\n{way_out}")
    return gpu


def _own_grid(manifest: Manifest, shape: str | None, grid: str | None, texts: list[str]) -> list[int]:
    """The grid of a kernel that has no workload, once the command line is known to give all its arguments."""
    if shape or not grid or len(texts) != len(manifest.arguments) or 0 in (blocks := sizes("--grid", grid)):
        names = " ".join(f"--arg {argument.name.upper()}" for argument in manifest.arguments)
        raise InputError(f"Say how to launch {manifest.entry}, without --shape: --grid BLOCKS {names}")
    return blocks


def _argument(argument: Argument, text: str) -> object:
    import numpy as np

    from ptxgen.formats.dtypes import as_dtype

    described = argument.tensor_map
    element = described.element if described else argument.points_to
    try:
        if not element:
            return int(text, 0) if re.fullmatch(r"\s*[+-]?(\d+|0x\w+)\s*", text) else float(text)
        shape, _, dtype = text.partition(":")
        usual = re.sub(r"^b(?=\d)", "u", element.replace("any", "u8"))
        return np.zeros([int(size) for size in shape.split("x")], as_dtype(dtype or usual))
    except (ValueError, MemoryError):
        wanted = (
            "a count of elements and their dtype, such as 4096:f32, or a shape, as 256x64" if element else "a number"
        )
        raise InputError(f"The argument {argument.name} takes {wanted}, not {text!r}.") from None


def _peer(job: "Job", given: dict[str, Any]) -> "Peer | None":
    if job.peer is None:
        return None
    try:
        import torch

        if not torch.cuda.is_available():
            raise RuntimeError("this build of it has no CUDA")
        tensors = {name: torch.from_dlpack(x) if hasattr(x, "__dlpack__") else x for name, x in given.items()}
        peer = job.peer(torch, **tensors)
        peer[1]()
    except (ImportError, RuntimeError, AttributeError, ValueError) as error:
        say(f"torch is left out: {str(error).splitlines()[0]}")
        return None
    return peer
