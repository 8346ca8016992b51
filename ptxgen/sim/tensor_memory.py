"""The tensor memory of a batch's blocks: its allocations, and checked reads and writes of its cells."""

import enum
from typing import TYPE_CHECKING

import numpy as np
from attrs import define

from ptxgen.ir.nodes import Instruction
from ptxgen.isa.descriptors import LANE_SHIFT, TENSOR_COLUMNS, TENSOR_LANES
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.memory import Place
from ptxgen.sim.pages import Undefined
from ptxgen.sim.spaces import Region
from ptxgen.sim.storage import POISON, Array

if TYPE_CHECKING:
    from ptxgen.sim.batch import Batch

_CELL_BYTES = 4
_UNIT = 32
"""Columns are allocated in multiples of this."""


class Access(enum.Enum):
    """How an instruction touches tensor memory. MMAs, copies and shifts are run by the tensor core."""

    LOAD = enum.auto()
    STORE = enum.auto()
    CORE_READ = enum.auto()
    CORE_WRITE = enum.auto()
    FREE = enum.auto()


class TensorOrder:
    """Hears of each access to tensor memory. This one ignores them; the sanitiser's finds those that are unordered."""

    def access(self, how: Access, threads: Array, cells: Array) -> None:
        """Each of the threads touches the cell at its position."""

    def wait(self, how: Access) -> None:
        """The active warps have waited for their loads, or for their stores."""


def cell_of(blocks: Array | int, lanes: Array | int, columns: Array | int) -> Array:
    """A number for a cell of the batch's tensor memory."""
    return np.asarray((blocks * TENSOR_LANES + lanes) * TENSOR_COLUMNS + columns)


def describe_cell(cell: int) -> str:
    return f"lane {cell // TENSOR_COLUMNS % TENSOR_LANES}, column {cell % TENSOR_COLUMNS} of tensor memory"


@define
class _Allocation:
    start: int
    columns: int
    thread: int
    instruction: Instruction
    awaited: set[int]
    """The other block of a pair, until it has run its own `tcgen05.alloc`."""


class TensorMemory:
    """A "thread" here is a lane of the batch, since tensor memory calls its rows lanes."""

    def __init__(self, batch: "Batch") -> None:
        self._batch, blocks = batch, len(batch.blocks)
        size = TENSOR_LANES * TENSOR_COLUMNS * _CELL_BYTES
        data = np.zeros(blocks * size, np.uint8)  # Untouched pages cost nothing.
        undefined = Undefined("tensor memory", len(data)) if batch.memory.tracked else None
        self._region = Region("tensor memory", "tensor memory", size, data, size, undefined)
        self.order = TensorOrder()
        self._owned = np.zeros((blocks, TENSOR_COLUMNS), np.bool_)
        self._allocations: list[list[_Allocation]] = [[] for _ in range(blocks)]
        self._most = [TENSOR_COLUMNS] * blocks
        """The most columns that each block may still ask for at once; 0 once it has given up its permit."""
        batch.at_end.append(self._require_freed)

    def group(self, thread: int, pair: bool) -> list[int]:
        """The blocks that an instruction works on: the thread's own, or both of its pair with the even one first."""
        batch, block = self._batch, int(self._batch.block_of[thread])
        if not pair:
            return [block]
        if batch.launch.cluster_size % 2:
            raise LaneFault(thread, f"uses .cta_group::2 in a cluster of {batch.launch.cluster_size}; it needs pairs.")
        return [block & ~1, block | 1]

    def allocate(self, thread: int, columns: int, pair: bool) -> int:
        """Returns the first column. The first block of a pair to come allocates for both."""
        block, blocks = int(self._batch.block_of[thread]), self.group(thread, pair)
        if columns not in (32, 64, 128, 256, 512):
            raise LaneFault(thread, f"allocates {columns} columns of tensor memory, not a power of 2 from 32 to 512.")
        if not self._most[block]:
            raise LaneFault(thread, "allocates tensor memory after its block has run tcgen05.relinquish_alloc_permit.")
        if columns > self._most[block]:
            what = f"allocates {columns} columns of tensor memory after {self._most[block]}; allocate the most first."
            raise LaneFault(thread, what)
        self._most[block] = columns
        for allocation in self._allocations[block]:
            if block in allocation.awaited:
                if allocation.columns != columns:
                    raise LaneFault(thread, f"allocates {columns} columns, but its peer block {allocation.columns}.")
                allocation.awaited.clear()
                return allocation.start
        taken = self._owned[blocks].reshape(len(blocks), -1, columns).any(axis=(0, 2))
        if taken.all():
            what = f"waits for {columns} columns of tensor memory that its own block holds: a deadlock. It has 512."
            raise LaneFault(thread, what)
        start, instruction = int(taken.argmin()) * columns, self._batch.step.instruction
        allocation = _Allocation(start, columns, thread, instruction, set(blocks) - {block})
        for each in blocks:
            self._allocations[each].append(allocation)
            self._owned[each, start : start + columns] = True
            self._poison(each, start, columns)
        return start

    def _poison(self, block: int, start: int, columns: int) -> None:
        cells = cell_of(block, np.arange(TENSOR_LANES)[:, None], np.arange(start, start + columns, _UNIT))
        units, poison = cells.ravel() // _UNIT, np.full(_UNIT * _CELL_BYTES, POISON, np.uint8)
        self._region.data.reshape(-1, len(poison))[units] = poison
        if self._region.undefined is not None:
            self._region.undefined.put(units, len(poison), poison)

    def relinquish(self, thread: int) -> None:
        self._most[self._batch.block_of[thread]] = 0

    def free(self, thread: int, start: int, columns: int) -> None:
        block = int(self._batch.block_of[thread])
        if columns not in (32, 64, 128, 256, 512) or start % _UNIT or not self._owns(block, start, columns):
            what = f"frees {columns} columns of tensor memory at {start:#x}, but {self._holdings(block)}."
            raise LaneFault(thread, what)
        cells = cell_of(block, np.arange(0, TENSOR_LANES, 16)[:, None], np.arange(start, start + columns)).ravel()
        self.order.access(Access.FREE, np.full(len(cells), thread), cells)
        self._owned[block, start : start + columns] = False
        self._allocations[block] = [
            held
            for held in self._allocations[block]
            if self._owned[block, held.start : held.start + held.columns].any()
        ]

    def _owns(self, block: int, start: int, columns: int) -> bool:
        return start + columns <= TENSOR_COLUMNS and bool(self._owned[block, start : start + columns].all())

    def _holdings(self, block: int) -> str:
        edges = np.flatnonzero(np.diff(self._owned[block], prepend=False, append=False)).reshape(-1, 2)
        spans = " and ".join(f"{first} to {stop - 1}" for first, stop in edges)
        return f"the block's allocation is columns {spans}" if spans else "the block has no allocation"

    def _require_freed(self) -> None:
        for block, allocations in enumerate(self._allocations):
            for allocation in allocations:
                whose = "its block" if block == self._batch.block_of[allocation.thread] else "its peer block"
                what = (
                    f"allocates {allocation.columns} columns of tensor memory that are never freed.\n"
                    f"Run tcgen05.dealloc before {whose} ends."
                )
                raise LaneFault(allocation.thread, what, allocation.instruction)

    def _place(self, how: Access, threads: Array | int, blocks: Array | int, lanes: Array, columns: Array) -> Place:
        """The arguments are broadcast against each other."""
        outside = (lanes >= TENSOR_LANES) | (columns >= TENSOR_COLUMNS)
        outside |= ~self._owned[blocks, np.minimum(columns, TENSOR_COLUMNS - 1)]
        each_thread = np.broadcast_to(threads, outside.shape).ravel()
        if outside.any():
            first = outside.argmax()
            block, lane, column = (np.broadcast_to(x, outside.shape).flat[first] for x in (blocks, lanes, columns))
            why = f"it has {TENSOR_LANES} lanes" if lane >= TENSOR_LANES else self._holdings(block)
            what = f"uses lane {lane}, column {column} of tensor memory, which is outside its allocation: {why}."
            raise LaneFault(each_thread[first], what)
        cells = cell_of(blocks, lanes, columns).ravel()
        if not self._batch.memory.is_rehearsal:
            self.order.access(how, each_thread, cells)
        addresses = (lanes << LANE_SHIFT | columns).ravel()
        return Place(self._region, slice(None), each_thread, cells, addresses, _CELL_BYTES)

    def read(self, how: Access, threads: Array | int, blocks: Array | int, lanes: Array, columns: Array) -> Array:
        """The words of the cells, in the shape that `lanes` and `columns` broadcast to."""
        rows = self._batch.memory.read(self._place(how, threads, blocks, lanes, columns))
        return rows.view(np.uint32).reshape(np.broadcast_shapes(lanes.shape, columns.shape))

    def write(
        self, how: Access, threads: Array | int, blocks: Array | int, lanes: Array, columns: Array, words: Array
    ) -> None:
        rows = np.ascontiguousarray(words).view(np.uint8).reshape(-1, _CELL_BYTES)
        self._batch.memory.write(self._place(how, threads, blocks, lanes, columns), rows)
