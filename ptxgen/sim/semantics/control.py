"""Instructions that stop or pause a thread, or are only hints."""

from typing import NoReturn

import numpy as np

from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.semantics.base import Factory, nothing
from ptxgen.sim.semantics.warps import require_whole_warps
from ptxgen.sim.storage import Array

_HINTS = "pmevent griddepcontrol prefetch prefetchu applypriority cp.async.bulk.prefetch cp.async.bulk.prefetch.tensor"


def _trap(batch: Batch) -> NoReturn:
    raise LaneFault(batch.active_lanes()[0], "stops the kernel.")


def _sleep(batch: Batch, _: Array) -> None:
    batch.polled = True


SEMANTICS: dict[str, Factory] = {
    **dict.fromkeys(_HINTS.split(), nothing),
    **dict.fromkeys(["trap", "brkpt"], lambda _: _trap),
    **dict.fromkeys(["setmaxnreg.inc", "setmaxnreg.dec"], lambda _: lambda batch, _: require_whole_warps(batch)),
    **{
        f"createpolicy.{kind}": lambda _: lambda batch, *_: batch.constant(0, np.dtype(np.uint64))
        for kind in ("range", "fractional", "cvt")
    },
    "nanosleep": lambda _: _sleep,
}
