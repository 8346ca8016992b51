"""Count the SASS of attention, RMS norm and SwiGLU beside Triton's, and their traffic. Nothing is timed."""

import os
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
import triton_llm
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ptxgen import Program, Simulator, kernels
from ptxgen.diagnostics.trial import LibraryTrial
from ptxgen.diagnostics.workloads import WORKLOADS
from ptxgen.isa.chips import nearest_chip
from ptxgen.isa.targets import WARP_SIZE, get_target
from ptxgen.kernels.attention import decode_plan, prefill
from ptxgen.kernels.attention.options import Options
from ptxgen.kernels.llm.swiglu import SPAN
from ptxgen.toolchain.ptxas import assemble
from ptxgen.toolchain.sass import disassemble, opcodes_by_kernel

TARGETS = "sm_80", "sm_89", "sm_120a"
WIDTH = 4096


class Case(NamedTuple):
    title: str
    kernel: str
    head: int = 0
    add: bool = False
    fast: bool = False
    """Triton's SwiGLU with `exp2` and an approximate division, as ours has, in the place of `sigmoid`."""

    @property
    def params(self) -> dict[str, Any]:
        return {"head": self.head} if self.head else {"add": True} if self.add else {}


ATTENTION = [
    Case(f"{name[5:].title()}, head {head}", name, head)
    for name in ("fmha_prefill", "fmha_decode")
    for head in (128, 64)
]
ROWS = [
    Case("RMS norm", "rmsnorm"),
    Case("RMS norm with a residual", "rmsnorm", add=True),
    Case("SwiGLU, beside `tl.sigmoid`", "swiglu"),
    Case("SwiGLU, beside the same approximations", "swiglu", fast=True),
]


class Built(NamedTuple):
    """`work` is that of a block: its values, or a step's tiles of 16 queries by 64 keys."""

    program: Program
    warps: int
    work: float
    shared: int = 0
    constants: Any = None


class Cost(NamedTuple):
    """Instructions for a unit of work. `usual` leaves out what the loop branches round."""

    usual: float
    whole: float
    mmas: float
    registers: int
    spills: int
    built: Built


def usual_path(sass: str) -> tuple[list[str], int]:
    """The opcodes of the main loop when every forward branch within it is taken, and the length of the whole loop.

    The main loop is the shortest that holds an MMA and an `ex2`, and neither stores a result nor ends the thread.
    """
    places, lines = dict[str, int](), list[tuple[str, str | None]]()
    for label, opcode, rest in re.findall(r"^(\.L\w+):|^\s+/\*\w+\*/\s+(?:@\S+\s+)?(\w+)([^;]*);", sass, re.MULTILINE):
        if label:
            places[label] = len(lines)
        else:
            found = re.search(r"\.L\w+", rest) if opcode == "BRA" and ".DIV" not in rest else None
            lines.append((opcode, found[0] if found else None))

    def is_main(loop: range) -> bool:
        opcodes = {lines[place][0] for place in loop}
        return "MUFU" in opcodes and any(x.endswith("MMA") for x in opcodes) and not opcodes & {"STG", "EXIT"}

    loops = (range(places[target], place + 1) for place, (_, target) in enumerate(lines) if target)
    loop, path = min(filter(is_main, loops), key=len), []
    place = loop.start
    while place in loop:
        opcode, target = lines[place]
        path.append(opcode)
        place = places[target] if target and place < places[target] < loop.stop else place + 1
    return path, len(loop)


def _cost(case: Case, built: Built, target: str) -> Cost:
    assembly = assemble(built.program, get_target(target))
    ((name, opcodes),) = opcodes_by_kernel(sass := disassemble(assembly.cubin)).items()
    if case.head:
        (path, whole), unit = usual_path(sass), built.warps / built.work
        counts = len(path), whole, sum(opcode.endswith("MMA") for opcode in path)
    else:
        whole, unit = len(opcodes) - opcodes[::-1].index("EXIT"), built.warps * WARP_SIZE / built.work
        counts = whole, whole, 0
    usual, all_, mmas = (count * unit for count in counts)
    return Cost(usual, all_, mmas, assembly.usage[name].registers, assembly.usage[name].spill_bytes, built)


def ours(case: Case, target: str) -> Cost:
    program = kernels.CATALOGUE[case.kernel].build(target, **case.params)
    assert program.manifest
    assert program.manifest.block
    work: float = WIDTH if case.kernel == "rmsnorm" else SPAN
    if case.head:
        options = Options(head=case.head)
        scores = options.tile_m * prefill.step_keys(options, program.target)
        work = scores / 1024 if case.kernel == "fmha_prefill" else decode_plan.step_keys(options) / 64
    return _cost(case, Built(program, program.manifest.block[0] // WARP_SIZE, work), target)


def _configurations(case: Case) -> Iterator[tuple[Any, str, dict[str, int], int, float]]:
    """The function, its arguments' types, its constants, warps and work."""
    if case.kernel == "fmha_prefill":
        for m, n, warps in (128, 64, 8), (128, 128, 8), (128, 32, 4), (128, 64, 4), (256, 64, 8):
            sizes = {"HEADS": 32, "GROUP": 4, "HEAD": case.head, "M": m, "N": n}
            yield triton_llm.prefill, "*bf16 " * 4 + "*i32 i32 i32 fp32", sizes, warps, m * n / 1024
    elif case.kernel == "fmha_decode":
        for n, warps in (64, 2), (32, 1), (64, 1), (128, 2), (128, 4):
            sizes = {"GROUP": 4, "HEAD": case.head, "M": 16, "N": n}
            yield triton_llm.decode, "*fp32 *fp32 *bf16 *bf16 *bf16 *i32 i32 fp32", sizes, warps, n / 64
    elif case.kernel == "rmsnorm":
        for warps in 4, 8:
            yield triton_llm.rmsnorm, "*bf16 " * 5 + "fp32", {"WIDTH": WIDTH, "ADD": case.add}, warps, WIDTH
    else:
        for span, warps in (1024, 4), (2048, 2), (4096, 4):
            yield triton_llm.swiglu, "*bf16 " * 3 + "i32 i32", {"SPAN": span, "FAST": case.fast}, warps, span


def peers(case: Case, target: str) -> Iterator[Built]:
    """Those that fit in shared memory."""
    for function, types, constants, warps, work in _configurations(case):
        signature = dict(zip(function.arg_names, types.split(), strict=False))
        aligned = [
            place for place, (name, type_) in enumerate(signature.items()) if type_ != "fp32" and name != "tokens"
        ]
        hints = {(place,): [["tt.divisibility", 16]] for place in aligned}
        source = ASTSource(function, signature | dict.fromkeys(constants, "constexpr"), constants, hints)
        gpu, options = GPUTarget("cuda", get_target(target).sm, WARP_SIZE), {"num_warps": warps, "num_stages": 2}
        compiled = triton.compile(source, target=gpu, options=options)
        if compiled.metadata.shared <= get_target(target).max_shared:
            yield Built(Program(compiled.asm["ptx"]), warps, work, compiled.metadata.shared, constants | options)


@cache
def theirs(case: Case, target: str) -> Cost:
    """The fewest instructions, even of a configuration that spills."""
    return min((_cost(case, built, target) for built in peers(case, target)), key=lambda cost: cost.usual)


def _trial(case: Case, *shape: int, **params: Any) -> LibraryTrial:
    kernel, chip = kernels.CATALOGUE[case.kernel], nearest_chip(get_target("sm_120a")).with_sms(1)
    return WORKLOADS[case.kernel].job(kernel, chip, kernel.defaults | case.params | params, shape).trial(chip.target)


def agree(case: Case) -> bool:
    """Whether Triton's kernel gives the result that ours does, on the simulator."""
    sim, peer = Simulator(), next(peers(case, "sm_120a"))
    trial = _trial(case, *{"fmha_prefill": (3, 140), "fmha_decode": (140,)}.get(case.kernel, (2, WIDTH)))
    assert trial.program.manifest
    named = {**trial.launch.arguments, **trial.given}
    given: Any = [named.get(argument.name) for argument in trial.program.manifest.arguments]
    expected = trial.run(sim)["out"]
    out = np.zeros(expected.shape, np.float32 if case.kernel == "fmha_decode" else expected.dtype)
    rest, grid = {
        "fmha_prefill": ([*given[1:5], 3, 140, given[-1]], (32,)),
        "fmha_decode": ([np.zeros(32, np.float32), *given[1:5], 140, given[-1]], (1, 8)),
        "rmsnorm": ([*given[3:7], given[-1]], (2,)),
        "swiglu": ([*given[3:5], WIDTH, WIDTH], (2, WIDTH // max(1, int(peer.work)))),
    }[case.kernel]
    sim.load(peer.program).launch(out, *rest, 0, 0, grid=grid, shared=peer.shared)
    return trial.against({0: out.astype(expected.dtype)}, {0: expected}, "ours") is None


class Traffic(NamedTuple):
    bank_conflicts: int
    used: float
    """The part of all sectors moved."""
    copied: float
    """The bytes that `cp.async` brings."""
    steps: int
    long_steps: int


def traffic(case: Case, keys: int = 4096) -> Traffic:
    """Attention is that of 128 queries of one head, or of one query of four heads, to normally distributed keys."""
    sim, heads = Simulator(profile=True), {"heads": 1 if case.kernel == "fmha_prefill" else 4, "kv_heads": 1}
    shape = {"fmha_prefill": (128, keys), "fmha_decode": (keys,)}.get(case.kernel, (8, WIDTH))
    _trial(case, *shape, **heads if case.head else {}).run(sim)
    lines = sim.last_profile.values()
    return Traffic(
        sum(line.bank_conflicts for line in lines),
        sum(line.sectors_used for line in lines) / sum(line.sectors_moved for line in lines),
        32 * sum(line.sectors_used for line in lines if line.spelling.startswith("cp.async")),
        *(
            max((line.warps for line in lines if line.spelling.startswith(name)), default=0)
            for name in ("vote", "selp.f32")
        ),
    )


def _ratio(own: float, peer: float) -> str:
    return f"{own:.4g} / {peer:.4g} = {own / peer:.2f}"


def main() -> None:
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    print(
        "| Attention | Target | All | Other than MMAs | Whole loop | Registers | Triton's tile, warps, spilled bytes |"
    )
    print("|---" * 7 + "|")
    for case in ATTENTION:
        for target in TARGETS:
            own, peer = ours(case, target), theirs(case, target)
            tile = "{M}x{N}, {num_warps}".format(**peer.built.constants)
            cells = _ratio(own.usual, peer.usual), _ratio(own.usual - own.mmas, peer.usual - peer.mmas)
            rest = f"{own.whole:.4g} | {own.registers} / {peer.registers} | {tile}, {peer.spills}"
            print(f"| {case.title} | {target} | {' | '.join(cells)} | {rest} |", flush=True)
    print(f"\n| For each value | {' | '.join(TARGETS)} |\n|---|{'---|' * len(TARGETS)}")
    for case in ROWS:
        ratios = (_ratio(ours(case, target).usual, theirs(case, target).usual) for target in TARGETS)
        print(f"| {case.title} | {' | '.join(ratios)} |", flush=True)
    print("\n| Kernel | Bank conflicts | Sectors used | Long steps | Triton agrees |\n|---|---|---|---|---|")
    for case in ATTENTION + ROWS:
        seen = traffic(case)
        share = f"{seen.long_steps} of {seen.steps}" if case.head else ""
        print(f"| {case.title} | {seen.bank_conflicts} | {seen.used:.1%} | {share} | {agree(case)} |", flush=True)


if __name__ == "__main__":
    main()
