"""`mma.sync`: dense, sparse and block-scaled."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.semantics import fragments
from ptxgen.sim.semantics.base import Factory, by_name
from ptxgen.sim.semantics.warps import require_whole_warps
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array

_KEPT_OPERANDS = 16


class _OperandCache:
    """A fragment serves several MMAs in a row, so it is decoded once."""

    def __init__(self, _: Batch) -> None:
        self._entries: dict[object, tuple[list[Array], Array]] = {}

    def get(self, form: object, arrays: list[Array], decode: Callable[[], Array]) -> Array:
        key = (form, *map(id, arrays))  # An entry holds its arrays, so that their ids are not reused.
        self._entries[key] = self._entries.pop(key) if key in self._entries else (arrays, decode())
        if len(self._entries) > _KEPT_OPERANDS:
            del self._entries[next(iter(self._entries))]
        return self._entries[key][1]


def _scales(register: Array, byte_id: Array, thread_id: Array, row_halves: int, count: int, name: str) -> Array:
    """[warp, row, count]. Of each group, member `row_halves * thread_id + row_half` supplies a row's scales."""
    quads = register.reshape(-1, 8, 4)
    members = (row_halves * thread_id[::WARP_SIZE, None, None] + np.arange(row_halves)) % 4
    words = np.take_along_axis(quads, members, axis=2).swapaxes(1, 2).reshape(len(quads), -1, 1)
    shifts = 8 * ((byte_id[::WARP_SIZE, None, None] + np.arange(count)) % 4)
    return fragments.values_of((words >> shifts).astype(np.uint8), name)


def _mma(variant: Variant) -> Compute:
    (m, _, k), words = fragments.shape_of(variant), variant.qualifiers
    _, a_type, b_type, _, scale_type = (*fragments.type_names(variant), "")[:5]
    if (m, k, a_type) == (8, 4, "f16"):
        return _quarters(variant)
    in_bytes = any(word.endswith("f8f6f4") for word in words)
    count = next((int(word[-2]) for word in words if word.startswith("scale_vec::")), 1 if in_bytes else 2)

    def operand(
        batch: Batch, name: str, row_halves: int, registers: list[Array], sparsity: list[Array], scaling: list[Array]
    ) -> Array:
        def decode() -> Array:
            data = fragments.operand_bytes(registers, row_halves)
            data = fragments.spread_sparse(data, sparsity[0], int(sparsity[1][0]), name) if sparsity else data
            values = fragments.values_of(data, "padded e2m1" if in_bytes and name == "e2m1" else name)
            if scaling:
                scales = _scales(scaling[0], scaling[1], scaling[2], row_halves, count, scale_type)
                values.reshape(*scales.shape, -1)[:] *= scales[..., None]
            return values

        return batch.unit(_OperandCache).get((variant, name, row_halves), [*registers, *sparsity, *scaling], decode)

    def run(batch: Batch, a: list[Array], b: list[Array], c: list[Array], **more: Any) -> list[Array]:
        require_whole_warps(batch)
        sparsity = [more["metadata"], more["selector"]] if "metadata" in more else []
        of_a, of_b = ([more[f"scale_{x}"], *more[f"select_{x}"]] if scale_type else [] for x in "ab")
        left, right = operand(batch, a_type, m // 8, a, sparsity, of_a), operand(batch, b_type, 1, b, [], of_b)
        return fragments.multiply_add(variant, left, right, c)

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
        """[warp, quarter, row, k]"""
        held = np.stack(registers, axis=1).view(np.float16).astype(np.float64).reshape(-1, 2, 4, 4, 4)
        return held.transpose((0, 2, 1, 3, 4) if along_k else (0, 2, 1, 4, 3)).reshape(-1, 4, 8, 4)

    def run(batch: Batch, a: list[Array], b: list[Array], c: list[Array]) -> list[Array]:
        require_whole_warps(batch)
        sums = fragments.product(variant, operand(a, layouts[0] == "row"), operand(b, layouts[1] == "col"))
        sums[:, *places[c_type]] += fragments.elements_of(c).reshape(8, -1, WARP_SIZE).swapaxes(0, 1)
        return fragments.registers_of(variant, sums[:, *places[d_type]].swapaxes(0, 1).reshape(8, -1))

    return run


SEMANTICS: dict[str, Factory] = dict.fromkeys(["mma", "mma.sp", "mma.sp::ordered_metadata"], _mma)
