"""PTX text, with the two plain records that may go with it: the manifest and the map to Python lines."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from attrs import asdict, evolve, field, frozen

from ptxgen.errors import InputError, Location, unknown
from ptxgen.files import clean_text, read_text
from ptxgen.ir import nodes
from ptxgen.ir.grid import Grid
from ptxgen.ir.line_info import add_line_info
from ptxgen.ir.parser import parse
from ptxgen.ir.printer import format_instruction
from ptxgen.ir.scope import Scope, Symbol, walk
from ptxgen.ir.tensor_map import MapDescription
from ptxgen.isa.targets import TARGETS, Dim3, Target, Version, target_named
from ptxgen.isa.types import TYPES, is_integer

MANIFEST_FORMAT = 1
_OPTIONAL = ("tensor_map", "dependent", "shared_at_launch")
TENSOR_MAP = "tensormap"
"""The type of an argument that is a tensor map."""

STRUCT = re.compile(r"struct([1-9]\d{0,4})")
"""Matches the type of an argument that is a struct, with its size in bytes."""

ParamValue = bool | int | float | str


def struct_type(size: int) -> str:
    return f"struct{size}"


def params_as_json(params: Mapping[str, object]) -> dict[str, object]:
    """Return the parameters for JSON, which has no infinity or NaN: such a value becomes {"float": "-inf"}."""
    return {
        name: {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in params.items()
    }


@frozen
class Argument:
    """A launch argument. `points_to` is a pointer's element type, "any" if it has none, and None for a scalar."""

    name: str
    type: str
    points_to: str | None = None
    alignment: int = 1
    """The bytes that a pointer must be a multiple of, which its widest access sets; or a struct's alignment."""
    least_bytes: int = 0
    """The size that a pointer's array must have at least, as `ptr.sized` declares it."""
    tensor_map: MapDescription | None = None
    """How a tensor map is made, if `k.describe` has declared that."""

    @property
    def nbytes(self) -> int:
        if struct := STRUCT.fullmatch(self.type):
            return int(struct[1])
        return 128 if self.type == TENSOR_MAP else TYPES[self.type].bits // 8

    @property
    def is_integer(self) -> bool:
        return self.points_to is None and self.type in TYPES and is_integer(TYPES[self.type])


@frozen
class Manifest:
    """A kernel's launch contract (its arguments, block, grid and shared memory), and its build parameters."""

    entry: str
    target: str
    ptx_version: str
    params: Mapping[str, ParamValue]
    arguments: tuple[Argument, ...]
    block: Dim3 | None
    dynamic_shared: int
    cluster: Dim3 | None = None
    fallbacks: tuple[str, ...] = ()
    """The conversions that are done in software, such as "f32 to e2m1"."""
    grid: Grid | None = None
    dependent: bool = False
    """Whether the kernel waits for the one ahead itself, and so may be launched before that one has finished."""
    shared_at_launch: bool = False
    """Whether each launch gives the size of the dynamic shared memory, of which `dynamic_shared` is then the least."""

    @property
    def driver(self) -> tuple[int, int]:
        """The oldest release of CUDA whose driver compiles the PTX."""
        return Version.parse(self.ptx_version).cuda

    def as_json(self) -> dict[str, object]:
        """Return the manifest as a JSON object. Keys that later releases added are left out where they are empty."""
        derived = {"grid": self.grid and self.grid.texts, "driver": "{}.{}".format(*self.driver)}
        fields = asdict(self, filter=lambda key, value: bool(value) or key.name not in _OPTIONAL)
        return {"format": MANIFEST_FORMAT, **fields, "params": params_as_json(self.params), **derived}

    def to_json(self, **more: object) -> str:
        return json.dumps(self.as_json() | more, indent=2) + "\n"


@frozen(eq=False)
class Program:
    """A PTX module as text, from `Kernel.build` or from any other compiler.

    `source` names it in errors. A built program also has its `manifest`, and `origins`, which maps line numbers of the
    PTX to lines of Python.
    """

    ptx: str = field(converter=clean_text, repr=False)
    source: str = "<ptx>"
    manifest: Manifest | None = None
    origins: Mapping[int, Location] = field(factory=dict, repr=False)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Program":
        """Return the program in a PTX file."""
        return cls(read_text(Path(path), "replace"), str(path))

    @cached_property
    def module(self) -> nodes.Module:
        """The syntax tree, which is parsed on first use."""
        return parse(self.ptx, self.source)

    @cached_property
    def target(self) -> Target:
        """The target that the PTX names. Any target older than sm_75 counts as sm_75."""
        name = self.manifest.target if self.manifest else self.module.target
        return TARGETS[0] if re.fullmatch(r"sm_([1-6]\d|7[02])", name) else target_named(name)

    def with_line_info(self) -> "Program":
        """Return the same program with `.loc` lines, so that profilers show the Python source."""
        if not self.origins or self.has_line_info:
            return self
        ptx, origins = add_line_info(self.ptx, self.origins)
        return evolve(self, ptx=ptx, origins=origins)

    @property
    def has_line_info(self) -> bool:
        return re.search(r"^[ \t]*\.file\b", self.ptx, re.MULTILINE) is not None

    def entry(self, name: str | None = None) -> nodes.Function:
        """Return the kernel of that name or, without a name, the module's only kernel."""
        entries = self.module.entries
        if name is None:
            if len(entries) != 1:
                way_out = f"name one as the entry: {', '.join(entries)}" if entries else "it needs an .entry"
                raise InputError(f"{self.source} has {len(entries)} kernels; {way_out}.")
            name = next(iter(entries))
        if name not in entries:
            raise unknown("entry", name, entries)
        return entries[name]

    def explain(self, log: str) -> str:
        """Return a log of ptxas or of the driver, with the PTX and Python lines that its messages refer to."""
        lines = self.ptx.split("\n")

        def quoted(found: re.Match[str]) -> str:
            number = int(found[1])
            text = lines[number - 1].strip()[:200] if 0 < number <= len(lines) else ""
            return f"{self.quote_line(number, text)}\nptxas {found[2]}: "

        return re.sub(r"^ptxas [^\n]*?, line (\d+); (\w+) *: ", quoted, log.strip(), flags=re.MULTILINE)

    @cached_property
    def scope(self) -> Scope:
        return Scope(self.module.items)

    @cached_property
    def _reachable(self) -> dict[str, list[nodes.Function | nodes.Variable]]:
        return {}

    def reachable(self, entry: nodes.Function) -> list[nodes.Function | nodes.Variable]:
        """Return a kernel, and every function and variable in memory that it names directly or indirectly."""
        if entry.name not in self._reachable:
            found: list[nodes.Function | nodes.Variable] = [entry]
            seen = {id(entry)}
            for item in found:
                for symbol in self._named_by(item):
                    if symbol and symbol.space not in ("reg", "special") and id(symbol.declaration) not in seen:
                        seen.add(id(symbol.declaration))
                        found += [d for d in [symbol.declaration] if isinstance(d, nodes.Function | nodes.Variable)]
            self._reachable[entry.name] = found
        return self._reachable[entry.name]

    def _named_by(self, item: nodes.Function | nodes.Variable) -> Iterator[Symbol | None]:
        if isinstance(item, nodes.Variable):
            yield from map(self.scope.find, re.findall(r"(?<![\w$])[A-Za-z_$%][\w$]*", item.initializer or ""))
            return
        for statement, scope in walk(self.scope, item):
            if isinstance(statement, nodes.Instruction):
                yield from map(scope.find, nodes.names_in(statement))

    def shared_variables(self, entry: nodes.Function) -> list[nodes.Variable]:
        """Return the shared variables that a kernel can reach, with those of dynamic size last."""
        used = [item for item in self.reachable(entry) if isinstance(item, nodes.Variable) and item.space == "shared"]
        # Dynamic variables all start at one address, which the most demanding of them sets.
        return sorted(used, key=lambda variable: (None in variable.dims, -variable.alignment))

    def quote(self, instruction: nodes.Instruction) -> str:
        """Return an instruction's place and text for an error, after its Python line if that is known."""
        return self.quote_line(instruction.line, format_instruction(instruction))

    def quote_line(self, line: int, text: str) -> str:
        in_ptx, origin = f"{self.source}:{line}: {text}", self.origins.get(line)
        return f"{origin.quote(self.manifest.entry)}\n{in_ptx}" if origin and self.manifest else in_ptx
