"""Reading the machine code that ptxas makes."""

import re
import tempfile
from collections import Counter
from pathlib import Path

from attrs import frozen

from ptxgen.errors import ToolError
from ptxgen.toolchain.tools import run_tool

_LINE = re.compile(r"^(?P<label>\.L\w+):|^\s+/\*\w+\*/\s+(?:@\S+\s+)?(?P<opcode>\w+)(?P<rest>[^;]*);", re.MULTILINE)


@frozen
class MainLoop:
    """How often each SASS opcode stands in a loop."""

    mix: Counter[str]

    @property
    def mmas(self) -> int:
        return sum(count for opcode, count in self.mix.items() if opcode.endswith("MMA"))

    @property
    def others(self) -> int:
        return self.mix.total() - self.mmas

    @property
    def others_per_mma(self) -> float:
        return self.others / self.mmas


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input.cubin").write_bytes(cubin)
        done = run_tool("nvdisasm", "--print-code", "input.cubin", folder=folder)
    if done.returncode:
        raise ToolError(f"nvdisasm failed:\n{done.stderr.strip()}")
    return done.stdout


def main_loop(sass: str) -> MainLoop:
    """The shortest stretch from a label to a branch back to it that holds an MMA."""
    opcodes: list[str] = []
    starts: dict[str, int] = {}
    loops = []
    for line in _LINE.finditer(sass):
        if line["label"]:
            starts[line["label"]] = len(opcodes)
            continue
        opcodes.append(line["opcode"])
        destination = re.search(r"\.L\w+(?=\))", line["rest"])
        if line["opcode"] == "BRA" and destination and destination[0] in starts:
            loops.append(MainLoop(Counter(opcodes[starts[destination[0]] :])))
    if not any(loop.mmas for loop in loops):
        raise ToolError("The SASS has no loop with an MMA in it.")
    return min((loop for loop in loops if loop.mmas), key=lambda loop: loop.mix.total())


def opcodes_by_kernel(sass: str) -> dict[str, list[str]]:
    _, *parts = re.split(r"^\.text\.(\S+):$", sass, flags=re.MULTILINE)
    codes = ([line["opcode"] for line in _LINE.finditer(code) if line["opcode"]] for code in parts[1::2])
    return dict(zip(parts[::2], codes, strict=True))
