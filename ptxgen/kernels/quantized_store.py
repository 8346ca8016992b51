"""Quantising a fragment as it is stored, to the bytes that the `quantize` kernel would make of its f32 values."""

import functools
from typing import Any

from attrs import evolve, frozen

from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError, InputError
from ptxgen.formats.schemes import Scheme
from ptxgen.isa.types import f32, u32
from ptxgen.kernels.cast.codes import encode
from ptxgen.kernels.cast.recipes import at_least, recipe_of
from ptxgen.kernels.cast.scales import Scales
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.tensor import GlobalTensor

GROUPS = 16, 32


def is_local(scheme: Scheme) -> bool:
    """Whether a thread can make a group's scale alone, given the tensor's scale if there is one."""
    needs_maximum = scheme.two_level and scheme.recipe == "compressed-tensors"
    is_grouped = scheme.granularity in [(1, group) for group in GROUPS] and scheme.axis == -1
    return is_grouped and not (needs_maximum or scheme.zero_point)


def require_local(scheme: Scheme) -> Scheme:
    if not is_local(scheme):
        raise InputError(
            f"A kernel quantises its own result in groups of 16 or 32 with no zero point; cast it to {scheme} after."
        )
    return scheme


@frozen
class QuantizedOutput:
    """A matrix of `rows` by `columns`, a multiple of the scheme's group. Its scales' padding is not written."""

    scheme: Scheme
    scales: Ptr[Any]
    tensor_scale: Ptr[f32] | None
    rows: Reg[u32]
    columns: Reg[u32]

    def store(
        self,
        values: Fragment,
        tile: GlobalTensor,
        row: Reg[u32],
        column: Reg[u32],
        end: Reg[u32],
        begin: Reg[u32] | None = None,
    ) -> None:
        """Store the codes in `tile`, which starts at `row` and `column`, and the scales of rows `begin` to `end`."""
        k, scheme, group = values.k, self.scheme, self.scheme.granularity[1] or 0
        values = values.widened(group)
        values = values.retile(values.partition.by_rows)
        if any((0, place) not in values.partition.positions for place in range(group)):
            raise BuildError(f"No thread can gather a group of {group} from {values}; use a larger tile.")
        recipe = recipe_of(k, scheme, f32, paired=False, calibrated=scheme.two_level)
        outer = [k.ld(self.tensor_scale, nc=True)] if self.tensor_scale else []
        stored = Scales(k, scheme, self.scales, self.rows, ceil_div(self.columns, group))
        places, scaled = values.coordinates(), []
        for start in range(0, len(places), group):
            run = values.values[start : start + group]
            scale, words = recipe.scale(functools.reduce(lambda a, b: at_least(k, a, b), map(abs, run)), outer)
            down, across = row + places[start][0], column + places[start][1]
            exists = (down < end) & (across < self.columns)
            k.st(stored.at(down, across // group), scale, when=exists if begin is None else exists & (down >= begin))
            scaled += recipe.apply(run, words)
        evolve(values, element=tile.element, registers=tuple(encode(k, scheme.values, scaled))).store(tile)
