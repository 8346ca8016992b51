"""A warp's share of the NVFP4 GEMM: its fragments, its MMAs and its part of the result."""

import itertools
from collections.abc import Sequence
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg, Var
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import b32, f32, u8, u32
from ptxgen.kernels.gemm_copy import Matrix
from ptxgen.kernels.gemm_tiling import BANDS, SLICES, Operand, Tiling
from ptxgen.layout.fragments import ACCUMULATOR_COLUMN, ACCUMULATOR_ROW
from ptxgen.tiles.addressing import partition
from ptxgen.tiles.floats import store_floats

_RUN = 4
"""The adjacent columns that a thread holds: two of each of a band's two MMA tiles."""


class _Fragments:
    """One operand's registers, a set for each slice of a stage, so that one loads while the other is multiplied."""

    def __init__(self, k: Builder, name: str, tiles: Tiling, operand: Operand, stages: Ptr[u8], per_band: int) -> None:
        def variables(name: str, count: int) -> list[list[list[Var[b32]]]]:
            return [[[k.var(b32, 0, name=name) for _ in range(4)] for _ in range(count)] for _ in range(SLICES)]

        k.comment(f"Where this thread reads {name.upper()} and its scales")
        self._k, thread = k, k.tid.x
        self._rows = partition(stages, thread, tiles.threads, operand.fragment_offset, [SLICES, BANDS])
        self._scale_words = partition(stages, thread, tiles.threads, operand.scale_offset, [SLICES, per_band])
        self.data = variables(name, BANDS)
        """[slice][band]"""
        self.scales = variables(f"scale_{name}", per_band)
        """[slice][tile of the band][band]"""

    def load(self, stage_offset: int, k_slice: int) -> None:
        for band, registers in enumerate(self.data[k_slice]):
            self._k.ldmatrix(self._rows[k_slice, band] + stage_offset, 4, out=registers)
        for tile, registers in enumerate(self.scales[k_slice]):
            self._k.ld((self._scale_words[k_slice, tile] + stage_offset).view(b32), vec=BANDS, out=registers)


class WarpTile:
    def __init__(self, k: Builder, tiles: Tiling, stages: Ptr[u8]) -> None:
        self._k, self._tiles = k, tiles
        self._a = _Fragments(k, "a", tiles, tiles.a, stages, per_band=1)
        self._b = _Fragments(k, "b", tiles, tiles.b, stages, per_band=2)
        k.comment("Accumulators")
        self._sums = {
            place: [k.var(f32, 0.0, name="sum") for _ in range(4)]
            for place in itertools.product(range(BANDS), range(BANDS), range(2))
        }
        """By band of A, band of B and tile of that band."""

    def load(self, stage: int, k_slice: int) -> None:
        for operand in (self._a, self._b):
            operand.load(stage * self._tiles.stage_bytes, k_slice)

    def multiply(self, k_slice: int) -> None:
        for (i, j, tile), sums in self._sums.items():
            self._k.mma(
                "m16n8k64",
                self._a.data[k_slice][i],
                self._b.data[k_slice][j][2 * tile : 2 * tile + 2],
                sums,
                kind="mxf4nvf4",
                types=("e2m1", "e2m1"),
                scale_vec="4X",
                scale_type="ue4m3",
                scale_a=self._a.scales[k_slice][0][i],
                scale_b=self._b.scales[k_slice][tile][j],
                out=sums,
            )

    def store(self, out: Ptr[Any], a: Matrix, b: Matrix, alpha: Reg[f32]) -> None:
        k, tiles, thread = self._k, self._tiles, self._k.tid.x
        lane = thread % WARP_SIZE
        first_row = a.first_row + tiles.a.row(thread, 0, ACCUMULATOR_ROW(lane, 0))
        first_column = b.first_row + tiles.b.row(thread, 0, ACCUMULATOR_COLUMN(lane, 0))
        columns = [tiles.b.row(0, j, 0) for j in range(BANDS)]

        def store_runs(run: int) -> None:
            places = [column + start for column in columns for start in range(0, _RUN, run)]
            inside = [first_column + place < b.rows for place in places]
            for i, upper in itertools.product(range(BANDS), (0, 2)):
                row: Reg[u32] = first_row + tiles.a.row(0, i, ACCUMULATOR_ROW(0, upper))
                start, row_exists = out + k.mul_wide(row, b.rows) + first_column, row < a.rows
                sums: Sequence[Reg[f32]] = [
                    value
                    for j in range(BANDS)
                    for tile in (0, 1)
                    for value in self._sums[i, j, tile][upper : upper + 2]
                ]
                for n, place in enumerate(places):
                    values = [value * alpha for value in sums[n * run : (n + 1) * run]]
                    store_floats(k, start + place, values, when=row_exists & inside[n])

        with k.if_(b.rows % _RUN == 0):
            k.comment("Rows are aligned: store four columns at a time, which fills whole sectors")
            store_runs(_RUN)
        with k.else_():
            k.comment("Rows are not aligned: store single columns")
            store_runs(1)
