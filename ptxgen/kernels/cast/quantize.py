"""Finding the maxima of large groups, and quantising."""

from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import Kernel, kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.formats.schemes import get_scheme
from ptxgen.isa.types import f32, u8, u32, u64
from ptxgen.kernels.cast.codes import Registers, as_f32, encode
from ptxgen.kernels.cast.dither import dithered
from ptxgen.kernels.cast.recipes import Recipe, recipe_of
from ptxgen.kernels.cast.scales import Cell, Scales, for_each_cell
from ptxgen.kernels.cast.source import Source, load_runs
from ptxgen.kernels.cast.stage import Stage
from ptxgen.kernels.cast.tiling import ALIGN, Tile, power_above
from ptxgen.kernels.cast.window import Window, in_bytes
from ptxgen.kernels.cast.zero_points import ZeroPoints, extents
from ptxgen.tiles.words import load_words, store_words


def tile_of(scheme: str, dtype: str, align: int, span: int, one_row: bool, **_: object) -> Tile:
    return Tile.of(get_scheme(scheme), Source.of(dtype).bits, align, span, one_row=one_row)


def threads_of(**params: Any) -> int:
    return tile_of(**params).threads


def grid_of(**params: Any) -> tuple[str, str, str]:
    return tile_of(**params).formulas


@kernel(block=threads_of, grid=grid_of)
def absmax(
    k: Builder,
    maxima: Ptr[f32],
    x: Ptr[Any],
    x_scales: Ptr[Any],
    x_tensor_scale: Ptr[f32],
    rows: Reg[u32],
    columns: Reg[u64],
    *,
    scheme: str = "fp8",
    dtype: str = "bf16",
    align: int = ALIGN,
    span: int = 0,
    one_row: bool = True,
    finite: bool = False,
) -> None:
    """Find the largest magnitude of each of a scheme's groups, however large; maxima must start at zero."""
    window = Window(k, tile_of(scheme, dtype, align, span, one_row), rows, columns)
    runs = load_runs(window, Source.of(dtype), x, x_scales, x_tensor_scale)
    found = extents(window, (run for vector in runs.values() for run in vector), finite=finite)
    scales = Scales.of_values(k, window.tile.scheme, maxima, rows, columns)
    k.bar_sync()

    def publish(cell: Cell) -> None:
        k.comment("Magnitudes order as their bits do")
        for place, side in zip(_places(k, maxima, scales, cell, len(found)), found, strict=True):
            k.red("max", place.view(u32), side.of(cell.number).view(u32), when=cell.exists)

    for_each_cell(window, scales, publish)


def _places(k: Builder, maxima: Ptr[f32], scales: Scales, cell: Cell, count: int) -> list[Ptr[f32]]:
    """The addresses of a group's `count` extents."""
    first = maxima + k.mul_wide(cell.row, scales.columns) * count + cell.column * count
    return [first + side for side in range(count)]


def quantizer(name: str, summary: str, usual: str) -> Kernel:
    """The quantising kernel under a name, with a scheme as its default."""

    def function(
        k: Builder,
        data: Ptr[Any],
        scales: Ptr[Any],
        tensor_scale: Ptr[f32],
        tensor_maximum: Ptr[f32],
        maxima: Ptr[f32],
        x: Ptr[Any],
        x_scales: Ptr[Any],
        x_tensor_scale: Ptr[f32],
        rows: Reg[u32],
        columns: Reg[u64],
        key: Reg[u64],
        *,
        scheme: str = usual,
        dtype: str = "bf16",
        align: int = ALIGN,
        span: int = 0,
        one_row: bool = False,
        calibrated: bool = False,
        stochastic: bool = False,
    ) -> None:
        tile, source = tile_of(scheme, dtype, align, span, one_row), Source.of(dtype)
        window = Window(k, tile, rows, columns)
        runs = load_runs(window, source, x, x_scales, x_tensor_scale)
        paired = source.scheme is None and tile.run > 1
        recipe = recipe_of(k, tile.scheme, source.precision, paired=paired, calibrated=calibrated)
        recipe = ZeroPoints(k, tile.scheme, source.precision, paired, calibrated) if tile.scheme.zero_point else recipe
        local = tile.holds_groups(span)
        outer = (
            _tensor_scales(window, recipe, tensor_scale, tensor_maximum, calibrated) if tile.scheme.two_level else []
        )
        found = extents(window, (run for vector in runs.values() for run in vector)) if local else []
        stored = Scales.of_values(k, tile.scheme, scales, rows, columns)
        factors = k.shared(u32, tile.cells[0] * tile.cells[1] * recipe.words, dynamic=True)
        if found:
            k.bar_sync()

        def make_scale(cell: Cell) -> None:
            k.comment("A scale, and what its values are multiplied by")
            sides = [side.of(cell.number) for side in found]
            for place in () if found else _places(k, maxima, stored, cell, tile.scheme._per_group):
                sides.append(largest := k.var(f32, 0.0))
                k.ld(place, nc=True, out=largest, when=cell.exists)
            if isinstance(recipe, ZeroPoints):
                (scale, zero), words = recipe.scale_and_zero(*sides)
                k.st(cell.scale + 1, zero, when=cell.leads)
            else:
                scale, words = recipe.scale(sides[0], outer)
            store_words(k, factors + cell.number * recipe.words, words, 4 * recipe.words)
            k.st(cell.scale, scale, when=cell.leads)
            if tile.scheme.layout == "interleaved":
                k.st(cell.scale.view(u8), 0, when=~cell.exists)

        for_each_cell(window, stored, make_scale)
        k.bar_sync()

        k.comment("Scale, round and store")
        own, words = factors + window.first_cell() * recipe.words, dict[int, list[Reg[u32]]]()
        out = _Output(window, data, align, key if stochastic else None)
        for (i, j), vector in runs.items():
            scaled: Registers = []
            for run in vector:
                if run.cell not in words:
                    words[run.cell] = load_words(k, own + run.cell * recipe.words, 4 * recipe.words)
                scaled += recipe.apply(run.values(window), words[run.cell])
            out.put(i, j, scaled)
        out.finish()

    function.__name__, function.__doc__ = name, summary
    return kernel(block=threads_of, grid=grid_of)(function)


def _tensor_scales(
    window: Window, recipe: Recipe, tensor_scale: Ptr[f32], maximum: Ptr[f32], calibrated: bool
) -> list[Reg[f32]]:
    k = window.k
    k.comment("The tensor's scale")
    if calibrated:
        return [k.ld(tensor_scale, nc=True)]
    outer = recipe.tensor_scales(k.ld(maximum, nc=True))
    for number, value in enumerate(outer):
        k.st(tensor_scale + number, value, when=(window.tile_row | window.tile_column | window.thread) == 0)
    return outer


class _Output:
    """A vector's codes go straight out if one store takes them; else they are staged, so that stores fill sectors."""

    def __init__(self, window: Window, data: Ptr[Any], align: int, key: Reg[u64] | None) -> None:
        self._window, self._key, self._kind = window, key, window.tile.scheme.values
        self._size = in_bytes(window.tile.vector, self._kind.bits)
        tile, self._waiting = window.tile, list[Registers]()
        is_staged = tile.scheme.axis == -2 or (self._size > 16 and tile.columns == power_above(tile.columns))
        self._way = Stage(window, data, align) if is_staged else window.destinations(data, self._kind.bits)

    def put(self, i: int, j: int, values: Registers) -> None:
        window, k, kind, way = self._window, self._window.k, self._kind, self._way
        if self._key is not None:
            first = k.cvt(u64, window.first_row + window.row + i) * window.columns + window.first_column
            values = dithered(k, kind, values, first + k.cvt(u64, window.column + j * window.tile.stride), self._key)
        if not isinstance(way, Stage):
            place, inside = way(i, j)
            store_words(k, place, encode(k, kind, values), self._size, inside)
        elif way.depth == 1:
            store_words(k, way.vector(i, j)[0], encode(k, kind, values), self._size)
        else:
            self._waiting.append(as_f32(k, values))
            if len(self._waiting) == way.depth:
                place, size = way.vector(i, j)
                store_words(k, place, [encode(k, kind, column)[0] for column in zip(*self._waiting, strict=True)], size)
                self._waiting = []

    def finish(self) -> None:
        if isinstance(self._way, Stage):
            self._window.k.bar_sync()
            self._way.drain()


quantize = quantizer("quantize", "Quantise floats, or quantised values again, to any scheme.", "mxfp8")
