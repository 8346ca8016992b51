"""`mma.sync`: dense, sparse and block-scaled."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.semantics import codec, fragments, tensor_cores
from ptxgen.sim.semantics.base import Factory, by_name
from ptxgen.sim.semantics.tensor_cores import Operand
from ptxgen.sim.semantics.warps import require_whole_warps
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array

_KEPT_OPERANDS = 16
_COLUMNS = np.array([0, 2, 4, 6, 1, 3, 5, 7])
"""The columns of D in the order of its registers: the even ones lie in one register, and the odd ones in the next."""


class _OperandCache:
    """Decoded operands. A fragment serves several MMAs in a row, so it is decoded only once."""

    def __init__(self, _: Batch) -> None:
        self._entries: dict[object, tuple[list[Any], Operand]] = {}

    def get(self, form: object, arrays: list[Any], decode: Callable[[], Operand]) -> Operand:
        key = (form, *map(id, arrays))  # An entry holds its arrays, so that their ids are not reused.
        self._entries[key] = self._entries.pop(key) if key in self._entries else (arrays, decode())
        if len(self._entries) > _KEPT_OPERANDS:
            del self._entries[next(iter(self._entries))]
        return self._entries[key][1]


def _scales(register: Array, byte_id: Array, thread_id: Array, row_halves: int, count: int, name: str) -> Array:
    """Return the scales as [warp, row, count].

    In each group, member `row_halves * thread_id + row_half` has a row's.
    """
    quads = register.reshape(-1, 8, 4)
    members = (row_halves * thread_id[::WARP_SIZE, None, None] + np.arange(row_halves)) % 4
    words = np.take_along_axis(quads, members, axis=2).swapaxes(1, 2).reshape(len(quads), -1, 1)
    shifts = 8 * ((byte_id[::WARP_SIZE, None, None] + np.arange(count)) % 4)
    return fragments.values_of((words >> shifts).astype(np.uint8), name)


def _mma(variant: Variant) -> Compute:
    (m, _, k), words = fragments.shape_of(variant), variant.qualifiers
    d_type, a_type, b_type, _, scale_type = (*fragments.type_names(variant), "")[:5]
    if (m, k, a_type) == (8, 4, "f16"):
        return _quarters(variant)
    in_bytes = any(word.endswith("f8f6f4") for word in words)
    count = next((int(word[-2]) for word in words if word.startswith("scale_vec::")), 1 if in_bytes else 2)

    on_tiles, is_sparse = d_type in ("f16", "f32"), "metadata" in variant.sources

    def operand(
        batch: Batch, is_a: bool, registers: list[Array], sparsity: list[Array], scaling: list[Array]
    ) -> Operand:
        name, row_halves = (a_type, m // 8) if is_a else (b_type, 1)

        def decode() -> Operand:
            rows = _COLUMNS if on_tiles and not is_a else slice(None)
            data = fragments.operand_bytes(list(map(batch.pick, registers)), row_halves)[:, rows]
            if sparsity:
                data = fragments.spread_sparse(data, batch.pick(sparsity[0]), int(sparsity[1][0]), name)
            values = fragments.values_of(
                np.ascontiguousarray(data), "padded e2m1" if in_bytes and name == "e2m1" else name
            )
            if not scaling:
                return Operand(values, name)
            register, byte_id, thread_id = map(batch.pick, scaling)
            scales = _scales(register, byte_id, thread_id, row_halves, count, scale_type)
            return Operand(values, name, scales[:, rows], scale_type)

        sources = [batch.active, *registers, *sparsity, *scaling]
        return batch.unit(_OperandCache).get((variant, is_a), sources, decode)

    def run(batch: Batch, a: list[Array], b: list[Array], c: list[Array], **more: Any) -> list[Array]:
        require_whole_warps(batch)
        sparsity = [more["metadata"], more["selector"]] if is_sparse else []
        of_a, of_b = ([more[f"scale_{x}"], *more[f"select_{x}"]] if scale_type else [] for x in "ab")
        left, right = operand(batch, True, a, sparsity, of_a), operand(batch, False, b, [], of_b)
        c = list(map(batch.pick, c))
        if on_tiles:
            tiles = fragments.elements_of(c).reshape(2, 2, -1, 8, 4)
            tiles = tensor_cores.multiply_add_tiles(batch.launch, "mma", left, right, tiles, sparse=is_sparse)
            d = fragments.registers_of(tiles.reshape(4, -1))
        else:
            d = fragments.multiply_add(batch.launch, variant, left, right, c)
        return list(map(batch.spread, d))

    return by_name(variant, run)


def _quarters(variant: Variant) -> Compute:
    """m8n8k4 on f16. Lane `16 * half + 4 * quarter + member` works on that quarter's product."""
    layouts = [word for word in variant.qualifiers if word in ("row", "col")]
    d_type, _, _, c_type = fragments.type_names(variant)
    lane, i = np.arange(WARP_SIZE), np.arange(8)[:, None]
    quarter, upper = lane // 4 % 4, lane // 16 * 4
    places = {
        "f16": (quarter, upper + lane % 4, i),
        "f32": (quarter, upper + (lane & 1) + (i & 2), (i & 4) + (lane & 2) + (i & 1)),
    }

    def operand(registers: list[Array], along_k: bool) -> Array:
        """Return [quarter of each warp, row, k]."""
        held = np.stack(registers, axis=1).view(np.float16).astype(np.float32).reshape(-1, 2, 4, 4, 4)
        return held.transpose((0, 2, 1, 3, 4) if along_k else (0, 2, 1, 4, 3)).reshape(-1, 8, 4)

    def run(batch: Batch, a: list[Array], b: list[Array], c: list[Array]) -> list[Array]:
        require_whole_warps(batch)
        left, right = operand(a, layouts[0] == "row"), operand(b, layouts[1] == "col")
        sums: Array = np.empty((len(left) // 4, 4, 8, 8), np.float16 if d_type == "f16" else np.float32)
        sums[:, *places[c_type]] = fragments.elements_of(c).reshape(8, -1, WARP_SIZE).swapaxes(0, 1)
        sums = sums.reshape(-1, 8, 8)
        if batch.launch.exact_sums and batch.launch.target.sm >= 80:
            sums = _without_tensor_cores(left, right, sums)
        else:
            sums = tensor_cores.multiply_add(batch.launch, "mma", Operand(left, "f16"), Operand(right, "f16"), sums)
        return fragments.registers_of(sums.reshape(-1, 4, 8, 8)[:, *places[d_type]].swapaxes(0, 1).reshape(8, -1))

    return run


def _without_tensor_cores(a: Array, b: Array, c: Array) -> Array:
    """From sm_80 on, ptxas makes m8n8k4 on f16 out of f32 arithmetic, in this order. Each product is exact in f32."""
    p0, p1, p2, p3 = np.moveaxis(a[:, :, None] * b[:, None], 3, 0)
    total = c + (p0 + p1) + (p2 + p3) if c.dtype == np.float16 else c + (p0 + p1 + p2 + p3 + 0)
    return codec.canonical(total.astype(c.dtype))


SEMANTICS: dict[str, Factory] = dict.fromkeys(["mma", "mma.sp", "mma.sp::ordered_metadata"], _mma)
