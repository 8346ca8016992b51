"""Time the builder beside pyptx, and a GEMM from its source to a cubin beside Triton. All of it runs on the CPU."""

import gc
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import pyptx
from pyptx import ptx, reg
from pyptx import types as peer_types

from ptxgen import Builder, Program, Ptr, Reg, b32, f16x2, f32, kernel, u32
from ptxgen.toolchain.ptxas import assemble

PER_ROUND = 10
REPEATS = 5


@kernel
def _mix(k: Builder, p: Ptr[f32], start: Reg[u32], *, rounds: int) -> None:
    i, c = start, k.vars(f32, 4, 0.0)
    for step in range(rounds):
        x = k.ld(p + step % 1024)
        y = k.fma(x * x + 1.5, x, x)
        i = (i + 3) ^ start
        pair = k.cvt(f16x2, x, y).view(b32)
        k.mma("m16n8k16", [pair] * 4, [pair, i.view(b32)], c, types=("f16", "f16"), out=c)
        k.st(p + step % 1024, k.max(y, c[0]))


def ours(rounds: int) -> str:
    return _mix.build("sm_80", rounds=rounds).ptx


def peer(rounds: int) -> str:
    """The same instructions by pyptx's quickest way: `ptx.inst`, which checks nothing, into reused registers."""

    def mix() -> None:
        x, y, z, *c = (reg.scalar(peer_types.f32) for _ in range(7))
        i, start, pair = (reg.scalar(peer_types.b32) for _ in range(3))
        p, inst = reg.scalar(peer_types.b64), ptx.inst
        for step in range(rounds):
            inst.ld.global_.f32(x, ptx.addr(p, 4 * (step % 1024)))
            inst.mul.rn.f32(y, x, x)
            inst.add.rn.f32(y, y, 1.5)
            inst.fma.rn.f32(y, y, x, x)
            inst.add.u32(i, i, 3)
            inst.xor.b32(i, i, start)
            inst.cvt.rn.f16x2.f32(pair, x, y)
            inst.mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32(c, [pair] * 4, [pair, i], c)
            inst.max.f32(z, y, c[0])
            inst.st.global_.f32(ptx.addr(p, 4 * (step % 1024)), z)
        ptx.ret()

    return str(pyptx.kernel(mix, arch="sm_80").ptx())


def seconds(write: Callable[[int], str], instructions: int) -> float:
    gc.collect()
    start = time.perf_counter()
    write(instructions // PER_ROUND)
    return time.perf_counter() - start


@kernel
def _loops(k: Builder, p: Ptr[f32], n: Reg[u32], *, count: int) -> None:
    totals = [k.var(f32, 0.0) for _ in range(count)]  # Each loop checks that it rebinds none of these.
    for total in totals:
        with k.for_(n) as i:
            total += k.ld(p + i)


def loop_seconds(count: int) -> float:
    """Return the CPU time to build a kernel of `count` device loops, while a list holds as many registers."""
    gc.collect()
    start = time.process_time()
    _loops.build("sm_80", count=count)
    return time.process_time() - start


_COLD = {
    "ptxgen": (
        "from ptxgen.kernels import gemm_nvfp4; from ptxgen.toolchain.ptxas import assemble",
        "assemble(gemm_nvfp4.build('sm_120a', tile_n=256, stages=3, out_dtype='f32'))",
    ),
    "Triton": ("from triton_gemm import Config, compiled", "compiled('nvfp4', 120, Config())"),
}


def cold(name: str) -> tuple[float, float]:
    """In a new process with an empty cache: the seconds to import, and from there to the cubin."""
    imports, work = _COLD[name]
    code = f"from time import perf_counter as t; a = t(); {imports}; b = t(); {work}; print(b - a, t() - b)"
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment)
    loading, compiling = map(float, printed.split())
    return loading, compiling


def main() -> None:
    for write in (ours, peer):
        assemble(Program(write(2)))
    print(f"Python {platform.python_version()}, pyptx {version('pyptx')}, Triton {version('triton')}.")
    print(f"The best of {REPEATS} runs, taken in turns.\n")
    print("| Instructions | ptxgen, per second | pyptx, per second | Ratio |\n" + "|---" * 4 + "|")
    for count in (5_000, 50_000, 500_000):
        runs = [(seconds(ours, count), seconds(peer, count)) for _ in range(REPEATS)]
        we, they = (count / min(times) for times in zip(*runs, strict=True))
        print(f"| {count:,} | {we:,.0f} | {they:,.0f} | {we / they:.1f} |")
    print("\n| Device loops | CPU time, s | For each loop, µs |\n" + "|---" * 3 + "|")
    for count in (250, 2_500, 25_000):
        least = min(loop_seconds(count) for _ in range(REPEATS))
        print(f"| {count:,} | {least:.2f} | {least / count * 1e6:.0f} |")
    print("\n| NVFP4 GEMM, 128x256x128 | Import, s | Source to cubin, s |\n" + "|---" * 3 + "|")
    for name in _COLD:
        loading, compiling = map(min, zip(*(cold(name) for _ in range(REPEATS)), strict=True))
        print(f"| {name} | {loading:.2f} | {compiling:.2f} |")


if __name__ == "__main__":
    main()
