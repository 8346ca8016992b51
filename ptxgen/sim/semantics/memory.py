"""Loads, stores and addresses."""

from typing import Any

import numpy as np

from ptxgen.ir.nodes import Variable
from ptxgen.isa import operands
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Values
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.memory import Kind
from ptxgen.sim.semantics.base import Factory, last_type, nothing, space_of
from ptxgen.sim.spaces import GENERIC, RANGES, in_block, rank_of
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, Mask, bytes_of, repeated

_STRONG = {"volatile", "relaxed", "acquire", "release"}
_ALLOCA_BYTES = 1024
"""The room for `alloca` in each lane: a GPU's whole stack, unless its host has raised that."""


def _kind(variant: Variant) -> Kind:
    return Kind.STRONG if _STRONG & set(variant.qualifiers) else Kind.WEAK


def release(batch: Batch, variant: Variant) -> None:
    """Run the fence that is part of a releasing access."""
    words = set(variant.qualifiers)
    if words & {"release", "acq_rel"}:
        batch.order.fence(batch.active_lanes(), not words & {"cta", "cluster"})


def poll(batch: Batch) -> None:
    batch.polled = True
    batch.order.poll(batch.active_lanes())


def rows_of(batch: Batch, values: Array | list[Array]) -> Array:
    """Return the bytes of an operand, with a row for each active lane."""
    return bytes_of(batch.pick(np.stack(values, axis=1) if isinstance(values, list) else values))


def columns_of(batch: Batch, rows: Array, dtype: np.dtype[Any]) -> list[Array]:
    """The inverse of `rows_of`."""
    return list(np.ascontiguousarray(batch.spread(rows.view(dtype)).T))


def _ld(variant: Variant) -> Compute:
    space, dtype, kind, result = space_of(variant, "a"), last_type(variant), _kind(variant), variant.results["d"]
    size = dtype.itemsize * (len(result.items) if isinstance(result, Values) else 1)

    def run(batch: Batch, addresses: Array, *_: Array) -> Array | list[Array]:
        lanes = batch.active_lanes()
        if addresses.strides == (0,) and space in ("param", "const") and addresses[0] < RANGES["local"].start:
            row = batch.memory.load(space, lanes[:1], addresses[:1], size)  # Every lane reads the same.
            columns = [repeated(value, batch.size) for value in row.view(dtype).T]
        else:
            columns = columns_of(batch, batch.memory.load(space, lanes, batch.pick(addresses), size, kind), dtype)
        if kind:
            poll(batch)
        return columns if isinstance(result, Values) else columns[0]

    return run


def _st(variant: Variant) -> Compute:
    space, kind = space_of(variant, "a"), _kind(variant)

    def run(batch: Batch, addresses: Array, values: Array | list[Array], *_: Array) -> None:
        if kind:
            release(batch, variant)
        batch.memory.store(space, batch.active_lanes(), batch.pick(addresses), rows_of(batch, values), kind)

    return run


def _clear(variant: Variant) -> Compute:
    space = space_of(variant, "a")

    def run(batch: Batch, addresses: Array, sizes: Array, _: Array) -> None:
        for lane in batch.active_lanes():
            lanes, words = run_of(lane, addresses[lane], sizes[lane], 8)
            batch.memory.store(space, lanes, words, np.zeros((len(lanes), 8), np.uint8))

    return run


def run_of(lane: Any, address: Any, size: Any, unit: int) -> tuple[Array, Array]:
    """Split one lane's access of `size` bytes into units, and return a lane and an address for each."""
    if size % unit or size > 1 << 24:
        raise LaneFault(lane, f"gives a size of {size} bytes; it must be a multiple of {unit} that fits shared memory.")
    return np.full(int(size) // unit, lane), address + np.arange(0, int(size), unit, dtype=address.dtype)


def _own_space(variant: Variant) -> str:
    return str(operands.space_of(variant.qualifiers[0]))


def _cvta(variant: Variant) -> Compute:
    if _own_space(variant) == "global":
        return lambda _, address: address
    offset = np.uint64(-GENERIC % 2**64 if variant.name == "cvta.to" else GENERIC)
    return lambda _, address: address + offset


def _isspacep(variant: Variant) -> Compute:
    space = _own_space(variant)
    span = RANGES.get(space.partition("::")[0])

    def run(batch: Batch, address: Array) -> Mask:
        if span is None:
            return (address >= 2 * GENERIC) | (address < GENERIC)
        inside: Mask = (address >= GENERIC + span.start) & (address < GENERIC + span.stop)
        return inside & (_rank(batch, address) == _rank(batch, 0)) if space == "shared" else inside

    return run


def _rank(batch: Batch, address: Any) -> Array:
    return rank_of(address, batch.block_of % batch.launch.cluster_size)


def _mapa(variant: Variant) -> Compute:
    dtype = last_type(variant)
    return lambda _, address, rank: in_block(address.astype(dtype), rank)


class _Stack:
    """The room for `alloca`. The stack pointer is the count of its bytes that are taken."""

    def __init__(self, batch: Batch) -> None:
        self.taken = np.zeros(batch.size, np.uint64)
        self.start = batch.launch.image.local(Variable("local", "b8", "of alloca", dims=(_ALLOCA_BYTES,)), "alloca")

    def set(self, batch: Batch, taken: Array) -> None:
        self.taken = np.where(batch.active_mask(), taken, self.taken)
        if (full := self.taken > _ALLOCA_BYTES).any():
            raise LaneFault(full.argmax(), f"overflows its stack of {_ALLOCA_BYTES} bytes.")


def _alloca(variant: Variant) -> Compute:
    def run(batch: Batch, size: Array, align: Array | None = None) -> Array:
        stack = batch.unit(_Stack)
        first = stack.taken + -stack.taken % np.uint64(8 if align is None else max(8, align[0]))
        stack.set(batch, first + size)
        return (first + stack.start).astype(size.dtype)

    return run


SEMANTICS: dict[str, Factory] = {
    # There is one GPU, so a multicast address has one copy.
    **dict.fromkeys(["ld", "ldu", "multimem.ld_reduce"], _ld),
    **dict.fromkeys(["st", "multimem.st"], _st),
    "st.bulk": _clear,
    "discard": nothing,
    **dict.fromkeys(["cvta", "cvta.to"], _cvta),
    "isspacep": _isspacep,
    "mapa": _mapa,
    "getctarank": lambda _: _rank,
    "alloca": _alloca,
    "stacksave": lambda variant: lambda batch: batch.unit(_Stack).taken.astype(last_type(variant)),
    "stackrestore": lambda _: lambda batch, taken: batch.unit(_Stack).set(batch, taken),
}
