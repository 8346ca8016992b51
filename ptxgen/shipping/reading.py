"""Reading back what `ptxgen gen` wrote."""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from attrs import evolve, fields_dict

from ptxgen.errors import InputError, unknown
from ptxgen.files import read_bytes
from ptxgen.ir.grid import Grid
from ptxgen.ir.program import MANIFEST_FORMAT, STRUCT, TENSOR_MAP, Argument, Manifest, ParamValue, Program
from ptxgen.ir.tensor_map import MapDescription
from ptxgen.isa.targets import MAX_CLUSTER, Target, as_dim3, parse_version, target_named
from ptxgen.isa.types import TYPES
from ptxgen.records import field, reading
from ptxgen.shipping.binding import MANIFEST_DIGEST, PTX_DIGEST, manifest_digest, ptx_digest

_AGAIN = "run `ptxgen gen` again"


class Cubin(NamedTuple):
    driver: tuple[int, int]
    sha256: str


class Shipped(NamedTuple):
    """A manifest that was read from disk. The PTX and the cubin beside it are read only when they are asked for."""

    path: Path
    manifest: Manifest
    cubin: Cubin | None
    ptx_digest: str | None
    """The digest that the PTX must have, or None for a manifest that is not bound to its PTX."""
    is_intact: bool

    @property
    def target(self) -> Target:
        return target_named(self.manifest.target)

    def program(self) -> Program:
        program, manifest = Program.read(self.path.with_suffix(".ptx")), self.manifest
        module, entry = program.module, program.module.entries.get(manifest.entry)
        found = program.target.name, str(module.version), entry and [param.nbytes for param in entry.params]
        described = manifest.target, manifest.ptx_version, [argument.nbytes for argument in manifest.arguments]
        if found != described or not self.is_intact or self.ptx_digest not in (None, ptx_digest(program.ptx)):
            raise InputError(
                f"{self.path} is not the manifest of {program.source}: one of them is damaged, edited or of another "
                f'build; {_AGAIN}. To keep an edit of your own, delete "{PTX_DIGEST}" and "{MANIFEST_DIGEST}".'
            )
        return evolve(program, manifest=manifest)

    def image(self) -> bytes:
        assert self.cubin
        data = read_bytes(path := self.path.with_suffix(".cubin"))
        if hashlib.sha256(data).hexdigest() != self.cubin.sha256:
            raise InputError(f"{path} is damaged, or is not the cubin that {self.path.name} was made with; {_AGAIN}.")
        return data


def find(folder: Path, name: str) -> list[Shipped]:
    """Return the manifests of the kernel of that name, from the folder itself and from its targets' folders."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}; give the one that `ptxgen gen` wrote to.")
    paths = [*sorted(folder.glob("*.json")), *sorted(folder.glob("sm_*/*.json"))]
    if not (found := [read_manifest(path) for path in paths if path.stem == name]):
        raise unknown(f"kernel in {folder}:", name, sorted({path.stem for path in paths}))
    return found


def read_manifest(path: Path) -> Shipped:
    """Read a manifest file. Unknown keys are ignored, so that later releases can add some."""
    with reading(path, "a JSON manifest") as fields:
        if not isinstance(fields, dict) or "format" not in fields:
            raise InputError(f"This is not a manifest; {_AGAIN}.")
        if (version := field(fields, "format", int)) != MANIFEST_FORMAT:
            raise InputError(f"Its format is {version}, and this ptxgen reads {MANIFEST_FORMAT}; update, or {_AGAIN}.")
        manifest = manifest_of(fields)
        cubin = field(fields, "cubin", dict, None)
        is_intact = field(fields, MANIFEST_DIGEST, str, None) in (None, manifest_digest(fields))
        bound_to = field(fields, PTX_DIGEST, str, None)
        return Shipped(path, manifest, None if cubin is None else _cubin(cubin), bound_to, is_intact)


def manifest_of(fields: dict[str, Any]) -> Manifest:
    """Return the manifest that a JSON object of the current format describes."""
    arguments = tuple(map(_argument, field(fields, "arguments", list)))
    block, cluster, grid = (field(fields, key, list, None) for key in ("block", "cluster", "grid"))
    return Manifest(
        entry=field(fields, "entry", str),
        target=target_named(field(fields, "target", str)).name,
        ptx_version=str(parse_version(field(fields, "ptx_version", str))),
        params={name: _param(value) for name, value in field(fields, "params", dict).items()},
        arguments=arguments,
        block=None if block is None else as_dim3("block", block, 1, Target.max_block),
        dynamic_shared=_count(fields, "dynamic_shared", 0),
        cluster=None if cluster is None else as_dim3("cluster", cluster, 1, (MAX_CLUSTER,) * 3),
        fallbacks=tuple(field(fields, "fallbacks", list)),
        grid=None if grid is None else Grid.parse(grid, [a.name for a in arguments if a.is_integer]),
        dependent=field(fields, "dependent", bool, False),
        shared_at_launch=field(fields, "shared_at_launch", bool, False),
    )


def _param(value: Any) -> ParamValue:
    if value in ({"float": "inf"}, {"float": "-inf"}, {"float": "nan"}):
        return float(value["float"])
    if not isinstance(value, ParamValue):
        raise InputError('Each of "params" must be a number, a string, true or false.')
    return value


def _count(fields: dict[str, Any], key: str, least: int) -> int:
    if (count := field(fields, key, int)) < least:
        raise InputError(f'"{key}" must be {least} or more, not {count}.')
    return count


def _argument(fields: object) -> Argument:
    if not isinstance(fields, dict):
        raise InputError(f'Each of "arguments" must be an object, with the keys {", ".join(fields_dict(Argument))}.')
    if (type_ := field(fields, "type", str)) not in (*TYPES, TENSOR_MAP) and not STRUCT.fullmatch(type_):
        raise unknown("type", type_, [*TYPES, TENSOR_MAP])
    sizes = _count(fields, "alignment", 1), _count(fields, "least_bytes", 0)
    described = field(fields, "tensor_map", dict, None)
    if described is not None and type_ != TENSOR_MAP:
        raise InputError(f'An argument of type {type_} cannot have a "tensor_map".')
    tensor_map = None if described is None else _description(described)
    return Argument(field(fields, "name", str), type_, field(fields, "points_to", str, None), *sizes, tensor_map)


def _description(fields: dict[str, Any]) -> MapDescription:
    kinds = {
        "element": str,
        "box": list,
        "swizzle": int,
        "l2_promotion": int,
        "steps": list,
        "fill": str,
        "padded": bool,
    }
    return MapDescription.of(**{key: field(fields, key, kind) for key, kind in kinds.items()})


def _cubin(fields: dict[str, Any]) -> Cubin:
    if not (release := re.fullmatch(r"(\d{1,3})\.(\d{1,3})", field(fields, "driver", str))):
        raise InputError('The cubin\'s "driver" must be a release of CUDA, such as "13.0".')
    return Cubin((int(release[1]), int(release[2])), field(fields, "sha256", str))
