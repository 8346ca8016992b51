"""Count the GEMV's SASS for each weight, and the bytes that it keeps in flight. Nothing is timed."""

import argparse
import math

from ptxgen.isa.chips import Chip, get_chip
from ptxgen.kernels.gemm.choice import gemm_launches
from ptxgen.kernels.gemv.launches import launch_of, plans_for
from ptxgen.kernels.launch import Launch
from ptxgen.kernels.product import Product
from ptxgen.toolchain.occupancy import resident_blocks
from ptxgen.toolchain.ptxas import Usage, assemble
from ptxgen.toolchain.sass import disassemble, main_loop

KINDS = {
    "NVFP4": "nvfp4",
    "MXFP4": "mxfp4",
    "int4, groups of 32": "int4",
    "int4, groups of 128 with zero points": "q4f,granularity=128,scale=f16,zero_point=true",
    "fp8, blocks": "fp8_block",
    "int8": "int8",
    "bf16": "bf16",
}
QWEN3_8B = {
    "norm, qkv": {"n": 6144, "depth": 4096, "norm": True},
    "o, residual": {"n": 4096, "depth": 4096, "residual": "bf16"},
    "norm, gate and up": {"n": 12288, "depth": 4096, "norm": True, "gated": True, "activation": "silu"},
    "down, residual": {"n": 4096, "depth": 12288, "residual": "bf16"},
    "norm, head": {"n": 151936, "depth": 4096, "norm": True},
}
ISSUED_PER_CLOCK = 128
"""An SM's four schedulers each issue one instruction of 32 threads."""


def counted(launch: Launch, chip: Chip, rows: int) -> tuple[float, Usage]:
    """Return the main loop's instructions for each eight weights. An MMA takes eight from a thread for eight rows."""
    assembly = assemble(launch.build(chip.target))
    loop = main_loop(disassemble(assembly.cubin))
    return len(loop.instructions) * math.ceil(rows / 8) / loop.mmas, assembly.usage[launch.kernel.name]


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_heading(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_kinds(chip: Chip) -> None:
    print_heading("Weights", "1 row", "16 rows", "GEMM, 1 row", "Budget", "Registers", "KiB in flight")
    for title, kind in KINDS.items():
        products = [Product(m=m, n=24576, depth=4096, b=kind) for m in (1, 16)]
        plans = [plans_for(product, chip, indexed=False)[0] for product in products]
        counts = [counted(launch_of(plan, each), chip, each.m) for plan, each in zip(plans, products, strict=True)]
        gemm, _ = counted(gemm_launches(products[0], chip)[0], chip, 1)
        bytes_per_clock = chip.memory_gb_per_s / chip.gigahertz / chip.sms
        eights = plans[0].step * 32 / 8 * bytes_per_clock / plans[0].stage_bytes
        registers = ", ".join(f"{usage.registers}" + " (spills)" * bool(usage.spill_bytes) for _, usage in counts)
        in_flight = ", ".join(f"{plan.ring_bytes >> 10}" for plan in plans)
        print_row(title, *(count for count, _ in counts), gemm, round(ISSUED_PER_CLOCK / eights), registers, in_flight)


def print_layers(chip: Chip, kind: str, rows: int) -> None:
    print(f"\nQwen3-8B in {kind}, m = {rows}.\n")
    print_heading("Product", "N x K", "Blocks", "Tiles each", "Blocks that fit an SM", "KiB in flight per SM")
    for title, fields in QWEN3_8B.items():
        product = Product(m=rows, b=kind, **fields)  # type: ignore[arg-type]
        plan = plans_for(product, chip, indexed=False)[0]
        _, usage = counted(launch := launch_of(plan, product), chip, rows)
        fit, blocks = resident_blocks(chip.target, usage.registers, plan.threads, plan.shared_bytes), launch.grid[0]
        in_flight = plan.ring_bytes * min(fit, math.ceil(blocks / chip.sms)) >> 10
        print_row(title, f"{product.n}x{product.depth}", blocks, plan.options.tiles, fit, in_flight)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="h100", help="The chip to plan for.")
    parser.add_argument("--weights", default="nvfp4", help="The scheme of the second table.")
    parser.add_argument("--rows", type=int, default=1, choices=range(1, 17), metavar="1..16")
    options = parser.parse_args()
    gpu = get_chip(options.gpu)
    print(f"{gpu.name}, 24576x4096. SASS instructions for each eight weights; counts, not times.\n")
    print_kinds(gpu)
    print_layers(gpu, options.weights, options.rows)
