"""The TOML file that lists the kernels, parameters and targets of one `ptxgen gen`."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ptxgen.errors import InputError
from ptxgen.files import read_text, write_files
from ptxgen.isa.targets import Target, get_target
from ptxgen.records import field, reading, record

_SHARED_KEYS = "targets", "cubin", "header"


class Order(NamedTuple):
    """The files to make of one kernel. `name` names them and its C functions, and defaults to the entry's name."""

    name: str | None
    kernel: str
    params: Mapping[str, Any]
    targets: tuple[Target, ...]
    cubin: bool
    header: bool


def read_build_file(path: Path) -> list[Order]:
    with reading(path, "a TOML build file", tomllib.loads) as document:
        fields = record(document, "A build file", [*_SHARED_KEYS, "kernels"])
        tables = field(fields, "kernels", dict, {})
        if not tables:
            raise InputError("It lists no kernel; add a table such as [kernels.quantize_nvfp4].")
        if len({name.lower() for name in tables}) < len(tables):
            raise InputError("Two names under [kernels] differ only in case, so they may share a file; rename one.")
        defaults, orders = {key: fields[key] for key in _SHARED_KEYS if key in fields}, []
        for name, table in tables.items():
            try:
                orders.append(_order(name, defaults | record(table, "It", ["kernel", "params", *_SHARED_KEYS])))
            except InputError as error:
                raise InputError(f"In the kernel {name[:80]!r}: {error}") from None
        return orders


def _order(name: str, fields: dict[str, Any]) -> Order:
    if not re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII):
        raise InputError("Its name goes on files and C functions; use a letter, then up to 99 letters, digits and _.")
    typed = field(fields, "targets", (list, str), [])
    if not typed:
        raise InputError('It has no targets; give it some, or the whole file, as in targets = ["sm_80", "rtx5090"].')
    targets = tuple(dict.fromkeys(map(get_target, [typed] if isinstance(typed, str) else typed)))
    kernel, params = field(fields, "kernel", str, name), field(fields, "params", dict, {})
    return Order(name, kernel, params, targets, *(field(fields, key, bool, False) for key in ("cubin", "header")))


def set_params(path: Path, name: str, kernel: str, params: Mapping[str, Any], target: Target) -> None:
    """Set parameters in the table `[kernels.NAME]`, and keep the file's other entries and its comments.

    A missing file or table is created, for `kernel` on `target`.
    """
    import tomlkit

    document = tomlkit.document()
    if path.exists():
        with reading(path, "a TOML build file", tomllib.loads) as found:
            field(record(found, "A build file", [*_SHARED_KEYS, "kernels"]), "kernels", dict, {})
        document = tomlkit.parse(read_text(path))
    tables = document.setdefault("kernels", tomlkit.table(is_super_table=True))
    if name not in tables:
        if not (kernel.isidentifier() or (path.parent / kernel.rpartition(":")[0]).resolve().is_file()):
            raise InputError(f"The kernel {kernel} is in no file; save it in one, and add [kernels.{name}] to {path}.")
        tables[name] = {"kernel": kernel, "targets": [target.name]}
    table = record(tables[name], f"The table [kernels.{name}] of {path}", ["kernel", "params", *_SHARED_KEYS])
    order = _order(name, {"targets": target.name, **tomllib.loads(tomlkit.dumps(document))["kernels"][name]})
    if order.kernel.rpartition(":")[2] != kernel.rpartition(":")[2]:
        raise InputError(f"In {path}, [kernels.{name}] builds {order.kernel}, not {kernel}; give another name.")
    table.setdefault("params", tomlkit.inline_table()).update(params)
    write_files({path: tomlkit.dumps(document).encode()})
