"""Reading the machine code that ptxas makes."""

import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from attrs import frozen

from ptxgen.errors import ToolError
from ptxgen.toolchain.tools import run_tool

_LINE = re.compile(r"^(?P<label>\.L\w+):|^\s+/\*\w+\*/\s+(?:@\S+\s+)?(?P<opcode>\w+)(?P<rest>[^;]*);", re.MULTILINE)


@frozen
class MainLoop:
    """A loop of SASS, with each instruction as its opcode and the rest of its text."""

    instructions: Sequence[tuple[str, str]]

    @property
    def mix(self) -> Counter[str]:
        return Counter(opcode for opcode, _ in self.instructions)

    @property
    def shared_bytes(self) -> int:
        """The bytes that a thread loads from shared memory in one iteration, without what `wgmma` reads."""
        return sum(_loaded_bytes(opcode, rest) for opcode, rest in self.instructions)

    @property
    def leads(self) -> list[int]:
        """For each `ldmatrix`, the number of MMAs that are issued between it and the first use of what it loads."""
        found = []
        for position, (opcode, rest) in enumerate(self.instructions):
            if opcode == "LDSM":
                first, lead = _registers(rest)[0], 0
                loaded = set(range(first, first + _loaded_bytes(opcode, rest) // 4))
                for later, operands in [*self.instructions[position + 1 :], *self.instructions[:position]]:
                    if loaded & set(_registers(operands)[1:]):
                        break
                    lead += later.endswith("MMA")
                found.append(lead)
        return found

    @property
    def mmas(self) -> int:
        return sum(count for opcode, count in self.mix.items() if opcode.endswith("MMA"))

    @property
    def others(self) -> int:
        return self.mix.total() - self.mmas

    @property
    def others_per_mma(self) -> float:
        return self.others / self.mmas


def _registers(operands: str) -> list[int]:
    return [int(number) for number in re.findall(r"\bR(\d+)", operands)]


def _loaded_bytes(opcode: str, rest: str) -> int:
    last = rest.partition(" ")[0].rpartition(".")[2]
    if opcode == "LDSM":
        return 4 * {"4": 4, "2": 2}.get(last, 1)
    return (int(last.lstrip("US")) // 8 if re.fullmatch(r"[US]?\d+", last) else 4) if opcode == "LDS" else 0


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input.cubin").write_bytes(cubin)
        done = run_tool("nvdisasm", "--print-code", "input.cubin", folder=folder)
    if done.returncode:
        raise ToolError(f"nvdisasm failed:\n{done.stderr.strip()}")
    return done.stdout


def loops_in(sass: str) -> list[MainLoop]:
    """Return every loop of a kernel's SASS: each stretch from a label to a branch back to it."""
    instructions: list[tuple[str, str]] = []
    starts: dict[str, int] = {}
    loops = []
    for line in _LINE.finditer(sass):
        if line["label"]:
            starts[line["label"]] = len(instructions)
            continue
        instructions.append((line["opcode"], line["rest"]))
        destination = re.search(r"\.L\w+(?=\))", line["rest"])
        if line["opcode"] == "BRA" and destination and destination[0] in starts:
            loops.append(MainLoop(instructions[starts[destination[0]] :]))
    return loops


def main_loop(sass: str) -> MainLoop:
    """Return the shortest loop that holds an MMA."""
    if not (loops := [loop for loop in loops_in(sass) if loop.mmas]):
        raise ToolError("The SASS has no loop with an MMA in it.")
    return min(loops, key=lambda loop: len(loop.instructions))


def code_by_kernel(sass: str) -> dict[str, str]:
    _, *parts = re.split(r"^\.text\.(\S+):$", sass, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def opcodes_by_kernel(sass: str) -> dict[str, list[str]]:
    codes = code_by_kernel(sass).items()
    return {name: [line["opcode"] for line in _LINE.finditer(code) if line["opcode"]] for name, code in codes}
