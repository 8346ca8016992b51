"""Assembling PTX with ptxas."""

import re
import tempfile
from pathlib import Path

from attrs import field, frozen

from ptxgen.errors import ToolError
from ptxgen.ir.program import Program
from ptxgen.isa.targets import Target
from ptxgen.toolchain.tools import run_tool

_USAGE = re.compile(
    r"Compiling entry function '(?P<name>[^']+)'.*?Function properties for (?P=name)\n"
    r".*?(?P<local>\d+) bytes stack frame, (?P<spills>\d+) bytes spill stores.*?Used (?P<registers>\d+) registers",
    re.DOTALL,
)
_WARNING = re.compile(r"warning *:|Potential Performance Loss|\(C75\d\d\)")
"""The C75 series is logged as mere information, but says that ptxas serialised `wgmma` or injected a wait or fence."""


class Rejected(ToolError):
    """ptxas ran, and refused the PTX."""


@frozen
class Usage:
    registers: int
    spill_bytes: int
    local_bytes: int


@frozen
class Assembly:
    cubin: bytes = field(repr=False)
    usage: dict[str, Usage]
    """The resources that each kernel uses, by its name."""
    warnings: str = ""
    log: str = field(default="", repr=False)


def assemble(program: Program, gpu: Target | None = None) -> Assembly:
    """Run ptxas on a program for `gpu`, by default its own target, and return the cubin with what ptxas reported."""
    target = gpu or program.target
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input.ptx").write_text(program.ptx, encoding="utf-8")
        options = ["-v", "-arch", target.name, *["-lineinfo"] * program.has_line_info]
        done = run_tool("ptxas", *options, "input.ptx", "-o", "output.cubin", folder=folder)
        log = done.stdout + done.stderr
        if done.returncode:
            raise Rejected(f"ptxas refused it for {target}:\n{program.explain(log) or 'It crashed.'}")
        cubin = Path(folder, "output.cubin").read_bytes()
    return assembly_of(program, cubin, log)


def assembly_of(program: Program, cubin: bytes, log: str) -> Assembly:
    """Return the assembly for a cubin, with the usage and the warnings that ptxas's log gives."""
    usage = {m["name"]: Usage(int(m["registers"]), int(m["spills"]), int(m["local"])) for m in _USAGE.finditer(log)}
    warnings = [line for line in log.splitlines() if _WARNING.search(line)]
    return Assembly(cubin, usage, program.explain("\n".join(warnings)), log)
