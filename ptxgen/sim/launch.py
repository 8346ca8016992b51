"""Running a grid, a batch of blocks at a time."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Literal

import numpy as np
from attrs import evolve

from ptxgen.errors import InputError, KernelFault
from ptxgen.isa.targets import Dim3, Target
from ptxgen.sim.batch import Batch, Launch, Observer
from ptxgen.sim.code import Code
from ptxgen.sim.memory import Memory
from ptxgen.sim.sanitizer import Sanitizer
from ptxgen.sim.sanitizer.predecessors import Footprint
from ptxgen.sim.scheduler import Scheduler
from ptxgen.sim.semantics.launch_control import TRY_CANCEL
from ptxgen.sim.spaces import Region

Sanitize = bool | Literal["strict"]
"""Whether the sanitiser is on. "strict" also asks for the fences that the manual wants and compilers leave out."""

Sums = Literal["exact", "fast"]
"""How tensor cores add their products: with the bits that the chip gives, or in f64 with one rounding."""

DEFAULT_MAX_STEPS = 1_000_000
"""Instructions that one batch may run before it is taken for an endless loop."""

_BATCH_LANES = 1 << 15
_BATCH_BYTES = 128 << 20
_CANCELLING_WAVES = 3
"""A kernel with cluster launch control starts a third of its clusters at once, so that they can take over the rest."""
_RESIDENT_LANES = 1 << 19
"""Blocks may wait for later ones, up to more threads than any GPU holds at once."""

# Once it has freed a block this large, glibc keeps freed arrays for reuse. Page faults would else triple the time.
np.empty(31 << 20, np.uint8)


def plan(
    code: Code,
    grid: Dim3,
    block: Dim3,
    cluster: Dim3,
    dynamic_shared: int,
    arguments: Sequence[bytes],
    observers: Sequence[Observer],
    target: Target,
    sums: Sums = "exact",
) -> Launch:
    params = Region.fresh("param", "the kernel's parameters", code.image.param_bytes).define(0)
    for offset, argument in zip(code.image.param_offsets, arguments, strict=True):
        params.data[offset : offset + len(argument)] = np.frombuffer(argument, np.uint8)
    sizes = grid, block, cluster, dynamic_shared
    return Launch(*sizes, params, code.image, code.heap, observers, sys.stdout.write, target, sums == "exact")


def run(
    code: Code, launch: Launch, max_steps: int, *, sanitize: Sanitize, ahead: Sequence[Footprint] = ()
) -> list[Footprint]:
    """Run a launch, which may overlap those `ahead`. With the sanitiser, return those that the next may overlap."""
    try:
        if sanitize:
            return _sanitize(code, launch, max_steps, Sanitizer(code, launch, ahead, strict=sanitize == "strict"))
        _run(code, launch, max_steps, None)
        return []
    except MemoryError:
        pass  # Raising from out here lets go of the frames, and so of the memory.
    who, other_way = ("sanitiser", ", or run it without the sanitiser") if sanitize else ("simulator", "")
    raise InputError(f"The {who} ran out of memory in {code.entry.name}; launch it on smaller arrays{other_way}.")


def _sanitize(code: Code, launch: Launch, max_steps: int, sanitizer: Sanitizer) -> list[Footprint]:
    try:
        _run(code, launch, max_steps, sanitizer)
    except KernelFault:
        if not sanitizer.suspects:
            raise
    if sanitizer.suspects:
        sanitizer = sanitizer.rewind()
        _run(code, evolve(launch, observers=(), output=len), max_steps, sanitizer)
    return sanitizer.still_running()


def _run(code: Code, launch: Launch, max_steps: int, sanitizer: Sanitizer | None) -> None:
    lane_bytes = sum(dtype.itemsize for dtype in code.register_types) + sum(n for _, n in code.image.locals.values())
    block_bytes = launch.lanes_per_block * lane_bytes + launch.shared_end
    fitting = min(_BATCH_LANES // launch.lanes_per_block, _BATCH_BYTES // max(1, block_bytes))
    per_batch, clusters = max(1, fitting // launch.cluster_size), range(0, math.prod(launch.grid), launch.cluster_size)
    if any(step.variant.name == TRY_CANCEL for step in code.steps.values()):
        per_batch = min(per_batch, math.ceil(len(clusters) / _CANCELLING_WAVES))
    unstarted = iter(clusters)
    stuck: list[Scheduler] = []
    with np.errstate(all="ignore"):  # Overflow and NaN are results like any other, and idle lanes hold garbage.
        while firsts := list(itertools.islice(unstarted, per_batch)):
            batch = Batch(launch, range(firsts[0], firsts[-1] + launch.cluster_size), unstarted)
            batch.add_registers(code.register_types)
            watcher = sanitizer.watch(batch) if sanitizer else None
            if not watcher:
                batch.memory = Memory(batch)
            stuck = _run_while_any_can([Scheduler(code, batch, max_steps, watcher), *stuck])
            if sum(scheduler.batch.size for scheduler in stuck) >= _RESIDENT_LANES:
                break
    if stuck:
        raise stuck[-1].endless()


def _run_while_any_can(schedulers: list[Scheduler]) -> list[Scheduler]:
    """Run the batches in turn until none can go on, and return those that are stuck."""
    changes = None
    while schedulers and changes != (changes := [scheduler.batch.changes for scheduler in schedulers]):
        running, schedulers = schedulers, []
        for scheduler in running:
            if scheduler.run():
                scheduler.batch.close()
            else:
                schedulers.append(scheduler)
    return schedulers
