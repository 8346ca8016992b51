"""How a part of the simulator stops a kernel."""

from typing import SupportsInt

from ptxgen.ir.nodes import Instruction


class LaneFault(Exception):
    """One thread did something illegal.

    The scheduler adds the thread's name and the line, by default the current step's.
    """

    def __init__(self, lane: SupportsInt, what: str, instruction: Instruction | None = None) -> None:
        super().__init__(what)
        self.lane, self.instruction = int(lane), instruction
