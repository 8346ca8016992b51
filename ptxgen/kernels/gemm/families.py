"""The main loops, and which of them a GEMM's parameters mean."""

from functools import lru_cache

from ptxgen.errors import InputError
from ptxgen.isa.targets import Target
from ptxgen.kernels.gemm.options import Config, Operation
from ptxgen.kernels.gemm.plan import Plan
from ptxgen.kernels.gemm.tensor_memory_loop import TensorMemoryLoop
from ptxgen.kernels.gemm.unpacking_loop import UnpackingLoop
from ptxgen.kernels.gemm.warp_loop import WarpLoop
from ptxgen.kernels.gemm.warpgroup_loop import WarpgroupLoop

FAMILIES: tuple[type[Plan], ...] = TensorMemoryLoop, UnpackingLoop, WarpgroupLoop, WarpLoop
"""The first whose `is_asked_for` holds is the one. `WarpLoop` takes whatever is left."""

_PLAIN = Config(tile_m=128, cluster_m=1, cluster_n=1, store="direct")
"""The defaults of a build. With them it takes a grid of any size, and no tensor map for its result."""


@lru_cache(maxsize=8192)
def plan_for(target: Target, operation: Operation, config: Config) -> Plan:
    """Return the main loop that a configuration asks for, with every open choice made."""
    config = config.completed_by(_PLAIN)
    plans = (family(target, operation, config) for family in FAMILIES)
    plan = next(plan for plan in plans if plan.is_asked_for()).completed()
    if config.split and not plan.can_split:
        raise InputError("Stream-K is for dense GEMMs without clusters; use split=false.")
    return plan
