"""Case files: one launch, with its inputs and its expected results. `docs/cli.md` gives the format."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, from_ml_dtypes
from ptxgen.ir import nodes
from ptxgen.ir.program import Program
from ptxgen.isa.types import TYPES, fits
from ptxgen.records import field, reading, record
from ptxgen.runtime.arguments import pack_scalar
from ptxgen.runtime.array import Array
from ptxgen.runtime.compare import Expectation
from ptxgen.runtime.device import Device

_CASE_KEYS = ("ptx", "entry", "grid", "block", "shared", "args")
_BUFFER_KEYS = ("file", "zeros", "dtype", "expect", "rtol", "atol")
_SCALAR_KEYS = (*(f"{kind}{bits}" for kind in "usb" for bits in (8, 16, 32, 64)), "f16", "f32", "f64")


@frozen(eq=False)
class Buffer:
    initial: NDArray[Any]
    expectation: Expectation | None


@frozen(eq=False)
class Case:
    program: Program
    entry: str
    grid: list[int]
    block: list[int] | None
    shared: int
    arguments: tuple[Buffer | bytes, ...]

    @classmethod
    def read(cls, path: Path) -> "Case":
        with reading(path, "a JSON case file") as document:
            return _case(document, path.parent)

    def run(self, device: Device) -> dict[int, NDArray[Any]]:
        """The buffers after the launch, by position."""
        function = device.load(self.program, self.entry)
        values = [device.array(arg.initial) if isinstance(arg, Buffer) else arg for arg in self.arguments]
        function.launch(*values, grid=self.grid, block=self.block, shared=self.shared)
        device.synchronize()
        return {position: value.numpy() for position, value in enumerate(values) if isinstance(value, Array)}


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
    if 0 in np.ravel(np.array(grid, object)):
        raise InputError(f"A grid of {grid} has no blocks, so nothing would run; each size must be 1 or more.")
    return Case(program, entry.name, grid, block, field(fields, "shared", int, 0), tuple(arguments))


def _argument(item: object, param: nodes.Variable, folder: Path) -> Buffer | bytes:
    fields = record(item, "It", _BUFFER_KEYS + _SCALAR_KEYS)
    sources = [key for key in fields if key in ("file", "zeros", *_SCALAR_KEYS)]
    if len(sources) != 1 or (sources[0] in _SCALAR_KEYS and len(fields) > 1):
        raise InputError('It must be a buffer, with "file" or "zeros", or one scalar, such as {"u32": 512}.')
    if sources[0] in _SCALAR_KEYS:
        return _scalar(sources[0], field(fields, sources[0], (float, int)), param)
    if "file" in fields:
        initial = _load(folder / field(fields, "file", str))
        if "dtype" in fields:
            initial = _reinterpret(initial, as_dtype(field(fields, "dtype", str)))
    else:
        initial = _zeros(field(fields, "zeros", (list, int)), as_dtype(field(fields, "dtype", str)))
    if "expect" not in fields:
        return Buffer(initial, None)
    name = field(fields, "expect", str)
    expected = _load(folder / name)
    if from_ml_dtypes(initial.dtype) and expected.dtype.kind == "u":
        expected = _reinterpret(expected, initial.dtype)
    if expected.size != initial.size:
        raise InputError(f"The buffer has shape {initial.shape}, but {name} has shape {expected.shape}.")
    rtol, atol = (field(fields, key, (float, int), 0) for key in ("rtol", "atol"))
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise InputError('"rtol" and "atol" must be finite, and 0 or more.')
    return Buffer(initial, Expectation(name, expected.reshape(initial.shape), rtol, atol))


def _scalar(name: str, value: float, param: nodes.Variable) -> bytes:
    given = TYPES[name]
    if given.bits != 8 * param.nbytes or not (param.dims or fits(given, TYPES.get(param.type, given))):
        raise InputError(f"The kernel declares {param.name} as {param.type}, not {name}.")
    return pack_scalar(value, given, "The value")


def _reinterpret(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if array.dtype != dtype and (array.dtype.kind != "u" or array.itemsize != dtype.itemsize):
        raise InputError(f"A file of {array.dtype} cannot be read as {dtype}; store it as uint{8 * dtype.itemsize}.")
    return array.view(dtype)


def _zeros(shape: list[int] | int, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        return np.zeros(shape, dtype)
    except (TypeError, ValueError, MemoryError):
        raise InputError(f'"zeros" must be a shape of whole numbers that fits in memory, not {shape}.') from None


def _load(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, EOFError, MemoryError) as error:
        raise InputError(f"{path} is not a whole .npy file of numbers, as numpy.save writes it: {error}") from None
    if array.dtype.kind == "V" and not array.dtype.names and array.itemsize in (1, 2):
        return array.view(f"u{array.itemsize}")  # What numpy.save makes of bf16 and fp8.
    return array.astype(as_dtype(array.dtype), copy=False)
