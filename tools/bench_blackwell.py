"""Count the loop that issues each `tcgen05` GEMM's MMAs in SASS, beside Triton's, by one ptxas. Nothing is timed."""

import triton_gemm
from triton_gemm import KINDS, Config

from ptxgen import Program
from ptxgen.kernels import CATALOGUE
from ptxgen.toolchain.ptxas import assemble
from ptxgen.toolchain.sass import disassemble, main_loop

STAGE_ROW_BITS = 1024


def count(program: Program) -> str:
    """Return the number of instructions in one step of four MMAs, with any spills."""
    assembly = assemble(program)
    loop, spills = main_loop(disassemble(assembly.cubin)), sum(each.spill_bytes for each in assembly.usage.values())
    return f"{4 * len(loop.instructions) / loop.mmas:g}" + f" ({spills} bytes spilled)" * bool(spills)


if __name__ == "__main__":
    print("| Operands | Tile | ptxgen, pair | ptxgen, one block | Triton, specialised warps | Triton |")
    print("|---" * 6 + "|")
    for kind in ("nvfp4", "mxfp4", "mxfp8", "fp8", "bf16"):
        kernel, depth = CATALOGUE[f"gemm_{kind}"], STAGE_ROW_BITS // KINDS[kind].bits
        ours = [kernel.build("sm_100a", pipeline="tcgen05", cluster_m=blocks, store="tma") for blocks in (2, 1)]
        configs = [Config(128, 256, depth, 3, tma=True, specialised=each) for each in (True, False)]
        theirs = [Program(triton_gemm.compiled(kind, 100, config)[0]) for config in configs]
        print("|", " | ".join([kind, f"128x256x{depth}", *map(count, ours + theirs)]), "|", flush=True)
