"""Safetensors files. The `safetensors` library validates and reads them.

What it cannot do is done here: reading fp8 and fp4 into NumPy, reading into pinned memory, and writing a file a tensor
at a time.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ptxgen import formats
from ptxgen.errors import InputError

_MOST_AXES, _MOST_ELEMENTS = 32, 2**48
_COPIED_AT_ONCE = 16 << 20
_DAMAGE = {
    "header too small|invalid header length": "is cut short in its header",
    "not fully covered": "is cut short, or has bytes that its header does not describe",
    "": "is not a safetensors file, or its header is damaged",
}
"""What each of the library's complaints means for the file."""


class Entry(NamedTuple):
    """What a file's header says of a tensor. `dtype` is as the format names it, such as "BF16"."""

    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, what: object, shape: tuple[int, ...]) -> "Entry":
        return cls(formats.to_safetensors(what), shape)

    @property
    def bits(self) -> int:
        """The width of an element: the first number in its type's name, or a byte for BOOL."""
        return int(found[0]) if (found := re.search(r"\d+", self.dtype)) else 8

    @property
    def size(self) -> int:
        """The tensor's bytes."""
        return math.prod(self.shape) * self.bits // 8


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        meaning = next(text for pattern, text in _DAMAGE.items() if re.search(pattern, str(error)))
        reason = ascii(str(error).removeprefix("Error while deserializing header: ")[:200])[1:-1]
        raise InputError(f"{path} {meaning} ({reason}); download it again.") from None


class _File:
    """An open file. It is not memory-mapped, so that one which shrinks gives an error and not a signal."""

    def __init__(self, path: Path) -> None:
        with _reporting(path):
            if not path.is_file():
                raise InputError(f"Cannot read {path}: there is no such file.")
            with path.open("rb") as file:
                if file.read(8) == b"version ":
                    raise InputError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`.")
            self.path, self.size = path, path.stat().st_size
            self.tensors: Any = safe_open(path, "numpy", backend="pread")

    def __reduce__(self) -> tuple[Any, ...]:
        return _File, (self.path,)


class Stored(NamedTuple):
    """A tensor in a file, whose bytes begin at `start`."""

    name: str
    entry: Entry
    file: _File
    start: int

    @property
    def path(self) -> Path:
        return self.file.path

    def described(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """Return the shape and the dtype of its array, in which fp4 is packed in pairs."""
        (name, shape), dtype = self.entry, formats.to_numpy(formats.from_safetensors(self.entry.dtype))
        if name == "F4" and shape[-1] % 2:
            raise InputError(f"{self.name} in {self.path} is fp4 of {shape}, whose rows do not fill whole bytes.")
        return (*shape[:-1], shape[-1] // 2) if name == "F4" else shape, np.dtype(dtype)

    def read(self) -> NDArray[Any]:
        shape, dtype = self.described()
        if not self.entry.dtype.startswith(("F8", "F4")):
            with _reporting(self.path):
                return self.file.tensors.get_tensor(self.name)
        return self.bytes(0, self.entry.size).view(dtype).reshape(shape)

    def bytes(self, offset: int, size: int) -> NDArray[np.uint8]:
        self._fill(data := np.empty(size, np.uint8), offset)
        return data

    def read_into(self, values: NDArray[Any], first: int) -> None:
        """Fill a flat array with the elements from `first` on, rounded to that array's dtype."""
        if values.dtype == (dtype := self.described()[1]):
            self._fill(values.view(np.uint8), first * dtype.itemsize)
        else:
            values[:] = self.bytes(first * dtype.itemsize, len(values) * dtype.itemsize).view(dtype)

    def _fill(self, data: NDArray[np.uint8], offset: int) -> None:
        with _reporting(self.path), self.path.open("rb") as file:
            file.seek(self.start + offset)
            if file.readinto(data.data) < len(data):
                raise InputError(f"{self.path} was cut short while it was being read.")


def read_header(path: Path) -> dict[str, Stored]:
    """Return a file's tensors by name, without reading their values."""
    file = _File(path)
    slices = {name: file.tensors.get_slice(name) for name in file.tensors.offset_keys()}
    entries = {name: Entry(each.get_dtype(), tuple(each.get_shape())) for name, each in slices.items()}
    # The library has checked that the tensors follow each other with no gap, up to the file's end.
    found, start = {}, file.size - sum(entry.size for entry in entries.values())
    for name, entry in entries.items():
        if len(entry.shape) > _MOST_AXES or math.prod(filter(None, entry.shape)) > _MOST_ELEMENTS:
            raise InputError(
                f"{path} gives {name!r} a shape past the limit of {_MOST_AXES} axes and 2^48 elements; "
                "its header is damaged, so download it again."
            )
        found[name], start = Stored(name, entry, file, start), start + entry.size
    return found


class Writer:
    """Writes the header at once, and then the tensors in any order. The widest types lie first, so all are aligned."""

    def __init__(self, file: BinaryIO, entries: Mapping[str, Entry]) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        self._file, self._entries, self._starts, end = file, entries, dict[str, int](), 0
        for name, entry in sorted(entries.items(), key=lambda item: -item[1].bits):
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
        for offset in range(0, source.entry.size, _COPIED_AT_ONCE):
            self._file.write(source.bytes(offset, min(_COPIED_AT_ONCE, source.entry.size - offset)).data)
