"""The families of kernels that multiply matrices, and a product's candidates among them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest

from ptxgen.isa.chips import Chip
from ptxgen.kernels.gemm.choice import gemm_launches
from ptxgen.kernels.gemv.launches import gemv_launches
from ptxgen.kernels.launch import Launch
from ptxgen.kernels.product import Product

Family = Callable[[Product, Chip], Sequence[Launch]]


FAMILIES: list[Family] = [gemv_launches, gemm_launches]
"""In order of preference. The general GEMMs come last, and raise the reason where a product cannot be made at all."""


@lru_cache(maxsize=4096)
def launch_for(product: Product, chip: Chip) -> Launch | None:
    """The best launch of the first family that applies, with the families taking turns among its alternatives.

    Returns None for a product with a `norm` that no family folds in.
    """
    turns = zip_longest(*(family(product, chip) for family in FAMILIES))
    launches = [launch for turn in turns for launch in turn if launch]
    return Launch.best_of(launches) if launches else None
