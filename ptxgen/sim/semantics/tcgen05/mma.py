"""`tcgen05.mma`: dense, sparse, block-scaled and weight-stationary, on one block or a pair."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ptxgen.isa.descriptors import TENSOR_LANES, DescriptorError, MmaDescriptor
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Memory
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.semantics import fragments, tensor_cores
from ptxgen.sim.semantics.base import Factory
from ptxgen.sim.semantics.bulk import CHUNK
from ptxgen.sim.semantics.tcgen05.moves import shift_down
from ptxgen.sim.semantics.tcgen05.operands import (
    is_pair,
    lane_and_column,
    matrix_descriptor,
    per_issuer,
    shared_lines,
)
from ptxgen.sim.semantics.tensor_cores import Operand
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array
from ptxgen.sim.tensor_memory import Access, TensorMemory

_ELEMENT_BYTES = {"f16": 2, "tf32": 4}
_SUB_BYTE = {"e2m1": 4, "e2m3": 6, "e3m2": 6}


class _Shape(NamedTuple):
    """How one block's rows of the product lie in its tensor memory."""

    fields: MmaDescriptor
    lanes: Array
    """[part, row]. With fewer rows than lanes, the columns of D may be cut in parts that lie in different lanes."""
    depth: int
    """The bytes along K of a row of B, in which an element of f8f6f4 has a byte to itself."""


@lru_cache(maxsize=256)
def _shape(variant: Variant, bits: int) -> _Shape:
    fields = MmaDescriptor.of(variant.name, variant.qualifiers, bits)
    rows = np.arange(fields.m >> is_pair(variant))
    if len(rows) == 64 and ".ws" not in variant.name and (fields.sparse or not is_pair(variant)):
        lanes = (rows // 16 * WARP_SIZE + rows % 16)[None]  # Half of each quarter.
    else:
        lanes = np.arange(TENSOR_LANES).reshape(-1, len(rows))
    return _Shape(fields, lanes, fields.k // 2 if fields.is_packed else fields.k * _ELEMENT_BYTES.get(fields.kind, 1))


class _Product:
    """One MMA as one thread has issued it."""

    def __init__(self, batch: Batch, variant: Variant, thread: int, shape: _Shape, given: dict[str, Any]) -> None:
        self._batch, self._variant, self._thread, self._given = batch, variant, thread, given
        self._fields, self._lanes, self._depth = shape
        self._memory = batch.unit(TensorMemory)

    def _start(self, operand: str) -> tuple[int, int]:
        lane, column = lane_and_column(self._given[operand])
        uses_half = self._lanes.size < TENSOR_LANES
        if lane not in (0, 16 * uses_half):
            allowed = "lane 0 or 16" if uses_half else "lane 0"
            raise LaneFault(self._thread, f"gives operand {operand} of an MMA in lane {lane}; it starts in {allowed}.")
        return lane, column

    def _read(self, block: int, lanes: Array, columns: Array) -> Array:
        return self._memory.read(Access.CORE_READ, self._thread, block, lanes, columns)

    def _from_shared(self, block: int, operand: str, rows: range, depth: int) -> Array:
        """[row, byte along K], with elements of 4 and 6 bits as they lie in tensor memory."""
        fields, layout = self._fields, matrix_descriptor(self._thread, self._given[operand])
        size, transposed = _ELEMENT_BYTES.get(fields.kind, 1), getattr(fields, f"transpose_{operand}")
        if (layout.atomicity == 32) != (transposed and size == 4):
            what = "only a transposed tf32 matrix has, and must have, the 128-byte swizzle with 32-byte atomicity"
            raise LaneFault(self._thread, f"gives operand {operand} of an MMA the wrong swizzle: {what}.")
        lines, width = (range(depth // size), rows.stop * size) if transposed else (rows, depth)
        data = shared_lines(self._batch, self._thread, block, layout, lines, width, along_k=not transposed)
        if (bits := _SUB_BYTE.get(getattr(fields, operand))) and not fields.is_packed:
            data = fragments.widen(data.reshape(-1, CHUNK), bits).reshape(data.shape) << 6 - bits
        return data.view(f"u{size}")[:, rows.start : rows.stop].T.copy().view(np.uint8) if transposed else data

    def _values(self, data: Array, operand: str) -> Array:
        name = getattr(self._fields, operand)
        values = fragments.values_of(data, "padded e2m1" if name == "e2m1" and not self._fields.is_packed else name)
        return -values if getattr(self._fields, f"negate_{operand}") else values

    def _a(self, block: int) -> Array:
        """[part, row, k]"""
        depth, lanes = self._depth >> self._fields.sparse, self._lanes
        if isinstance(self._variant.sources["a"], Memory):
            if self._fields.transpose_a:
                raise LaneFault(self._thread, "transposes an A that lies in tensor memory, which an MMA cannot do.")
            lane, column = self._start("a")
            data = self._read(block, lane + lanes[..., None], column + np.arange(depth // 4)).view(np.uint8)
        else:
            data = np.tile(self._from_shared(block, "a", range(lanes.shape[1]), depth), (len(lanes), 1, 1))
        return self._values(self._spread(block, data) if self._fields.sparse else data, "a")

    def _spread(self, block: int, data: Array) -> Array:
        """The bytes of a dense A. Two bits of metadata place one unit among four: a byte, or 16 bits of a wide type."""
        (lane, column), lanes = self._start("metadata"), self._lanes[..., None]
        if wide := self._fields.kind in _ELEMENT_BYTES:  # Lanes 8 apart hold the two halves along K of both their rows.
            holders = lane + (lanes & ~8) + 8 * np.arange(2)
            words = self._read(block, holders, np.array(column + self._fields.selector))
            codes = (words >> 2 * (lanes & 8)).astype(np.uint16)
        else:
            codes = self._read(block, lane + lanes, column + np.arange(2))
        places = (codes.view(np.uint8)[..., None] >> np.arange(0, 8, 2) & 3).reshape(*data.shape[:2], -1, 2)
        units = (data.view(np.uint16) if wide else data).reshape(places.shape)
        dense = np.zeros((*places.shape[:3], 4), units.dtype)
        np.put_along_axis(dense, places, units, axis=3)
        return dense.view(np.uint8).reshape(*data.shape[:2], -1)

    def _b(self, blocks: list[int]) -> Array:
        """[part, column, k]. Each block of a pair holds half of the columns."""
        zero_columns, parts = int(self._given.get("zero_columns", 0)), len(self._lanes)
        shift = zero_columns >> 56 & 63
        columns = range(shift, shift + self._fields.n // len(blocks))
        data = np.concatenate([self._from_shared(block, "b", columns, self._depth) for block in blocks])
        values = self._values(data, "b").reshape(parts, -1, self._fields.k)
        return np.where(_zeroed(zero_columns, *values.shape[:2])[..., None], 0, values) if zero_columns else values

    def _scales(self, block: int, operand: str) -> Array | None:
        """[part, row or column, block along K]. Each quarter of the lanes reads its own copy."""
        fields, parts = self._fields, len(self._lanes)
        if not fields.scale_type:
            return None
        _, column = lane_and_column(self._given[f"scale_{operand}"])
        byte = getattr(fields, f"scale_{operand}_id") + np.arange(fields.scales_per_row(self._variant.qualifiers))
        if operand == "a":
            lanes, index = self._lanes[:, None], np.arange(self._lanes.shape[1])
        else:
            index = np.arange(fields.n // parts)
            lanes = self._lanes[:, ::WARP_SIZE, None] + index % WARP_SIZE
        # With K = 96, scales that pass the end of a word go on in the next group of columns.
        group = max(4, -(-len(index) // WARP_SIZE))
        columns = column + index[:, None] // WARP_SIZE + group * np.arange(byte[-1] // 4 + 1)
        codes = self._read(block, lanes[..., None], columns).view(np.uint8)[..., byte]
        if not self._batch.memory.is_rehearsal and (codes != codes[:, :1]).any():
            what = "gives an MMA scales of B that differ between the quarters of tensor memory; each needs a copy."
            raise LaneFault(self._thread, what)
        return fragments.values_of(np.ascontiguousarray(codes[:, 0]), fields.scale_type)

    def _add(self, a: Operand, b: Operand, words: Array) -> Array:
        """The words of D, given those that it starts from. An f16 has the low half of a word to itself."""
        fields = self._fields
        if fields.kind == "i8":
            sums = (a.values @ b.values.swapaxes(1, 2)).astype(np.int64) + words.view(np.int32)
            return (sums.clip(-(2**31), 2**31 - 1) if fields.saturate else sums).astype(np.uint32)
        start = words.view(np.float32) if fields.d == "f32" else words.astype(np.uint16).view(np.float16)
        if power := int(self._given.get("input_scale", 0)):
            start = np.ldexp(start, -power)
        sums = tensor_cores.multiply_add(self._batch.launch, "tcgen05", a, b, start, sparse=fields.sparse)
        return sums.view(np.uint32) if fields.d == "f32" else sums.view(np.uint16).astype(np.uint32)

    def run(self, blocks: list[int]) -> None:
        fields, given, b_values = self._fields, self._given, self._b(blocks)
        lane, column = self._start("d")
        lanes, columns = lane + self._lanes[..., None], column + np.arange(b_values.shape[1])
        masks = np.array(given.get("disabled_lanes", [0] * 8), np.uint32).view(np.uint8)
        for block, is_off in zip(
            blocks, np.unpackbits(masks, bitorder="little").reshape(-1, TENSOR_LANES), strict=False
        ):
            a = Operand(self._a(block), fields.a, self._scales(block, "a"), fields.scale_type or "")
            b = Operand(b_values, fields.b, self._scales(block, "b"), fields.scale_type or "")
            zeros = np.zeros((*self._lanes.shape, len(columns)), np.uint32)
            before = self._read(block, lanes, columns) if given["add_d"] or is_off.any() else zeros
            words = self._add(a, b, before if given["add_d"] else zeros)
            words = np.where(is_off[lanes], before, words) if is_off.any() else words
            self._memory.write(Access.CORE_WRITE, self._thread, block, lanes, columns, words)


def _zeroed(descriptor: int, parts: int, columns: int) -> Array:
    """[part, column]: which columns of B a zero-column mask descriptor replaces by zeros."""
    part = np.arange(parts)[:, None]
    skipped, zeros_first = descriptor % (1 << 32) >> 8 * part & 255, (descriptor >> 32 & 15) >> part & 1
    zeroed, used = (descriptor >> 40 & 255) + 1, (descriptor >> 48 & 255) + 1
    phase = (skipped + used * zeros_first + np.arange(columns)) % (used + zeroed)
    return np.asarray((phase >= used) & bool(descriptor >> 39 & 1))


def _mma(variant: Variant) -> Compute:
    def run(batch: Batch, thread: int, blocks: list[int], descriptor: Any, **given: Any) -> None:
        try:
            shape = _shape(variant, int(descriptor))
        except DescriptorError as error:
            raise LaneFault(thread, f"gives the instruction descriptor {descriptor:#010x}, in which {error}.") from None
        _Product(batch, variant, thread, shape, given).run(blocks)
        if "ashift" in variant.qualifiers and not batch.memory.is_rehearsal:
            shift_down(batch, thread, blocks, given["a"])

    return per_issuer(variant, run)


SEMANTICS: dict[str, Factory] = {f"tcgen05.mma{tail}": _mma for tail in ("", ".sp", ".ws", ".ws.sp")}
