"""Dependent launch: from sm_90, a kernel starts while the one ahead of it in the stream is still running.

Every library kernel keeps one rule: before its wait, it neither reads nor writes global memory. It only asks L2 to
prefetch its weights. L2 is where the GPU's writes meet, so a prefetched line is never stale, even where the kernel
just ahead is the one that writes those weights.
"""

from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import pred, u32


def can_overlap(k: Builder) -> bool:
    """Return whether the target has dependent launch."""
    return k.has("griddepcontrol.wait")


def prefetch(k: Builder, weights: Ptr[Any], size: Reg[u32] | int, *, when: Reg[pred] | None = None) -> None:
    """Start to bring `size` bytes into L2, from each thread that runs this. Address and size are multiples of 16."""
    if can_overlap(k):
        k.cp_async_bulk_prefetch(weights, size, when=when)


def wait_for_inputs(k: Builder, *, release: bool = True) -> None:
    """Wait until the kernel ahead has ended, let the next one start, and mark this kernel for dependent launch.

    Every thread runs it once, before its first access to global memory and before any early return. The next kernel
    is let go after the wait, so that no more than two run at once; without `release`, that is left to `release_next`.
    Before sm_90 it emits nothing.
    """
    if can_overlap(k):
        k.griddepcontrol("wait")
        k._emitter.unit.dependent = True
    if release:
        release_next(k)


def release_next(k: Builder, *, when: Reg[pred] | None = None) -> None:
    """Let the next kernel start, once every block has run this or has ended."""
    if can_overlap(k):
        k.griddepcontrol("launch_dependents", when=when)
