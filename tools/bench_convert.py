"""Count the SASS of each software conversion, beside what nvcc makes of NVIDIA's headers. Nothing is timed."""

import itertools
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from nvidia_conversions import BITS, NARROW, PRELUDE, WIDE, expression

from ptxgen import Builder, Program, Ptr, kernel
from ptxgen.builder.convert.bits import vector, word_of
from ptxgen.isa.types import TYPES
from ptxgen.toolchain.ptxas import assemble
from ptxgen.toolchain.sass import disassemble, opcodes_by_kernel
from ptxgen.toolchain.tools import run_tool

TARGETS = ("sm_75", "sm_80", "sm_90")
COUNTS = (1, 2, 8)

_STRIDE = 32
"""In elements between a thread's registers, so that neither compiler merges accesses."""
_OVERHEAD = {"LDG", "STG", "NOP"}
_UNSIGNED = {8: "unsigned char", 16: "unsigned short", 32: "unsigned"}


class Case(NamedTuple):
    source: str
    to: str
    elements: int

    def register(self, name: str) -> Any:
        """As many elements as fit in a word."""
        return (
            TYPES[name] if self.elements == 0 else vector(TYPES[name], min(self.elements, word_of(TYPES[name]).lanes))
        )

    @property
    def baseline(self) -> "Case":
        """The kernel with the same addresses, which only copies."""
        return Case(f"u{self.register(self.source).bits}", f"u{self.register(self.to).bits}", 0)

    @property
    def name(self) -> str:
        return f"{self.source}_{self.to}_{self.elements}"


def our_program(case: Case, target: str) -> Program:
    source, to = case.register(case.source), case.register(case.to)

    @kernel
    def ours(k: Builder, out: Ptr[Any], x: Ptr[Any]) -> None:
        thread = k.tid.x
        out, x = out.view(to) + thread, x.view(source) + thread
        if case.elements == 0:
            k.st(out, k.cvt(to, k.ld(x)))
            return
        values = [k.ld(x + _STRIDE * i) for i in range(case.elements // source.lanes)]
        for i, result in enumerate(k.convert(to, values)):
            k.st(out + _STRIDE * i, result)

    return ours.build(target)


def _their_kernel(case: Case) -> str:
    source, to, lanes = case.register(case.source), case.register(case.to), min(2, case.elements)
    lines = [f"bits x{i} = x[{_STRIDE * i}];" for i in range(case.elements // source.lanes)]
    parts: dict[int, list[str]] = {} if case.elements else {0: ["*x"]}
    for i in range(0, case.elements, lanes or 1):
        value = f"x{i // source.lanes} >> {i % source.lanes * BITS[case.source]}"
        value = f"x{i} | x{i + 1} << 32" if source.lanes < lanes else value
        lines.append(f"bits y{i} = {expression(case.source, case.to, lanes, value)};")
        if to.lanes < lanes:
            parts |= {i: [f"y{i}"], i + 1: [f"y{i} >> 32"]}
        else:
            parts.setdefault(i // to.lanes, []).append(f"(unsigned) y{i} << {i % to.lanes * BITS[case.to]}")
    lines += [f"out[{_STRIDE * i}] = {' | '.join(terms)};" for i, terms in parts.items()]
    return (
        f'extern "C" __global__ void {case.name}({_UNSIGNED[to.bits]} *out, const {_UNSIGNED[source.bits]} *x) {{\n'
        f"out += threadIdx.x; x += threadIdx.x;\n{' '.join(lines)}\n}}\n"
    )


def _their_program(cases: list[Case], target: str) -> Program:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "peer.cu").write_text(PRELUDE + "".join(map(_their_kernel, cases)))
        done = run_tool("nvcc", "-ptx", "-O3", "-w", f"-arch={target}", "peer.cu", "-o", "peer.ptx", folder=folder)
        if done.returncode:
            raise SystemExit(done.stderr)
        return Program.read(Path(folder, "peer.ptx"))


def _counts(program: Program) -> dict[str, int]:
    kernels = opcodes_by_kernel(disassemble(assemble(program).cubin))
    return {name: sum(opcode not in _OVERHEAD for opcode in opcodes) for name, opcodes in kernels.items()}


def _merged(programs: dict[Case, Program]) -> Program:
    """One module, since starting the tools costs more than running them."""
    head = max(
        (program.ptx.partition(".visible")[0] for program in programs.values()),
        key=lambda h: h.partition(".version")[2],
    )
    entries = (".visible" + p.ptx.partition(".visible")[2].replace("ours", case.name) for case, p in programs.items())
    return Program(head + "".join(entries))


def measure(target: str, counts: tuple[int, ...] = COUNTS) -> Iterator[tuple[Case, int, int]]:
    """Our instructions and nvcc's for each fallback, beyond loads, stores and those of a kernel that only copies."""
    pairs = [*itertools.product(WIDE, NARROW), *itertools.product(NARROW, WIDE), ("f32", "bf16")]
    built = {case: our_program(case, target) for case in (Case(*pair, n) for pair in pairs for n in counts)}
    programs = {case: program for case, program in built.items() if program.manifest and program.manifest.fallbacks}
    copies = {case: our_program(case, target) for case in {case.baseline for case in programs}}
    ours = _counts(_merged(copies | programs))
    theirs = _counts(_their_program([*copies, *programs], target))
    for case in programs:
        yield case, ours[case.name] - ours[case.baseline.name], theirs[case.name] - theirs[case.baseline.name]


def main() -> None:
    with ThreadPoolExecutor(2) as pool:
        columns = list(pool.map(lambda target: {case: counts for case, *counts in measure(target)}, TARGETS))
    print("SASS instructions, ptxgen's / nvcc's, for 1, 2 and 8 elements. A dash marks a native conversion.\n")
    print(f"| Conversion | {' | '.join(TARGETS)} |\n" + "|---" * (len(TARGETS) + 1) + "|")
    for source, to in dict.fromkeys(case[:2] for column in columns for case in column):
        cells = ([column.get(Case(source, to, count)) for count in COUNTS] for column in columns)
        texts = (", ".join(f"{both[0]}/{both[1]}" for both in cell if both) or "-" for cell in cells)
        print(f"| {source} to {to} | {' | '.join(texts)} |")
    ratios = [ours / theirs for column in columns for ours, theirs in column.values()]
    fewer, half = sum(ratio < 1 for ratio in ratios), sum(ratio <= 0.5 for ratio in ratios)
    print(f"\nOf {len(ratios)} cases, {fewer} take fewer instructions than nvcc's, and {half} half as many or fewer.")


if __name__ == "__main__":
    main()
