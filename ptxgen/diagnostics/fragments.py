"""Putting matrices into registers and shared memory, element by element, as the PTX manual's figures have it.

The simulator has its own maps, which go the other way. A matrix here has K as its last axis.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ptxgen.formats.dtypes import as_dtype

Array = NDArray[Any]

_INTEGERS = {"u8": (0, 256), "s8": (-128, 128), "u4": (0, 16), "s4": (-8, 8), "b1": (0, 2), "s32": (-99, 100)}


def exact_values(random: np.random.Generator, name: str, *shape: int) -> Array:
    """Return random values that every format holds, and whose sums are exact in any order."""
    return random.integers(*_INTEGERS[name], shape) if name in _INTEGERS else random.integers(-4, 5, shape) / 2


def exact_addends(random: np.random.Generator, name: str, *shape: int) -> Array:
    """Return accumulators that keep each sum away from zero, whose sign would depend on the order of summing."""
    return exact_values(random, name, *shape) + {"s32": 0, "f16": 1 / 8}.get(name, 1 / 32)


def encoded(values: Array, name: str, *, in_bytes: bool = False) -> Array:
    """Return the bytes of each row. With `in_bytes`, each e2m1 takes the middle bits of a byte."""
    if name == "b1":
        return np.packbits(values, axis=-1, bitorder="little")
    codes = np.ascontiguousarray(values.astype(as_dtype({"tf32": "f32", "u4": "s8", "s4": "s8"}.get(name, name)))).view(
        "u1"
    )
    if name == "e2m1" and in_bytes:
        return codes << 2
    return codes[..., ::2] & 15 | codes[..., 1::2] << 4 if name in ("e2m1", "u4", "s4") else codes


def operand_registers(rows: Array, width: int = 4) -> Array:
    """Return A or B as [register, lane], from the bytes of 8 or 16 rows for each warp."""
    words, halves = np.ascontiguousarray(rows).view(f"u{width}"), min(len(rows), 16) // 8
    lane, register = np.arange(32 * max(1, len(rows) // 16)), np.arange(words.shape[1] // 4 * halves)[:, None]
    return words[lane // 32 * 16 + lane % 32 // 4 + 8 * (register % halves), register // halves * 4 + lane % 4]


def sum_registers(values: Array, name: str) -> Array:
    """Return the accumulator C or D as [register, lane]."""
    halves = min(len(values), 16) // 8
    lane, i = np.arange(32 * max(1, len(values) // 16)), np.arange(values.shape[1] // 4 * halves)[:, None]
    row = lane // 32 * 16 + lane % 32 // 4 + 8 * (i // 2 % halves)
    return as_registers(values[row, i // (2 * halves) * 8 + lane % 4 * 2 + i % 2], name)


def as_registers(elements: Array, name: str) -> Array:
    """Pack values that are given as [element, lane] into [register, lane]."""
    return encoded(elements.T, name).view("u8" if name == "f64" else "u4").T


def sparsified(random: np.random.Generator, a: Array, name: str, selector: int) -> tuple[Array, Array, Array]:
    """Zero half of A at random. Return that matrix, the half that is kept, and each lane's metadata."""
    per_unit = 2 if name in ("e2m1x2", "u4", "s4") else 1
    pairs = [(0, 1), (2, 3)] if name == "tf32" else [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)]
    groups = a.reshape(len(a), -1, 2 if name == "tf32" else 4, per_unit)
    chosen = np.array(pairs)[random.integers(0, len(pairs), groups.shape[:2])]
    places = (chosen[..., :1] // 2 if name == "tf32" else chosen)[..., None]
    kept, dense = np.take_along_axis(groups, places, 2), np.zeros_like(groups)
    np.put_along_axis(dense, places, kept, 2)

    metadata = np.full(2 * len(a), 0x44444444, np.uint32)
    for (row, group), nibble in np.ndenumerate(chosen[..., 0] | chosen[..., 1] << 2):
        half = row % 16 // 8
        if name in ("f16", "bf16", "tf32"):
            member, shift = selector * groups.shape[1] // 4 + group // 4, 16 * half + 4 * (group % 4)
        else:
            member, shift = 2 * selector + 2 * (group // 8) + half, 4 * (group % 8)
        metadata[row // 16 * 32 + row % 8 * 4 + member] ^= np.uint32((4 ^ nibble) << shift)
    return dense.reshape(a.shape), kept.reshape(len(a), -1), metadata


def shared_image(rows: Array, swizzle: int, *, transposed: bool) -> tuple[Array, int]:
    """Return a matrix's bytes as `wgmma` reads them from an aligned address, and its descriptor less that address."""
    lines = np.ascontiguousarray(rows.view("u2").T).view("u1") if transposed else rows
    span, (line, byte) = swizzle or 16, np.indices(lines.shape)
    along, across = 8 * span, len(lines) * span
    address = line * span + byte // span * across + byte % span
    image = np.zeros(-(-max(across, address.max() + 1) // 1024) * 1024, np.uint8)
    image[address ^ address // 128 % (span // 16) * 16] = lines
    leading, stride = (along, across) if transposed and not swizzle else (across, along)
    return image, leading >> 4 << 16 | stride >> 4 << 32 | {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62
