"""Modules and kernels on a GPU."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from ptxgen.driver import launching, modules
from ptxgen.driver.declarations import Constant
from ptxgen.driver.status import Status
from ptxgen.errors import DriverError, InputError
from ptxgen.ir.program import Program
from ptxgen.runtime.backend import Attributes, Launcher, LoadedKernel, LoadedModule, Shape
from ptxgen.toolchain.assemblers import get_assembler
from ptxgen.toolchain.cache import cached_assembly

if TYPE_CHECKING:
    from ptxgen.runtime.cuda import CudaBackend

_DEFAULT_SHARED = 48 << 10
_ATTRIBUTES = "NUM_REGS", "SHARED_SIZE_BYTES", "LOCAL_SIZE_BYTES", "MAX_THREADS_PER_BLOCK"


class CudaModule(LoadedModule):
    def __init__(self, backend: "CudaBackend", image: Program | bytes, assembler: str) -> None:
        self.backend, self.context = backend, backend.context
        if isinstance(image, bytes):
            self.handle, self.log = modules.load(self.context, image)
        elif assembler == "driver":
            self._compile(image)
        else:
            self._assemble(image, assembler)

    def _compile(self, program: Program) -> None:
        try:
            self.handle, log = modules.load(self.context, program.ptx.encode(), program.has_line_info)
        except DriverError as error:
            message = program.explain(error.message)
            if error.status == Status.UNSUPPORTED_PTX_VERSION:
                version, (major, minor) = program.module.version, self.context.driver.release
                message += (
                    f"\nPTX {version} needs a driver for CUDA {version.cuda[0]}.{version.cuda[1]}, and this one is for "
                    f"{major}.{minor}. Install a newer driver, or build for an older .version"
                ) + (f', or load it with assembler="ptxas" from CUDA {major}.' if version.cuda[0] == major else ".")
            raise DriverError(message, error.status) from None
        self.log = program.explain(log)

    def _assemble(self, program: Program, name: str) -> None:
        assembler, release = get_assembler(name), self.context.driver.release
        if assembler.release[0] > release[0]:
            raise DriverError(
                f"This {name} is from CUDA {assembler.release[0]}, and a driver for CUDA {release[0]}.{release[1]} "
                'cannot load what it makes. Use assembler="driver", or install a newer driver.',
                Status.INVALID_IMAGE,
            )
        assembly = cached_assembly(assembler, program, self.backend.target)
        self.handle, self.log = modules.load(self.context, assembly.cubin)[0], program.explain(assembly.log)

    def entries(self) -> list[str]:
        return modules.entries(self.context, self.handle.value)

    def kernel(self, name: str) -> LoadedKernel:
        return _Kernel(self, name)


class _Kernel(LoadedKernel):
    def __init__(self, module: CudaModule, name: str) -> None:
        self._module, self._context, self._name = module, module.context, name
        self._function = modules.function(self._context, module.handle.value, name)

    @cached_property
    def _attributes(self) -> Attributes:
        asked = (Constant[f"FUNC_ATTRIBUTE_{name}"] for name in _ATTRIBUTES)
        return Attributes(*(self._context.query("cuFuncGetAttribute", each, self._function) for each in asked))

    def attributes(self) -> Attributes:
        return self._attributes

    def _allow(self, shared: int) -> None:
        """Raise the kernel's limit on dynamic shared memory if `shared` needs that.

        It is always raised to the maximum, so that one thread cannot lower it while another launches.
        """
        if shared + (static := self._attributes.static_shared) > _DEFAULT_SHARED:
            attribute = Constant.FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._context.call(
                "cuFuncSetAttribute", self._function, attribute, self._module.backend.max_shared - static
            )

    def occupancy(self, threads: int, shared: int) -> int:
        self._allow(shared)
        return self._context.query("cuOccupancyMaxActiveBlocksPerMultiprocessor", self._function, threads, shared)

    def carve_out(self, percent: int | None) -> None:
        attribute = Constant.FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        self._context.call("cuFuncSetAttribute", self._function, attribute, -1 if percent is None else percent)

    def configure(self, shape: Shape) -> launching.Config:
        if (threads := math.prod(shape.block)) > (most := self._attributes.max_threads):
            raise InputError(
                f"{self._name} takes {self._attributes.registers} registers a thread, so a block can have {most} "
                f"threads, not {threads}; use fewer, or build it with max_threads={threads}."
            )
        self._allow(shape.shared)
        return launching.configure(*shape)

    def launcher(self, codes: Sequence[str], companion: Callable[[], object]) -> Launcher:
        launcher, backend = launching.Launcher(self._context, self._function, codes, companion), self._module.backend
        return _Synchronous(launcher, backend, self._name) if backend.synchronous else launcher

    def parameter_sizes(self) -> list[int]:
        return modules.parameter_sizes(self._context, self._function)


class _Synchronous:
    def __init__(self, launcher: Launcher, backend: "CudaBackend", name: str) -> None:
        self._launcher, self._backend, self._name = launcher, backend, name

    def run(self, config: object, stream: int, values: Sequence[object]) -> None:
        self._launcher.run(config, stream, values)
        try:
            if not self._backend.is_capturing(stream):
                self._backend.finish_stream(stream, wait=True)
        except DriverError as error:
            raise DriverError(f"This launch of {self._name} failed.\n{error}", error.status) from None

    def bind(self, config: object, stream: int, values: Sequence[object]) -> Callable[[], None]:
        return partial(self.run, config, stream, values)
