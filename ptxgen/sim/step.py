"""A decoded instruction: a closure over the arrays of a batch."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from attrs import define, evolve, field

from ptxgen.ir.nodes import Instruction
from ptxgen.isa.forms import Variant
from ptxgen.sim.batch import Batch
from ptxgen.sim.storage import Mask

Reader = Callable[[Batch], Any]
Writer = Callable[[Batch, Any], None]
Compute = Callable[..., Any]
"""An instruction's semantics. It takes the batch and an array for each source; a vector source is a list of arrays."""

Flow = Literal["next", "branch", "call", "return", "exit", "warp", "warpgroup", "barrier", "cluster"]
WAITING: tuple[Flow, ...] = ("warp", "warpgroup", "barrier", "cluster")
"""The kinds of step before which lanes wait for each other."""


@define(eq=False)
class Step:
    instruction: Instruction
    variant: Variant
    flow: Flow = "next"
    guard: Reader | None = None
    sources: dict[str, Reader] = field(factory=dict)
    compute: Compute | None = None
    write: Writer | None = None
    reads: Mapping[str, Mapping[int, str]] = field(factory=dict)
    """The registers behind each source, and behind the "guard", with their names."""
    writes: Mapping[int, str] = field(factory=dict)
    targets: Sequence[int] = ()
    temporaries: Container[int] = ()
    run: Callable[[Batch], None] = field(init=False)

    def __attrs_post_init__(self) -> None:
        self.run = _fuse(tuple(self.sources.values()), self.compute, self.write)

    @property
    def is_aligned(self) -> bool:
        """Whether a warp's lanes must all be at this very instruction, and not just at one of its spelling."""
        name = self.variant.name
        return "aligned" in self.variant.qualifiers or (name.startswith(("wgmma", "bar.")) and name != "bar.warp.sync")


def _fuse(readers: tuple[Reader, ...], compute: Compute | None, write: Writer | None) -> Callable[[Batch], None]:
    if compute is None:
        return lambda batch: None
    if write is None:
        return lambda batch: compute(batch, *[read(batch) for read in readers])
    if len(readers) == 1:
        (a,) = readers
        return lambda batch: write(batch, compute(batch, a(batch)))
    if len(readers) == 2:
        a, b = readers
        return lambda batch: write(batch, compute(batch, a(batch), b(batch)))
    return lambda batch: write(batch, compute(batch, *[read(batch) for read in readers]))


def merge(parts: Sequence[tuple[Step, Mask]]) -> Step:
    """Return one step that runs several instructions of one spelling, for lanes that meet through them."""
    first = parts[0][0]
    if len(parts) == 1:
        return first

    def reader(name: str) -> Reader:
        return lambda batch: np.select(
            [lanes for _, lanes in parts], [step.sources[name](batch) for step, _ in parts], first.sources[name](batch)
        )

    def write(batch: Batch, result: Any) -> None:
        writes = batch.writes
        for step, batch.writes in parts:
            assert step.write
            step.write(batch, result)
        batch.writes = writes

    return evolve(
        first,
        sources={name: reader(name) for name in first.sources},
        write=write if first.write else None,
        reads={},  # Each lane reads the registers of its own instruction alone, which the sanitiser cannot tell apart.
        writes={index: name for step, _ in parts for index, name in step.writes.items()},
    )
