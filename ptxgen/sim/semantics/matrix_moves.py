"""`ldmatrix`, `stmatrix` and `movmatrix`."""

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Values
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.semantics.base import Factory, space_of
from ptxgen.sim.semantics.fragments import widen
from ptxgen.sim.semantics.warps import require_whole_warps
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array

_PACKED_BITS = {"b6x16_p32": 6, "b4x16_p64": 4, "s4": 4}


def _row_lanes(batch: Batch, registers: int) -> Array:
    """Return the lanes that give a row's address: eight for each register."""
    require_whole_warps(batch)
    lanes = batch.active_lanes()
    return lanes if registers == 4 else lanes.reshape(-1, WARP_SIZE)[:, : 8 * registers].ravel()


def _transposed(matrices: Array) -> Array:
    """Transpose 8x8 matrices of 16-bit elements, which may be stacked in any shape."""
    halves = np.ascontiguousarray(matrices).view(np.uint16).reshape(-1, 8, 8)
    return halves.swapaxes(1, 2).copy().view(matrices.dtype).reshape(matrices.shape)


def _ldmatrix(variant: Variant) -> Compute:
    space, words, result = space_of(variant, "row"), variant.qualifiers, variant.results["d"]
    assert isinstance(result, Values)
    count, bits = len(result.items), _PACKED_BITS.get(words[-1])

    def run(batch: Batch, addresses: Array) -> list[Array]:
        lanes = _row_lanes(batch, count)
        addresses = addresses if lanes is batch.lanes else addresses[lanes]
        rows = batch.memory.load(space, lanes, addresses, 8 if "s4" in words else 16)
        rows = widen(rows, bits) if bits else rows
        if "s4" in words:
            rows = (rows ^ 8) - 8
        if "m16n16" in words:
            rows = rows.reshape(-1, 16, 16).swapaxes(1, 2)
        elif "trans" in words:
            rows = _transposed(rows)
        # Row `group` is dealt to the four members, four bytes each.
        matrices = np.ascontiguousarray(rows).reshape(-1, count, 4 * WARP_SIZE).view(np.uint32)
        return [batch.spread(matrices[:, i].ravel()) for i in range(count)]

    return run


def _stmatrix(variant: Variant) -> Compute:
    space = space_of(variant, "row")

    def run(batch: Batch, addresses: Array, values: list[Array]) -> None:
        lanes = _row_lanes(batch, len(values))
        rows = np.stack([batch.pick(value).reshape(-1, WARP_SIZE) for value in values], axis=1).view(np.uint8)
        if "b8" in variant.qualifiers:  # A lane holds its part of a 16x8 matrix as it does of an accumulator.
            rows = rows.reshape(-1, 8, 4, 2, 2).transpose(0, 2, 4, 3, 1)
        elif "trans" in variant.qualifiers:
            rows = _transposed(rows)
        batch.memory.store(space, lanes, addresses[lanes], rows.reshape(-1, 16))

    return run


def _movmatrix(batch: Batch, values: Array) -> Array:
    require_whole_warps(batch)
    return _transposed(values)


SEMANTICS: dict[str, Factory] = {"ldmatrix": _ldmatrix, "stmatrix": _stmatrix, "movmatrix": lambda _: _movmatrix}
