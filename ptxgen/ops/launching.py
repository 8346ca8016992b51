"""Running launch records: every library kernel is built, given its workspace and launched here."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Self

import numpy as np

from ptxgen.builder.kernel import Kernel
from ptxgen.driver.declarations import PER_THREAD_STREAM, Constant
from ptxgen.errors import TargetError
from ptxgen.ir.program import ParamValue
from ptxgen.isa.chips import Chip, nearest_chip
from ptxgen.kernels.launch import Launch
from ptxgen.ops.building import cached_build
from ptxgen.ops.homes import ON_DEVICE, OnDevice
from ptxgen.runtime import foreign
from ptxgen.runtime.array import Array
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.device import Device
from ptxgen.runtime.function import Function
from ptxgen.runtime.tensor_map import EncodedMap, encode

_F32, _U32 = np.dtype(np.float32), np.dtype(np.uint32)
_KEPT_MAPS = 1024
_L2_PROMOTION = 128
_KEPT_WORKSPACES = 16
_MOST_SHARED_BYTES = 64 << 20
_SHARING = threading.Lock()


@lru_cache(maxsize=64)
def chip_of(device: Device) -> Chip:
    """The chip that launches are planned for. The simulator stands for the whole of the nearest one."""
    chip = nearest_chip(device.target)
    if not isinstance(device, Gpu):
        return chip
    return chip.with_sms(device._backend.context.attribute(Constant.DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT))


@contextmanager
def for_device(device: Device, name: str) -> Iterator[None]:
    """Add the way out to the error that is raised where the device's target lacks something."""
    try:
        yield
    except TargetError as error:
        raise TargetError(f'{name} cannot run on {device}: {error.message}\ndevice="sim" runs it on the CPU.') from None


@lru_cache(maxsize=1024)
def loaded(device: Device, kernel: Kernel, **params: ParamValue) -> Function:
    """A kernel, built and loaded once for each device."""
    with for_device(device, kernel.name):
        program = cached_build(kernel, device.target, params)
    return device.load(program)


class _Local(threading.local):
    workspace: "Workspace | None" = None
    interceptor: "Callable[[Runner], Runner] | None" = None


LOCAL = _Local()


class Workspace:
    """Memory for kernels whose blocks leave partial results for the last of them to join.

    It serves any number of launches that follow each other, since each leaves its counters at zero. Within
    `with workspace:` this thread's launches share it; elsewhere `workspace_for` chooses one.
    """

    def __init__(self, device: Device, home: OnDevice = ON_DEVICE) -> None:
        self._device, self._home = device, home
        self.arguments: dict[str, Any] = {}
        self.room = -1, -1
        """The lengths of `partials` and `counters`. They change after `arguments`, for other threads' sake."""

    def holding(self, partials: int, counters: int) -> dict[str, Any]:
        """Return the workspace arguments, with room for at least that many f32 and that many counters."""
        arguments = dict(self.arguments)
        if self.room[0] < partials:
            arguments["partials"] = self._home.empty(self._device, (partials,), _F32)
        if self.room[1] < counters:
            arguments["counters"] = self._home.empty(self._device, (counters,), _U32)
            self._device.clear(arguments["counters"])
        self.arguments = arguments
        self.room = max(self.room[0], partials), max(self.room[1], counters)
        return arguments

    def __enter__(self) -> Self:
        self._outer, LOCAL.workspace = LOCAL.workspace, self
        return self

    def __exit__(self, *_: object) -> None:
        LOCAL.workspace = self._outer


def workspace_for(device: Device, launch: Launch, home: OnDevice) -> dict[str, Any]:
    """The workspace arguments of a launch. On a GPU, the launches of one stream share them, and so need no clearing.

    A captured launch gets its own from the caller's allocator, because its graph may be replayed on any stream. The
    shared one is never torch's: `torch.compile` refuses a tensor that outlives the warm-up of its CUDA graph.
    """
    partials, counters, thread = launch.partials, launch.counters, device._local.thread
    if LOCAL.workspace:
        return LOCAL.workspace.holding(partials, counters)
    stream, shared = home.stream(device), device._pool.workspaces
    is_shared = stream != PER_THREAD_STREAM and not (stream and device._backend.is_capturing(stream))
    workspace: Workspace | None = shared.get(stream)
    if is_shared and workspace and workspace.room[0] >= partials and workspace.room[1] >= counters:
        return workspace.arguments
    journal, thread.journal = thread.journal, None  # A replay asks for its workspace here too.
    try:
        if not (is_shared and isinstance(device, Gpu) and 4 * (partials + counters) <= _MOST_SHARED_BYTES):
            return Workspace(device, home).holding(partials, counters)
        with _SHARING, device.stream(stream):
            if stream not in shared and len(shared) >= _KEPT_WORKSPACES:
                shared.clear()
            workspace = shared.setdefault(stream, Workspace(device))
            return workspace.holding(1 << partials.bit_length(), 1 << counters.bit_length())
    finally:
        thread.journal = journal


class Runner:
    """A launch record, loaded on a device. Calling it with the arrays, by name, launches the kernel."""

    def __init__(self, device: Device, launch: Launch) -> None:
        self.device, self.launch = device, launch
        self.function = loaded(device, launch.kernel, **launch.params)
        assert self.function.manifest
        self.names = [argument.name for argument in self.function.manifest.arguments]
        self.grid = launch.grid[0] if len(launch.grid) == 1 else launch.grid
        self._maps: dict[tuple[str, int], EncodedMap] = {}

    def __call__(self, given: Mapping[str, Any], home: OnDevice = ON_DEVICE) -> None:
        runner = LOCAL.interceptor(self) if LOCAL.interceptor else self
        if 0 not in runner.launch.grid:
            self.device._local.thread.note("launch", runner, given)
            runner.function.launch(*runner.values(given, home), grid=runner.grid)

    def values(self, given: Mapping[str, Any], home: OnDevice = ON_DEVICE) -> list[Any]:
        """The kernel's arguments in order: those given, the record's own, the workspace and the tensor maps.

        A given name that the kernel lacks is ignored, so that one set of arrays serves every candidate.
        """
        launch = self.launch
        named = {**launch.arguments, **given}
        if launch.partials or launch.counters:
            named |= workspace_for(self.device, launch, home)
        for name, boxes in launch.maps.items():
            named[name] = self.tensor_map(name, named[boxes.source])
        return [named[name] for name in self.names]

    def tensor_map(self, name: str, array: Any) -> EncodedMap:
        """Encode a tensor map, and on a GPU cache it by address. The cached map holds no reference to the array."""
        address = array._value if type(array) is Array else array.data_ptr() if foreign.is_torch(array) else 0
        if known := self._maps.get((name, address)):
            return known
        boxes = self.launch.maps[name]
        device, read_as = self.device, (boxes.dtype, boxes.shape)
        made = encode(device, array, boxes.box, boxes.swizzle, promotion=_L2_PROMOTION, read_as=read_as)
        if address and isinstance(device, Gpu):
            if len(self._maps) >= _KEPT_MAPS:
                self._maps.clear()
            made = self._maps[name, address] = made._detached()
        return made


runner_for = lru_cache(maxsize=4096)(Runner)


@contextmanager
def intercepting(choose: Callable[[Runner], Runner]) -> Iterator[None]:
    """Pass each of this thread's launches to `choose`, and run the one that it returns, such as another candidate."""
    outer, LOCAL.interceptor = LOCAL.interceptor, choose
    try:
        yield
    finally:
        LOCAL.interceptor = outer


def run(device: Device, launch: Launch, given: Mapping[str, Any], home: OnDevice = ON_DEVICE) -> None:
    """Launch a record on the current stream. `given` holds its arrays by name, and `home` makes its workspace."""
    runner_for(device, launch)(given, home)
