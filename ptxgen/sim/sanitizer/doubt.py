"""Why a value cannot be relied on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ptxgen.ir.nodes import Instruction
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.storage import Array


class Doubt(NamedTuple):
    """A record that an instruction read something undefined in some lanes.

    `explain` describes it for one of those lanes.
    """

    instruction: Instruction
    lanes: Array
    explain: Callable[[int], str]

    def fault(self, lane: int = -1, use: str = "") -> LaneFault:
        """Return the fault for using the value.

        It names `lane` if that made the read; values also move between lanes.
        """
        position = int(np.argmax(self.lanes == lane))
        return LaneFault(self.lanes[position], self.explain(position) + use, self.instruction)
