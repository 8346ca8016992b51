"""What a GPU and the simulator each supply to a `Device`. Streams are numbers, and 0 is the default one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from ptxgen.driver.context import Handle
from ptxgen.ir.program import Program
from ptxgen.isa.targets import Dim3, Target

HOST = -1
"""Where memory lies, if not on the GPU of some ordinal."""

Direction = Literal["HtoD", "DtoH", "DtoD"]


class Shape(NamedTuple):
    grid: Dim3
    block: Dim3
    shared: int
    """Dynamic, in bytes."""
    cluster: Dim3 | None
    dependent: bool


class Attributes(NamedTuple):
    """What the assembler made of a kernel. Sizes are in bytes."""

    registers: int
    static_shared: int
    local_bytes: int
    max_threads: int


class Tiling(NamedTuple):
    """A tensor map as the driver takes it: its codes, and the innermost dimension first."""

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
    """It keeps its module loaded."""

    @abstractmethod
    def attributes(self) -> Attributes: ...

    @abstractmethod
    def occupancy(self, threads: int, shared: int) -> int: ...

    @abstractmethod
    def carve_out(self, percent: int | None) -> None: ...

    @abstractmethod
    def configure(self, shape: Shape) -> Any:
        """The `config` that its launcher takes."""

    @abstractmethod
    def launcher(self, codes: Sequence[str], companion: Callable[[], object]) -> Launcher:
        """For arguments of these formats of `struct`, whose errors it raises before anything runs."""

    def parameter_sizes(self) -> list[int]:
        """Asked of a cubin's kernels alone."""
        raise NotImplementedError


class LoadedModule(ABC):
    log: str

    @abstractmethod
    def entries(self) -> list[str]: ...

    @abstractmethod
    def kernel(self, name: str) -> LoadedKernel: ...


class Backend(ABC):
    place: int
    """Where its memory lies."""
    max_shared: int

    def __init__(self) -> None:
        self.kept_by_captures: list[list[object]] = []
        """For each capture under way, what its graph must keep alive."""

    def any_capture(self) -> bool:
        return bool(self.kept_by_captures)

    def has_driver(self, release: tuple[int, int]) -> bool:
        """Whether it loads what needs a driver for that release of CUDA."""
        return True

    def runs_cubins_of(self, target: Target) -> bool:
        return False

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """The free and the total bytes."""

    @abstractmethod
    def allocate(self, size: int) -> Handle: ...

    @abstractmethod
    def allocate_pinned(self, size: int) -> Handle: ...

    @abstractmethod
    def hold(self, owners: object) -> object:
        """Something that keeps `owners` alive until it is dropped, and the work given by then has finished."""

    @abstractmethod
    def reach(self, address: int, size: int, writable: bool) -> tuple[int, object]:
        """A kernel's address for someone else's memory at `place`, and what keeps that valid."""

    @abstractmethod
    def expose(self, address: int) -> int:
        """The address that other libraries can use."""

    @abstractmethod
    def fill(self, address: int, word: int, width: int, count: int, stream: int) -> None:
        """`width` is 1 or 4 bytes."""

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
        """Whether its work has finished."""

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
        """Make one stream wait for the work that another has now."""
        if first != then:
            self.record(event := self.create_event(timing=False), first)
            self.wait_for(event, then)
