"""Why a value cannot be relied on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ptxgen.ir.nodes import Instruction
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.storage import Array


class Doubt(NamedTuple):
    """An instruction read something undefined in some lanes. `explain` says what, for a position among those."""

    instruction: Instruction
    lanes: Array
    explain: Callable[[int], str]

    def fault(self, lane: int = -1, use: str = "") -> LaneFault:
        """For that lane if it is one of them, since values move between lanes."""
        position = int(np.argmax(self.lanes == lane))
        return LaneFault(self.lanes[position], self.explain(position) + use, self.instruction)
