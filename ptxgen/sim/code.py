"""A loaded kernel."""

from typing import Any

import numpy as np

from ptxgen.ir import nodes
from ptxgen.ir.program import Program
from ptxgen.isa.targets import Target
from ptxgen.sim.calls import MAX_DEPTH, CallSite, Frame
from ptxgen.sim.decode import Decoder
from ptxgen.sim.image import Image, Statics
from ptxgen.sim.step import Step

_FRAME_SHIFT, _DEPTH_SHIFT = 28, 48


class Code:
    """A kernel, decoded into steps. Whatever the simulator cannot run is refused here, before anything runs.

    A function is decoded anew for each call depth at which it is reached. Deeper steps have lower addresses.
    """

    def __init__(self, program: Program, entry: nodes.Function, statics: Statics, gpu: Target | None = None) -> None:
        self.program, self.entry, self.heap, self.gpu = program, entry, statics.heap, gpu
        self.image = Image(program, entry, statics)
        self.steps: dict[int, Step] = {}
        self.calls: dict[int, CallSite] = {}
        self.register_types: list[np.dtype[Any]] = []
        self._frames: dict[tuple[int, int], Frame] = {}
        self.start = self.frame(entry, 0).start
        for function in self.image.functions.values():
            if function.body and function.kind == "func":
                self.frame(function, 1)

    def frame(self, function: nodes.Function, depth: int) -> Frame:
        if (id(function), depth) not in self._frames:
            start = (MAX_DEPTH - depth) << _DEPTH_SHIFT | len(self._frames) << _FRAME_SHIFT
            self._frames[id(function), depth] = Decoder(self, function, depth, start).frame()
        return self._frames[id(function), depth]

    @staticmethod
    def frame_start(address: int) -> int:
        return address >> _FRAME_SHIFT << _FRAME_SHIFT

    def following(self, address: int) -> set[Step]:
        """Return the steps that a lane can reach from an address without leaving its function."""
        seen, pending = set(), [address + 1]
        while pending:
            if (address := pending.pop()) not in seen and (step := self.steps.get(address)):
                seen.add(address)
                stops = step.flow in ("branch", "return", "exit") and not step.guard
                pending += [*step.targets, *[address + 1] * (not stops)]
        return {self.steps[address] for address in seen}
