"""The launch records of the casts."""

import math
from functools import lru_cache
from typing import Any

from ptxgen.errors import InputError
from ptxgen.formats.schemes import MAX_EXTENT, Scheme
from ptxgen.kernels.cast import dequantize, quantize
from ptxgen.kernels.cast.source import Source
from ptxgen.kernels.cast.tiling import ALIGN, LONGEST_ROW, power_above
from ptxgen.kernels.launch import Launch, unused
from ptxgen.layout.nested import ceil_div
from ptxgen.layout.scales import ATOM, PER_WORD, TMA_BYTES, atom_count

MAX_COLUMNS = 2**30 - 1
"""A row's bytes fit in 32 bits."""


def _arrange(scheme: Scheme, shape: tuple[int, ...], other: Scheme | None) -> tuple[dict[str, Any], int, int]:
    """A cast's parameters, rows and columns. Where its groups allow, a tensor is cast as one long row."""
    rows, columns, (block_rows, group) = math.prod(shape[:-1]), shape[-1], scheme.granularity
    movable = other is None and scheme.axis == -1 and scheme.layout == "plain" and not scheme.packed_scales
    in_order = block_rows == 1 and group and group & (group - 1) == 0 and (columns % group == 0 or rows == 1)
    one_row = bool(movable and (in_order or (block_rows, group) == (None, None)))
    one_row = one_row and rows * columns // min(group or 1024, 1024) <= MAX_EXTENT
    if one_row:
        rows, columns = min(rows, 1), rows * columns
    elif rows > MAX_EXTENT or columns > MAX_COLUMNS:
        raise InputError(
            f"{rows} rows of {columns} are past the limit of {MAX_EXTENT} rows of {MAX_COLUMNS}; split it."
        )
    if scheme.layout != "interleaved" and not one_row and group and group >= columns:
        scheme, group = scheme.but(granularity=(block_rows, None)), None
    span = 0
    if block_rows == 1 and not one_row and scheme.layout != "interleaved":  # Few values, so that few kernels are built.
        unit = max(8, power_above(columns) // 8)
        span = ceil_div(columns, unit) * unit if group is None else power_above(columns) * (columns <= 512)
    align = math.gcd(ALIGN, columns, (other and other.granularity[1]) or 0)
    return (
        {"scheme": scheme.text, "align": align, "span": span * (span <= LONGEST_ROW), "one_row": one_row},
        rows,
        columns,
    )


def require_within_limits(scheme: Scheme, shape: tuple[int, ...]) -> None:
    """Refuse a shape that no cast to the scheme can take."""
    _arrange(scheme, shape, None)


@lru_cache(maxsize=4096)
def quantize_launch(
    scheme: Scheme, dtype: str, shape: tuple[int, ...], calibrated: bool = False, stochastic: bool = False
) -> Launch:
    """`dtype` is the input's float type, or its scheme if it is quantised already."""
    params, rows, columns = _arrange(scheme, shape, Source.of(dtype).scheme)
    params |= {"dtype": dtype, "calibrated": calibrated, "stochastic": stochastic}
    tile, arguments = quantize.tile_of(**params), {"rows": rows, "columns": columns, "key": 0}
    arguments |= unused("tensor_scale", "tensor_maximum", "x_scales", "x_tensor_scale")
    arguments |= unused("maxima") if tile.holds_groups(params["span"]) else {}
    return Launch(quantize.quantize, params, tile.grid(rows, columns), arguments)


def needs_maxima(launch: Launch) -> bool:
    """Whether a launch of `quantize` has groups larger than a block, whose maxima `absmax` must find first."""
    return "maxima" not in launch.arguments


@lru_cache(maxsize=4096)
def absmax_launch(scheme: Scheme, dtype: str, shape: tuple[int, ...], finite: bool = False) -> Launch:
    params, rows, columns = _arrange(scheme, shape, Source.of(dtype).scheme)
    params |= {"dtype": dtype, "finite": finite}
    arguments = {"rows": rows, "columns": columns, **unused("x_scales", "x_tensor_scale")}
    return Launch(quantize.absmax, params, quantize.tile_of(**params).grid(rows, columns), arguments)


@lru_cache(maxsize=4096)
def dequantize_launch(scheme: Scheme, out_dtype: str, shape: tuple[int, ...], scaled: bool = True) -> Launch:
    """Without `scaled`, the result is each code less its zero point."""
    params, rows, columns = _arrange(scheme, shape, None)
    params |= {} if scaled else {"scaled": False}
    params["out_dtype"], arguments = out_dtype, {"rows": rows, "columns": columns, **unused("tensor_scale")}
    return Launch(dequantize.dequantize, params, dequantize.tile_of(**params).grid(rows, columns), arguments)


@lru_cache(maxsize=1024)
def relayout_launch(scheme: Scheme, to: Scheme, shape: tuple[int, ...]) -> Launch:
    """It moves the scales of a tensor of `shape` from one scheme's layout to another's."""
    rows, columns = scale_matrix(scheme, shape)
    grid = ceil_div(columns, dequantize.RELAYOUT_THREADS), min(rows, 65535)
    params = {"scheme": scheme.text, "to": to.text}
    return Launch(dequantize.relayout_scales, params, grid, {"rows": rows, "columns": columns})


def scale_matrix(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, int]:
    *rows, columns = scheme.scale_shape(shape)
    return math.prod(rows), columns


def stored_scale_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """In words if they are packed. The TMA layout is the transpose, with each of its rows padded."""
    rows, columns = scale_matrix(scheme, shape)
    if scheme.layout == "interleaved":
        return (atom_count(rows, columns) * ATOM.size,)
    columns = ceil_div(columns, PER_WORD) if scheme.packed_scales else columns
    if scheme.layout == "plain":
        return *scheme.scale_shape(shape)[:-1], columns * scheme._per_group
    unit = TMA_BYTES // (PER_WORD if scheme.packed_scales else scheme.scale_bytes)
    return columns, ceil_div(rows, unit) * unit
