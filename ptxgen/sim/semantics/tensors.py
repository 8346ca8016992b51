"""Tensor copies, and the instructions that edit their maps."""

import math
from typing import Any, NamedTuple

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import f32, tf32
from ptxgen.sim import tensor_map
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.memory import require_aligned
from ptxgen.sim.semantics import atomics, codec
from ptxgen.sim.semantics.base import Factory, by_name, chosen, refuse, space_of
from ptxgen.sim.semantics.bulk import CHUNK, Stores, deliver, per_lane
from ptxgen.sim.semantics.floats import OUT_OF_BOUNDS
from ptxgen.sim.semantics.fragments import squeeze
from ptxgen.sim.semantics.memory import run_of
from ptxgen.sim.semantics.warps import require_whole_warps
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, Mask, bytes_of
from ptxgen.sim.tensor_map import TENSOR_MAP

_MOST_BYTES = 1 << 24


class _Box(NamedTuple):
    """A box in pieces of `unit` bytes, in the order of shared memory."""

    tensor: Any
    addresses: Array
    inside: Mask
    unit: int
    shared: Array
    """The address of each chunk."""


def _pixels(tensor: Any, start: list[int], offsets: list[int]) -> list[Array]:
    """im2col: the coordinates beyond the channel of each pixel, walking the bounding box from `start`."""
    steps, axes = np.arange(int(tensor["box_dim"][1])), []
    for axis, (first, offset) in enumerate(zip(start[1:-1], offsets, strict=True)):
        stride, low = int(tensor["element_stride"][axis + 1]), int(tensor["lower_corner"][axis])
        high = int(tensor["global_dim"][axis + 1]) + int(tensor["upper_corner"][axis])
        lap, left = max(1, len(range(low, high, stride))), len(range(first, high, stride))
        laps, place = np.divmod(steps - left, lap)
        axes.append(np.where(steps < left, first + steps * stride, low + place * stride) + offset)
        steps = np.where(steps < left, 0, laps + 1)
    return [*axes, start[-1] + steps]


def _rows(variant: Variant, tensor: Any, start: list[int], offsets: list[Any] | None) -> list[Array]:
    """Each row's coordinates but the first."""
    if any(word.startswith("im2col") for word in variant.qualifiers):
        return _pixels(tensor, start, [int(offset) for offset in offsets or [0] * (len(start) - 2)])
    if any(word.startswith("tile::") for word in variant.qualifiers):
        return [np.array(start[1:])]
    spans = zip(start, tensor["box_dim"].tolist(), tensor["element_stride"].tolist(), strict=False)
    axes = [np.arange(first, first + size, step) for first, size, step in spans][:0:-1]
    return [axis.ravel() for axis in np.meshgrid(*axes, indexing="ij")[::-1]]


def _box(batch: Batch, lane: int, variant: Variant, operand: Any, shared: Any, offsets: list[Any] | None) -> _Box:
    rank, (address, start) = int(variant.qualifiers[0][0]), (operand[0], [int(x) for x in operand[1]])
    lanes, words = run_of(lane, address, tensor_map.SIZE, CHUNK)
    require_aligned("generic", lanes, words[:1], 64)
    tensor = batch.memory.load("generic", lanes, words, CHUNK, vital=True).ravel().view(TENSOR_MAP)[0]
    if why := tensor_map.problem(tensor, rank):
        raise LaneFault(lane, f"uses the tensor map at {int(address):#x}, which {why}.")
    require_aligned("shared", lanes, np.array([shared]), 128)

    bits, sizes = tensor_map.element_bits(tensor), tensor["box_dim"][:rank].tolist()
    first, width, length = (count * bits // 8 for count in (start[0], sizes[0], int(tensor["global_dim"][0])))
    pitch, span = sizes[0] if tensor["elemtype"] in tensor_map.PADDED else width, tensor_map.swizzle_span(tensor)
    if (
        not 0 < pitch * math.prod([sizes[1], *filter(None, sizes[2:])] if rank > 1 else []) <= _MOST_BYTES
        or pitch % CHUNK
    ):
        raise LaneFault(
            lane, f"copies a box of {sizes}; its rows must be multiples of 16 bytes, and fit shared memory."
        )
    if span not in (None, pitch):
        raise LaneFault(lane, f"swizzles rows of {pitch} bytes across {span}; the simulator needs the two to be equal.")
    if first % CHUNK:
        raise LaneFault(lane, f"starts a box {first} bytes into its rows, which is misaligned: not a multiple of 16.")

    unit, axes = math.gcd(CHUNK, length, width), _rows(variant, tensor, start, offsets)
    if axes and not len(axes[0]):
        raise LaneFault(lane, f"copies a box of {sizes}, which is empty.")
    columns, rows, inside = first + np.arange(0, width, unit), np.zeros(1, np.int64), np.ones(1, np.bool_)
    for axis, size, stride in zip(axes, tensor["global_dim"][1:], tensor["global_stride"].view(np.int64), strict=False):
        rows, inside = rows + axis * stride, inside & (axis >= 0) & (axis < size)
    addresses = (rows[:, None] + columns).ravel().view(np.uint64) + tensor["global_address"]
    chunks = tensor_map.swizzled(tensor, shared + np.arange(0, len(rows) * pitch, CHUNK, dtype=shared.dtype))
    return _Box(tensor, addresses, (inside[:, None] & (columns >= 0) & (columns < length)).ravel(), unit, chunks)


def _load(variant: Variant) -> Compute:
    space, pairs = space_of(variant, "dst"), "cta_group::2" in variant.qualifiers

    def run(
        batch: Batch, lane: int, dst: Any, src: Any, mbarrier: Any, offsets: Any = None, blocks: Any = None
    ) -> None:
        box = _box(batch, lane, variant, src, dst, offsets)
        code, fill = int(box.tensor["elemtype"]), OUT_OF_BOUNDS * bool(box.tensor["fill_mode"])
        data = np.full(len(box.addresses) * box.unit // 2, fill, np.uint16).view(np.uint8).reshape(-1, box.unit)
        addresses = box.addresses[box.inside]
        loaded = batch.memory.load("global", np.full(len(addresses), lane), addresses, box.unit)
        if code < len(tensor_map.ELEMENTS) and tensor_map.ELEMENTS[code] is tf32:
            loaded = codec.encode(loaded.view(np.float32), tf32).view(np.uint8)
        data[box.inside] = loaded
        rows = data.reshape(len(box.shared), -1)
        rows = np.pad(rows, [(0, 0), (0, CHUNK - rows.shape[1])]) if code in tensor_map.PADDED else rows
        deliver(batch, lane, space, box.shared, rows, mbarrier, blocks, data.size, pairs=pairs)

    return per_lane(variant, run)


def _store(variant: Variant) -> Compute:
    operation = chosen(variant, atomics.OPERATIONS)

    def run(batch: Batch, lane: int, dst: Any, src: Any) -> None:
        box = _box(batch, lane, variant, dst, src, None)
        code = int(box.tensor["elemtype"])
        if code == tensor_map.PADDED[0] or (operation and code in tensor_map.PACKED_BITS):
            raise LaneFault(lane, "stores or reduces a type of element that can only be loaded.")
        rows = batch.unit(Stores).read(np.full(len(box.shared), lane), box.shared)
        rows = (squeeze(rows, 6) if code in tensor_map.PADDED else rows).reshape(-1, box.unit)[box.inside]
        lanes, addresses = np.full(len(rows), lane), box.addresses[box.inside]
        if not operation:
            batch.memory.store("global", lanes, addresses, rows)
        elif len(rows):
            element = f32 if tensor_map.ELEMENTS[code] is tf32 else tensor_map.ELEMENTS[code]
            if element.kind == "float" and operation not in ("add", "min", "max"):
                raise LaneFault(lane, f"cannot reduce {element} with .{operation}.")
            ftz = code in tensor_map.FLUSHING
            atomics.combine(batch, operation, element, "global", lanes, addresses, [rows], ftz=ftz)

    return per_lane(variant, run)


def _copy(variant: Variant) -> Compute:
    if any(word.startswith("im2col::w") for word in variant.qualifiers):
        refuse(variant, "the manual gives the place of its halo in pictures alone")
    return (_load if "mbarrier" in variant.sources else _store)(variant)


def _replace(variant: Variant) -> Compute:
    assert TENSOR_MAP.fields
    space, (dtype, offset, *_) = space_of(variant, "a"), TENSOR_MAP.fields[variant.qualifiers[1]]

    def run(batch: Batch, a: Array, value: Array, axis: Array | None = None) -> None:
        lanes, maps = batch.active_lanes(), batch.pick(a)
        require_aligned(space, lanes, maps, 64)
        place = offset + (0 if axis is None else int(axis[0]) * dtype.base.itemsize)
        batch.memory.store(space, lanes, maps + maps.dtype.type(place), bytes_of(batch.pick(value).astype(dtype.base)))

    return by_name(variant, run)


def _publish(batch: Batch, destinations: Array, sources: Array, _: Array) -> None:
    require_whole_warps(batch)
    lanes, offsets = batch.active_lanes(), (batch.active_lanes() % WARP_SIZE * 4).astype(np.uint32)
    rows = batch.memory.load("shared", lanes, batch.pick(sources) + offsets, 4)
    batch.memory.store("global", lanes, batch.pick(destinations) + offsets, rows)


SEMANTICS: dict[str, Factory] = {
    **dict.fromkeys(["cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor"], _copy),
    "tensormap.replace": _replace,
    "tensormap.cp_fenceproxy": lambda _: _publish,
}
