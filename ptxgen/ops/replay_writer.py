"""Writing the function that repeats a journal's work on other arrays. No text of the caller's goes into its source."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ptxgen.ops.homes import IN_TORCH, OnDevice
from ptxgen.ops.launching import LOCAL, Runner, workspace_for
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime import foreign
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device

Replay = Callable[[tuple[Any, ...], list[Any], list[int]], Any]
"""Takes a call's arguments, their arrays and those arrays' addresses. Returns None if it has done nothing."""


class _UnaccountedError(Exception):
    """The journal does not tell where something came from."""


def is_diverted(device: Device, home: OnDevice) -> bool:
    """Whether something is under way in this thread that only the operation's own code knows how to serve."""
    thread = device._local.thread
    return bool(
        thread.journal is not None
        or device._backend.kept_by_captures
        or LOCAL.interceptor
        or LOCAL.workspace
        or (home is IN_TORCH and thread.stream is not None)
    )


def _address(array: Any) -> int:
    return int(array._value if type(array) is Array else array.data_ptr())


def _paths(name: str, values: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Each argument in nested tuples and lists, with the expression for it."""
    for position, value in enumerate(values):
        path = f"{name}[{position}]"
        yield from _paths(path, value) if type(value) in (tuple, list) else [(path, value)]


class _Writer:
    """In the source, array n is `a[n]` or, once allocated, `bn`; its address is `p[n]` or `pn`."""

    def __init__(self, device: Device, home: OnDevice, given: tuple[Any, ...], arrays: list[Any]) -> None:
        self._device, self._home, self._given, self._inputs = device, home, given, len(arrays)
        self._arrays, self._scope, self._lines = list(arrays), dict[str, Any](), list[str]()
        self._written: set[int] = set()

    def _constant(self, value: object) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _find(self, array: Any) -> tuple[int, int]:
        """The number of the known array that this one lies in, and the offset in that."""
        if type(array) is Array or foreign.is_torch(array):
            for number, known in enumerate(self._arrays):
                if 0 <= (offset := _address(array) - _address(known)) < known.nbytes:
                    return number, offset
        raise _UnaccountedError

    def _pointer(self, array: Any) -> str:
        number, offset = self._find(array)
        return (f"p[{number}]" if number < self._inputs else f"p{number}") + f" + {offset}" * bool(offset)

    def _whole(self, array: Any) -> str:
        number, offset = self._find(array)
        if offset:
            raise _UnaccountedError
        return f"a[{number}]" if number < self._inputs else f"b{number}"

    def empty(self, array: Any, make: Callable[[], Any]) -> None:
        if foreign.is_torch(array) != (self._home is IN_TORCH) or not array.nbytes:
            raise _UnaccountedError
        name, address = f"b{len(self._arrays)}", "data_ptr()" if self._home is IN_TORCH else "_value"
        self._lines.append(f"{name} = {self._constant(make)}(); p{len(self._arrays)} = {name}.{address}")
        self._arrays.append(array)

    def fill(self, array: Any, word: int, width: int) -> None:
        fill = self._constant(self._device._backend.fill)
        self._lines.append(f"{fill}({self._pointer(array)}, {word:d}, {width:d}, {array.nbytes // width:d}, stream)")

    def launch(self, runner: Runner, given: dict[str, Any]) -> None:
        launch, own, values = runner.launch, self._constant(runner), []
        named, shared = (
            {**launch.arguments, **given},
            ("partials", "counters") * bool(launch.partials or launch.counters),
        )
        if shared:
            self._lines.append(f"w = workspace_for(device, {own}.launch, home)")
        assert runner.function.manifest
        for argument in runner.function.manifest.arguments:
            if (name := argument.name) in shared:
                values.append(f"address(w[{self._constant(name)}])")
            elif boxes := launch.maps.get(name):
                source = self._whole(named[boxes.source])
                values.append(f"{own}.tensor_map({self._constant(name)}, {source})")
            elif isinstance(value := named[name], int | float | np.number):
                if value and argument.points_to:  # An address given as a number belongs to this call's array.
                    raise _UnaccountedError
                values.append(self._constant(value))
            elif argument.tensor_map:
                raise _UnaccountedError
            else:
                values.append(self._pointer(value))
        grid = self._constant(runner.grid)
        self._lines.append(f"{own}.function.launch({', '.join(values)}, grid={grid}, stream=stream)")

    def _result(self, value: Any) -> str:
        for path, argument in _paths("given", self._given):
            if argument is value:
                self._written.update(self._find(buffer)[0] for buffer in getattr(value, "_buffers", [value]))
                return path
        if type(value) in (tuple, list):
            listed = "".join(f"{self._result(each)}, " for each in value)
            return f"({listed})" if type(value) is tuple else f"[{listed}]"
        if type(value) is QuantizedTensor and value._home is self._home:
            described = ", ".join(map(self._constant, (value._scheme, value.shape, value._dtype)))
            return f"QuantizedTensor({described}, {self._result(value._buffers)}, home, device)"
        if not any(value is made for made in self._arrays[self._inputs :]):
            raise _UnaccountedError
        return self._whole(value)

    def _overlaps(self, addresses: list[int]) -> list[str]:
        """The conditions under which a result overlaps another argument. Equal addresses are a part of the key."""
        sizes, found = [array.nbytes for array in self._arrays], []
        for one, other in itertools.combinations(range(self._inputs), 2):
            if distance := addresses[other] - addresses[one]:
                if -sizes[other] < distance < sizes[one]:
                    raise _UnaccountedError
                if self._written & {addresses.index(addresses[one]), addresses.index(addresses[other])}:
                    found.append(f"{-sizes[other]:d} < p[{other}] - p[{one}] < {sizes[one]:d}")
        return found

    def finish(self, result: Any, addresses: list[int]) -> Replay:
        device, home, returned = self._device, self._home, self._result(result)
        obstacles = " or ".join(["is_diverted(device, home)", *self._overlaps(addresses)])
        stream = "torch_stream()" if home is IN_TORCH else "device._local.thread.stream or 0"
        body = [f"if {obstacles}: return None", f"stream = {stream}", *self._lines, f"return {returned}"]
        scope: dict[str, Any] = self._scope | {
            "device": device,
            "home": home,
            "address": _address,
            "is_diverted": is_diverted,
        }
        scope |= {"workspace_for": workspace_for, "QuantizedTensor": QuantizedTensor}
        scope["torch_stream"] = foreign.torch_stream(device._backend.place) if home is IN_TORCH else None
        exec(compile("\n    ".join(["def replay(given, a, p):", *body]), "<ptxgen replay>", "exec"), scope)
        replay: Replay = scope["replay"]
        return replay


def write_replay(
    device: Device,
    home: OnDevice,
    journal: list[tuple[Any, ...]],
    result: Any,
    given: tuple[Any, ...],
    arrays: list[Any],
    addresses: list[int],
) -> Replay | None:
    """Return the function that does what the journal says and returns the like of `result`, or None if none can."""
    writer = _Writer(device, home, given, arrays)
    steps: dict[str, Callable[..., None]] = {"empty": writer.empty, "fill": writer.fill, "launch": writer.launch}
    kinds = {kind for kind, *_ in journal}
    if "launch" not in kinds or kinds - steps.keys():
        return None
    try:
        for kind, *facts in journal:
            steps[kind](*facts)
        return writer.finish(result, addresses)
    except _UnaccountedError:
        return None
