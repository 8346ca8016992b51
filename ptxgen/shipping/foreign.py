"""A manifest for PTX that another compiler wrote."""

import math
import re
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from ptxgen.errors import InputError, UnsupportedError, unknown
from ptxgen.ir import nodes
from ptxgen.ir.arguments import Uses
from ptxgen.ir.check import check_header, problems
from ptxgen.ir.grid import Grid
from ptxgen.ir.program import Argument, Manifest, Program
from ptxgen.isa.targets import MAX_CLUSTER, Dim3, Target, as_dim3

_SETTINGS = ("block", "grid", "shared")


def with_manifest(program: Program, name: str | None, target: Target, settings: Mapping[str, Any]) -> Program:
    """Return the program, checked and moved to `target`, with a manifest for the entry `name` or for its only one.

    `settings` holds what PTX need not state: `block`, `grid` and `shared`, as values or as text.
    """
    for key in settings.keys() - _SETTINGS:
        raise unknown("setting of a PTX file", key, _SETTINGS)
    check_header(program, target)
    program = program if target == program.target else _retargeted(program, target)
    for problem in problems(program):
        if not isinstance(problem, UnsupportedError):
            raise problem
    entry = program.entry(name)
    tuning, arguments = dict(entry.tuning), tuple(map(_untyped, Uses(program, entry).arguments(entry)))
    cluster = tuning.get("reqnctapercluster")
    if "explicitcluster" in tuning and not cluster:
        raise InputError(f"{entry.name} runs in clusters of no stated size; add `.reqnctapercluster` to its PTX.")
    variables, grid = program.shared_variables(entry), settings.get("grid")
    shared = _bytes(settings.get("shared", 0), target.max_shared - nodes.lay_out(variables)[1])
    manifest = Manifest(
        entry=entry.name,
        target=target.name,
        ptx_version=str(program.module.version),
        params={},
        arguments=arguments,
        block=_block(settings.get("block"), tuning, target),
        dynamic_shared=shared,
        cluster=as_dim3("cluster", cluster, 1, (MAX_CLUSTER,) * 3) if cluster else None,
        grid=None if grid is None else Grid.parse(_formulas(grid), [a.name for a in arguments if a.is_integer]),
        shared_at_launch="shared" not in settings and any(None in variable.dims for variable in variables),
    )
    return evolve(program, manifest=manifest)


def _retargeted(program: Program, target: Target) -> Program:
    """Return the same text with another `.target`, and with a `.version` that knows it."""
    values = {"version": str(max(program.module.version, target.ptx)), "target": target.name}
    pattern = r'//[^\n]*|/\*.*?\*/|"[^"\n]*"|\.(version|target)\s+[\w.]+'
    text = re.sub(
        pattern, lambda found: f".{found[1]} {values[found[1]]}" if found[1] else found[0], program.ptx, flags=re.S
    )
    return Program(text, program.source)


def _untyped(argument: Argument) -> Argument:
    """What an array holds is only a guess, which a launch must not enforce."""
    return evolve(argument, points_to=argument.points_to and "any")


def _block(given: Any, tuning: Mapping[str, tuple[int, ...]], target: Target) -> Dim3 | None:
    required = as_dim3("block", tuning["reqntid"], 1, target.max_block) if "reqntid" in tuning else None
    if given is None:
        return required
    if isinstance(given, str):
        if not re.fullmatch(r"\d{1,9}( *[,x] *\d{1,9}){0,2}", given, re.ASCII):
            raise InputError(f"block takes up to three whole numbers, such as 128 or 32,4; not {given[:80]!r}.")
        given = [int(size) for size in re.findall(r"\d+", given)]
    block = as_dim3("block", given, 1, target.max_block)
    if required not in (None, block):
        raise InputError(f"The PTX requires a block of {required}, not {block}.")
    if math.prod(block) > (limit := min(target.max_threads, math.prod(tuning.get("maxntid") or [target.max_threads]))):
        raise InputError(f"A block of {block} is over this kernel's limit of {limit} threads.")
    return block


def _bytes(given: object, most: int) -> int:
    if not re.fullmatch(r"\d{1,9}", str(given), re.ASCII) or int(str(given)) > most:
        raise InputError(f"shared takes the bytes of dynamic shared memory, 0 to {most}; not {str(given)[:80]!r}.")
    return int(str(given))


def _formulas(grid: Any) -> Any:
    """Split a command line's text into one formula for each axis."""
    return grid.split(";") if isinstance(grid, str) else grid
