"""The state of the blocks that run together."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, SupportsInt, TypeVar

import numpy as np
from attrs import frozen

from ptxgen.ir.nodes import Instruction
from ptxgen.isa.targets import WARP_SIZE, Dim3
from ptxgen.sim.storage import POISON, Array, GlobalMemory, Mask

SHARED_BASE = 1024
"""The first shared address. It is not 0 on recent GPUs, and a kernel must not assume that it is."""

_Unit = TypeVar("_Unit")


class LaneFault(Exception):
    """One thread did something illegal. The scheduler adds which thread it is, and where."""

    def __init__(self, lane: SupportsInt, what: str) -> None:
        super().__init__(what)
        self.lane = int(lane)


@frozen
class Access:
    """What the lanes of one instruction touch. Shared addresses are offsets into `Batch.shared`.

    "issue" and "land" are the two ends of an asynchronous copy. `data` has a row of bytes per lane for a write.
    """

    kind: Literal["read", "write", "issue", "land"]
    space: str
    lanes: Array
    addresses: Array
    size: int
    data: Array | None = None


class Observer:
    """Watches a launch."""

    def start(self, batch: "Batch") -> None:
        """A new batch begins."""

    def instruction(self, batch: "Batch") -> None:
        """`batch.instruction` is about to run on `batch.active`."""

    def access(self, batch: "Batch", access: Access) -> None:
        """Memory is about to be touched."""

    def barrier(self, batch: "Batch") -> None:
        """The active lanes pass a barrier."""


@frozen
class Launch:
    grid: Dim3
    block: Dim3
    params: Array
    shared_bytes: int
    """The end of a block's shared memory, static and dynamic."""
    memory: GlobalMemory
    observers: Sequence[Observer] = ()

    @property
    def lanes_per_block(self) -> int:
        return -(-math.prod(self.block) // WARP_SIZE) * WARP_SIZE


class Batch:
    """Lane `i` is thread `i % lanes_per_block` of the batch's block `i // lanes_per_block`.

    Register arrays are never changed in place, so they can be shared, and known by their identity.
    """

    instruction: Instruction

    def __init__(self, launch: Launch, blocks: range, register_types: Sequence[np.dtype[Any]]) -> None:
        self.launch = launch
        self.blocks = blocks
        self.size = len(blocks) * launch.lanes_per_block
        self.lanes = np.arange(self.size)
        self.block_of, self.thread_of = np.divmod(self.lanes, launch.lanes_per_block)
        self.live: Mask = self.thread_of < math.prod(launch.block)
        self.active: Mask | None = None
        """The lanes that run the current instruction; None means all."""
        poison = {dtype: np.full(self.size, -1).astype(dtype) for dtype in set(register_types)}
        self.registers: list[Array] = [poison[dtype] for dtype in register_types]
        self.shared_stride = -(-launch.shared_bytes // 128) * 128
        self.shared = np.full(len(blocks) * self.shared_stride, POISON, np.uint8)
        self._units: dict[object, Any] = {}
        self._constants: dict[tuple[int, np.dtype[Any]], Array] = {}

    def unit(self, make: "Callable[[Batch], _Unit]") -> _Unit:
        """The state that a family of instructions keeps for this batch, made on first use."""
        if make not in self._units:
            self._units[make] = make(self)
        return self._units[make]

    def constant(self, bits: int, dtype: np.dtype[Any]) -> Array:
        if (bits, dtype) not in self._constants:
            self._constants[bits, dtype] = np.broadcast_to(np.array(bits, dtype), self.size)
        return self._constants[bits, dtype]

    def active_lanes(self) -> Array:
        return self.lanes if self.active is None else np.flatnonzero(self.active)

    def active_mask(self) -> Mask:
        return np.ones(self.size, np.bool_) if self.active is None else self.active

    def pick(self, values: Array) -> Array:
        """The active lanes' values."""
        return values if self.active is None else values[self.active]

    def spread(self, values: Array) -> Array:
        """The inverse of `pick`."""
        if self.active is None:
            return values
        full = np.zeros((self.size, *values.shape[1:]), values.dtype)
        full[self.active] = values
        return full

    def notify(self, access: Access) -> None:
        for observer in self.launch.observers:
            observer.access(self, access)

    def coordinates(self, register: str) -> tuple[Array, ...]:
        """The x, y and z of %tid or %ctaid."""
        if register == "%tid":
            index, (width, height, _) = self.thread_of, self.launch.block
        else:
            index, (width, height, _) = self.blocks.start + self.block_of, self.launch.grid
        return index % width, index // width % height, index // (width * height)

    def describe(self, lane: int) -> str:
        block, thread = (tuple(int(axis[lane]) for axis in self.coordinates(name)) for name in ("%ctaid", "%tid"))
        return f"thread {thread} of block {block}"
