"""The interface that a GPU and the simulator each implement for `Device`. A stream is a number; 0 is the default."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from ptxgen.driver.context import Handle
from ptxgen.ir.program import Program
from ptxgen.isa.targets import Dim3, Target

HOST = -1
"""The place of memory that is on the host. The place of a GPU's memory is its ordinal."""

Direction = Literal["HtoD", "DtoH", "DtoD"]


class Shape(NamedTuple):
    grid: Dim3
    block: Dim3
    shared: int
    """Bytes of dynamic shared memory."""
    cluster: Dim3 | None
    dependent: bool


class Attributes(NamedTuple):
    """The resources that a compiled kernel uses. Sizes are in bytes, and registers are per thread."""

    registers: int
    static_shared: int
    local_bytes: int
    max_threads: int


class Tiling(NamedTuple):
    """A tensor map as the driver takes it: with the driver's codes, and the innermost dimension first."""

    address: int
    element: int
    dims: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    steps: Sequence[int]
    swizzle: int
    fill: int
    promotion: int


class Launcher(Protocol):
    def run(self, config: Any, stream: int, values: Sequence[object]) -> None: ...

    def bind(self, config: Any, stream: int, values: Sequence[object]) -> Callable[[], None]: ...


class LoadedKernel(ABC):
    """A kernel of a loaded module. It keeps that module loaded."""

    @abstractmethod
    def attributes(self) -> Attributes: ...

    @abstractmethod
    def occupancy(self, threads: int, shared: int) -> int: ...

    @abstractmethod
    def carve_out(self, percent: int | None) -> None: ...

    @abstractmethod
    def configure(self, shape: Shape) -> Any:
        """Check a launch's shape, and return it as the `config` that this kernel's launcher takes."""

    @abstractmethod
    def launcher(self, codes: Sequence[str], companion: Callable[[], object]) -> Launcher:
        """Return a launcher for arguments in these `struct` formats.

        It raises `struct`'s errors before anything runs.
        """

    def parameter_sizes(self) -> list[int]:
        """Return the size of each parameter. Only a cubin's kernels are asked, since PTX declares the sizes."""
        raise NotImplementedError


class LoadedModule(ABC):
    log: str

    @abstractmethod
    def entries(self) -> list[str]: ...

    @abstractmethod
    def kernel(self, name: str) -> LoadedKernel: ...


class Backend(ABC):
    place: int
    """The ordinal of the GPU that holds the memory, or `HOST`."""
    max_shared: int

    def __init__(self) -> None:
        self.kept_by_captures: list[list[object]] = []
        """For each capture in progress, the objects that its graph must keep alive."""

    def any_capture(self) -> bool:
        return bool(self.kept_by_captures)

    def has_driver(self, release: tuple[int, int]) -> bool:
        """Return whether the driver is for this release of CUDA or a later one."""
        return True

    def runs_cubins_of(self, target: Target) -> bool:
        return False

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Return the free and the total bytes of memory."""

    @abstractmethod
    def allocate(self, size: int) -> Handle: ...

    @abstractmethod
    def allocate_pinned(self, size: int) -> Handle: ...

    @abstractmethod
    def hold(self, owners: object) -> object:
        """Return an object that keeps `owners` alive until it is dropped and the work enqueued by then has finished."""

    @abstractmethod
    def reach(self, address: int, size: int, writable: bool) -> tuple[int, object]:
        """Return a kernel's address for another library's memory, and the object that keeps that address valid."""

    @abstractmethod
    def expose(self, address: int) -> int:
        """Return the address at which other libraries can use the memory at a device address."""

    @abstractmethod
    def fill(self, address: int, word: int, width: int, count: int, stream: int) -> None:
        """Enqueue setting `count` words to `word`. `width` is the size of a word: 1 or 4 bytes."""

    @abstractmethod
    def copy(self, direction: Direction, destination: int, source: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def encode(self, tiling: Tiling) -> bytes: ...

    @abstractmethod
    def load(self, image: Program | bytes, assembler: str) -> LoadedModule: ...

    @abstractmethod
    def create_stream(self) -> Handle: ...

    @abstractmethod
    def finish_stream(self, stream: int, *, wait: bool) -> bool:
        """Return whether a stream's work has finished, after waiting for it if `wait`."""

    @abstractmethod
    def create_event(self, *, timing: bool) -> Handle: ...

    @abstractmethod
    def record(self, event: Handle, stream: int) -> None: ...

    @abstractmethod
    def wait_for(self, event: Handle, stream: int) -> None: ...

    @abstractmethod
    def finish_event(self, event: Handle, *, wait: bool) -> bool: ...

    @abstractmethod
    def elapsed(self, start: Handle, end: Handle) -> float: ...

    @abstractmethod
    def is_capturing(self, stream: int) -> bool: ...

    @abstractmethod
    def begin_capture(self, stream: int) -> None: ...

    @abstractmethod
    def end_capture(self, stream: int) -> Handle: ...

    @abstractmethod
    def replay(self, graph: Handle, stream: int) -> None: ...

    def order(self, first: int, then: int) -> None:
        """Make the stream `then` wait for the work that is on the stream `first` now."""
        if first != then:
            self.record(event := self.create_event(timing=False), first)
            self.wait_for(event, then)
