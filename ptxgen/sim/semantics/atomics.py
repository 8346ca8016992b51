"""Atomic instructions. The lanes of one instruction take effect in the order of their numbers."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Values
from ptxgen.isa.types import Type, f32
from ptxgen.sim.batch import Batch
from ptxgen.sim.memory import Kind, Place, require_aligned
from ptxgen.sim.semantics import codec
from ptxgen.sim.semantics.base import Factory, by_name, chosen, space_of, types_of
from ptxgen.sim.semantics.memory import columns_of, poll, release, rows_of
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, numpy_type

# Those that are not NumPy's own work on arrays and on Python's integers alike.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, b: (old < b) * (old + 1),
    "dec": lambda old, b: old - 1 + ((old == 0) | (old > b)) * (b - old + 1),
    "exch": lambda old, b: b,
    "cas": lambda old, b, c: np.where(old == b, c, old),
}


def _chain(operation: str, first: Array, operands: list[Array]) -> Array:
    """Return what one address holds before each of many lanes updates it, and after the last."""
    function, values = OPERATIONS[operation], np.concatenate([first, operands[-1]])
    if isinstance(function, np.ufunc):
        return function.accumulate(values, dtype=values.dtype)
    if operation == "cas":
        turn = 0
        while turn < len(values) - 1:
            matches = operands[0][turn:] == values[turn]
            winner = turn + int(matches.argmax()) if matches.any() else len(values) - 1
            values[turn : winner + 1], turn = values[turn], winner + 1
        return values
    return (
        values if operation == "exch" else np.array(list(itertools.accumulate(values.tolist(), function)), values.dtype)
    )


def _in_turn(operation: str, memory: Array, index: Array, operands: list[Array]) -> Array:
    """Apply the lanes' updates in order, and return the old values.

    All addresses advance together, one lane at a time, until only a few heavily used ones are left.
    """
    order = np.argsort(index, kind="stable")
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    counts, cells = np.diff(starts, append=len(index)), index[order[starts]]
    old, current = np.empty(len(index), memory.dtype), memory[cells]
    busy, turn, most = np.arange(len(starts)), 0, counts.max()
    while turn < most and len(busy) >= most - turn:
        lanes = order[starts[busy] + turn]
        old[lanes] = current[busy]
        current[busy] = OPERATIONS[operation](current[busy], *(operand[lanes] for operand in operands))
        turn += 1
        busy = busy[counts[busy] > turn]
    for cell in busy:
        lanes = order[starts[cell] + turn : starts[cell] + counts[cell]]
        values = _chain(operation, current[cell : cell + 1], [operand[lanes] for operand in operands])
        old[lanes], current[cell] = values[:-1], values[-1]
    memory[cells] = codec.canonical(current) if operation == "add" and memory.dtype.kind not in "iu" else current
    return old


def combine(
    batch: Batch,
    operation: str,
    element: Type,
    space: str,
    lanes: Array,
    addresses: Array,
    rows: list[Array],
    *,
    ftz: bool,
) -> Array:
    """Combine rows of bytes into memory, an element at a time, and return the rows that were there."""
    dtype, (count, size) = numpy_type(element), rows[0].shape
    require_aligned(space, lanes, addresses, size)
    if size > dtype.itemsize:
        lanes = np.repeat(lanes, size // dtype.itemsize)
        addresses = (addresses[:, None] + np.arange(0, size, dtype.itemsize, dtype=addresses.dtype)).ravel()
    operands, old = [row.view(dtype).ravel() for row in rows], np.empty(len(lanes), dtype)

    def apply(place: Place) -> None:
        memory, given = place.region.data.view(dtype), [operand[place.which] for operand in operands]
        before = place.get(place.region.data)
        if flushes := ftz and element is f32 and place.region.space == "global":
            memory[place.units], given = codec.flush(memory[place.units], f32), [codec.flush(given[0], f32)]
        old[place.which] = _in_turn(operation, memory, place.units, given)
        if flushes:
            memory[place.units] = codec.flush(memory[place.units], f32)
        batch.changes += not np.array_equal(before, place.get(place.region.data))

    kind = Kind.CAS if operation == "cas" else Kind.EXCHANGE if operation == "exch" else Kind.STRONG
    batch.memory.update(space, lanes, addresses, dtype.itemsize, kind, apply)
    return old.view(np.uint8).reshape(count, size)


def atomic(variant: Variant) -> Compute:
    space, type_, operation = space_of(variant, "a"), types_of(variant)[-1], chosen(variant, OPERATIONS)
    result, ftz = variant.results.get("d"), "noftz" not in variant.qualifiers

    def run(batch: Batch, a: Array, **values: Any) -> Array | list[Array] | None:
        release(batch, variant)
        rows = [rows_of(batch, value) for value in values.values()]
        old = combine(batch, operation, type_.element, space, batch.active_lanes(), batch.pick(a), rows, ftz=ftz)
        if result is None:
            return None
        poll(batch)
        columns = columns_of(batch, old, numpy_type(type_))
        return columns if isinstance(result, Values) else columns[0]

    return by_name(variant, run)


SEMANTICS: dict[str, Factory] = dict.fromkeys(["atom", "red", "multimem.red"], atomic)
