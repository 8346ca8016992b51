"""What ptxas made of each kernel of a program, and how many of its blocks fit on an SM."""

import math
from collections import Counter

from attrs import frozen

from ptxgen.ir import nodes
from ptxgen.ir.program import Program
from ptxgen.isa.targets import WARP_SIZE, Target
from ptxgen.toolchain.occupancy import resident_blocks
from ptxgen.toolchain.ptxas import Usage, assemble
from ptxgen.toolchain.sass import MainLoop, code_by_kernel, disassemble, loops_in, main_loop, opcodes_by_kernel


@frozen
class Census:
    """One kernel's resources, main loop and occupancy. Without `threads` there is no occupancy.

    `loop` is the shortest loop that has an MMA or, if none has, the longest loop.
    """

    usage: Usage
    shared_bytes: int
    threads: int | None
    blocks_per_sm: int | None
    occupancy: float | None
    """The resident warps, as a fraction of the most that an SM holds."""
    whole: Counter[str]
    loop: MainLoop | None


def _loop(code: str) -> MainLoop | None:
    loops = [loop for loop in loops_in(code) if len(loop.instructions) > 1]  # Each kernel ends in a branch to itself.
    if any(loop.mmas for loop in loops):
        return main_loop(code)
    return max(loops, key=lambda loop: len(loop.instructions), default=None)


def take_census(
    program: Program, gpu: Target | None = None, threads: int | None = None, dynamic_shared: int | None = None
) -> dict[str, Census]:
    """Assemble a program, and return each kernel's census by name.

    `threads` and `dynamic_shared` default to what the kernel declares.
    """
    assembly, target, manifest = assemble(program, gpu), gpu or program.target, program.manifest
    sass, found = disassemble(assembly.cubin), {}
    codes, opcodes = code_by_kernel(sass), opcodes_by_kernel(sass)
    for name, usage in assembly.usage.items():
        tuning = dict((entry := program.entry(name)).tuning)
        declared = next((math.prod(tuning[key]) for key in ("reqntid", "maxntid") if key in tuning), None)
        dynamic = dynamic_shared if dynamic_shared is not None else manifest.dynamic_shared if manifest else 0
        shared, count = nodes.lay_out(program.shared_variables(entry))[1] + dynamic, threads or declared
        blocks = count and resident_blocks(target, usage.registers, count, shared)
        occupancy = count and (blocks or 0) * -(-count // WARP_SIZE) * WARP_SIZE / target.threads_per_sm
        whole = Counter(opcode for opcode in opcodes[name] if opcode != "NOP")
        found[name] = Census(usage, shared, count, blocks, occupancy, whole, _loop(codes[name]))
    return found
