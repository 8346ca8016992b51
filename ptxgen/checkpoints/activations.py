"""How a layer's input is quantised."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ptxgen import ops
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.isa.targets import Target
from ptxgen.kernels.gemm.plan import Problem
from ptxgen.ops.product.operands import routes
from ptxgen.ops.tensor import QuantizedTensor


class Activations(NamedTuple):
    """The arguments of `ops.quantize` for a layer's input. A calibrated scale is `global_scale` or `absmax`."""

    scheme: str
    global_scale: float | None = None
    absmax: float | None = None

    @classmethod
    def of(cls, scheme: Scheme | str, scale: float | None = None) -> "Activations":
        """`scale` is the calibrated scale of the whole tensor. A scheme that has none ignores it."""
        scheme = get_scheme(scheme)
        if scale is not None and scheme.granularity == (None, None) and not scheme.two_level:
            return cls(scheme.text, absmax=scale * scheme.values.top)
        return cls(scheme.text, scale if scheme.two_level else None)

    @staticmethod
    def shared(each: Sequence["Activations | None"]) -> "Activations | None":
        """Return the one way to quantise an input that several layers read: with the widest range, if they agree."""
        given = [one for one in each if one]
        if len(given) < len(each) or len({one.scheme for one in given}) > 1:
            return None
        return max(given, key=lambda one: one.global_scale or one.absmax or float("inf"))

    def is_native(self, weight: Scheme, shape: Sequence[int], target: Target) -> bool:
        """Whether the target's tensor cores multiply such an input by such a weight without widening either."""
        return not routes(self.scheme, weight.text, target, Problem(128, shape[-2], shape[-1], 1))[0].widened_to

    def quantize(self, x: Any) -> QuantizedTensor:
        return ops.quantize(x, self.scheme, global_scale=self.global_scale, absmax=self.absmax)
