"""Loads, stores, copies and shifts of tensor memory."""

import functools
from typing import Any

import numpy as np

from ptxgen.isa.descriptors import LANE_SHIFT, TENSOR_LANES
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Values
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.semantics import codec, floats, fragments
from ptxgen.sim.semantics.base import Factory, by_name, chosen, last_type
from ptxgen.sim.semantics.bulk import CHUNK
from ptxgen.sim.semantics.tcgen05.operands import (
    lane_and_column,
    matrix_descriptor,
    per_issuer,
    same_in_warp,
    shared_lines,
)
from ptxgen.sim.semantics.warps import require_whole_warps
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array
from ptxgen.sim.tensor_memory import Access, TensorMemory

_SHIFTED_COLUMNS = 8


def _fragment(shape: str, registers: int) -> tuple[Array, Array]:
    """The lane and the column, from the instruction's address, of each [thread, register] of a warp."""
    thread, register = np.arange(WARP_SIZE)[:, None], np.arange(registers)
    group, member = thread // 4, thread % 4
    lanes, columns = {
        "32x32b": (thread, register),
        "16x32bx2": (thread % 16, register),
        "16x64b": (group + 8 * (member % 2), 2 * register + member // 2),
        "16x128b": (group + 8 * (register % 2), 4 * (register // 2) + member),
        "16x256b": (group + 8 * (register // 2 % 2), 8 * (register // 4) + 2 * member + register % 2),
    }[shape]
    lanes, columns = np.broadcast_arrays(lanes, columns)
    return lanes, columns


class _WarpAccess:
    """The cells of a load or a store. With 16-bit packing, a register stands for two neighbouring columns."""

    def __init__(self, variant: Variant, registers: object) -> None:
        assert isinstance(registers, Values)
        self._shape = next(word for word in variant.qualifiers if word[0].isdigit())
        self.halves = bool({"pack::16b", "unpack::16b"} & set(variant.qualifiers))
        self._lanes, self._columns = _fragment(self._shape, len(registers.items))
        if self.halves:
            self._lanes = np.repeat(self._lanes, 2, axis=1)
            self._columns = (2 * self._columns[..., None] + np.arange(2)).reshape(WARP_SIZE, -1)

    def cells(self, batch: Batch, address: Array, offset: Array | None) -> tuple[Array, Array, Array, Array]:
        """The thread, block, lane and column of each [warp, thread, cell]."""
        require_whole_warps(batch)
        threads, starts = batch.active_lanes().reshape(-1, WARP_SIZE, 1), same_in_warp(batch, address, "address")
        given, own = starts >> LANE_SHIFT & 0x3FFF, batch.thread_of[threads[:, 0, 0]] % TENSOR_LANES
        height = int(self._lanes.max()) + 1
        # A GPU takes the quarter from the warp's number, whatever the address says. The sanitiser is stricter.
        first = given if batch.memory.tracked else own + given % WARP_SIZE
        if (wrong := (first < own) | (first + height > own + WARP_SIZE)).any():
            at = wrong.argmax()
            what = (
                f"uses lanes {first[at]} to {first[at] + height - 1} of tensor memory, outside its warp's lanes, which "
                f"are {own[at]} to {own[at] + WARP_SIZE - 1}.\nAdd (32 * (warp % 4)) << 16 to the address."
            )
            raise LaneFault(threads[at, 0, 0], what)
        columns = (starts & 0xFFFF)[:, None, None] + self._columns
        if offset is not None:
            columns = columns + np.arange(WARP_SIZE)[:, None] // 16 * int(offset[0])
        return threads, batch.block_of[threads], first[:, None, None] + self._lanes, columns


def _ld(variant: Variant) -> Compute:
    access = _WarpAccess(variant, variant.results["d"])

    def run(batch: Batch, a: Array, offset: Array | None = None) -> list[Any]:
        words = batch.unit(TensorMemory).read(Access.LOAD, *access.cells(batch, a, offset))
        words = words.astype(np.uint16).view(np.uint32) if access.halves else words
        registers = list(np.ascontiguousarray(batch.spread(words.reshape(-1, words.shape[2])).T))
        return [registers, _extreme(variant, registers)] if "total" in variant.results else registers

    return by_name(variant, run)


def _extreme(variant: Variant, registers: list[Array]) -> Array:
    operation, values = chosen(variant, ("min", "max")), [register.view(last_type(variant)) for register in registers]
    if "f32" not in variant.qualifiers:
        return np.min(values, axis=0) if operation == "min" else np.max(values, axis=0)
    values = [np.abs(value) for value in values] if "abs" in variant.qualifiers else values
    return codec.canonical(functools.reduce(floats.extreme_of_two(operation, variant.qualifiers), values))


def _st(variant: Variant) -> Compute:
    access = _WarpAccess(variant, variant.sources["values"])

    def run(batch: Batch, a: Array, values: list[Array], offset: Array | None = None) -> None:
        words = np.ascontiguousarray(batch.pick(np.stack(values, axis=1)))
        words = words.view(np.uint16).astype(np.uint32) if access.halves else words
        batch.unit(TensorMemory).write(Access.STORE, *access.cells(batch, a, offset), words)

    return by_name(variant, run)


def _copied_rows(variant: Variant, rows: int) -> tuple[Array, Array]:
    """The lanes that a copy writes, and the row of its source that each receives."""
    if rows == 4:  # One lane in each quarter.
        return WARP_SIZE * np.arange(4), np.arange(4)
    lanes = np.arange(TENSOR_LANES)
    return lanes, lanes // 64 * WARP_SIZE + lanes % WARP_SIZE if "warpx2::01_23" in variant.qualifiers else lanes % rows


def _cp(variant: Variant) -> Compute:
    rows, bits = map(int, variant.qualifiers[1].removesuffix("b").split("x"))
    lanes, sources = _copied_rows(variant, rows)
    packed_bits = {"b4x16_p64": 4, "b6x16_p32": 6}.get(variant.qualifiers[-1])

    def run(batch: Batch, thread: int, blocks: list[int], dst: Any, descriptor: Any) -> None:
        (lane, column), layout = lane_and_column(dst), matrix_descriptor(thread, descriptor)
        for block in blocks:
            data = shared_lines(batch, thread, block, layout, range(rows), bits // 8)
            if packed_bits:  # An e2m1 lands in bits 2 to 5 of its byte.
                data = fragments.widen(data.reshape(-1, CHUNK), packed_bits).reshape(rows, -1) << 6 - packed_bits
            cells = lane + lanes[:, None], column + np.arange(bits // 32)
            batch.unit(TensorMemory).write(Access.CORE_WRITE, thread, block, *cells, data[sources])

    return per_issuer(variant, run)


def shift_down(batch: Batch, thread: int, blocks: list[int], a: Any) -> None:
    """In each quarter, a lane takes the 32 bytes of the next one, and the last keeps its own."""
    (lane, column), memory = lane_and_column(a), batch.unit(TensorMemory)
    if lane % WARP_SIZE:
        raise LaneFault(thread, f"shifts tensor memory from lane {lane}, which is not a multiple of 32.")
    lanes, columns = np.arange(TENSOR_LANES), column + np.arange(_SHIFTED_COLUMNS)
    for block in blocks:
        words = memory.read(Access.CORE_READ, thread, block, lanes[:, None], columns)
        shifted = words[np.minimum(lanes + 1, lanes | WARP_SIZE - 1)]
        memory.write(Access.CORE_WRITE, thread, block, lanes[:, None], columns, shifted)


SEMANTICS: dict[str, Factory] = {
    **dict.fromkeys(["tcgen05.ld", "tcgen05.ld.red"], _ld),
    "tcgen05.st": _st,
    "tcgen05.cp": _cp,
    "tcgen05.shift": lambda variant: per_issuer(variant, shift_down),
}
