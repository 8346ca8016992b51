"""Loads, stores and atomics. Every access is checked for its bounds and its alignment."""

from collections.abc import Iterator

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Memory, Values
from ptxgen.isa.types import is_integer
from ptxgen.sim.batch import SHARED_BASE, Access, Batch, LaneFault
from ptxgen.sim.semantics.base import Compute, Factory, chosen, last_type, refuse, types_of
from ptxgen.sim.storage import Array, rows_of

_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def _require(good: Array, lanes: Array, addresses: Array, space: str, size: int, why: str) -> None:
    if not good.all():
        first = good.argmin()
        raise LaneFault(lanes[first], f"accesses {size} bytes at {space} address {int(addresses[first]):#x}, {why}.")


def require_aligned(space: str, lanes: Array, addresses: Array, size: int) -> None:
    _require(addresses & (size - 1) == 0, lanes, addresses, space, size, f"which is not a multiple of {size}")


def shared_offsets(batch: Batch, lanes: Array, addresses: Array, size: int) -> Array:
    """Where each lane's address lies in `batch.shared`."""
    offsets, limit = addresses.astype(np.int64) - SHARED_BASE, batch.launch.shared_bytes
    why = f"outside the block's {limit} bytes, which start at {SHARED_BASE:#x}"
    _require((offsets >= 0) & (offsets + size <= limit), lanes, addresses, "shared", size, why)
    require_aligned("shared", lanes, addresses, size)
    return batch.block_of[lanes] * batch.shared_stride + offsets


def _locate(
    batch: Batch, space: str, lanes: Array, addresses: Array, size: int, written: Array | None
) -> Iterator[tuple[Array | slice, Array, Array]]:
    """For each buffer that is touched: which of the lanes touch it, its rows of `size` bytes, and the row of each."""
    parts: list[tuple[Array | slice, Array | None, Array]]
    if space == "shared":
        addresses = shared_offsets(batch, lanes, addresses, size)
        parts = [(slice(None), batch.shared, addresses)]
    else:
        require_aligned(space, lanes, addresses, size)
        params = [(slice(None), batch.launch.params, addresses)]
        parts = list(params if space == "param" else batch.launch.memory.split(addresses))
        for which, data, offsets in parts:
            length = 0 if data is None else len(data)
            why = "where nothing is allocated" if data is None else f"past the end of a buffer of {length} bytes"
            _require((offsets < length) & (offsets + size <= length), lanes[which], addresses[which], space, size, why)
    batch.notify(Access("read" if written is None else "write", space, lanes, addresses, size, written))
    for which, data, offsets in parts:
        assert data is not None
        yield which, rows_of(data, size), offsets // size


def load(batch: Batch, space: str, lanes: Array, addresses: Array, size: int) -> Array:
    """A row of bytes for each lane."""
    loaded = np.empty(len(lanes), f"V{size}")
    for which, rows, index in _locate(batch, space, lanes, addresses, size, None):
        loaded[which] = rows[index]
    return loaded.view(np.uint8).reshape(-1, size)


def _space(variant: Variant) -> str:
    address = variant.sources["a"]
    assert isinstance(address, Memory)
    if address.space not in ("global", "shared", "param") or "policy" in variant.sources:
        refuse(variant)
    return address.space


def ld(variant: Variant) -> Compute:
    space, dtype, result = _space(variant), last_type(variant), variant.results["d"]
    count = len(result.items) if isinstance(result, Values) else 1

    def run(batch: Batch, addresses: Array) -> Array | list[Array]:
        data = load(batch, space, batch.active_lanes(), batch.pick(addresses), count * dtype.itemsize)
        columns = list(np.ascontiguousarray(batch.spread(data).view(dtype).T))
        return columns if isinstance(result, Values) else columns[0]

    return run


def st(variant: Variant) -> Compute:
    space = _space(variant)
    if space == "param":
        refuse(variant)

    def run(batch: Batch, addresses: Array, values: Array | list[Array]) -> None:
        data = batch.pick(np.stack(values if isinstance(values, list) else [values], axis=1)).view(np.uint8)
        size = data.shape[1]
        for which, rows, index in _locate(batch, space, batch.active_lanes(), batch.pick(addresses), size, data):
            rows[index] = rows_of(data.ravel(), size)[which]

    return run


def red(variant: Variant) -> Compute:
    space, dtype, operation = _space(variant), last_type(variant), chosen(variant, _REDUCTIONS)
    if not operation or not is_integer(types_of(variant)[-1]):
        refuse(variant)
    combine = _REDUCTIONS[operation]

    def run(batch: Batch, addresses: Array, values: Array) -> None:
        lanes, values = batch.active_lanes(), np.ascontiguousarray(batch.pick(values))
        data = values.view(np.uint8).reshape(len(lanes), -1)
        for which, rows, index in _locate(batch, space, lanes, batch.pick(addresses), dtype.itemsize, data):
            combine.at(rows.view(dtype), index, values[which])

    return run


def cvta(variant: Variant) -> Compute:
    if variant.qualifiers[0] != "global":
        refuse(variant)
    return lambda _, address: address


SEMANTICS: dict[str, Factory] = {"ld": ld, "st": st, "red": red, "cvta": cvta, "cvta.to": cvta}
