"""A GPU as a device."""

import ctypes
import sys
from contextlib import suppress
from ctypes import c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p

from ptxgen.driver.context import Context, Handle
from ptxgen.driver.declarations import TENSOR_MAP_BYTES, Constant
from ptxgen.driver.library import load_driver
from ptxgen.driver.status import Status
from ptxgen.errors import DriverError, NoGpuError
from ptxgen.ir.program import Program
from ptxgen.isa.targets import TARGETS, Target, target_for_gpu
from ptxgen.runtime.backend import Backend, Direction, LoadedModule, Tiling
from ptxgen.runtime.cuda_kernels import CudaModule
from ptxgen.runtime.device import Device


class Gpu(Device):
    """A GPU, reached through the CUDA driver.

    With `synchronous`, each launch is waited for, so that a fault is raised by the launch that caused it.
    """

    _backend: "CudaBackend"

    def __init__(self, ordinal: int, *, synchronous: bool = False) -> None:
        backend = CudaBackend(ordinal, synchronous)
        super().__init__(f"cuda:{ordinal}", backend.target, backend)

    def __str__(self) -> str:
        return f"{self.name} ({self._backend.context.name}, {self.target})"


class CudaBackend(Backend):
    def __init__(self, ordinal: int, synchronous: bool) -> None:
        super().__init__()
        self.context = context = Context(load_driver(), ordinal, self.any_capture)
        if (target := target_for_gpu(context.sm)) is None:
            raise NoGpuError(f"{context.name} is sm_{context.sm}; ptxgen needs {TARGETS[0]} or later.")
        self.place, self.target, self.synchronous = ordinal, target, synchronous
        self.max_shared = context.attribute(Constant.DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)

    def any_capture(self) -> bool:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return super().any_capture() or bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())

    def has_driver(self, release: tuple[int, int]) -> bool:
        return self.context.driver.release >= release

    def runs_cubins_of(self, target: Target) -> bool:
        sm = self.context.sm
        return sm == target.sm or (target.suffix == "f" and target.sm < sm < target.family + 10)

    def synchronize(self) -> None:
        self.context.synchronize()

    def memory(self) -> tuple[int, int]:
        self.context.call("cuMemGetInfo_v2", free := c_size_t(), total := c_size_t())
        return free.value, total.value

    def allocate(self, size: int) -> Handle:
        return self.context.create("cuMemAlloc_v2", size, release="cuMemFree_v2", size=size)

    def allocate_pinned(self, size: int) -> Handle:
        return self.context.create("cuMemHostAlloc", size, 0, release="cuMemFreeHost", size=size)

    def hold(self, owners: object) -> object:
        return Handle(owners, lambda value: self.context.discard(None, value, 0))

    def reach(self, address: int, size: int, writable: bool) -> tuple[int, object]:
        return address, None

    def expose(self, address: int) -> int:
        return address

    def fill(self, address: int, word: int, width: int, count: int, stream: int) -> None:
        self.context.call(f"cuMemsetD{8 * width}Async", address, word, count, stream)

    def copy(self, direction: Direction, destination: int, source: int, size: int, stream: int) -> None:
        self.context.call(f"cuMemcpy{direction}Async_v2", destination, source, size, stream)

    def encode(self, tiling: Tiling) -> bytes:
        self.context.driver.require((12, 0), "A tensor map")
        room, rank = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES), len(tiling.dims)
        start = ctypes.addressof(room) + -ctypes.addressof(room) % TENSOR_MAP_BYTES
        sizes = (c_uint64 * rank)(*tiling.dims), (c_uint64 * rank)(*tiling.strides)
        box = (c_uint * rank)(*tiling.box), (c_uint * rank)(*tiling.steps)
        codes = Constant.TENSOR_MAP_INTERLEAVE_NONE, tiling.swizzle, tiling.promotion, tiling.fill
        self.context.call("cuTensorMapEncodeTiled", start, tiling.element, rank, tiling.address, *sizes, *box, *codes)
        return ctypes.string_at(start, TENSOR_MAP_BYTES)

    def load(self, image: Program | bytes, assembler: str) -> LoadedModule:
        return CudaModule(self, image, assembler)

    def create_stream(self) -> Handle:
        return self.context.create("cuStreamCreate", Constant.STREAM_NON_BLOCKING, release="cuStreamDestroy_v2")

    def finish_stream(self, stream: int, *, wait: bool) -> bool:
        return self._finish("cuStream", stream, wait)

    def _finish(self, kind: str, handle: int, wait: bool) -> bool:
        with self.context.beside_captures() as driver:
            return driver.call(kind + ("Synchronize" if wait else "Query"), handle, allowed=Status.NOT_READY)

    def create_event(self, *, timing: bool) -> Handle:
        flags = 0 if timing else Constant.EVENT_DISABLE_TIMING
        return self.context.create("cuEventCreate", flags, release="cuEventDestroy_v2")

    def record(self, event: Handle, stream: int) -> None:
        self.context.call("cuEventRecord", event.value, stream)

    def wait_for(self, event: Handle, stream: int) -> None:
        self.context.call("cuStreamWaitEvent", stream, event.value, 0)

    def finish_event(self, event: Handle, *, wait: bool) -> bool:
        return self._finish("cuEvent", event.value, wait)

    def elapsed(self, start: Handle, end: Handle) -> float:
        with self.context.beside_captures() as driver:
            name = "cuEventElapsedTime" + "_v2" * (driver.release >= (12, 8))
            driver.call(name, milliseconds := c_float(), start.value, end.value)
        return milliseconds.value

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        if stream:  # The default stream never is, and asking fails while a stream that it waits for is.
            self.context.call("cuStreamIsCapturing", stream, status)
        return bool(status.value)

    def begin_capture(self, stream: int) -> None:
        self.context.call("cuStreamBeginCapture_v2", stream, Constant.STREAM_CAPTURE_MODE_RELAXED)

    def end_capture(self, stream: int) -> Handle:
        context, captured = self.context, c_void_p()
        try:
            context.call("cuStreamEndCapture", stream, captured)
            return context.create("cuGraphInstantiateWithFlags", captured, 0, release="cuGraphExecDestroy")
        except DriverError:
            with suppress(DriverError):
                if self.is_capturing(stream):  # Nothing could wait for the GPU again.
                    context.call("cuStreamEndCapture", stream, captured)
            raise
        finally:
            if captured:
                context.discard("cuGraphDestroy", captured.value, None)

    def replay(self, graph: Handle, stream: int) -> None:
        self.context.call("cuGraphLaunch", graph.value, stream)
