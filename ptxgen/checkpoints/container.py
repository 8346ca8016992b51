"""The safetensors file format. Its library writes only whole files from memory, and gives NumPy no fp8."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxgen import formats
from ptxgen.errors import InputError
from ptxgen.formats.elements import NAMES

_MOST_HEADER_BYTES = 100_000_000
_METADATA = "__metadata__"
_PIECE = 16 << 20


class Entry(NamedTuple):
    """`dtype` is as the format names it."""

    dtype: str
    shape: tuple[int, ...]
    size: int

    @classmethod
    def of(cls, what: object, shape: tuple[int, ...]) -> "Entry":
        return cls(formats.to_safetensors(what), shape, math.prod(shape) * formats.to_numpy(what).itemsize)


class Stored(NamedTuple):
    entry: Entry
    path: Path
    start: int

    def read(self) -> NDArray[Any]:
        dtype, shape = formats.to_numpy(formats.from_safetensors(self.entry.dtype)), self.entry.shape
        shape = (*shape[:-1], shape[-1] // 2) if self.entry.dtype == "F4" and shape else shape
        return self.bytes(0, self.entry.size).view(dtype).reshape(shape)

    def bytes(self, offset: int, size: int) -> NDArray[np.uint8]:
        try:
            data = np.fromfile(self.path, np.uint8, size, offset=self.start + offset)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from None
        if len(data) < size:
            raise InputError(f"{self.path} was cut short while it was being read.")
        return data


def read_header(path: Path) -> dict[str, Stored]:
    """It refuses a file that does not hold all that its header says."""
    try:
        with path.open("rb") as file:
            first, total = file.read(8), path.stat().st_size
            length = int.from_bytes(first, "little")
            text = file.read(length) if length <= _MOST_HEADER_BYTES else b""
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if first == b"version ":
        raise InputError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`.")
    if len(first) < 8 or (text[:1] in b"{" and len(text) < length <= _MOST_HEADER_BYTES):
        raise InputError(f"{path} is cut short in its header; download it again.")
    try:
        found = {
            name: _stored(path, 8 + length, fields) for name, fields in json.loads(text).items() if name != _METADATA
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a safetensors file, or its header is damaged; download it again.") from None
    if (needed := max((each.start + each.entry.size for each in found.values()), default=0)) > total:
        raise InputError(f"{path} is cut short: it has {total:,} of {needed:,} bytes; download it again.")
    return found


def _stored(path: Path, base: int, fields: Mapping[str, Any]) -> Stored:
    (start, end), shape, dtype = fields["data_offsets"], tuple(fields["shape"]), fields["dtype"]
    if any(type(number) is not int or number < 0 for number in (start, end, *shape)) or end < start:
        raise ValueError
    if (bits := _BITS.get(dtype)) and 8 * (end - start) != math.prod(shape) * bits:
        raise ValueError
    return Stored(Entry(str(dtype), shape, end - start), path, base + start)


_BITS = {names.safetensors: names.dlpack[1] for names in NAMES.values()}


class Writer:
    """Writes the header at once, and then the tensors in any order. The widest types lie first, so all are aligned."""

    def __init__(self, file: BinaryIO, entries: Mapping[str, Entry]) -> None:
        header: dict[str, Any] = {_METADATA: {"format": "pt"}}
        self._file, self._entries, self._starts, end = file, entries, dict[str, int](), 0
        for name, entry in sorted(entries.items(), key=lambda item: -item[1].size // max(1, math.prod(item[1].shape))):
            self._starts[name], end = end, end + entry.size
            header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [self._starts[name], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._base = file.write(len(text).to_bytes(8, "little") + text)

    def write(self, name: str, values: NDArray[Any]) -> None:
        assert values.nbytes == self._entries[name].size
        self._file.seek(self._base + self._starts[name])
        self._file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def copy(self, name: str, source: Stored) -> None:
        self._file.seek(self._base + self._starts[name])
        for offset in range(0, source.entry.size, _PIECE):
            self._file.write(source.bytes(offset, min(_PIECE, source.entry.size - offset)).data)
