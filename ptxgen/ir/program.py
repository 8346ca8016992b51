"""PTX text, with the two plain records that may go with it: the manifest and the map to Python lines."""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from attrs import asdict, field, frozen

from ptxgen.errors import InputError, Location, unknown
from ptxgen.files import clean_text, read_text
from ptxgen.ir import nodes
from ptxgen.ir.parser import parse
from ptxgen.ir.printer import format_instruction
from ptxgen.ir.scope import walk
from ptxgen.isa.targets import Dim3, Target, get_target

MANIFEST_FORMAT = 1

ParamValue = bool | int | float | str


@frozen
class Argument:
    """A launch argument. `points_to` is a pointer's element type, "any" if it has none, and None for a scalar."""

    name: str
    type: str
    points_to: str | None = None


@frozen
class Manifest:
    """What it takes to launch a kernel, and what it was built from."""

    entry: str
    target: str
    ptx_version: str
    params: Mapping[str, ParamValue]
    arguments: tuple[Argument, ...]
    block: Dim3 | None
    dynamic_shared: int

    def to_json(self) -> str:
        return json.dumps({"format": MANIFEST_FORMAT, **asdict(self)}, indent=2) + "\n"


@frozen(eq=False)
class Program:
    """PTX text, ours or anyone's. `source` names it in errors."""

    ptx: str = field(converter=clean_text, repr=False)
    source: str = "<ptx>"
    manifest: Manifest | None = None
    origins: Mapping[int, Location] = field(factory=dict, repr=False)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Program":
        return cls(read_text(Path(path)), str(path))

    @cached_property
    def module(self) -> nodes.Module:
        return parse(self.ptx, self.source)

    @cached_property
    def target(self) -> Target:
        return get_target(self.module.target)

    def entry(self, name: str | None = None) -> nodes.Function:
        """The kernel of that name, or the only one."""
        entries = self.module.entries
        if name is None:
            if len(entries) != 1:
                way_out = f"name one as the entry: {', '.join(entries)}" if entries else "it needs an .entry"
                raise InputError(f"{self.source} has {len(entries)} kernels; {way_out}.")
            name = next(iter(entries))
        if name not in entries:
            raise unknown("entry", name, entries)
        return entries[name]

    def shared_variables(self, entry: nodes.Function) -> list[nodes.Variable]:
        """The shared variables that a kernel names, with those of dynamic size last."""
        used: dict[int, nodes.Variable] = {}
        for statement, scope in walk(self.module, entry):
            for operand in statement.operands if isinstance(statement, nodes.Instruction) else ():
                match operand:
                    case str(name) | nodes.Address(str(name)) | nodes.Offset(name):
                        symbol = scope.find(name)
                        if symbol and symbol.space == "shared" and isinstance(symbol.declaration, nodes.Variable):
                            used[id(symbol.declaration)] = symbol.declaration
        # Dynamic variables all start at one address, which the most demanding of them sets.
        return sorted(used.values(), key=lambda variable: (None in variable.dims, -variable.alignment))

    def quote(self, instruction: nodes.Instruction) -> str:
        """Where a parsed instruction stands in the PTX and, if we built it, in the Python."""
        in_ptx = f"{self.source}:{instruction.line}: {format_instruction(instruction)}"
        origin = self.origins.get(instruction.line)
        return f"{origin.quote(self.manifest.entry)}\n{in_ptx}" if origin and self.manifest else in_ptx
