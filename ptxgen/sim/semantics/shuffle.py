"""`shfl.sync`."""

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Either
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.semantics.base import Compute, Factory
from ptxgen.sim.storage import Array


def shfl(variant: Variant) -> Compute:
    mode = variant.qualifiers[1]

    def run(batch: Batch, values: Array, amount: Array, clamp: Array, members: Array) -> Array | list[Array]:
        lane, amount = batch.lanes % WARP_SIZE, amount & 31
        segment = (clamp >> 8) & 31  # The lane bits that a shuffle leaves alone.
        first = lane & segment
        bound = first | (clamp & 31 & ~segment)
        source = {"up": lane - amount, "down": lane + amount, "bfly": lane ^ amount, "idx": first | amount & ~segment}
        in_range = source[mode] >= bound if mode == "up" else source[mode] <= bound
        origin = batch.lanes - lane + np.where(in_range, source[mode], lane)
        result = np.where(batch.active_mask()[origin], values[origin], ~np.uint32(0))  # An idle lane gives poison.
        return [result, in_range] if isinstance(variant.results["d"], Either) else result

    return run


SEMANTICS: dict[str, Factory] = {"shfl": shfl}
