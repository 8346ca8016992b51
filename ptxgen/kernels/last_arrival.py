"""Joining the work of several blocks in one launch, with no waiting: whichever finishes last does it."""

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import pred, u32


def is_last_to_arrive(k: Builder, counter: Ptr[u32], count: Reg[u32]) -> Reg[pred]:
    """For a whole warp, which then sees what the other `count - 1` wrote. The counter starts at 0, and ends so."""
    k.fence(scope="gpu", sem="acq_rel")
    k.bar_warp_sync()
    k.atom("inc", counter, count - 1, out=(earlier := k.var(u32, 0)), when=k.laneid == 0)
    is_last = k.shfl("idx", earlier, 0) == count - 1
    k.fence(scope="gpu", sem="acq_rel")
    k.bar_warp_sync()
    return is_last
