"""Declaring how a kernel's tensor maps are made."""

from collections.abc import Sequence
from typing import Literal

from ptxgen.builder.base import Base
from ptxgen.builder.pointers import TensorMap
from ptxgen.builder.values import require_type
from ptxgen.errors import BuildError, InputError
from ptxgen.ir.tensor_map import PACKED_FP4, PACKED_FP4_NEEDS, MapDescription
from ptxgen.isa.types import Type, e2m1


class TensorMaps(Base):
    def describe(
        self,
        tensor_map: TensorMap,
        *,
        element: Type,
        box: int | Sequence[int],
        swizzle: int = 0,
        l2_promotion: int = 0,
        steps: Sequence[int] | None = None,
        fill: Literal["zero", "nan", "any"] = "zero",
        padded: bool = False,
    ) -> None:
        """Declare in the manifest how a `TensorMap` argument is made, so that a launch can take the array itself.

        The options are those of `Device.tensor_map`, and `box` is in NumPy's order of axes. `element` admits the
        arrays that a `Ptr` to it would. A box of `e2m1x2`, or of `e2m1`, counts packed 4-bit values. `fill="any"`
        admits hand-made maps of either fill.
        """
        if not isinstance(tensor_map, TensorMap):
            raise BuildError(f"k.describe takes an argument that is annotated TensorMap, not {tensor_map!r}.")
        tensor_map._use(self._emitter)
        name = PACKED_FP4 if element is e2m1 else str(require_type(element))
        try:
            description = MapDescription.of(name, box, swizzle, l2_promotion, steps, fill, padded)
        except InputError as error:
            raise BuildError(error.message) from None
        if name == PACKED_FP4:
            self._emitter.unit.need("A tensor map of e2m1x2", PACKED_FP4_NEEDS)
        if tensor_map._description not in (None, description):
            raise BuildError(
                f"This tensor map is already described otherwise: {tensor_map._description}.\n"
                "Give the kernel one TensorMap argument for each description."
            )
        tensor_map._description = description
