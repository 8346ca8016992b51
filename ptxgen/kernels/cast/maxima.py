"""The largest magnitude of each cell. Threads leave their shares in shared memory, and one gathers each cell's."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import Type, f32, u32
from ptxgen.kernels.cast.codes import Registers, as_f32
from ptxgen.kernels.cast.source import Run
from ptxgen.kernels.cast.window import Window
from ptxgen.tiles.words import load_words

_MOST_SHARES = 16


def _magnitude(value: Reg[Any]) -> Reg[Any]:
    return abs(value) if value.type is f32 else (value.view(u32) & 0x7FFF7FFF).view(value.type)


def _larger(k: Builder, a: Reg[Any], b: Reg[Any]) -> Reg[Any]:
    """Of magnitudes; NaN is the largest. Where a target can, it takes any signs, and leaves one that means nothing."""
    if a.type is not f32 and k.has(f"max.NaN.xorsign.abs.{a.type}"):
        return k.max(a, b, nan=True, xorsign=True, abs=True)
    return k.max(a, b, nan=True) if k.has("max.NaN.f32") else k.max(a.view(u32), b.view(u32)).view(f32)


def _largest(k: Builder, values: Registers) -> Reg[Any]:
    """In a register like theirs, so of pairs still a pair."""
    if not k.has("max.NaN.f32"):
        values = [(value.view(u32) & 0x7FFFFFFF).view(f32) for value in as_f32(k, values)]
    elif values[0].type is f32 or not k.has(f"max.NaN.xorsign.abs.{values[0].type}"):
        values = list(map(_magnitude, values))
    return reduce(lambda a, b: _larger(k, a, b), values)


def _single(k: Builder, largest: Reg[Any]) -> Reg[f32]:
    return largest if largest.type is f32 else _largest(k, as_f32(k, [largest]))


class Maxima:
    """With `finite`, infinities and NaNs are passed over."""

    def __init__(self, window: Window, runs: Iterable[Run], *, finite: bool = False) -> None:
        k, tile = window.k, window.tile
        k.comment("Each thread's share of its cells' largest magnitudes")
        self._k, self._count = k, tile.cells[0] * tile.cells[1]
        lanes, rows = min(max(1, tile.cell[1] // tile.vector), tile.lanes), max(1, tile.cell[0] // tile.down)
        merged = min(lanes, WARP_SIZE, max(1, lanes * rows // _MOST_SHARES))
        self._shares = lanes // merged * rows
        # A thread with several cells in a vector would stride through the banks.
        self._by_cell = tile.run == tile.vector
        self._shared = k.shared(u32, self._count * self._shares, dynamic=True)
        share, cell = window.y % rows * (lanes // merged) + window.x % lanes // merged, window.first_cell()
        own = self._shared + (cell * self._shares + share if self._by_cell else share * self._count + cell)

        by_cell: dict[int, Registers] = {}
        for run in runs:
            registers = run.registers
            if finite:  # x * 0 + x turns an infinity into NaN, and this max ignores NaN.
                registers = self._finite(run.values(window))
            elif run.scale is not None:
                registers = [_single(k, _largest(k, registers)) * run.scale]
            by_cell.setdefault(run.cell, []).extend(registers)
        for number, registers in by_cell.items():
            largest = _largest(k, registers)
            for distance in (1 << step for step in range(merged.bit_length() - 1)):
                largest = _larger(k, largest, k.shfl("bfly", largest.view(u32), distance).view(largest.type))
            self._type: Type = largest.type
            k.st(own + number * (self._shares if self._by_cell else 1), largest.view(u32))

    def _finite(self, values: Registers) -> Registers:
        k = self._k
        values = values if k.has("max.bf16x2") else as_f32(k, values)
        signed = values[0].type is not f32 and k.has(f"max.xorsign.abs.{values[0].type}")
        options: dict[str, Any] = {"xorsign": True, "abs": True} if signed else {}
        cleaned = [k.fma(value, 0.0, value) for value in values]
        start = k.mov(values[0].type, 0.0)
        return [reduce(lambda a, b: k.max(a, b if signed else _magnitude(b), **options), cleaned, start)]

    def of(self, cell: Reg[u32]) -> Reg[f32]:
        """After a barrier."""
        k = self._k
        if self._by_cell:
            words = load_words(k, self._shared + cell * self._shares, 4 * self._shares)
        else:
            first = self._shared + cell
            words = [k.ld(first + share * self._count) for share in range(self._shares)]
        return _single(k, reduce(lambda a, b: _larger(k, a, b), (word.view(self._type) for word in words)))
