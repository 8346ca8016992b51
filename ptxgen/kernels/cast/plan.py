"""Choosing a cast kernel's parameters and grid for a shape."""

import math
from typing import Any, NamedTuple

from ptxgen.errors import InputError
from ptxgen.formats.schemes import MAX_EXTENT, Scheme
from ptxgen.kernels.cast import dequantize, quantize
from ptxgen.kernels.cast.source import Source
from ptxgen.kernels.cast.tiling import ALIGN, LONGEST_ROW, Tile, power_above
from ptxgen.layout.nested import ceil_div
from ptxgen.layout.scales import ATOM, PER_WORD, TMA_BYTES, atom_count

MAX_COLUMNS = 2**30 - 1
"""A row's bytes fit in 32 bits."""


class Plan(NamedTuple):
    """`rows` and `columns` are the kernel's arguments: where groups allow, a tensor is cast as one long row."""

    params: dict[str, Any]
    rows: int
    columns: int
    tile: Tile

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.tile.grid(self.rows, self.columns)

    @property
    def finds_maxima(self) -> bool:
        return self.tile.holds_groups(self.params["span"])


def _arrange(scheme: Scheme, shape: tuple[int, ...], other: Scheme | None) -> tuple[dict[str, Any], int, int]:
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


def plan_quantize(scheme: Scheme, dtype: str, shape: tuple[int, ...]) -> Plan:
    """For `absmax` too. `dtype` is a float type, or the scheme of a quantised input."""
    params, rows, columns = _arrange(scheme, shape, Source.of(dtype).scheme)
    return Plan(params | {"dtype": dtype}, rows, columns, quantize.tile_of(dtype=dtype, **params))


def plan_dequantize(scheme: Scheme, out_dtype: Any, shape: tuple[int, ...]) -> Plan:
    params, rows, columns = _arrange(scheme, shape, None)
    return Plan(params | {"out_dtype": out_dtype}, rows, columns, dequantize.tile_of(out_dtype=out_dtype, **params))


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
        return *scheme.scale_shape(shape)[:-1], columns
    unit = TMA_BYTES // (PER_WORD if scheme.packed_scales else scheme.scale_bytes)
    return columns, ceil_div(rows, unit) * unit
