"""Cluster launch control. A response holds the cancelled cluster's first block as x, y and z, and then 1, or zeros."""

from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.sim.batch import Batch
from ptxgen.sim.semantics.base import Factory, space_of
from ptxgen.sim.semantics.bulk import deliver, per_lane
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, bytes_of

TRY_CANCEL = "clusterlaunchcontrol.try_cancel.async"


def _try_cancel(variant: Variant) -> Compute:
    space = space_of(variant, "response").replace("shared", "shared::cluster")

    def run(batch: Batch, lane: int, response: Any, mbarrier: Any) -> None:
        launch, cancelled = batch.launch, next(batch.unstarted, None)
        words = [0] * 4 if cancelled is None else [*launch.coordinates("%ctaid", cancelled * launch.lanes_per_block), 1]
        blocks = (1 << launch.cluster_size) - 1 if "multicast::cluster::all" in variant.qualifiers else None
        deliver(batch, lane, space, np.array([response]), bytes_of(np.array([words], np.uint32)), mbarrier, blocks)

    return per_lane(variant, run)


def _query_cancel(variant: Variant) -> Compute:
    query = variant.qualifiers[0]

    def run(batch: Batch, response: Array) -> Array | list[Array]:
        words = list(np.ascontiguousarray(bytes_of(response).view(np.uint32).T))
        if query == "is_canceled":
            return np.not_equal(words[3], 0)
        return words if "v4" in variant.qualifiers else words["xyz".index(query[-1])]

    return run


SEMANTICS: dict[str, Factory] = {TRY_CANCEL: _try_cancel, "clusterlaunchcontrol.query_cancel": _query_cancel}
