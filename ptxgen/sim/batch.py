"""The state of the blocks that run together."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from attrs import frozen

from ptxgen.isa.targets import WARP_SIZE, Dim3, Target
from ptxgen.sim.image import Image
from ptxgen.sim.memory import Memory, Place
from ptxgen.sim.order import Order
from ptxgen.sim.spaces import Heap, Region
from ptxgen.sim.storage import POISON, Array, Mask, filled, repeated

if TYPE_CHECKING:
    from ptxgen.sim.step import Step

_Unit = TypeVar("_Unit")


class Observer:
    """The base class of the profiler and the tracer, which are told of each step and each access of a launch."""

    def access(self, batch: "Batch", place: Place) -> None:
        """Called before the current step touches memory at `place`."""

    def step(self, batch: "Batch") -> None:
        """Called after `batch.step` has run on the lanes `batch.active`."""


def _axes(number: Any, dims: Sequence[int]) -> tuple[Any, ...]:
    return number % dims[0], number // dims[0] % dims[1], number // (dims[0] * dims[1])


@frozen(slots=False)
class Launch:
    """The shape, parameters and settings of one launch.

    Blocks are numbered cluster by cluster, and lanes block by block.
    """

    grid: Dim3
    block: Dim3
    cluster: Dim3
    dynamic_shared: int
    params: Region
    image: Image
    heap: Heap
    observers: Sequence[Observer]
    output: Callable[[str], object]
    """The function that receives the text which `printf` writes."""
    target: Target
    """The chip that is simulated, which may be newer than the PTX's `.target`."""
    exact_sums: bool
    """Whether tensor cores sum as that chip's do, rather than in f64."""

    @cached_property
    def lanes_per_block(self) -> int:
        return -(-math.prod(self.block) // WARP_SIZE) * WARP_SIZE

    @cached_property
    def cluster_size(self) -> int:
        return math.prod(self.cluster)

    @cached_property
    def clusters(self) -> tuple[int, ...]:
        return tuple(blocks // each for blocks, each in zip(self.grid, self.cluster, strict=True))

    @cached_property
    def shared_end(self) -> int:
        return self.image.shared_end(self.dynamic_shared)

    def coordinates(self, register: str, lane: Any) -> tuple[Any, ...]:
        """Return the x, y and z of a special register, for a lane's number in the grid or an array of them."""
        block, thread = divmod(lane, self.lanes_per_block)
        if register == "%tid":
            return _axes(thread, self.block)
        cluster, rank = _axes(block // self.cluster_size, self.clusters), _axes(block % self.cluster_size, self.cluster)
        if register != "%ctaid":
            return cluster if register == "%clusterid" else rank
        return tuple(c * size + r for c, size, r in zip(cluster, self.cluster, rank, strict=True))

    def describe(self, lane: int) -> str:
        block, thread = (self.coordinates(name, int(lane)) for name in ("%ctaid", "%tid"))
        return f"thread {thread} of block {block}"


class Batch:
    """The registers and state of some whole clusters that run together.

    A lane is one thread: lane `i` is thread `i % lanes_per_block` of the batch's block `i // lanes_per_block`. Register
    arrays are never changed in place, so they can be shared, and recognised by their identity.
    """

    step: "Step"
    memory: Memory

    def __init__(self, launch: Launch, blocks: range, unstarted: Iterator[int] | None = None) -> None:
        self.launch = launch
        self.blocks = blocks
        self.first_lane = blocks.start * launch.lanes_per_block
        self.size = len(blocks) * launch.lanes_per_block
        self.lanes = np.arange(self.size)
        self.block_of = np.repeat(np.arange(len(blocks)), launch.lanes_per_block)
        self.thread_of = np.tile(np.arange(launch.lanes_per_block), len(blocks))
        self.live: Mask = self.thread_of < math.prod(launch.block)
        self.active: Mask | None = None
        """The lanes that run the current step; None means all."""
        self.writes: Mask | None = None
        """The lanes whose registers the current step may change; None if no other lane is live."""
        self.registers: list[Array] = []
        self.order = Order()
        self.unstarted = unstarted or iter(())
        """The first block of each cluster that has not started. Cluster launch control takes clusters out of it."""
        self.at_end: list[Callable[[], None]] = []
        """Checks to run once every thread has ended."""
        self.steps = 0
        self.changes = 0
        """Counts the events that could end another thread's wait."""
        self.polled = False
        self._units: dict[object, Any] = {}
        self._constants: dict[tuple[int, np.dtype[Any]], Array] = {}
        self._listed: tuple[Mask | None, Array] = None, self.lanes

    def close(self) -> None:
        """Free the batch's arrays now.

        Its parts refer back to it, so they would otherwise wait for the garbage collector.
        """
        self.__dict__.clear()

    def add_registers(self, dtypes: Sequence[np.dtype[Any]]) -> None:
        """Add poisoned registers, so that the batch has one for each of `dtypes`."""
        new = dtypes[len(self.registers) :]
        poison = {dtype: filled(POISON, dtype, self.size) for dtype in set(new)}
        self.registers += [poison[dtype] for dtype in new]

    def unit(self, make: "Callable[[Batch], _Unit]") -> _Unit:
        """Return the state that a family of instructions keeps for this batch, which `make` creates on first use."""
        if make not in self._units:
            self._units[make] = make(self)
        return self._units[make]

    def constant(self, bits: int, dtype: np.dtype[Any]) -> Array:
        if (bits, dtype) not in self._constants:
            one = np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype)
            self._constants[bits, dtype] = repeated(one, self.size)
        return self._constants[bits, dtype]

    def active_lanes(self) -> Array:
        if self.active is None:
            return self.lanes
        if self._listed[0] is not self.active:
            self._listed = self.active, np.flatnonzero(self.active)
        return self._listed[1]

    def active_mask(self) -> Mask:
        return self.constant(1, np.dtype(np.bool_)) if self.active is None else self.active

    def pick(self, values: Array) -> Array:
        """Return the values of the active lanes alone."""
        return values if self.active is None else values.take(self.active_lanes(), axis=0)

    def spread(self, values: Array) -> Array:
        """Return an array for all lanes, from the values of the active ones. It is the inverse of `pick`."""
        if self.active is None:
            return values
        full = np.zeros((self.size, *values.shape[1:]), values.dtype)
        full[self.active_lanes()] = values
        return full

    def describe(self, lane: int) -> str:
        return self.launch.describe(self.first_lane + lane)
