"""What the GPU and the simulator have in common."""

import math
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ptxgen.errors import InputError
from ptxgen.formats.elements import as_dtype, holds
from ptxgen.ir import nodes
from ptxgen.ir.check import check_header
from ptxgen.ir.program import Program
from ptxgen.isa.targets import Dims, Target
from ptxgen.isa.types import TYPES
from ptxgen.runtime.signature import Shape, Signature, pack_scalar

ArrayShape = int | Sequence[int]
Launcher = Callable[[Shape, Sequence[bytes]], None]


class Device(ABC):
    """A GPU or the simulator. Work runs in the order in which it is given."""

    name: str
    """What `get_device` takes."""
    target: Target

    def empty(self, shape: ArrayShape, dtype: DTypeLike) -> "Array":
        return Array(self, shape, dtype)

    def zeros(self, shape: ArrayShape, dtype: DTypeLike) -> "Array":
        array = self.empty(shape, dtype)
        if array.nbytes:
            self._clear(array.address, array.nbytes)
        return array

    def array(self, values: ArrayLike) -> "Array":
        """A copy of `values`, in C order."""
        host = np.asarray(values)
        array = self.empty(host.shape, host.dtype)
        if array.nbytes:
            self._upload(array.address, np.ascontiguousarray(host, array.dtype).reshape(-1).view(np.uint8))
        return array

    def load(self, program: Program | str, entry: str | None = None) -> "Function":
        """Load a kernel from a program or from PTX text. `entry` may be left out where there is only one."""
        if not isinstance(program, Program | str):
            raise InputError(f"load takes PTX text, kernel.build(target) or Program.read(path), not {program!r}.")
        program = Program(program) if isinstance(program, str) else program
        check_header(program, self.target)
        function = program.entry(entry)
        return Function(self, Signature(program, function, self.target), *self._load(program, function))

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work, and raise its errors."""

    @abstractmethod
    def _allocate(self, size: int) -> int: ...

    @abstractmethod
    def _free(self, address: int) -> None: ...

    @abstractmethod
    def _clear(self, address: int, size: int) -> None: ...

    @abstractmethod
    def _upload(self, address: int, data: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def _download(self, address: int, data: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def _load(self, program: Program, entry: nodes.Function) -> tuple[Launcher, str]:
        """The way to launch the kernel, and the compiler's log."""


class Array:
    """A C-ordered array in a device's memory, which is freed by `close` or with the last reference."""

    def __init__(self, device: Device, shape: ArrayShape, dtype: DTypeLike) -> None:
        self.device = device
        self.dtype = as_dtype(dtype)
        self.shape = _shape(shape)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        if self.nbytes >= 1 << 40:
            raise InputError(f"An array of shape {self.shape} is over the limit of 1 TiB; split it.")
        self._address = device._allocate(max(1, self.nbytes))  # The driver refuses a size of 0.
        self._finalizer = weakref.finalize(self, device._free, self._address)
        self._finalizer.atexit = False

    @property
    def address(self) -> int:
        if not self._finalizer.alive:
            raise InputError("This array has been closed; keep it open for as long as it is used.")
        return self._address

    def close(self) -> None:
        self._finalizer()

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, once the work before it has finished."""
        host, address = np.empty(self.shape, self.dtype), self.address
        if self.nbytes:
            self.device._download(address, host.reshape(-1).view(np.uint8))
        return host

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InputError("A device array cannot be read without a copy; leave out copy=False.")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> Any:
        raise InputError("A device array cannot be pickled or copied by `copy`; use its numpy().")

    def __repr__(self) -> str:
        return f"Array({self.shape}, {self.dtype}, on {self.device.name})"


class Function:
    """A loaded kernel. `log` is what the driver's compiler said of it."""

    def __init__(self, device: Device, signature: Signature, launcher: Launcher, log: str) -> None:
        self.device = device
        self.log = log
        self._signature = signature
        self._launcher = launcher

    def launch(self, *arguments: object, grid: Dims, block: Dims | None = None, shared: int | None = None) -> None:
        """Run on `grid` blocks. `block` and the dynamic `shared` bytes default to what the kernel declares."""
        signature = self._signature
        signature.check_count(len(arguments))
        packed = [self._pack(position, value) for position, value in enumerate(arguments)]
        shape = signature.shape(grid, block, shared)
        if 0 not in shape.grid:
            self._launcher(shape, packed)

    def _pack(self, position: int, value: object) -> bytes:
        param, argument = self._signature.params[position], self._signature.arguments[position]
        what = f"Argument {position} ({argument.name}) of {self._signature.name}"
        if isinstance(value, bytes) or param.dims or argument.type not in TYPES:
            if not isinstance(value, bytes) or len(value) != param.nbytes:
                raise InputError(f"{what} takes {param.nbytes} bytes; pass a bytes object of that length.")
            return value
        if not isinstance(value, Array):
            if isinstance(value, np.ndarray) and value.ndim:
                raise InputError(f"{what} is a host array; copy it over with device.array(...).")
            if argument.points_to and not isinstance(value, int):
                raise InputError(f"{what} is a pointer; pass a device array, not a {type(value).__name__}.")
            number = value.item() if isinstance(value, np.ndarray | np.generic) else value
            return pack_scalar(number, TYPES[argument.type], what)
        if value.device is not self.device:
            raise InputError(f"{what} is on another device ({value.device.name}); copy it with device.array(...).")
        if param.type not in ("u64", "b64", "s64") or (self._signature.typed and not argument.points_to):
            raise InputError(f"{what} is a {param.type} scalar, not a pointer; pass a number.")
        if argument.points_to in TYPES and not holds(value.dtype, TYPES[argument.points_to]):
            raise InputError(f"{what} points to {argument.points_to}, but the array holds {value.dtype}; convert it.")
        return value.address.to_bytes(8, "little")


def _shape(shape: ArrayShape) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise InputError(f"A shape is a list of whole numbers from 0 up, not {shape!r}.")
    return sizes
