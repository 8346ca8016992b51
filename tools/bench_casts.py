"""Count the SASS of each cast beside Triton's, and its memory traffic on the simulator. Nothing is timed."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
import triton_casts
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ptxgen import Program, Simulator, ops
from ptxgen.formats import Scheme, get_scheme, to_numpy
from ptxgen.isa.targets import get_target
from ptxgen.kernels.cast import dequantize, quantize
from ptxgen.kernels.cast.plan import dequantize_launch, quantize_launch
from ptxgen.kernels.launch import Launch
from ptxgen.toolchain.ptxas import assemble
from ptxgen.toolchain.sass import disassemble, opcodes_by_kernel

TARGETS = "sm_80", "sm_90a", "sm_120a"
SHAPE = 256, 4096
TENSOR_SCALE = 0.01

_BY_TOKEN = "{},granularity={},recipe=tilekernels{}"


class Case(NamedTuple):
    """`source` is a float type, or narrow floats in blocks of 32x32; None is the cast back to bf16."""

    title: str
    text: str
    source: str | None = "bf16"

    @property
    def scheme(self) -> Scheme:
        return get_scheme(self.text)

    @property
    def quantised(self) -> str | None:
        return f"{self.source},granularity=32x32" if self.source in ("e4m3", "e2m1") else None

    @property
    def launch(self) -> Launch:
        if self.source is None:
            return dequantize_launch(self.scheme, "bf16", SHAPE)
        return quantize_launch(self.scheme, self.quantised or self.source, SHAPE, self.scheme.two_level)


CASES = [
    *(Case(f"bf16 to {name}", name) for name in ("nvfp4", "mxfp4", "mxfp8", "fp8_token", "fp8_block", "int8", "int4")),
    Case("f32 to nvfp4", "nvfp4", "f32"),
    Case("per token, bf16 to e4m3", _BY_TOKEN.format("e4m3", 128, "")),
    Case("per token, bf16 to e2m1", _BY_TOKEN.format("e2m1", 32, "-pow2")),
    Case("per token, e4m3 to e2m1", _BY_TOKEN.format("e2m1", 32, "-pow2"), "e4m3"),
    Case("per token, e2m1 to e4m3", _BY_TOKEN.format("e4m3", 128, "-pow2"), "e2m1"),
    Case("per block, bf16 to e4m3", _BY_TOKEN.format("e4m3", "128x128", "")),
    Case("per channel, bf16 to e4m3", _BY_TOKEN.format("e4m3", "128x1", "")),
    *(Case(f"{name} to bf16", name, None) for name in ("nvfp4", "mxfp4", "mxfp8", "fp8_block", "int8", "int4")),
]


class Cost(NamedTuple):
    per_value: float
    spills: int


def _cost(program: Program, target: str, values_per_thread: float) -> Cost:
    """Every instruction up to the last exit counts once. What follows it is the rare path of a division."""
    assembly = assemble(program, get_target(target))
    ((name, opcodes),) = opcodes_by_kernel(disassemble(assembly.cubin)).items()
    return Cost((len(opcodes) - opcodes[::-1].index("EXIT")) / values_per_thread, assembly.usage[name].spill_bytes)


def _program(case: Case, target: str) -> Program:
    return case.launch.build(target)


def ours(case: Case, target: str) -> Cost:
    tile = (quantize if case.source else dequantize).tile_of(**case.launch.params)
    return _cost(_program(case, target), target, tile.rows * tile.columns / tile.threads)


class _Peer(NamedTuple):
    program: Program
    rows: int
    columns: int
    warps: int
    shared: int


def _peers(case: Case, target: str) -> Iterator[_Peer]:
    """In a few tilings, each with 64 values for a thread as ours have."""
    scheme, sm = case.scheme, get_target(target).sm
    down, group = scheme.granularity[0] or 0, scheme.granularity[1] or SHAPE[1]
    scales = "*fp32" if scheme.scale == "f32" else "*u8"
    constants = {"VALUE": scheme.value, "RECIPE": scheme.recipe, "DOWN": down, "GROUP": group, "NATIVE": sm >= 100}
    constants["INTERLEAVED"] = scheme.layout == "interleaved"
    if case.source is None:
        function, types = triton_casts.dequantize, ["*bf16", "*u8", scales, "*fp32", *["i32"] * 3]
    else:
        x = {"bf16": "*bf16", "f32": "*fp32"}.get(case.source, "*u8")
        function, types = triton_casts.quantize, ["*u8", scales, "*fp32", x, "*fp32", *["i32"] * 4]
        constants["SOURCE"] = case.source if case.quantised else ""
    widths = {max(group, width) for width in ((64, 128) if down > 1 else (64, 256, 1024))}
    for columns in sorted(widths):
        rows = max(down, 8192 // columns)
        given, warps = constants | {"ROWS": rows, "COLUMNS": columns}, rows * columns // 2048
        signature = dict(zip(function.arg_names, types, strict=False)) | dict.fromkeys(given, "constexpr")
        hints = {(position,): [["tt.divisibility", 16]] for position in range(len(types))}
        with contextlib.suppress(triton.CompilationError):  # It has no e4m3 before sm_89.
            source, gpu = ASTSource(function, signature, given, hints), GPUTarget("cuda", sm, 32)
            compiled = triton.compile(source, target=gpu, options={"num_warps": warps})
            yield _Peer(Program(compiled.asm["ptx"]), rows, columns, warps, compiled.metadata.shared)


@cache
def theirs(case: Case, target: str) -> Cost | None:
    return min((_cost(peer.program, target, 64) for peer in _peers(case, target)), default=None)


def _inputs(case: Case) -> tuple[Any, ops.QuantizedTensor]:
    """What a cast takes, and the quantised tensor on its other side."""
    dtype = to_numpy("f32" if case.source == "f32" else "bf16")
    x: Any = np.random.default_rng(0).standard_normal(SHAPE, np.float32).astype(dtype)
    x = ops.quantize(x, case.quantised, device="sim") if case.quantised else x
    return x, ops.quantize(x, case.scheme, global_scale=TENSOR_SCALE if case.scheme.two_level else None, device="sim")


def agree(case: Case) -> bool:
    """Whether Triton's cast gives the same bits, on the simulator."""
    sim, peer, (x, q) = Simulator(), next(_peers(case, "sm_120a")), _inputs(case)
    outer, pitch = np.array([TENSOR_SCALE], np.float32), q.data[0].nbytes
    if case.source is None:
        expected = [ops.dequantize(q, out_dtype="bf16")]
        rest = [q.data, q.stored_scales, outer, *SHAPE, pitch]
    else:
        expected = [q.data, q.stored_scales]
        given: list[Any] = [x.data, x.stored_scales] if case.quantised else [x, 0]
        rest = [outer, *given, *SHAPE, pitch, given[0][0].nbytes]
    results, grid = list(map(np.zeros_like, expected)), (SHAPE[1] // peer.columns, SHAPE[0] // peer.rows)
    sim.load(peer.program).launch(*results, *rest, 0, 0, grid=grid, shared=peer.shared)
    return all(a.tobytes() == b.tobytes() for a, b in zip(results, expected, strict=True))


class Traffic(NamedTuple):
    reads: float
    """How often each byte of the input is loaded."""
    load_bytes: int
    used: float
    """The part of all sectors moved."""


def traffic(case: Case) -> Traffic:
    sim, (x, q) = Simulator(profile=True), _inputs(case)
    if case.source is None:
        size = q.data.nbytes
        ops.dequantize(q, out_dtype="bf16", device=sim)
    else:
        size = x.data.nbytes if case.quantised else x.nbytes
        ops.quantize(x, case.scheme, global_scale=TENSOR_SCALE if case.scheme.two_level else None, device=sim)
    lines = sim.last_profile.values()
    loads = [line for line in lines if line.spelling.startswith("ld.global")]
    spelling = max(loads, key=lambda line: line.sectors_used).spelling
    lanes, bits = re.findall(r"(?:\.v(\d))?\.[a-z](\d+)$", spelling)[0]
    width = int(lanes or 1) * int(bits) // 8
    reads = sum(line.threads for line in loads if line.spelling == spelling) * width / size
    return Traffic(reads, width, sum(line.sectors_used for line in lines) / sum(line.sectors_moved for line in lines))


def main() -> None:
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    print(f"| Cast | Sectors used | {' | '.join(TARGETS)} |\n|---|---|{'---|' * len(TARGETS)}")
    for case in CASES:
        cells = []
        for target in TARGETS:
            own, peer = ours(case, target), theirs(case, target)
            versus = f" / {peer.per_value:.1f} = {own.per_value / peer.per_value:.2f}" if peer else ""
            cells.append(f"{own.per_value:.1f}{versus}" + f", {own.spills} bytes spilled" * bool(own.spills))
        print(f"| {case.title} | {traffic(case).used:.1%} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
