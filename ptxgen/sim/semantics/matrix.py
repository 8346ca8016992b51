"""`ldmatrix` and `mma.sync`.

These fragment maps are written from the PTX manual and proven on other compilers' PTX. They share nothing with
`ptxgen.layout`, where one wrong table would otherwise pass every test. Below, a lane is `4 * group + member`.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch, LaneFault
from ptxgen.sim.semantics.base import Compute, Factory, refuse
from ptxgen.sim.semantics.codec import canonical, values_of
from ptxgen.sim.semantics.memory import load
from ptxgen.sim.storage import Array

_KEPT_OPERANDS = 16


def _require_whole_warps(batch: Batch) -> None:
    if batch.active is not None:
        warps = batch.active.reshape(-1, WARP_SIZE)
        partial = batch.active & np.repeat(~warps.all(axis=1), WARP_SIZE)
        if partial.any():
            raise LaneFault(partial.argmax(), "runs this with part of its warp; all 32 lanes must take part.")


def ldmatrix(variant: Variant) -> Compute:
    if "b16" not in variant.qualifiers:
        refuse(variant)
    count, transposed = int(variant.qualifiers[3][1]), "trans" in variant.qualifiers

    def run(batch: Batch, addresses: Array) -> list[Array]:
        _require_whole_warps(batch)
        lanes = batch.active_lanes().reshape(-1, WARP_SIZE)[:, : 8 * count].ravel()
        matrices = load(batch, "shared", lanes, addresses[lanes], 16).view(np.uint16).reshape(-1, count, 8, 8)
        if transposed:
            matrices = matrices.swapaxes(2, 3)
        # Row `group` is dealt to the four members, two elements each.
        return [batch.spread(matrices[:, i].copy().view(np.uint32).ravel()) for i in range(count)]

    return run


@cache
def _byte_values(name: str) -> Array:
    """The values that each byte holds, lowest bits first."""
    codes = np.arange(256)
    fields = [codes & 15, codes >> 4] if name == "e2m1" else [codes]
    return values_of(name)[np.stack(fields, axis=1)].astype(np.float64)


def _operand(registers: list[Array], name: str) -> Array:
    """[warp, row, k]. Register `2 * k_half + row_half` of A holds row `8 * row_half + group`; B has one row half."""
    row_halves = len(registers) // 2
    words = np.stack(registers).reshape(2, row_halves, -1, 8, 4).transpose(2, 1, 3, 0, 4)
    codes = np.ascontiguousarray(words).view(np.uint8)
    return _byte_values(name).take(codes, axis=0).reshape(len(words), 8 * row_halves, -1)


def _scales(register: Array, byte_id: Array, thread_id: Array, row_halves: int, count: int, name: str) -> Array:
    """[warp, row, count]. Of each group, member `row_halves * thread_id + row_half` supplies a row's scales."""
    quads = register.reshape(-1, 8, 4)
    members = (row_halves * thread_id[::WARP_SIZE, None, None] + np.arange(row_halves)) % 4
    words = np.take_along_axis(quads, members, axis=2).swapaxes(1, 2).reshape(len(quads), -1, 1)
    shifts = 8 * ((byte_id[::WARP_SIZE, None, None] + np.arange(count)) % 4)
    return _byte_values(name)[(words >> shifts) & 0xFF, 0]


class _OperandCache:
    """A fragment serves several MMAs in a row, so it is decoded once."""

    def __init__(self, _: Batch) -> None:
        self._entries: dict[object, tuple[list[Array], Array]] = {}

    def get(self, form: object, arrays: list[Array], decode: Callable[[], Array]) -> Array:
        key = (form, *map(id, arrays))
        # An entry holds its arrays, so that their ids are not reused.
        self._entries[key] = self._entries.pop(key) if key in self._entries else (arrays, decode())
        if len(self._entries) > _KEPT_OPERANDS:
            del self._entries[next(iter(self._entries))]
        return self._entries[key][1]


def mma(variant: Variant) -> Compute:
    """Sums each instruction's products in f64 and rounds once; the hardware's order and rounding are unspecified."""
    *_, a_type, b_type, _, scale_type = variant.qualifiers
    wide = "m16n8k32" in variant.qualifiers
    if "block_scale" not in variant.qualifiers or (wide and not {a_type, b_type} <= {"e4m3", "e5m2"}):
        refuse(variant)
    count = next((int(q[-2]) for q in variant.qualifiers if q.startswith("scale_vec::")), 1 if wide else 2)

    def scaled(batch: Batch, name: str, registers: list[Array], scale: Array, selector: list[Array]) -> Array:
        def decode() -> Array:
            values = _operand(registers, name)
            scales = _scales(scale, selector[0], selector[1], len(registers) // 2, count, scale_type)
            return (values.reshape(*scales.shape, -1) * scales[..., None]).reshape(values.shape)

        return batch.unit(_OperandCache).get((name, scale_type, count), [*registers, scale, *selector], decode)

    def run(
        batch: Batch,
        a: list[Array],
        b: list[Array],
        c: list[Array],
        scale_a: Array,
        select_a: list[Array],
        scale_b: Array,
        select_b: list[Array],
    ) -> list[Array]:
        _require_whole_warps(batch)
        left, right = scaled(batch, a_type, a, scale_a, select_a), scaled(batch, b_type, b, scale_b, select_b)
        # Register `2 * row_half + i` of C and D holds row `8 * row_half + group`, column `2 * member + i`.
        products = (left @ right.swapaxes(1, 2)).reshape(-1, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, -1)
        return list(canonical((products + c).astype(np.float32)))

    return run


SEMANTICS: dict[str, Factory] = {"ldmatrix": ldmatrix, "mma": mma}
