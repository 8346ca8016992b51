"""Restoring quantised values to floats, and moving scales from one layout to another."""

from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import chunks
from ptxgen.builder.kernel import Kernel, kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import InputError
from ptxgen.formats.names import FloatName, float_type
from ptxgen.formats.schemes import get_scheme
from ptxgen.isa.types import bf16x2, f32, u32, u64
from ptxgen.kernels.cast.codes import Registers, decode, to_words
from ptxgen.kernels.cast.recipes import as_pair, times
from ptxgen.kernels.cast.scales import Cell, Scales, for_each_cell
from ptxgen.kernels.cast.stage import Stage
from ptxgen.kernels.cast.tiling import ALIGN, Tile, power_above
from ptxgen.kernels.cast.window import Window, in_bytes
from ptxgen.kernels.dependent import wait_for_inputs
from ptxgen.tiles.words import load_words, store_words

RELAYOUT_THREADS = 256


def tile_of(scheme: str, out_dtype: FloatName, align: int, span: int, one_row: bool, **_: object) -> Tile:
    chosen = get_scheme(scheme)
    span = power_above(span) if 0 < span <= 512 else 0  # Here a block has no need of a whole row.
    return Tile.of(chosen, float_type(out_dtype).bits, align, span, one_row=one_row)


def dequantizer(name: str, summary: str, usual: str) -> Kernel:
    """The dequantising kernel under a name, with a scheme as its default."""

    def function(
        k: Builder,
        out: Ptr[Any],
        data: Ptr[Any],
        scales: Ptr[Any],
        tensor_scale: Ptr[f32],
        rows: Reg[u32],
        columns: Reg[u64],
        *,
        scheme: str = usual,
        out_dtype: FloatName = "bf16",
        align: int = ALIGN,
        span: int = 0,
        one_row: bool = False,
        scaled: bool = True,
    ) -> None:
        tile, result = tile_of(scheme, out_dtype, align, span, one_row), float_type(out_dtype)
        window, kind = Window(k, tile, rows, columns), tile.scheme.values
        k.comment("Bring its codes and scales into shared memory")
        (stage := Stage(window, data, align)).fill()
        stored = Scales.of_values(k, tile.scheme, scales, rows, columns)
        factors = k.shared(u32, tile.cells[0] * tile.cells[1], dynamic=True)
        zeros = k.shared(f32, tile.cells[0] * tile.cells[1], dynamic=True) if tile.scheme.zero_point else None
        outer = k.ld(tensor_scale, nc=True) if tile.scheme.two_level else None
        is_exact = (tile.scheme.scale, out_dtype, stage.depth) == ("ue8m0", "bf16", 1) and not kind.is_integer
        in_pairs = is_exact and tile.run > 1 and k.has("fma.rn.bf16x2")

        def fetch(cell: Cell) -> None:
            place = k.selp(cell.scale, stored.pointer, cell.exists)
            if zeros is not None:
                k.st(zeros + cell.number, stored.load(place + 1))
            scale = stored.load(place) if scaled else k.mov(f32, 1.0)
            scale = scale if outer is None else outer * scale
            k.st(factors + cell.number, as_pair(k, scale) if in_pairs else scale.view(u32))

        for_each_cell(window, stored, fetch)
        k.bar_sync()

        k.comment("Widen, scale and store")
        own, destination = factors + window.first_cell(), window.destinations(out, result.bits)
        below: list[Any] = []
        loaded: dict[int, Reg[u32]] = {}
        own_zeros = None if zeros is None else zeros + window.first_cell()
        for i, j in tile.vectors():
            if stage.depth == 1:
                codes = decode(k, kind, load_words(k, *stage.vector(i, j)), tile.vector, bf16x2 if in_pairs else f32)
            else:  # Each word holds a column.
                columns_ = (decode(k, kind, [word], stage.depth) for word in load_words(k, *stage.vector(i, j)))
                below = below or list(zip(*columns_, strict=True))
                codes = list(below.pop(0))
            values: Registers = []
            for number, run in enumerate(chunks(codes, tile.run // (1 + in_pairs))):
                if (cell := tile.cell_of(i, j, number * tile.run)) not in loaded:
                    loaded[cell] = k.ld(own + cell)
                if own_zeros is not None:
                    zero = k.ld(own_zeros + cell)
                    run = [code - zero for code in run]
                values += times(k, list(run), loaded[cell], in_pairs=in_pairs)
            place, inside = destination(i, j)
            store_words(k, place, to_words(k, result, values), in_bytes(tile.vector, result.bits), inside)

    function.__name__, function.__doc__ = name, summary
    return kernel(block=lambda **p: tile_of(**p).threads, grid=lambda **p: tile_of(**p).formulas)(function)


dequantize = dequantizer("dequantize", "Restore the values of any scheme to floats.", "mxfp8")


@kernel(block=RELAYOUT_THREADS, grid=(f"cdiv(columns, {RELAYOUT_THREADS})", "min(rows, 65535)"))
def relayout_scales(
    k: Builder,
    out: Ptr[Any],
    scales: Ptr[Any],
    rows: Reg[u32],
    columns: Reg[u32],
    *,
    scheme: str = "nvfp4",
    to: str = "nvfp4,layout=plain",
) -> None:
    """Move a matrix of scales from one scheme's layout to another's; padding in out must start at zero."""
    if get_scheme(scheme).scale != get_scheme(to).scale:
        raise InputError(f"{scheme} and {to} must have the same type of scale.")
    source, destination = (
        Scales(k, get_scheme(scheme), scales, rows, columns),
        Scales(k, get_scheme(to), out, rows, columns),
    )
    wait_for_inputs(k)
    with (
        k.for_(k.ctaid.y, rows, k.nctaid.y) as row,
        k.if_((column := k.ctaid.x * RELAYOUT_THREADS + k.tid.x) < columns),
    ):
        k.st(destination.at(row, column), k.ld(source.at(row, column), nc=True))
