"""Count the SASS of attention's main loops on sm_90a, prefill's beside Triton's. Nothing is timed."""

import os
from collections import Counter
from typing import Any, NamedTuple

import triton
import triton_attention
from bench_llm import usual_path
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ptxgen import Program, kernels
from ptxgen.isa.targets import WARP_SIZE, get_target
from ptxgen.kernels.attention.decode_plan import warp_keys
from ptxgen.kernels.attention.hopper_plan import Plan
from ptxgen.kernels.attention.options import Options
from ptxgen.toolchain.ptxas import assemble
from ptxgen.toolchain.sass import disassemble

TARGET = get_target("sm_90a")
KEYS = 128
COLUMNS = {
    "`wgmma`": ["HGMMA"],
    "`ex2`": ["MUFU"],
    "Multiply, add": ["FFMA", "FADD", "FMUL"],
    "Maximum": ["FMNMX", "SHFL"],
    "Convert": ["F2FP"],
}
PREFILL: list[dict[str, Any]] = [
    {"head": 128, "multicast": True},
    {"head": 128, "page_size": 16, "queries": "packed"},
    {"head": 64},
    {"head": 64, "causal": False, "tile_m": 192, "overlap": False},
    {"head": 256, "multicast": True},
]


class Step(NamedTuple):
    """A warp's instructions for its 16 queries and 128 keys, by opcode."""

    mix: dict[str, float]
    spills: int
    warnings: str

    @property
    def total(self) -> float:
        return sum(self.mix.values())


def _step(program: Program, scores_per_trip: float) -> Step:
    assembly = assemble(program, TARGET)
    (usage,), mix = assembly.usage.values(), Counter(usual_path(disassemble(assembly.cubin))[0])
    scaled = {opcode: count * 16 * KEYS / scores_per_trip for opcode, count in mix.items()}
    return Step(scaled, usage.spill_bytes, assembly.warnings)


def ours(**params: Any) -> Step:
    plan = Plan.of(Options(**params))
    program = kernels.attention_prefill_wgmma.build(TARGET, **params)
    return _step(program, 16 * plan.step * (1 + plan.overlap))


def theirs(head: int) -> tuple[Step, str]:
    """The configuration with the fewest instructions, of those that fit and do not spill, and its name."""
    found = []
    for rows, keys, warps in (128, 128, 8), (128, 64, 8), (128, 64, 4):
        types = ["*bf16", *(f"tensordesc<bf16[{n},{head}]>" for n in (rows, keys, keys)), "i32", "fp32"]
        function, constants = triton_attention.prefill, {"HEAD": head, "M": rows, "N": keys}
        signature = dict(zip(function.arg_names, types + ["constexpr"] * 3, strict=True))
        source = ASTSource(function, signature, constants, {(0,): [["tt.divisibility", 16]]})
        gpu, options = GPUTarget("cuda", TARGET.sm, WARP_SIZE), {"num_warps": warps, "num_stages": 2}
        compiled = triton.compile(source, target=gpu, options=options)
        step = _step(Program(compiled.asm["ptx"]), rows * keys / warps)
        if compiled.metadata.shared <= TARGET.max_shared and not step.spills:
            found.append((step, f"{rows}x{keys}, {warps} warps"))
    return min(found, key=lambda each: each[0].total)


def _row(title: str, step: Step) -> str:
    counts = [sum(step.mix.get(opcode, 0) for opcode in opcodes) for opcodes in COLUMNS.values()]
    cells = (f"{count:.0f}" for count in (step.total, *counts, step.total - sum(counts)))
    return f"| {title} | {' | '.join(cells)} |" + f" {step.spills} bytes spilled. {step.warnings}" * any(step[1:])


def main() -> None:
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    print(f"| Prefill | All | {' | '.join(COLUMNS)} | Other |\n{'|---' * (3 + len(COLUMNS))}|")
    for head in 128, 64, 256:
        for params in (params for params in PREFILL if params["head"] == head):
            print(_row(", ".join(f"{name}={value}" for name, value in params.items()), ours(**params)), flush=True)
        step, name = theirs(head)
        print(_row(f"Triton, head={head}, {name}", step), flush=True)
    print("\n| Decode, for each KiB of cache | Contiguous | Paged |\n|---|---|---|")
    cache: Any
    for cache in "same", "e4m3", "nvfp4":
        options, cells = Options(cache=cache), []
        size = 2 * warp_keys(options) * (options.row_bytes + 8 * (cache == "nvfp4")) / 1024
        for page_size in 0, 16:
            program = kernels.attention_decode.build(TARGET, cache=cache, page_size=page_size, scale_align=8)
            cells.append(f"{len(usual_path(disassemble(assemble(program).cubin))[0]) / size:.0f}")
        print(f"| {cache} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
