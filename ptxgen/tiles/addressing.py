"""Per-thread pointers from a layout, in as few registers as possible."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg, T
from ptxgen.isa.types import u32
from ptxgen.layout.layout import Index


def partition(
    base: Ptr[T], thread: Reg[u32], threads: int, offset: Callable[..., Index], shape: Sequence[int]
) -> dict[tuple[int, ...], Ptr[T]]:
    """`base + offset(thread, *coordinate)` for each coordinate in `shape`.

    `offset` is first tried on every thread, here on the host. Pointers that turn out to differ by one constant in
    all threads share a register, whatever swizzle is in the way, and the constant goes into the instruction.
    """
    anchors: dict[bytes, Ptr[T]] = {}
    pointers = {}
    for coordinate in itertools.product(*map(range, shape)):
        offsets = np.broadcast_to(offset(np.arange(threads), *coordinate), threads)
        first = int(offsets[0])
        pattern = (offsets - first).tobytes()
        if pattern not in anchors:
            anchors[pattern] = base + offset(thread, *coordinate) - first
        pointers[coordinate] = anchors[pattern] + first
    return pointers
