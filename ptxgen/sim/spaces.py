"""The address map. No two state spaces share an address, so an access in the wrong one hits nothing."""

import itertools
import math

import numpy as np
from attrs import define

from ptxgen.errors import InputError
from ptxgen.sim.pages import Undefined
from ptxgen.sim.storage import POISON, Array, numpy_at

SHARED_BASE = 1024
"""The first shared address. It is not 0 on recent GPUs, and a kernel must not assume that it is."""
RANK_SHIFT = 24
"""Above this bit a shared address holds its block's rank in the cluster, as on a GPU. Compilers mask those bits."""
RANKED = 1 << RANK_SHIFT - 1
"""Set in a shared address that names a rank, even rank 0. An address below it is in the thread's own block."""
PAGE = 256
"""Shared variables start on a page, and have an empty one between them."""

VARIABLE_BITS = 20
ALLOCATION_BITS = 40
"""Each constant or local variable, and each global allocation, lies alone in a window of this many bits."""

GENERIC = 1 << ALLOCATION_BITS
"""The offset that turns an address in any state space but global into a generic one."""
RANGES = {
    "shared": range(1 << 28),
    "param": range(1 << 28, 1 << 29),
    "const": range(1 << 29, 1 << 31),
    "local": range(1 << 31, 1 << 39),
    "function": range(1 << 39, GENERIC),
}


def in_block(addresses: Array, ranks: Array | int) -> Array:
    """Return the same shared or generic addresses in other blocks of the cluster."""
    field = addresses.dtype.type(0xF << RANK_SHIFT)
    return addresses & ~field | RANKED | np.minimum(ranks, 15).astype(addresses.dtype) << RANK_SHIFT


def rank_of(addresses: Array, own: Array | int) -> Array:
    """Return the rank of the block that each shared or generic address lies in, for threads of rank `own`."""
    return np.where(addresses & 0x1F * RANKED, addresses >> RANK_SHIFT & 0xF, own).astype(np.uint32)


def space_at(generic: int) -> str:
    return next((space for space, span in RANGES.items() if generic - GENERIC in span), "global")


@define(eq=False)
class Region:
    """An allocation or a variable. Shared memory has a copy for each block and local for each lane, `stride` apart."""

    space: str
    name: str
    size: int
    data: Array
    stride: int
    undefined: Undefined | None = None
    """The bits that nothing has defined, if the sanitiser is on and there may be any."""

    @classmethod
    def fresh(cls, space: str, name: str, size: int, copies: int = 1, *, tracked: bool = False) -> "Region":
        stride = math.ceil(size / 32) * 32 if space == "local" else math.ceil(size / 128) * 128
        try:
            data = np.full(copies * stride, POISON, np.uint8)
            return cls(space, name, size, data, stride, Undefined(space, len(data)) if tracked else None)
        except (MemoryError, ValueError):
            raise InputError(
                f"The simulator cannot allocate {copies * size:,} bytes; work on smaller pieces."
            ) from None

    def define(self, data: Array | int) -> "Region":
        self.data[: self.size], self.undefined = data, None
        return self


class Heap:
    """Global memory. Addresses are never reused, so a stale one hits nothing."""

    def __init__(self, tracked: bool = False) -> None:
        self.regions: dict[int, Region] = {}
        self._tracked = tracked
        self._windows = itertools.count(3)

    def allocate(self, size: int, name: str = "a buffer") -> int:
        window = next(self._windows)
        self.regions[window] = Region.fresh("global", name, size, tracked=self._tracked)
        return window << ALLOCATION_BITS

    def adopt(self, host: int, size: int, *, writable: bool = True, window: int | None = None) -> int:
        """Give host memory a device address.

        Like every region its array is padded to a whole line, which is never touched.
        """
        window, stride = window or next(self._windows), math.ceil(size / 128) * 128
        data = numpy_at(host, np.uint8, (stride,))
        data.flags.writeable = writable
        self.regions[window] = Region("global", "an array", size, data, stride)
        return window << ALLOCATION_BITS

    def free(self, address: int) -> None:
        del self.regions[address >> ALLOCATION_BITS]

    def at(self, address: int) -> Region:
        return self.regions[address >> ALLOCATION_BITS]
