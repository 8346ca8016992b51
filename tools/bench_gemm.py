"""Count the GEMMs' main loops in SASS beside Triton's and any other PTX, all by one ptxas. Nothing is timed."""

import argparse
import itertools
import re
import statistics
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import triton_gemm
from attrs import frozen
from triton_gemm import KINDS, Config

from ptxgen import Program
from ptxgen.errors import PtxgenError
from ptxgen.isa.chips import get_chip
from ptxgen.isa.targets import get_target
from ptxgen.kernels import CATALOGUE
from ptxgen.kernels.gemm.choice import candidates
from ptxgen.kernels.gemm.kernel import launch_of
from ptxgen.kernels.gemm.model import estimate
from ptxgen.kernels.gemm.options import Operation
from ptxgen.kernels.gemm.plan import Problem
from ptxgen.toolchain.ptxas import Usage, assemble
from ptxgen.toolchain.sass import MainLoop, code_by_kernel, disassemble, loops_in, main_loop
from ptxgen.toolchain.tools import run_tool

CASES = [
    *((kind, "sm_120a") for kind in KINDS),
    ("bf16", "sm_90a"),
    ("fp8", "sm_90a"),
    ("bf16", "sm_80"),
]
HOPPER = [
    ("bf16", ("bf16", "bf16"), [(8192, 8192, 8192), (512, 4096, 4096), (128, 6144, 4096)]),
    ("int8", ("int8", "int8"), [(8192, 8192, 8192)]),
    ("fp8, row scales", ("fp8_token", "fp8_token"), [(8192, 8192, 8192)]),
    ("fp8, block scales", ("e4m3,granularity=128", "fp8_block"), [(4096, 7168, 4096), (128, 7168, 4096)]),
    ("bf16 by NVFP4", ("bf16", "nvfp4"), [(2048, 24576, 4096), (256, 24576, 4096), (64, 24576, 4096)]),
]
QWEN3_8B = {"qkv": (6144, 4096), "o": (4096, 4096), "gate and up": (24576, 4096), "down": (4096, 12288)}


@frozen
class Row:
    """`producer` is the length of the loop of a warp that only copies, shared among the warps that multiply."""

    kernel: str
    tile: str
    loop: MainLoop
    usage: Usage
    producer: float = 0

    def __str__(self) -> str:
        loop, leads = self.loop, self.loop.leads
        others = f"{loop.others_per_mma:.2f}" + f" ({(loop.others + self.producer) / loop.mmas:.2f})" * bool(
            self.producer
        )
        cells = loop.mmas, others, f"{loop.shared_bytes / loop.mmas:.2f}", statistics.median_low(leads) if leads else ""
        return " | ".join(map(str, [self.kernel, self.tile, *cells, self.usage.registers, self.usage.spill_bytes]))


def measure(kernel: str, tile: str, program: Program, warps: int = 0) -> Iterator[Row]:
    assembly = assemble(program)
    for name, code in code_by_kernel(disassemble(assembly.cubin)).items():
        loops = loops_in(code)
        if name in assembly.usage and any(loop.mmas for loop in loops):
            copying = [len(loop.instructions) for loop in loops if warps and loop.mix["UTMALDG"] and not loop.mmas]
            yield Row(kernel, tile, main_loop(code), assembly.usage[name], min(copying, default=0) / max(1, warps))


def ours(kind: str, target: str, **params: str | int) -> Row:
    program = CATALOGUE[f"gemm_{kind}"].build(target, **params)
    assert program.manifest
    assert program.manifest.block
    chosen = program.manifest.params
    name = "ptxgen, {pipeline}, {stages} stages".format(**chosen) + ", fast sums" * bool(chosen["fast_sums"])
    tile = "{tile_m}x{tile_n}x{tile_k}".format(**chosen)
    return next(
        measure(name, tile, program, program.manifest.block[0] // 32 - 4 if chosen["pipeline"] != "cp_async" else 0)
    )


def configs(kind: str, sm: int) -> Iterator[Config]:
    bits, group = KINDS[kind].bits, KINDS[kind].group
    loads = [(True, False), *[(False, False)] * bool(group), *[(True, True)] * (sm >= 90)]
    for tile, row_bits, stages, load in itertools.product(
        [(128, 128), (128, 256), (256, 128)], (512, 1024), (2, 3, 4), loads
    ):
        if row_bits // bits >= 4 * group or not load[0]:
            yield Config(*tile, row_bits // bits, stages, *load)


def triton(kind: str, target: str, config: Config) -> Row | None:
    """None where it does not fit in shared memory."""
    ptx, shared = triton_gemm.compiled(kind, get_target(target).sm, config)
    loads = "TMA" if config.tma else "pointers" + ", plain scales" * (not config.interleaved)
    name, tile = f"Triton, {loads}, {config.stages} stages", "x".join(map(str, config[:3]))
    return next(measure(name, tile, Program(ptx))) if shared <= get_target(target).max_shared else None


def best_of_triton(kind: str, target: str, tile: str) -> list[Row]:
    """The leanest with no spills, and the leanest at a tile."""
    rows = [row for config in configs(kind, get_target(target).sm) if (row := triton(kind, target, config))]
    if "GMMA" in "".join(rows[0].loop.mix):  # An instruction's work goes with the tile.
        rows = [row for row in rows if row.tile == tile]
    rows.sort(key=lambda row: (row.usage.spill_bytes > 0, row.loop.others_per_mma))
    return rows[:1] + [row for row in rows if row.tile == tile][: rows[0].tile != tile]


def print_loops(kinds: list[str], peers: list[Path]) -> None:
    given = [row for path in peers for row in measure(path.name, "", Program.read(path))]
    ptxas = re.findall(r"V([\d.]+)", run_tool("ptxas", "--version", folder=".").stdout)[0]
    print(f"ptxas {ptxas}, Triton {version('triton')}. Counts of SASS, not times.\n")
    print("| Case | Kernel | Tile | MMAs | Others per MMA | Shared bytes per MMA | Lead | Registers | Spill bytes |")
    print("|---" * 9 + "|")
    for kind, target in (case for case in CASES if case[0] in kinds):
        own = [ours(kind, target)]
        own += [ours(kind, target, pipeline="cp_async")] if kind == "nvfp4" else []
        own += [ours(kind, target, fast_sums=True)] if (kind, target) == ("fp8", "sm_90a") else []
        for row in [*own, *best_of_triton(kind, target, own[-1].tile)]:
            print(f"| {kind}, {target} | {row} |", flush=True)
    for row in given:
        print(f"| given | {row} |")


def print_hopper() -> None:
    """What `ops.matmul` picks on an H100, with the SASS of that kernel's main loop."""
    print(
        "\n| Operands | M x N x K | Tile | Stages | Cluster | Tiles | Others per `wgmma` | Spill bytes |\n"
        + "|---" * 8
        + "|"
    )
    for title, (a, b), shapes in HOPPER:
        for shape in shapes:
            best = candidates(Operation(a=a, b=b), Problem(*shape), get_chip("h100"))[0]
            config, program = best.plan.config, launch_of(best).build("sm_90a")
            row = next(measure(title, f"{config.tile_m}x{config.tile_n}x{config.tile_k}", program))
            tiles = f"{best.tiles}" + f", {best.split_tiles} split" * bool(best.split_tiles)
            cells = title, "x".join(map(str, shape)), row.tile, config.stages, f"{config.cluster_m}x{config.cluster_n}"
            print("|", *(f"{x} |" for x in [*cells, tiles, f"{row.loop.others_per_mma:.1f}", row.usage.spill_bytes]))


def print_choices() -> None:
    """What `ops.matmul` picks, by the model."""
    chip, problems = get_chip("rtx5090"), {"": [Problem(2048, 2048, 1024), Problem(4096, 4096, 4096)]}
    problems |= {name: [Problem(m, *sides) for m in (32, 2048)] for name, sides in QWEN3_8B.items()}
    print(f"\nModelled for NVFP4 on {chip.name}; not measured.\n")
    print(
        "| Layer | M x N x K | Tile | Blocks | Tiles split along K | Wave fill | Binds | Modelled µs |\n"
        + "|---" * 8
        + "|"
    )
    for name, problem in ((key, each) for key in problems for each in problems[key]):
        best = candidates(Operation(a="nvfp4", b="nvfp4"), problem, chip)[0]
        found, options = estimate(best, chip), best.plan.config
        cells = name, "x".join(map(str, problem[:3])), f"{options.tile_m}x{options.tile_n}x{options.tile_k}", best.grid
        print(
            "|",
            *(
                f"{x} |"
                for x in [
                    *cells,
                    f"{best.split_tiles} of {best.tiles}",
                    f"{found.wave_fill:.0%}",
                    found.binds,
                    f"{found.total:.1f}",
                ]
            ),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", type=Path, metavar="PEER.ptx", help="another peer's PTX")
    parser.add_argument("--kinds", nargs="*", choices=list(KINDS), default=list(KINDS))
    options = parser.parse_args()
    try:
        print_loops(options.kinds, options.peers)
    except PtxgenError as error:
        parser.exit(2, error.render() + "\n")
    print_hopper()
    print_choices()
