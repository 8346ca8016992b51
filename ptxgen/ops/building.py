"""The cache of generated PTX, with which a second process builds none of the library's kernels again."""

import hashlib
import json
import sys
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from ptxgen.builder.kernel import Kernel
from ptxgen.errors import Location
from ptxgen.ir.program import ParamValue, Program
from ptxgen.isa.targets import Target
from ptxgen.kernels import CATALOGUE
from ptxgen.shipping.reading import manifest_of
from ptxgen.toolchain.cache import Entry

_PACKAGE = Path(__file__).parents[1]
_IMPORTED_AT = time.time()


@cache
def _code_digest() -> str | None:
    """A digest of the package's source. None if that is absent, or has been edited since it was imported."""
    digest, sources = hashlib.sha256(), sorted(_PACKAGE.rglob("*.py"))
    try:
        for path in sources:
            digest.update(bytes(path) + b"\0" + path.read_bytes() + b"\0")
            if path.stat().st_mtime > _IMPORTED_AT:
                return None
    except OSError:
        return None
    return digest.hexdigest() if sources else None


def _library_name(kernel: Kernel) -> str | None:
    """A name that only this kernel has. None unless the library defines it, since only that code is in the digest."""
    if CATALOGUE.get(kernel.name) is kernel:
        return kernel.name
    module = kernel._function.__module__
    is_ours = module.startswith("ptxgen.") and getattr(sys.modules[module], kernel.name, None) is kernel
    return f"{module}.{kernel.name}" if is_ours else None


def cached_build(kernel: Kernel, target: Target, params: Mapping[str, ParamValue]) -> Program:
    """Return `kernel.build(target, **params)`, from the cache if the same code has built it before."""
    if not ((name := _library_name(kernel)) and (code := _code_digest())):
        return kernel.build(target, **params)
    entry = Entry("ptx", code, name, target.name, repr(kernel._bind(params)))
    if body := entry.read():
        fields = json.loads(body)
        origins = {number: Location(file, line) for number, file, line in fields["origins"]}
        return Program(fields["ptx"], fields["source"], manifest_of(fields), origins)
    program = kernel.build(target, **params)
    assert program.manifest
    lines = [(number, *origin) for number, origin in program.origins.items()]
    entry.write(program.manifest.to_json(ptx=program.ptx, source=program.source, origins=lines).encode())
    return program
