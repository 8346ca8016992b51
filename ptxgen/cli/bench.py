"""`ptxgen bench`."""

import json
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ptxgen.cli.resolve import AsJson, DeviceName, Params, build, say, sizes
from ptxgen.cli.workloads import made_up
from ptxgen.errors import InputError, NoGpuError
from ptxgen.ir.program import Argument, Manifest

if TYPE_CHECKING:
    from ptxgen.diagnostics.workloads.base import Job, Peer
    from ptxgen.runtime.cuda import Gpu


def bench(
    kernel: Annotated[str, typer.Argument(metavar="KERNEL", help="A library kernel, or file.py:function.")],
    params: Params = None,
    shape: Annotated[str | None, typer.Option(metavar="M,N,K", help="The size of a library kernel's work.")] = None,
    grid: Annotated[str | None, typer.Option(metavar="X,Y,Z", help="The grid of your own kernel.")] = None,
    arguments: Annotated[
        list[str] | None,
        typer.Option("--arg", "-a", help="Each of its arguments: a number, or for a pointer COUNT[:DTYPE] of zeros."),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, max=10_000, help="How many to time.")] = 100,
    device: DeviceName = None,
    as_json: AsJson = False,
) -> None:
    """Time a kernel on a GPU with events, warm-up and a cold L2 cache, beside torch where it has the operation."""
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


def _gpu(name: str | None) -> "Gpu":
    from ptxgen.runtime.cuda import Gpu
    from ptxgen.runtime.select import get_device, requested_name

    refusal = "No time is printed without a GPU, since the simulator's says nothing of one."
    way_out = "`ptxgen check` counts registers and spills, and `ptxgen run --profile` bank conflicts and sectors."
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

    try:
        if not argument.points_to:
            return int(text, 0) if re.fullmatch(r"\s*[+-]?(\d+|0x\w+)\s*", text) else float(text)
        count, _, dtype = text.partition(":")
        return np.zeros(int(count), as_dtype(dtype or argument.points_to.replace("any", "u8")))
    except (ValueError, MemoryError):
        wanted = "a count of elements and their dtype, such as 4096:f32" if argument.points_to else "a number"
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
