"""Modules and kernels on the simulator."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import cached_property, partial

from ptxgen.errors import ToolError
from ptxgen.ir.program import Program
from ptxgen.isa.targets import WARP_SIZE, Target
from ptxgen.runtime.backend import Attributes, Launcher, LoadedKernel, LoadedModule, Shape
from ptxgen.sim.code import Code
from ptxgen.sim.image import Statics
from ptxgen.sim.spaces import Heap
from ptxgen.toolchain.assemblers import get_assembler
from ptxgen.toolchain.cache import cached_assembly
from ptxgen.toolchain.occupancy import resident_blocks, warps_by_registers

Submit = Callable[[Code, Shape, Sequence[bytes], int], None]
"""Enqueues a launch on a stream."""


class SimModule(LoadedModule):
    log = ""

    def __init__(self, program: Program, target: Target, heap: Heap, submit: Submit) -> None:
        self._program, self._target, self._statics, self._submit = program, target, Statics(heap), submit

    def entries(self) -> list[str]:
        return list(self._program.module.entries)

    def kernel(self, name: str) -> LoadedKernel:
        code = Code(self._program, self._program.entry(name), self._statics, self._target)
        return _Kernel(code, self._target, self._submit)


class _Kernel(LoadedKernel):
    def __init__(self, code: Code, target: Target, submit: Submit) -> None:
        self._code, self._target, self._submit = code, target, submit
        self._carve_out: int | None = None

    @cached_property
    def _attributes(self) -> Attributes:
        entry, target = self._code.entry, self._target
        try:
            assembler = get_assembler("ptxas")
        except ToolError as error:
            raise ToolError(f"The simulator asks ptxas for a kernel's registers. {error}") from None
        usage, tuning = cached_assembly(assembler, self._code.program, target).usage[entry.name], dict(entry.tuning)
        bound = math.prod(tuning.get("reqntid") or tuning.get("maxntid") or [target.max_threads])
        threads = min(bound, target.max_threads, warps_by_registers(usage.registers) * WARP_SIZE)
        return Attributes(usage.registers, self._code.image.static_shared, usage.local_bytes, threads)

    def attributes(self) -> Attributes:
        return self._attributes

    def occupancy(self, threads: int, shared: int) -> int:
        registers, static, *_ = self._attributes
        return resident_blocks(self._target, registers, threads, static + shared, self._carve_out)

    def carve_out(self, percent: int | None) -> None:
        self._carve_out = percent

    def configure(self, shape: Shape) -> Shape:
        return shape

    def launcher(self, codes: Sequence[str], companion: Callable[[], object]) -> Launcher:
        return _Launcher(partial(self._submit, self._code), codes)


class _Launcher:
    def __init__(self, submit: Callable[[Shape, Sequence[bytes], int], None], codes: Sequence[str]) -> None:
        self._submit, self._formats = submit, [struct.Struct(f"<{code}") for code in codes]

    def run(self, config: Shape, stream: int, values: Sequence[object]) -> None:
        self._submit(config, [each.pack(value) for each, value in zip(self._formats, values, strict=True)], stream)

    def bind(self, config: Shape, stream: int, values: Sequence[object]) -> Callable[[], None]:
        return partial(self.run, config, stream, values)
