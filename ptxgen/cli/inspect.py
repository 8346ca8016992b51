"""`ptxgen inspect`."""

import json
import math
import textwrap
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from attrs import asdict

from ptxgen.cli.completion import kernel_names, target_names
from ptxgen.cli.resolve import AsJson, Params, asked_for, catalogue, program_of
from ptxgen.cli.workloads import made_up, shape_for
from ptxgen.errors import InputError
from ptxgen.ir.program import Program
from ptxgen.isa.chips import CHIPS, Chip, get_chip
from ptxgen.isa.targets import DEFAULT_TARGET, get_target
from ptxgen.toolchain.census import Census, take_census

Report = dict[str, Any]
_RUNNERS_UP = 4


def inspect(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="KERNEL|FILE.ptx", help="A kernel, or a PTX file from any compiler.", autocompletion=kernel_names
        ),
    ],
    target: Annotated[
        str | None,
        typer.Option(
            "--target",
            "-t",
            help=f"Default: the GPU's, a file's own, or {DEFAULT_TARGET}.",
            autocompletion=target_names,
        ),
    ] = None,
    params: Params = None,
    gpu: Annotated[str | None, typer.Option(help=f"{', '.join(CHIPS)}. A library kernel is modelled.")] = None,
    shape: Annotated[
        str | None, typer.Option(metavar="M,N,K", help="The problem size at which to model the time.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Threads per block, if the PTX does not declare them.")
    ] = None,
    shared: Annotated[int | None, typer.Option(min=0, help="Dynamic shared bytes, which PTX does not give.")] = None,
    as_json: AsJson = False,
) -> None:
    """Count registers, spills, shared memory, occupancy and the main loop's SASS; model the time on a named GPU."""
    chip = get_chip(gpu) if gpu else None
    has_model = subject in catalogue()
    if chip and target and get_target(target) != chip.target:
        raise InputError(f"{chip.name} is {chip.target}; give no other --target with --gpu.")
    if shape and not (chip and has_model):
        raise InputError(
            "The model takes a library kernel, --gpu and --shape."
            + "\nFor a GEMM of your own, model the library's at the same tile: -p tile_m=128 -p tile_n=128."
            * (not has_model)
        )
    chosen = get_target(target) if target else chip.target if chip else None
    program, model = program_of(subject, chosen, params), None
    if chip and has_model:
        program, model = _modelled(subject, program, chip, params, shape)
    kernels = {name: _counts(each) for name, each in take_census(program, chosen, threads, shared).items()}
    if model and "blocks" in model and "wave_fill" not in model:
        slots = model["sms"] * kernels[subject]["blocks_per_sm"]
        model["wave_fill"] = model["blocks"] / slots / math.ceil(model["blocks"] / slots)
    if as_json:
        print(json.dumps({"target": str(chosen or program.target), "kernels": kernels, "model": model}, indent=2))
        return
    for name, counts in kernels.items():
        _print_counts(f"{name} for {chosen or program.target}", counts)
    if model:
        _print_model(model)


def _counts(census: Census) -> Report:
    loop, fields = census.loop, ("shared_bytes", "threads", "blocks_per_sm", "occupancy")
    return {
        **asdict(census.usage),
        **{name: getattr(census, name) for name in fields},
        "mix": dict(census.whole.most_common()),
        "main_loop": loop and {"mmas": loop.mmas, "others": loop.others, "mix": dict(loop.mix.most_common())},
    }


def _modelled(name: str, program: Program, chip: Chip, params: Params, shape: str | None) -> tuple[Program, Report]:
    """Return the build that would run at that shape, and its modelled bounds."""
    from ptxgen.kernels.gemm.choice import candidates
    from ptxgen.kernels.gemm.kernel import Gemm
    from ptxgen.kernels.gemm.model import estimate
    from ptxgen.kernels.gemm.options import from_parameters
    from ptxgen.kernels.gemm.plan import Problem

    kernel, manifest = catalogue()[name], program.manifest
    assert manifest
    head = {"gpu": chip.name, "sms": chip.sms, "shape": (size := shape_for(name, shape))}
    if not isinstance(kernel, Gemm):
        job, _ = made_up(name, chip, manifest, params, shape)
        moved = sum(getattr(argument, "nbytes", 0) for argument in job.given.values())
        bounds = {"memory": moved / chip.memory_gb_per_s / 1e3, "tensor": job.operations / chip.half_rate / 1e6}
        blocks = math.prod(job.launch.grid)
        model = {"blocks": blocks, "traffic": {"memory": moved}, "bounds": {k: v for k, v in bounds.items() if v}}
        return job.launch.build(chip.target), head | model | {"binds": max(bounds, key=bounds.__getitem__)}
    operation, asked = from_parameters(asked_for(kernel, manifest, params))
    best, *others = candidates(operation, Problem(*size).checked(), chip, asked)
    found = estimate(best, chip)
    ranked = {str(each): estimate(each, chip).total for each in [best, *others[:_RUNNERS_UP]]}
    model = asdict(found) | {"blocks": best.grid, "binds": found.binds, "total": found.total, "candidates": ranked}
    return kernel.build(chip.target, **best.plan.params), head | model


def _row(name: str, text: str) -> None:
    print(textwrap.fill(text, 120, initial_indent=f"  {name:<15}", subsequent_indent=" " * 17))


def _mix(mix: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {opcode}" for opcode, count in mix.items())


def _print_counts(title: str, counts: Report) -> None:
    print(title)
    _row(
        "registers",
        "{registers}, with {spill_bytes} bytes of spills and {local_bytes} of local memory".format(**counts),
    )
    _row("shared memory", f"{counts['shared_bytes']} bytes")
    known = "{blocks_per_sm} of its blocks of {threads} threads fit on an SM: {occupancy:.0%} of the warps"
    _row("occupancy", known.format(**counts) if counts["threads"] else "unknown; give the block's size with --threads")
    _row("instructions", str(sum(counts["mix"].values())))
    if not (loop := counts["main_loop"]):
        _row("no loop", _mix(counts["mix"]))
        return
    mmas, others = loop["mmas"], loop["others"]
    _row("main loop", f"{mmas} MMAs and {others} others: {others / mmas:.2f} per MMA" if mmas else f"{others}, no MMA")
    _row("", _mix(loop["mix"]))


def _print_model(model: Report) -> None:
    size = "x".join(map(str, model["shape"]))
    print(f"\nA model, not a measurement: {size} on the {model['sms']} SMs of {model['gpu']}")
    _row("wave fill", f"{model['wave_fill']:.0%}, with {model['blocks']} blocks")
    for name, time in model["bounds"].items():
        moved = f"  {model['traffic'][name] / 1e6:.1f} MB" if name in model["traffic"] else ""
        peak = f"  {model['peak']:.1f} µs with every SM at its peak" if name == "tensor" and "peak" in model else ""
        _row(name, f"{time:.1f} µs{moved}{peak}" + "  (this binds)" * (name == model["binds"]))
    if "candidates" in model:
        _row("not hidden", f"{model['exposed']:.1f} µs of first loads, last stores and partial sums")
        for number, (schedule, time) in enumerate(model["candidates"].items()):
            _row(("chosen", "next best", "")[min(number, 2)], f"{time:.1f} µs  {schedule}")
