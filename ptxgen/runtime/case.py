"""Case files: one launch, with its inputs and its expected results. `docs/cli.md` gives the format."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ptxgen.driver.declarations import TENSOR_MAP_BYTES
from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, from_ml_dtypes
from ptxgen.ir import nodes
from ptxgen.ir.program import Program
from ptxgen.isa.types import TYPES, fits
from ptxgen.records import field, reading, record
from ptxgen.runtime.arguments import pack_scalar
from ptxgen.runtime.array import Array
from ptxgen.runtime.backend import HOST
from ptxgen.runtime.compare import Expectation
from ptxgen.runtime.device import Device
from ptxgen.runtime.npy import read_npy, read_numbers

_CASE_KEYS = ("ptx", "entry", "grid", "block", "shared", "args")
_BUFFER_KEYS = ("file", "zeros", "dtype", "expect", "rtol", "atol", "tensor_map")
_SCALAR_KEYS = (*(f"{kind}{bits}" for kind in "usb" for bits in (8, 16, 32, 64)), "f16", "f32", "f64")
_MAP_OPTIONS: dict[str, type] = {"swizzle": int, "steps": list, "fill": str, "l2_promotion": int, "padded": bool}
_POINTER_BYTES, _MAP_ALIGNMENT = 8, 64
_HOST_COPIES = 4
"""With the simulator, the host holds a buffer as the input, the device's array, the result and what is expected."""

Label = int | str
"""A buffer's position among the arguments or, for a struct's member, such as "1.0"."""


@frozen(eq=False)
class Buffer:
    """An array, passed as its address or, with the options `tensor_map`, as a map of it. `files` were read for it."""

    initial: NDArray[Any]
    expectation: Expectation | None
    tensor_map: dict[str, Any] | None
    files: tuple[Path, ...]


@frozen(eq=False)
class Struct:
    """A parameter of `size` bytes that is passed by value, with each member at its offset."""

    size: int
    members: tuple[tuple[int, Buffer | bytes], ...]
    files: tuple[Path, ...] = ()


@frozen(eq=False)
class Case:
    program: Program
    entry: str
    grid: list[int]
    block: list[int] | None
    shared: int
    arguments: tuple[Buffer | Struct | bytes, ...]

    @classmethod
    def read(cls, path: Path) -> "Case":
        with reading(path, "a JSON case file") as document:
            return _case(document, path.parent)

    @property
    def buffers(self) -> dict[Label, Buffer]:
        """Return every buffer of the case, including those inside structs."""
        found: dict[Label, object] = {}
        for position, argument in enumerate(self.arguments):
            members = argument.members if isinstance(argument, Struct) else ()
            found[position] = argument
            found.update((f"{position}.{number}", member) for number, (_, member) in enumerate(members))
        return {label: each for label, each in found.items() if isinstance(each, Buffer)}

    @property
    def files(self) -> set[Path]:
        """Return the `.npy` files that the case reads."""
        parts = [*self.arguments, *self.buffers.values()]
        return {path.resolve() for part in parts if not isinstance(part, bytes) for path in part.files}

    def run(self, device: Device) -> dict[Label, NDArray[Any]]:
        """Launch the case, and return what each buffer holds afterwards."""
        total = sum(buffer.initial.nbytes for buffer in self.buffers.values())
        if total > (most := device.memory()[1] // (_HOST_COPIES if device._backend.place == HOST else 1)):
            raise InputError(
                f"The buffers take {total:,} bytes, and no more than {most:,} fits in memory on {device.name}; "
                "use smaller shapes."
            )
        function, params = device.load(self.program, self.entry), self.program.entry(self.entry).params
        arrays = {id(buffer): device.array(buffer.initial) for buffer in self.buffers.values()}
        values = []
        for position, (argument, param) in enumerate(zip(self.arguments, params, strict=True)):
            try:
                values.append(_value(argument, param, device, arrays))
            except InputError as error:
                raise InputError(f"Argument {position}: {error}") from None
        function.launch(*values, grid=self.grid, block=self.block, shared=self.shared)
        device.synchronize()
        return {label: arrays[id(buffer)].numpy() for label, buffer in self.buffers.items()}


def _value(
    argument: Buffer | Struct | bytes, param: nodes.Variable, device: Device, arrays: dict[int, Array]
) -> object:
    def encoded(buffer: Buffer) -> bytes:
        if buffer.tensor_map:
            return bytes(device.tensor_map(arrays[id(buffer)], **buffer.tensor_map))
        return arrays[id(buffer)].address.to_bytes(_POINTER_BYTES, "little")

    if isinstance(argument, bytes):
        return argument
    if isinstance(argument, Struct):
        packed = bytearray(argument.size)
        for offset, member in argument.members:
            data = member if isinstance(member, bytes) else encoded(member)
            packed[offset : offset + len(data)] = data
        return bytes(packed)
    if not argument.tensor_map:
        return arrays[id(argument)]
    by_value = param.nbytes == TENSOR_MAP_BYTES
    return encoded(argument) if by_value else device.array(np.frombuffer(encoded(argument), np.uint8))


def _case(document: object, folder: Path) -> Case:
    fields = record(document, "A case", _CASE_KEYS)
    program = Program.read(folder / field(fields, "ptx", str))
    entry = program.entry(field(fields, "entry", str, None))
    items = field(fields, "args", list, [])
    if len(items) != len(entry.params):
        raise InputError(f'{entry.name} takes {len(entry.params)} arguments, but "args" has {len(items)}.')
    arguments = []
    for position, (item, param) in enumerate(zip(items, entry.params, strict=True)):
        try:
            arguments.append(_argument(item, param, folder))
        except InputError as error:
            raise InputError(f"Argument {position}: {error}") from None
    grid, block = field(fields, "grid", (list, int)), field(fields, "block", (list, int), None)
    if 0 in (grid if isinstance(grid, list) else [grid]):
        raise InputError(f"A grid of {grid} has no blocks, so nothing would run; each size must be 1 or more.")
    return Case(program, entry.name, grid, block, field(fields, "shared", int, 0), tuple(arguments))


def _argument(item: object, param: nodes.Variable, folder: Path) -> Buffer | Struct | bytes:
    fields, source = _source(item, "struct")
    if source == "struct":
        return _struct(field(fields, "struct", list), param, folder)
    if source in _SCALAR_KEYS:
        given = TYPES[source]
        if given.bits != 8 * param.nbytes or not (param.dims or fits(given, TYPES.get(param.type, given))):
            raise InputError(f"The kernel declares {param.name} as {_declared(param)}, not {source}.")
        return _scalar(fields, source)
    if "tensor_map" in fields:
        if param.nbytes not in (TENSOR_MAP_BYTES, _POINTER_BYTES):
            raise InputError(f"The kernel declares {param.name} as {_declared(param)}, not a tensor map or a pointer.")
    elif param.dims or param.vector > 1:
        return _stored_struct(fields, param, folder)
    return _buffer(fields, folder)


def _source(item: object, *more: str) -> tuple[dict[str, Any], str]:
    """An argument's fields, and the key that says what kind it is."""
    fields = record(item, "It", _BUFFER_KEYS + _SCALAR_KEYS + more)
    sources = [key for key in fields if key in ("file", "zeros", *_SCALAR_KEYS, *more)]
    if len(sources) != 1 or (sources[0] not in _BUFFER_KEYS and len(fields) > 1):
        raise InputError(
            'It must be a buffer, with "file" or "zeros"; one scalar, such as {"u32": 512}; or a "struct".'
        )
    return fields, sources[0]


def _declared(param: nodes.Variable) -> str:
    return f"{param.nbytes} bytes" if param.dims else param.type


def _scalar(fields: dict[str, Any], name: str) -> bytes:
    return pack_scalar(field(fields, name, (float, int)), TYPES[name], "The value")


def _struct(items: list[object], param: nodes.Variable, folder: Path) -> Struct:
    """Members are laid out as C does, each at the next multiple of its alignment."""
    members, end, widest = [], 0, param.alignment
    for number, item in enumerate(items):
        try:
            fields, source = _source(item)
            member = _scalar(fields, source) if source in _SCALAR_KEYS else _buffer(fields, folder)
        except InputError as error:
            raise InputError(f"Member {number}: {error}") from None
        size = len(member) if isinstance(member, bytes) else TENSOR_MAP_BYTES if member.tensor_map else _POINTER_BYTES
        alignment = min(size, _MAP_ALIGNMENT)
        members.append((offset := end + -end % alignment, member))
        end, widest = offset + size, max(widest, alignment)
    if not end <= param.nbytes <= end + -end % widest:
        raise InputError(f"The kernel declares {param.name} as {param.nbytes} bytes, but these members take {end}.")
    return Struct(param.nbytes, tuple(members))


def _stored_struct(fields: dict[str, Any], param: nodes.Variable, folder: Path) -> Struct:
    """A parameter of bytes takes a buffer's contents, and not its address."""
    if "expect" in fields:
        raise InputError(f'{param.name} is passed by value, so the kernel cannot change it; leave out "expect".')
    files = (folder / field(fields, "file", str),) if "file" in fields else ()
    values = read_npy(files[0]) if files else _buffer(fields, folder).initial
    if values.nbytes != param.nbytes:
        hint = ' For a tensor map of this array, add "tensor_map".' * (param.nbytes == TENSOR_MAP_BYTES)
        raise InputError(
            f"The kernel takes {param.name} by value as {param.nbytes} bytes, but this has {values.nbytes}.{hint}"
        )
    little = values.astype(values.dtype.newbyteorder("<"), copy=False)
    return Struct(param.nbytes, ((0, little.tobytes()),), files)


def _buffer(fields: dict[str, Any], folder: Path) -> Buffer:
    paths = {key: folder / field(fields, key, str) for key in ("file", "expect") if key in fields}
    if "file" in paths:
        initial = read_numbers(paths["file"])
        if "dtype" in fields:
            initial = _reinterpret(initial, as_dtype(field(fields, "dtype", str)))
    else:
        initial = _zeros(field(fields, "zeros", (list, int)), as_dtype(field(fields, "dtype", str)))
    expectation = _expectation(fields, paths["expect"], initial) if "expect" in paths else None
    tensor_map = _map_options(fields["tensor_map"]) if "tensor_map" in fields else None
    return Buffer(initial, expectation, tensor_map, tuple(paths.values()))


def _map_options(given: object) -> dict[str, Any]:
    fields = record(given, '"tensor_map"', ["box", *_MAP_OPTIONS])
    options = {key: field(fields, key, kind) for key, kind in _MAP_OPTIONS.items() if key in fields}
    return options | {"box": field(fields, "box", (list, int))}


def _expectation(fields: dict[str, Any], path: Path, initial: NDArray[Any]) -> Expectation:
    name, expected = fields["expect"], read_numbers(path)
    if from_ml_dtypes(initial.dtype) and expected.dtype.kind == "u":
        expected = _reinterpret(expected, initial.dtype)
    if expected.size != initial.size:
        raise InputError(f"The buffer has shape {initial.shape}, but {name} has shape {expected.shape}.")
    rtol, atol = (field(fields, key, (float, int), 0) for key in ("rtol", "atol"))
    if not all(0 <= tolerance <= sys.float_info.max for tolerance in (rtol, atol)):
        raise InputError('"rtol" and "atol" must be finite as 64-bit floats, and 0 or more.')
    return Expectation(name, expected.reshape(initial.shape), float(rtol), float(atol))


def _reinterpret(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if array.dtype != dtype and (array.dtype.kind != "u" or array.itemsize != dtype.itemsize):
        raise InputError(f"A file of {array.dtype} cannot be read as {dtype}; store it as uint{8 * dtype.itemsize}.")
    return array.view(dtype)


def _zeros(shape: list[int] | int, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        return np.zeros(shape, dtype)
    except (TypeError, ValueError, OverflowError, MemoryError):
        shown = str(shape)[:200]
        raise InputError(f'"zeros" must be a shape of whole numbers that fits in memory, not {shown}.') from None
