"""A thread's part of the input, which is read once and stays in registers."""

from typing import Any

from attrs import frozen

from ptxgen.builder.convert.bits import vector
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import InputError
from ptxgen.formats.names import FLOAT_NAMES
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.isa.types import TYPES, Type, f16x2, f32, u32
from ptxgen.kernels.cast.codes import Registers, as_f32, from_words
from ptxgen.kernels.cast.scales import Scales
from ptxgen.kernels.cast.window import Index, Window, in_bytes
from ptxgen.tiles.words import load_words


@frozen
class Source:
    """Floats, or narrow floats with the scales of a `scheme`."""

    element: Type
    bits: int
    scheme: Scheme | None

    @classmethod
    def of(cls, dtype: str) -> "Source":
        if dtype in FLOAT_NAMES:
            return cls(TYPES[dtype], TYPES[dtype].bits, None)
        if not cls.can_be(scheme := get_scheme(dtype)):
            raise InputError(f"The input is bf16, f16, f32, or narrow floats packed along their rows; not {scheme}.")
        return cls(scheme.values.element.ptx, scheme.values.bits, scheme)

    @staticmethod
    def can_be(scheme: Scheme) -> bool:
        return not scheme.values.is_integer and scheme.axis == -1

    @property
    def precision(self) -> Type:
        return f32 if self.scheme else self.element


@frozen
class Run:
    """Neighbouring values of one cell. Those of a quantised input have still to be multiplied by `scale`."""

    cell: int
    registers: Registers
    scale: Reg[f32] | None

    def values(self, window: Window) -> Registers:
        if self.scale is None:
            return self.registers
        return [value * self.scale for value in as_f32(window.k, self.registers)]


def load_runs(
    window: Window, source: Source, x: Ptr[Any], x_scales: Ptr[Any], x_tensor_scale: Ptr[f32]
) -> dict[tuple[int, int], list[Run]]:
    """By vector. Halves stay in pairs, and narrow floats become pairs of f16."""
    k, tile = window.k, window.tile
    k.comment("Load it")
    matrix, size, (first, steps, columns) = (
        window.matrix(x, source.bits),
        in_bytes(tile.vector, source.bits),
        window.sources(),
    )
    starts = [matrix.at(first, in_bytes(column, source.bits)) for column in columns]
    loaded = {(i, j): load_words(k, matrix.below(starts[j], steps[i]), size) for i, j in tile.vectors()}
    scales = _scales(window, source.scheme, x_scales, x_tensor_scale, first, steps, columns) if source.scheme else {}
    held = f16x2 if source.scheme else f32 if source.element is f32 else vector(source.element, 2)
    runs = {}
    for key, words in loaded.items():
        registers = from_words(k, source.element, words, tile.vector, held)
        registers = as_f32(k, registers) if tile.run == 1 else registers
        each = len(registers) * tile.run // tile.vector
        runs[key] = [
            Run(tile.cell_of(*key, number * tile.run), registers[number * each :][:each], scales.get(key))
            for number in range(tile.vector // tile.run)
        ]
    return runs


def _scales(
    window: Window,
    scheme: Scheme,
    pointer: Ptr[Any],
    tensor_scale: Ptr[f32],
    first: Index,
    steps: list[Index],
    columns: list[Reg[u32]],
) -> dict[tuple[int, int], Reg[f32]]:
    k, tile, (block_rows, group) = window.k, window.tile, scheme.granularity
    if group and group % tile.vector:
        raise InputError(f"A vector of {tile.vector} would straddle the input's groups of {group}; lower align.")
    scales, found = Scales.of_values(k, scheme, pointer, window.rows, window.columns), dict[tuple[int, int], Reg[f32]]()
    outer, zero = k.ld(tensor_scale, nc=True) if scheme.two_level else None, k.mov(u32, 0)
    for i, j in tile.vectors():
        if i and (block_rows or tile.down) % tile.down == 0:
            found[i, j] = found[0, j]
            continue
        across = (k.cvt(u32, window.first_column) + columns[j]) // group if group else zero
        scale = scales.load(
            scales.at((window.first_row + first + steps[i]) // block_rows if block_rows else zero, across)
        )
        found[i, j] = scale if outer is None else outer * scale
    return found
