"""`wmma`. Its fragments have no stated layout: here A and B lie along K across the lanes, and C and D as for `mma`."""

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Values
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.semantics import fragments
from ptxgen.sim.semantics.base import Factory, slot_type, space_of
from ptxgen.sim.semantics.memory import columns_of, rows_of
from ptxgen.sim.semantics.tensor_cores import Operand
from ptxgen.sim.semantics.warps import require_whole_warps
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, numpy_type

_BITS = fragments.BITS | {"f32": 32, "s32": 32}


def _move(variant: Variant) -> Compute:
    (m, n, k), which, space = fragments.shape_of(variant), variant.name[-1], space_of(variant, "a")
    slot, bits = variant.results.get("d") or variant.sources["values"], _BITS.get(variant.qualifiers[-1], 8)
    assert isinstance(slot, Values)
    dtype, unit = numpy_type(slot_type(slot)), max(bits, 8) // 8
    rows, columns = (m, n) if which in "cd" else (m if which == "a" else n, k * bits // 8 // unit)
    held = len(slot.items) * dtype.itemsize // unit
    if which in "cd":
        numbers = fragments.to_fragments(np.arange(m * n).reshape(1, m, n)).T
    else:  # An f16 fragment holds its matrix more than once.
        numbers = np.arange(WARP_SIZE * held).reshape(WARP_SIZE, held) % (rows * columns)
    by_rows = ("row" in variant.qualifiers) != (which == "b")
    outer, inner = np.divmod(numbers, columns)[:: 1 if by_rows else -1]

    def places(batch: Batch, start: Array, stride: Array | None) -> tuple[Array, Array]:
        require_whole_warps(batch)
        lanes = batch.active_lanes()
        pitch = (
            (columns if by_rows else rows) * unit
            if stride is None
            else stride[lanes, None].astype(np.int64) * bits // 8
        )
        offsets = outer[lanes % WARP_SIZE] * pitch + inner[lanes % WARP_SIZE] * unit
        return np.repeat(lanes, held), (start[lanes, None] + offsets.astype(start.dtype)).ravel()

    def load(batch: Batch, start: Array, stride: Array | None = None) -> list[Array]:
        data = batch.memory.load(space, *places(batch, start, stride), unit)
        return columns_of(batch, data.reshape(-1, held * unit), dtype)

    def store(batch: Batch, start: Array, values: list[Array], stride: Array | None = None) -> None:
        batch.memory.store(space, *places(batch, start, stride), rows_of(batch, values).reshape(-1, unit))

    return store if which == "d" else load


def _mma(variant: Variant) -> Compute:
    (m, n, k), names = fragments.shape_of(variant), fragments.type_names(variant)
    name = names[1] if len(names) == 4 else "f16"

    def operand(registers: list[Array], rows: int) -> Operand:
        data = np.stack(registers, axis=1).view(np.uint8).reshape(len(registers[0]) // WARP_SIZE, -1)
        return Operand(fragments.values_of(data, name)[:, : rows * k].reshape(-1, rows, k), name)

    def run(batch: Batch, a: list[Array], b: list[Array], c: list[Array]) -> list[Array]:
        require_whole_warps(batch)
        return fragments.multiply_add(batch.launch, variant, operand(a, m), operand(b, n), c)

    return run


SEMANTICS: dict[str, Factory] = {
    **dict.fromkeys(["wmma.load.a", "wmma.load.b", "wmma.load.c", "wmma.store.d"], _move),
    "wmma.mma": _mma,
}
