"""Count the NVFP4 GEMM's main loop in SASS, beside Triton's at the same tile, with one ptxas. Nothing is timed."""

import itertools
import re
from collections.abc import Iterator
from importlib.metadata import version

from attrs import frozen
from triton_gemm import triton_ptx

from ptxgen import Program
from ptxgen.kernels import gemm_nvfp4
from ptxgen.toolchain.ptxas import Usage, assemble
from ptxgen.toolchain.sass import MainLoop, disassemble, main_loop
from ptxgen.toolchain.tools import run_tool

# Columns of the tile: warps, and our stages.
TILES = {256: (8, 3), 128: (4, 2)}


@frozen
class Row:
    kernel: str
    loop: MainLoop
    usage: Usage


def measure(kernel: str, program: Program) -> Row:
    assembly = assemble(program)
    (usage,) = assembly.usage.values()
    return Row(kernel, main_loop(disassemble(assembly.cubin)), usage)


def ours(tile_n: int) -> Row:
    stages = TILES[tile_n][1]
    return measure(
        f"ptxgen, {stages} stages", gemm_nvfp4.build("sm_120a", tile_n=tile_n, stages=stages, out_dtype="f32")
    )


def peers(tile_n: int) -> Iterator[Row]:
    for interleaved, stages in itertools.product((False, True), (2, 3, 4)):
        name = f"Triton, {stages} stages, {'interleaved' if interleaved else 'plain'} scales"
        yield measure(name, Program(triton_ptx(tile_n, TILES[tile_n][0], stages, interleaved)))


def main() -> None:
    ptxas = re.findall(r"V([\d.]+)", run_tool("ptxas", "--version", folder=".").stdout)[0]
    print(f"sm_120a, ptxas {ptxas}, Triton {version('triton')}. Counts of SASS, not times.\n")
    print("| Tile | Kernel | MMAs | Others | Others per MMA | Registers | Spill bytes |\n" + "|---" * 7 + "|")
    mixes = []
    for tile_n in TILES:
        rows = [ours(tile_n), *peers(tile_n)]
        for row in rows:
            loop, usage = row.loop, row.usage
            cells = loop.mmas, loop.others, f"{loop.others_per_mma:.2f}", usage.registers, usage.spill_bytes
            print(f"| 128x{tile_n}x128 | {row.kernel} |", *(f"{cell} |" for cell in cells))
        best = min(rows[1:], key=lambda row: (row.usage.spill_bytes > 0, row.loop.others_per_mma))
        for row in (rows[0], best):
            mix = ", ".join(f"{count} {opcode}" for opcode, count in row.loop.mix.most_common())
            mixes.append(f"128x{tile_n}x128, {row.kernel}: {mix}")
    print("", *mixes, sep="\n")


if __name__ == "__main__":
    main()
