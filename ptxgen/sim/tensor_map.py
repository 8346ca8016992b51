"""A tensor map. Its 128 bytes are opaque in PTX, so the simulator has an encoding of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ptxgen.isa import types as t
from ptxgen.sim.storage import Array

SIZE = 128
TENSOR_MAP = np.dtype(
    {
        "names": "global_address global_stride global_dim box_dim element_stride rank elemtype interleave_layout "
        "swizzle_mode swizzle_atomicity fill_mode lower_corner upper_corner".split(),
        "formats": ["u8", "5u8", "5u4", "5u4", "5u1", "u1", "u1", "u1", "u1", "u1", "u1", "3i2", "3i2"],
        "itemsize": SIZE,
    }
)
"""The fields and their codes are those of `tensormap.replace`. With im2col, the box is channels by pixels."""

ELEMENTS: list[t.Type] = [t.u8, t.u16, t.u32, t.s32, t.u64, t.s64, t.f16, t.f32, t.f32, t.f64, t.bf16, t.tf32, t.tf32]
FLUSHING = (8, 12)
PACKED_BITS = {13: 4, 14: 4, 15: 6}
PADDED = (14, 15)
"""In shared memory, each 16 of these elements take 16 bytes."""

_SPANS = (16, 32, 64, 128, 96)
_FROM_DRIVER = {8: 9, 9: 10, 10: 8}
"""The driver numbers f64, bf16 and flushing f32 otherwise than PTX does."""


def encode(
    address: int,
    elemtype: int,
    dims: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    steps: Sequence[int],
    swizzle_mode: int,
    fill_mode: int,
) -> bytes:
    """Return the bytes of a tiled tensor map, from the arguments of the driver's call."""
    tensor, rank = np.zeros((), TENSOR_MAP), len(dims)
    tensor["global_address"], tensor["rank"], tensor["elemtype"] = (
        address,
        rank - 1,
        _FROM_DRIVER.get(elemtype, elemtype),
    )
    tensor["global_dim"][:rank], tensor["global_stride"][: rank - 1] = dims, strides
    tensor["box_dim"][:rank], tensor["element_stride"][:rank] = box, steps
    tensor["swizzle_mode"], tensor["fill_mode"] = swizzle_mode, fill_mode
    return tensor.tobytes()


def element_bits(tensor: Any) -> int:
    code = int(tensor["elemtype"])
    return PACKED_BITS[code] if code in PACKED_BITS else ELEMENTS[code].bits


def swizzle_span(tensor: Any) -> int | None:
    """Return the bytes of a swizzled row, or None if the map has no swizzle."""
    return _SPANS[tensor["swizzle_mode"]] if tensor["swizzle_mode"] else None


def swizzle(addresses: Array, span: Any, base: Any = 0, chunk: int = 16) -> Array:
    """Return swizzled addresses: within each `span` bytes, chunks change places according to their 128-byte line."""
    return addresses ^ ((addresses >> 7) - base) % (span // chunk) * chunk


def swizzled(tensor: Any, addresses: Array) -> Array:
    span = swizzle_span(tensor) or 16
    chunk = (16, 32, 32, 64)[tensor["swizzle_atomicity"]] if span == 128 else 16
    return swizzle(addresses, 32 if span == 96 else span, 0, chunk)


def problem(tensor: Any, rank: int) -> str | None:
    """Return why a copy cannot use a tensor map, or None if it can."""
    if tensor["rank"] + 1 != rank:
        return f"has {tensor['rank'] + 1} dimensions, not {rank}"
    if tensor["elemtype"] > 15 or tensor["swizzle_mode"] > 4 or tensor["swizzle_atomicity"] > 3:
        return "holds codes that mean nothing; was it made by tensormap.replace from zeros?"
    if tensor["interleave_layout"] or tensor["swizzle_atomicity"] == 2:
        return "is interleaved or flips its 8-byte halves, which the simulator cannot do"
    if tensor["global_address"] % 16 or (tensor["global_stride"][: rank - 1] % 16).any():
        return "has an address or a stride that is not a multiple of 16"
    if not all(1 <= step <= 8 for step in tensor["element_stride"][:rank]):
        return "has an element stride outside 1 to 8"
    return None
