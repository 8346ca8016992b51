"""A block's stretch of one row: loading it, and storing it as floats or quantised."""

import functools
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import chunks
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import InputError
from ptxgen.formats.names import FLOAT_NAMES
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import f32, u32
from ptxgen.kernels.cast.codes import encode
from ptxgen.kernels.cast.recipes import at_least, recipe_of
from ptxgen.kernels.cast.scales import Scales
from ptxgen.kernels.llm.collectives import across_block, across_lanes
from ptxgen.layout.nested import Index, is_static
from ptxgen.tiles.copy import TiledCopy
from ptxgen.tiles.elements import bits_in_tile, element_of
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.tensor import GlobalTensor

RUN = 8
"""The neighbours that a thread holds: 16 bytes of bf16."""
_GROUPS = 16, 32, 64, 128, 256


def can_write(scheme: Scheme, columns: int, *, whole_rows: bool) -> bool:
    """Whether a block can make the scales, given the tensor's if there is one."""
    grains = [(None, None), *((1, group) for group in _GROUPS), *[(1, None)] * whole_rows]
    needs_maximum = scheme.two_level and scheme.recipe == "compressed-tensors"
    fits = columns % (scheme.granularity[1] or RUN) == 0
    return scheme.granularity in grains and scheme.axis == -1 and fits and not needs_maximum


def out_scheme(out_dtype: str, columns: int, *, whole_rows: bool) -> Scheme | None:
    """None for a float type."""
    if out_dtype in FLOAT_NAMES:
        return None
    if not can_write(scheme := get_scheme(out_dtype), columns, whole_rows=whole_rows):
        raise InputError(
            f"This kernel cannot write rows of {columns} in {scheme}. It writes multiples of {RUN}, with a scale for "
            f"the tensor{', for each row' * whole_rows} or for whole groups of 16 to 256; else write f32, and cast it."
        )
    return scheme


class Stretch:
    """`threads` times `runs` runs of a row, from the column `start` on. Neighbouring threads hold neighbouring runs."""

    def __init__(self, k: Builder, threads: int, runs: int, columns: Index, align: int, start: Index = 0) -> None:
        self._k, self._threads, self._columns, self._align, self._start = k, threads, columns, align, start
        self._size = threads * runs * RUN
        self._copy = TiledCopy.row_major("bf16", (1, self._size), threads, RUN).get_slice(k)

    def tile(self, pointer: Ptr[Any], element: Any, row: Index = 0, stride: Index = None) -> GlobalTensor:
        if not is_static(row):
            stride, bits = self._columns if stride is None else stride, bits_in_tile(element_of(element))
            pointer = pointer.row(row, stride * (bits // 8) if bits >= 8 else stride // (8 // bits))
        whole = GlobalTensor.of(self._k, pointer, (1, self._columns), (0, 1), element=element, align=self._align)
        return whole.narrow(1, self._start, self._size, multiple=self._size)

    def load(self, pointer: Ptr[Any], element: Any, row: Index = 0, stride: Index = None) -> Fragment:
        return self._copy.load(self.tile(pointer, element, row, stride))

    def zeros(self, element: Any) -> Fragment:
        return self._copy.full(element, 0)

    def store(self, values: Fragment, out: Sequence[Ptr[Any]], to: Scheme | str, row: Reg[u32], rows: Reg[u32]) -> None:
        """`out` is the data, the scales, and the tensor's scale or, for a scheme with one scale, its `absmax`."""
        if isinstance(to, Scheme):
            codes = encode(self._k, to.values, self._scaled(values, to, out, row, rows))
            values = evolve(values, element=element_of(to), registers=tuple(codes))
        values.store(self.tile(out[0], to, row))

    def _scaled(
        self, values: Fragment, scheme: Scheme, out: Sequence[Ptr[Any]], row: Reg[u32], rows: Reg[u32]
    ) -> list[Reg[Any]]:
        k, (by_row, group), runs = self._k, scheme.granularity, chunks(values.values, RUN)
        k.comment("Make and store the scales")
        larger = functools.partial(at_least, k)
        recipe = recipe_of(k, scheme, f32, paired=False, calibrated=scheme.two_level or not by_row)
        outer = [k.ld(out[2].view(f32), nc=True)] if scheme.two_level or not by_row else []
        count = self._columns // group if group else 1
        stored = Scales(k, scheme, out[1], rows if by_row else k.mov(u32, 1), k.mov(u32, count))
        first = k.tid.x * RUN + self._start
        if not group:
            if by_row:
                largest = across_block(k, functools.reduce(larger, map(abs, values.values)), larger, self._threads)
            scale, words = recipe.scale(largest if by_row else outer[0], outer if scheme.two_level else [])
            place = stored.at(row, k.mov(u32, 0)) if by_row else stored.pointer
            k.st(place, scale, when=(first if by_row else first | row) == 0)
            return recipe.apply(values.values, words)
        # Several lanes share each group. Each makes the scale of another of their runs, so no division is repeated.
        lanes, scaled = group // RUN, []
        turn, step = k.tid.x % lanes, self._threads * RUN
        for number, batch in enumerate(chunks(runs, lanes)):
            largest, *others = (across_lanes(k, functools.reduce(larger, map(abs, x)), larger, lanes) for x in batch)
            for position, other in enumerate(others, 1):
                largest = k.selp(other, largest, turn == position)
            scale, words = recipe.scale(largest, outer)
            column = k.mad_lo(turn, step, first) + number * lanes * step
            exists = column < self._columns
            k.st(
                stored.at(row, column // group),
                scale,
                when=exists & (turn < len(batch)) if len(batch) < lanes else exists,
            )
            for position, run in enumerate(batch):
                segment = (WARP_SIZE - lanes) << 8 | WARP_SIZE - 1
                scaled += recipe.apply(list(run), [k.shfl("idx", word, position, segment) for word in words])
        return scaled
