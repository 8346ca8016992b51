"""Count what the casts, RMS norm and SwiGLU ask of an H100's SMs at the rate of a large copy. Nothing is timed."""

import math
import sys
from collections import Counter
from typing import NamedTuple

from ptxgen.formats import get_scheme
from ptxgen.isa.chips import get_chip
from ptxgen.kernels.cast.plan import dequantize_launch, quantize_launch
from ptxgen.kernels.launch import Launch
from ptxgen.kernels.llm import launches
from ptxgen.toolchain.occupancy import resident_blocks
from ptxgen.toolchain.ptxas import assemble
from ptxgen.toolchain.sass import disassemble, opcodes_by_kernel

CHIP = get_chip("h100")
COPY_RATE = 0.9 * CHIP.memory_gb_per_s * 1e9
"""In bytes a second. A large copy is taken to reach nine tenths of the memory's peak."""
SHAPE = 16384, 7168

_INTEGER = "LOP3 PLOP3 SHF PRMT IADD3 VIADD LEA MOV SEL FSEL ISETP FSETP HSETP2 HSET2 FMNMX HMNMX2 VIMNMX F2FP I2FP"
PIPES = {"issue": (128, None), "ALU": (64, _INTEGER.split()), "XU": (16, ["MUFU", "F2F", "F2I", "I2F", "FCHK"])}
"""The threads that an SM serves in a clock, from the CUDA Programming Guide's table of throughputs, and the opcodes."""


class Case(NamedTuple):
    title: str
    launch: Launch
    read: float
    """The bytes that are read for each value."""
    written: float


def _bytes(kind: str) -> float:
    if kind in ("bf16", "f32"):
        return 2 if kind == "bf16" else 4
    scheme = get_scheme(kind)
    down, across = scheme.granularity
    return scheme.values.bits / 8 + scheme.scale_bytes / (down or SHAPE[0]) / (across or SHAPE[1])


def _cast(title: str, source: str, to: str) -> Case:
    if to == "bf16":
        launch = dequantize_launch(get_scheme(source), to, SHAPE)
    else:
        launch = quantize_launch(get_scheme(to), source, SHAPE, get_scheme(to).two_level)
    return Case(title, launch, _bytes(source), _bytes(to))


_FP8, _FP4 = "e4m3,granularity=128,recipe=tilekernels", "e2m1,granularity=32,recipe=tilekernels"
CASES = [
    _cast("per token, bf16 to e4m3", "bf16", _FP8),
    _cast("per token, bf16 to e2m1", "bf16", _FP4),
    _cast("per token, e4m3 to e2m1", _FP8, _FP4),
    _cast("per token, e2m1 to e4m3", _FP4, _FP8),
    _cast("per block, bf16 to e4m3", "bf16", "e4m3,granularity=128x128,recipe=tilekernels"),
    _cast("per channel, bf16 to e4m3", "bf16", "e4m3,granularity=128x1,recipe=tilekernels"),
    *(_cast(f"bf16 to {name}", "bf16", name) for name in ("nvfp4", "mxfp4", "mxfp8", "fp8_token")),
    *(_cast(f"{name} to bf16", name, "bf16") for name in ("nvfp4", "mxfp8")),
    Case("RMS norm", launches.rmsnorm(*SHAPE), 2, 2),
    Case("SwiGLU", launches.swiglu(*SHAPE), 4, 2),
]


class Demand(NamedTuple):
    per_value: Counter[str]
    """Each opcode's count for one value. Every instruction up to the last exit counts once."""
    busy: dict[str, float]
    """The share of each pipe's time."""
    registers: int
    in_flight: float
    """The bytes that the blocks resident on an SM ask for before they use any."""


def demand(case: Case) -> Demand:
    program = case.launch.build(CHIP.target)
    assembly, manifest = assemble(program, CHIP.target), program.manifest
    assert manifest
    assert manifest.block
    ((name, opcodes),) = opcodes_by_kernel(disassemble(assembly.cubin)).items()
    threads, blocks = manifest.block[0], math.prod(case.launch.grid)
    values = math.prod(SHAPE) / blocks
    counts = Counter(opcodes[: len(opcodes) - opcodes[::-1].index("EXIT")])
    per_value = Counter({opcode: count * threads / values for opcode, count in counts.items()})
    per_clock = COPY_RATE / (case.read + case.written) / (CHIP.sms * CHIP.gigahertz * 1e9)
    busy = {
        pipe: per_clock * sum(per_value[opcode] for opcode in members or per_value) / rate
        for pipe, (rate, members) in PIPES.items()
    }
    registers = assembly.usage[name].registers
    resident = resident_blocks(CHIP.target, registers, threads, manifest.dynamic_shared)
    return Demand(per_value, busy, registers, resident * values * case.read)


def main(words: list[str]) -> None:
    """With words, only the cases whose titles have them, each with its opcodes."""
    print(f"| Kernel | SASS for each value | {' | '.join(PIPES)} | Registers | KiB in flight |\n{'|---' * 7}|")
    for case in (case for case in CASES if all(word in case.title for word in words)):
        per_value, busy, registers, in_flight = demand(case)
        shares = " | ".join(f"{share:.0%}" for share in busy.values())
        print(
            f"| {case.title} | {per_value.total():.1f} | {shares} | {registers} | {in_flight / 1024:.0f} |", flush=True
        )
        if words:
            print(", ".join(f"{opcode} {count:.2f}" for opcode, count in per_value.most_common(16)))


if __name__ == "__main__":
    main(sys.argv[1:])
