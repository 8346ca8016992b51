"""A GPU as a device."""

import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ptxgen.driver.context import Context
from ptxgen.driver.library import load_driver
from ptxgen.errors import DriverError, NoGpuError
from ptxgen.ir import nodes
from ptxgen.ir.program import Program
from ptxgen.isa.targets import TARGETS, target_for_gpu
from ptxgen.runtime.device import Device, Launcher
from ptxgen.runtime.signature import Shape


class Gpu(Device):
    def __init__(self, ordinal: int) -> None:
        self._context = context = Context(load_driver(), ordinal)
        target = target_for_gpu(context.sm)
        if target is None:
            raise NoGpuError(f"{context.name} is sm_{context.sm}; ptxgen needs {TARGETS[0]} or later.")
        self.name, self.target = f"cuda:{ordinal}", target

    def __str__(self) -> str:
        return f"{self.name} ({self._context.name}, {self.target})"

    def synchronize(self) -> None:
        self._context.synchronize()

    def _allocate(self, size: int) -> int:
        return self._context.allocate(size)

    def _free(self, address: int) -> None:
        self._context.free(address)

    def _clear(self, address: int, size: int) -> None:
        self._context.clear(address, size)

    def _upload(self, address: int, data: NDArray[np.uint8]) -> None:
        self._context.upload(address, data.ctypes.data, data.size)

    def _download(self, address: int, data: NDArray[np.uint8]) -> None:
        self._context.download(data.ctypes.data, address, data.size)

    def _load(self, program: Program, entry: nodes.Function) -> tuple[Launcher, str]:
        try:
            module, log = self._context.load_module(program.ptx, program.has_line_info)
        except DriverError as error:
            raise DriverError(program.explain(error.message), error.status) from None
        return _Kernel(self._context, module, entry.name), program.explain(log)


class _Kernel:
    """Keeps its module loaded."""

    def __init__(self, context: Context, module: int, name: str) -> None:
        weakref.finalize(self, context.unload_module, module).atexit = False
        self._context = context
        self._function = context.function(module, name)
        self._allowed_shared = 0

    def __call__(self, shape: Shape, arguments: Sequence[bytes]) -> None:
        grid, block, _, shared = shape  # The driver takes the cluster from the kernel.
        if shared > self._allowed_shared:
            self._context.allow_shared(self._function, shared)
            self._allowed_shared = shared
        self._context.launch(self._function, grid, block, shared, arguments)
