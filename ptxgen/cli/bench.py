"""`ptxgen bench`."""

import json
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ptxgen.cli.resolve import AsJson, DeviceName, Params, build, catalogue, say, sizes
from ptxgen.cli.workloads import made_up
from ptxgen.errors import InputError, NoGpuError
from ptxgen.ir.program import Argument, Manifest

if TYPE_CHECKING:
    from ptxgen.diagnostics.workloads.base import Launch, Peer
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
    from ptxgen.runtime.timing import time_on

    gpu = _gpu(device)
    program = build(kernel, gpu.target, params)
    manifest = program.manifest
    assert manifest
    launch, size = _launch(gpu, kernel, manifest, params, shape, grid, arguments or [])
    if launch.params:
        program = catalogue()[kernel].build(gpu.target, **{**manifest.params, **launch.params})
    values = on_device(gpu, launch.arguments)
    times = {manifest.entry: time_on(gpu, gpu.load(program).prepare(*values, grid=launch.grid), runs)}
    if peer := _peer(launch, values):
        times[f"torch {peer[0]}"] = time_on(gpu, peer[1], runs)

    moved = sum(getattr(value, "nbytes", 0) for value in values)
    if as_json:
        report = {"device": str(gpu), "shape": size, "runs": runs, "bytes": moved, "operations": launch.operations}
        print(json.dumps(report | {"microseconds": {name: each._asdict() for name, each in times.items()}}, indent=2))
        return
    print(f"On {gpu}{f', at {size}' * bool(size)}: the median of {runs} runs, each with a cold L2 cache")
    for name, (median, fastest, slowest) in times.items():
        amount, unit = (launch.operations / 1e6, "TFLOP/s") if launch.operations else (moved / 1e3, "GB/s")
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


def _launch(
    gpu: "Gpu", kernel: str, manifest: Manifest, params: Params, shape: str | None, grid: str | None, texts: list[str]
) -> "tuple[Launch, list[int]]":
    from ptxgen.diagnostics.workloads import WORKLOADS
    from ptxgen.diagnostics.workloads.base import Launch
    from ptxgen.ops.product import chip_of

    if kernel in WORKLOADS and not (grid or texts):
        return made_up(kernel, chip_of(gpu), manifest, params, shape)
    if shape or not grid or len(texts) != len(manifest.arguments) or 0 in (blocks := sizes("--grid", grid)):
        names = " ".join(f"--arg {argument.name.upper()}" for argument in manifest.arguments)
        raise InputError(f"Say how to launch {manifest.entry}, without --shape: --grid BLOCKS {names}")
    return Launch(list(map(_argument, manifest.arguments, texts)), blocks), []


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


def _peer(launch: "Launch", values: list[Any]) -> "Peer | None":
    if launch.peer is None:
        return None
    try:
        import torch

        if not torch.cuda.is_available():
            raise RuntimeError("this build of it has no CUDA")
        peer = launch.peer(torch, *(torch.from_dlpack(x) if hasattr(x, "__dlpack__") else x for x in values))
        peer[1]()
    except (ImportError, RuntimeError, AttributeError, ValueError) as error:
        say(f"torch is left out: {str(error).splitlines()[0]}")
        return None
    return peer
