"""A loaded kernel, and checked launches of it."""

import math
import numbers
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ptxgen.driver import launching
from ptxgen.errors import InputError
from ptxgen.isa.targets import Dim3, Dims
from ptxgen.runtime import foreign, quick
from ptxgen.runtime.arguments import Slot
from ptxgen.runtime.backend import Attributes, LoadedKernel
from ptxgen.runtime.loan import Loan
from ptxgen.runtime.signature import Signature
from ptxgen.runtime.tensor_map import borrowed

if TYPE_CHECKING:
    from ptxgen.runtime.device import Device

_KEPT_SHAPES = 4096
_KEPT_STREAMS = _KEPT_WAYS = 64


class Function:
    """A loaded kernel, which `device.load` returns. `launch` runs it.

    `log` is the compiler's output for its module. `manifest` describes a kernel that ptxgen built, and is None for
    other PTX and for cubins.
    """

    def __init__(self, device: "Device", signature: Signature, kernel: LoadedKernel, log: str) -> None:
        self.device, self.name, self.log = device, signature.name, log
        self._signature, self.manifest = signature, signature.manifest
        self._loaded: LoadedKernel | None = kernel
        self._slots = [Slot(signature, position) for position in range(len(signature.arguments))]
        self._launcher = kernel.launcher([slot.code for slot in self._slots], lambda: device._thread)
        self._configs: dict[object, object] = {}
        self._ways: dict[tuple[type, ...], Callable[..., None]] = {}

    def __repr__(self) -> str:
        return f"<function {self.name} on {self.device.name}>"

    @property
    def _kernel(self) -> LoadedKernel:
        if self._loaded is None:
            raise InputError(f"{self.name} has been closed, or its module has; load it again.")
        return self._loaded

    def close(self) -> None:
        """Release the kernel's module.

        Graphs and prepared launches keep the module loaded for as long as they need it.
        """
        self._loaded = None
        self._configs.clear()

    @property
    def attributes(self) -> Attributes:
        """The kernel's `registers`, `static_shared`, `local_bytes` and `max_threads`. The simulator asks ptxas."""
        return self._kernel.attributes()

    def occupancy(self, block: Dims | None = None, shared: int | None = None) -> int:
        """Return how many blocks fit on one SM, by default with the block size and shared bytes that the kernel
        declares.
        """
        return self._kernel.occupancy(math.prod(self._signature.block(block)), self._signature.shared(shared))

    def prefer_shared(self, percent: int | None) -> None:
        """Ask for this percentage of an SM's on-chip memory as shared memory, not L1 cache.

        None lets the driver choose.
        """
        if percent is not None and not (isinstance(percent, numbers.Integral) and 0 <= percent <= 100):
            raise InputError(f"prefer_shared takes a whole percentage from 0 to 100, or None; not {percent!r}.")
        self._kernel.carve_out(percent and int(percent))

    def grid(self, *arguments: object) -> Dim3:
        """Return the grid that the kernel declares for these arguments."""
        return self._signature.grid(arguments)

    def launch(
        self,
        *arguments: Any,
        grid: Dims | None = None,
        block: Dims | None = None,
        shared: int | None = None,
        cluster: Dims | None = None,
        dependent: bool | None = None,
        stream: object = None,
    ) -> None:
        """Check the arguments, and enqueue the kernel on `stream`, by default the current one.

        `grid`, `block`, the dynamic `shared` bytes, `cluster` and `dependent` default to what the kernel declares. A
        `dependent` kernel may start once the kernel before it has run `griddepcontrol.launch_dependents`.
        """
        self._checked(
            *arguments, grid=grid, stream=stream, block=block, shared=shared, cluster=cluster, dependent=dependent
        )

    def _checked(self, *arguments: object, stream: object, tried: object = None, **shape: Any) -> None:
        """Launch with every check, and then replace `launch` with a function specialised for these argument classes.

        `tried` is the specialised function that declined these arguments, if one did.
        """
        if shape["grid"] is None:
            shape["grid"], tried = self.grid(*arguments), None
        classes = tuple(map(type, arguments))
        if (way := self._ways.get(classes)) and way is not tried:
            vars(self)["launch"] = way
            return way(*arguments, stream=stream, **shape)
        config = self._configure(**shape)
        loan, values = self._borrow(arguments, stream)
        if config:
            self._launcher.run(config, loan.stream, values)
            loan.given()
        if not way and isinstance(self._launcher, launching.Launcher) and len(self._ways) < _KEPT_WAYS:
            shared = {"configs": self._configs, "look_up": self._look_up, "checked": self._checked}
            if way := quick.specialise(self.device, self._launcher, self._slots, classes, **shared):
                self._ways[classes] = vars(self)["launch"] = way

    def prepare(
        self,
        *arguments: object,
        grid: Dims | None = None,
        block: Dims | None = None,
        shared: int | None = None,
        cluster: Dims | None = None,
        dependent: bool | None = None,
    ) -> Callable[..., None]:
        """Check a launch once, and return a function that enqueues it each time it is called.

        The arguments are those of `launch`. The returned function takes an optional stream, and keeps the arrays alive.
        """
        grid = self.grid(*arguments) if grid is None else grid
        config, device = self._configure(grid, block, shared, cluster, dependent), self.device
        loan, values = self._borrow(arguments, None)
        kept, bind = loan.lasting(), self._launcher.bind
        with_torch = any(foreign.is_torch(value) and value.is_cuda for value in map(borrowed, arguments))  # type: ignore[attr-defined]
        usual = foreign.torch_stream(device._backend.place) if with_torch else None
        fixed = loan.stream if device._thread.stream is None else 0
        local, captures, busy = device._local, device._backend.kept_by_captures, device._pool.busy
        bound: dict[int, Callable[[], None]] = {}

        def prepared(stream: object = None) -> None:
            chosen = local.thread.stream if stream is None else device._stream_number(stream)
            if chosen is None:
                chosen = usual() if usual else fixed
            try:
                run = bound[chosen]
            except KeyError:
                if len(bound) >= _KEPT_STREAMS:
                    bound.clear()
                run = bound[chosen] = bind(config, chosen, values) if config else lambda: None
            run()
            if chosen not in busy:
                busy.add(chosen)
            if captures:
                device._gave(chosen, [kept], hold=False)

        return prepared

    def _look_up(
        self, grid: Any, block: Any = None, shared: Any = None, cluster: Any = None, dependent: bool | None = None
    ) -> object:
        return self._configs[grid, block, shared, cluster, dependent, type(grid), type(block)]

    def _configure(
        self, grid: Any, block: Any = None, shared: Any = None, cluster: Any = None, dependent: bool | None = None
    ) -> object:
        """Check a launch's shape, and return the launcher's cached `config` for it, or None if the grid is empty."""
        with suppress(KeyError, TypeError):
            return self._look_up(grid, block, shared, cluster, dependent)
        kernel, shape = self._kernel, self._signature.shape(grid, block, shared, cluster, dependent)
        if 0 in shape.grid:
            return None
        if len(self._configs) >= _KEPT_SHAPES:
            self._configs.clear()
        config = kernel.configure(shape)
        with suppress(TypeError):  # A list is no key.
            self._configs[grid, block, shared, cluster, dependent, type(grid), type(block)] = config
        if type(grid) is int and block is shared is cluster is dependent is None:
            self._configs[grid] = config
        return config

    def _borrow(self, arguments: Sequence[object], stream: object) -> tuple[Loan, list[Any]]:
        self._signature.check_count(len(arguments))
        loan = Loan(self.device, stream, map(borrowed, arguments))
        loan.owners.append(self._kernel)
        return loan, [slot.take(value, loan) for slot, value in zip(self._slots, arguments, strict=True)]
