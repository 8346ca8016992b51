"""The functions that the driver links into a module. Each takes the active lanes' arguments as u64."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.isa.printf import Conversion, pieces
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.spaces import ALLOCATION_BITS
from ptxgen.sim.storage import Array

_MALLOC_LIMIT = 8 << 20
"""The largest `malloc`: the size of a GPU's whole heap, unless its host has raised that."""
_BLOCK = "a block from malloc"


def _string(batch: Batch, lane: Any, address: int) -> str:
    (place,) = batch.memory.locate("generic", np.array([lane]), np.array([address], np.uint64), 1)
    region, start = place.region, int(place.units[0])
    text, ended, _ = (
        region.data[start : start + min(region.stride - start % region.stride, 1 << 16)].tobytes().partition(b"\0")
    )
    if not ended:
        raise LaneFault(lane, f"passes a string at {address:#x} that has no end.")
    return text.decode(errors="replace")


def _column(batch: Batch, lanes: Array, addresses: Array, conversion: Conversion) -> list[str]:
    letter, style = conversion.letter, f"%{conversion.style}"
    rows = batch.memory.load("generic", lanes, addresses, conversion.size, vital=True)
    kind = "f" if conversion.is_float else "i" if letter in "di" else "u"
    values = rows.view(f"{kind}{conversion.size}")[:, 0].astype(f"{kind}{conversion.shown_size}").tolist()
    if letter == "s":
        values = [_string(batch, lane, value) if value else "(null)" for lane, value in zip(lanes, values, strict=True)]
    elif letter in "pcaA":
        spell: dict[str, Callable[[Any], str]] = {"p": hex, "c": lambda code: chr(code & 0xFF), "a": float.hex}
        values, letter = [spell[letter.lower()](value) for value in values], "s"
    return [(style + letter) % value for value in values]


def _vprintf(batch: Batch, formats: Array, buffers: Array) -> Array:
    lanes, counts = batch.active_lanes(), np.zeros(len(formats), np.int32)
    texts: list[list[str]] = [[] for _ in lanes]
    for address in np.unique(formats).tolist():
        which, offset = np.flatnonzero(formats == address), 0
        for piece in pieces(_string(batch, lanes[which[0]], address)):
            column = [piece] * len(which) if isinstance(piece, str) else []
            if isinstance(piece, Conversion):
                offset += -offset % piece.size
                column = _column(batch, lanes[which], buffers[which] + np.uint64(offset), piece)
                offset += piece.size
                counts[which] += 1
            for position, text in zip(which, column, strict=True):
                texts[position].append(text)
    if not batch.memory.is_rehearsal:
        batch.launch.output("".join(map("".join, texts)))
    return counts


def _assert_fail(batch: Batch, message: Array, file: Array, line: Array, *_: Array) -> Array:
    lane = batch.active_lanes()[0]
    condition, path = (_string(batch, lane, int(address[0])) for address in (message, file))
    raise LaneFault(lane, f"fails the assertion `{condition}` at {path}:{int(line[0]) & 0xFFFFFFFF}.")


def _malloc(batch: Batch, sizes: Array) -> Array:
    heap = batch.launch.heap
    return np.array([heap.allocate(size, _BLOCK) if size <= _MALLOC_LIMIT else 0 for size in sizes.tolist()], np.uint64)


def _free(batch: Batch, addresses: Array) -> Array:
    heap = batch.launch.heap
    for lane, address in zip(batch.active_lanes(), addresses.tolist(), strict=True):
        if address:
            region = heap.regions.get(address >> ALLOCATION_BITS)
            if region is None or region.name != _BLOCK or address % (1 << ALLOCATION_BITS):
                raise LaneFault(lane, f"frees {address:#x}, which malloc did not return or which is free already.")
            heap.free(address)
    return addresses


EXTERNS: dict[str, tuple[int, Callable[..., Array]]] = {
    "vprintf": (2, _vprintf),
    "__assertfail": (5, _assert_fail),
    "malloc": (1, _malloc),
    "free": (1, _free),
}
"""Each function's number of arguments and its implementation, by name."""
