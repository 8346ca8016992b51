"""A loaded module, and reading one from what the caller gives."""

import os
import struct
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

from ptxgen.errors import InputError, unknown
from ptxgen.files import decode_text, read_bytes
from ptxgen.ir.check import check_header
from ptxgen.ir.program import Program
from ptxgen.runtime.backend import LoadedModule
from ptxgen.runtime.function import Function
from ptxgen.runtime.signature import Signature
from ptxgen.toolchain.assemblers import ASSEMBLERS

if TYPE_CHECKING:
    from ptxgen.runtime.device import Device

Source = Program | str | bytes | os.PathLike[str]

_ELF = b"\x7fELF"
_CUDA_MACHINE = 190
_HEADER = struct.Struct("<18xH12xQQ6xHHHH2x")
_SECTION = struct.Struct("<4xI16xQQ")
_SECTIONS_WITH_BYTES = range(1, 5)


class Module:
    """A loaded PTX text or cubin, which `device.load_module` returns.

    `entries` names its kernels, which share its variables, and `log` is the compiler's output. It is unloaded once
    neither it nor any of its kernels is in use.
    """

    def __init__(self, device: "Device", source: Source, assembler: str | None, cubin: bytes | None = None) -> None:
        """Load `source`. If `cubin` is given, it was assembled from `source` and is loaded in its place."""
        assembler = assembler or os.environ.get("PTXGEN_ASSEMBLER", "").strip() or "driver"
        if assembler not in ("driver", *ASSEMBLERS):
            raise unknown("assembler", assembler, ["driver", *ASSEMBLERS])
        image = _image(source)
        self._program = image if isinstance(image, Program) else None
        if self._program:
            check_header(self._program, device.target)
        self.device = device
        self._loaded: LoadedModule | None = device._backend.load(cubin or image, assembler)
        self.log = self._loaded.log
        self.entries = tuple(self._program.module.entries if self._program else self._loaded.entries())
        self._functions: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()

    def function(self, name: str | None = None) -> Function:
        """Return the kernel called `name`, which may be left out if the module has only one."""
        if self._loaded is None:
            raise InputError("This module has been closed; load it again.")
        name = self._entry(name)
        if (function := self._functions.get(name)) is None or function._loaded is None:
            device, kernel = self.device, self._loaded.kernel(name)
            if self._program:
                signature = Signature.of_ptx(self._program, name, device.target, device._backend.max_shared)
            else:
                most_shared = device._backend.max_shared - kernel.attributes().static_shared
                signature = Signature.of_cubin(name, kernel.parameter_sizes(), device.target, most_shared)
            function = self._functions[name] = Function(device, signature, kernel, self.log)
        return function

    def _entry(self, name: str | None) -> str:
        if self._program:
            return self._program.entry(name).name
        if name is None and len(self.entries) != 1:
            raise InputError(f"The cubin has {len(self.entries)} kernels; name one: {', '.join(self.entries)}.")
        if name not in (None, *self.entries):
            raise unknown("entry", name, self.entries)
        return name or self.entries[0]

    def close(self) -> None:
        """Close the module and all of its functions."""
        for function in list(self._functions.values()):
            function.close()
        self._loaded = None


def _image(source: object) -> Program | bytes:
    names_a_file = isinstance(source, str) and "\n" not in source and source.lower().endswith((".ptx", ".cubin"))
    name = "<ptx>"
    if isinstance(source, os.PathLike) or (isinstance(source, str) and names_a_file):
        name, source = str(source), read_bytes(Path(source))
    if isinstance(source, bytes):
        if source.startswith(_ELF) or name.lower().endswith(".cubin"):
            return _whole_cubin(source)
        source = decode_text(source, name, "replace").rstrip("\0")
    if not isinstance(source, Program | str):
        raise InputError(f"A module comes from kernel.build(target), PTX text, a cubin or a path; not {source!r}.")
    return Program(source, name) if isinstance(source, str) else source


def _whole_cubin(data: bytes) -> bytes:
    """The driver is not told a cubin's length, so it would read on past the end of one that is cut short."""
    try:
        machine, segments, sections, segment_size, segment_count, size, count = _HEADER.unpack_from(data)
        ends = [segments + segment_size * segment_count, sections + size * count]
        for kind, start, length in (_SECTION.unpack_from(data, sections + size * n) for n in range(count)):
            ends += [start + length] * (kind in _SECTIONS_WITH_BYTES)
    except (struct.error, OverflowError):
        machine, ends = 0, []
    if not data.startswith(_ELF) or machine != _CUDA_MACHINE or max(ends) > len(data):
        raise InputError("This is not a whole cubin; assemble it again, or load its PTX.")
    return data
