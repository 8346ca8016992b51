"""Scalar instructions against two oracles: the host's floating-point unit, and ptxas where it folds constants."""

import ctypes
import random
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.native import gxx
from support.probes import FORMS, sample
from support.running import apply, run

from ptxgen import Program, Simulator, bf16, f16, f32, f64, s32, s64, u64
from ptxgen.formats.dtypes import as_dtype
from ptxgen.isa.operands import Value
from ptxgen.isa.types import raw
from ptxgen.toolchain.ptxas import assemble
from ptxgen.toolchain.sass import disassemble

ROUNDINGS = {"rn": "FE_TONEAREST", "rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
OPERATIONS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "fma": "std::fma(a, b, c)",
    "sqrt": "std::sqrt(a)",
    "rcp": "1 / a",
}
C_TYPES = {f32: "float", f64: "double", s32: "int", s64: "long", u64: "unsigned long"}
CONVERSIONS = [(f32, f64), (f32, s32), (f32, s64), (f32, u64), (f64, s64), (f64, u64)]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    cases = [(name, t, t, text) for name, text in OPERATIONS.items() for t in (f32, f64)]
    cases += [("cvt", to, source, "a") for to, source in CONVERSIONS]
    source = "#include <cfenv>\n#include <cmath>\n" + "".join(
        f'extern "C" void {name}_{rounding}_{to}_{source}({C_TYPES[to]} *out, {C_TYPES[source]} *x, int n) {{'
        f"fesetround({mode}); for (int i = 0; i < n; i++) {{ volatile auto a = x[i], b = x[n + i], c = x[2 * n + i];"
        f"out[i] = {text}; }} fesetround(FE_TONEAREST); }}\n"
        for name, to, source, text in cases
        for rounding, mode in ROUNDINGS.items()
    )
    path = tmp_path_factory.mktemp("host") / "host.so"
    gxx("-frounding-math", "-shared", "-fPIC", "-x", "c++", "-", "-o", path, source=source)

    def call(name, rounding, to, source, values):
        out = np.empty(values.shape[1], as_dtype(str(to)))
        ctypes.CDLL(str(path))[f"{name}_{rounding}_{to}_{source}"](out.ctypes, values.ctypes, len(out))
        return out

    return call


def hard_floats(dtype, count=1500):
    """Three rows: every triple of special values, then any bits, near magnitudes, and products that nearly cancel."""
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    special = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.tiny, -info.smallest_subnormal], dtype)
    anything = rng.integers(0, 256, (3, count * info.bits // 8), np.uint8).view(dtype)
    near, cancelling = rng.normal(size=(2, 3, count)).astype(dtype)
    cancelling[2] = -cancelling[0] * cancelling[1]
    return np.hstack([np.reshape(np.meshgrid(special, special, special), (3, -1)), anything, near, cancelling])


def assert_same(ours, theirs):
    with np.errstate(invalid="ignore"):
        ours, theirs = ours.astype("f8"), theirs.astype("f8")
    assert_array_equal(ours, theirs)
    assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("type_", [f32, f64], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_arithmetic_rounds_as_the_host_does(device, host, name, type_, rounding):
    values = hard_floats(as_dtype(str(type_)))
    columns = [(type_, row) for row in values[: len(re.findall(r"\b[abc]\b", OPERATIONS[name]))]]
    ours = apply(device, lambda k, *x: getattr(k, name)(*x, rounding=rounding), type_, *columns)
    assert_same(ours, host(name, rounding, type_, type_, values))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("to", "source"), CONVERSIONS, ids=str)
def test_a_conversion_rounds_as_the_host_does(device, host, to, source, rounding):
    rng = np.random.default_rng(0)
    if source is f64:
        with np.errstate(invalid="ignore"):
            values = np.hstack([hard_floats(np.float64), hard_floats(np.float32).astype("f8") * (1 + 2.0**-24)])
    else:  # Few set bits make ties.
        sparse = (np.uint64(1) << rng.integers(0, source.bits, (3, 3, 2000), np.uint64)).sum(axis=0)
        values = np.hstack([sparse, -sparse, rng.integers(0, 2**64, (3, 999), np.uint64)]).astype(as_dtype(str(source)))
    ours = apply(device, lambda k, x: k.cvt(to, x, rounding=rounding), to, (source, values[0]))
    assert_same(ours, host("cvt", rounding, to, source, values))


@pytest.mark.parametrize("type_", [f16, bf16], ids=str)
def test_half_fma_is_the_nearest_to_the_exact_result(device, type_):
    if type_ is bf16 and device.target.sm < 80:
        pytest.skip("bf16 needs sm_80")
    dtype = as_dtype(str(type_))
    with np.errstate(invalid="ignore"):
        values, grid = hard_floats(dtype), np.arange(1 << 15, dtype=np.uint16).view(dtype).astype("f8")
        values, grid = values[:, (abs(values.astype("f8")) < 200).all(axis=0)], grid[np.isfinite(grid)]

    def nearest(a, b, c):
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        near = int(np.searchsorted(grid, float(abs(exact))))
        code = min(range(max(near - 1, 0), near + 2), key=lambda i: (abs(Fraction(grid[i]) - abs(exact)), i % 2))
        return grid[code] if exact > 0 else -grid[code]

    ours = apply(device, lambda k, *x: k.fma(*x), type_, *((type_, row) for row in values))
    assert_array_equal(ours.astype("f8"), list(map(nearest, *values.astype("f8").tolist())))


def test_ftz_flushes_sources_and_results_and_sat_clamps(device):
    a, b = [1e-39, -1e-39, 1e-20, 3, -3, np.nan, 0.5], [1e30, 1e30, -1e-20, 1, 1, 1, 0.5]
    flushed = apply(device, lambda k, *x: k.mul(*x, ftz=True), f32, (f32, a), (f32, b))
    assert_same(flushed, np.array([0, -0.0, -0.0, 3, -3, np.nan, 0.25]))
    clamped = apply(device, lambda k, *x: k.mul(*x, ftz=True, sat=True), f32, (f32, a), (f32, b))
    assert_same(clamped, np.array([0, 0, 0, 1, 0, 0, 0.25]))


EDGES = [0, 1, 2, 7, 8, 15, 16, 24, 31, 32, 33, 64, 255, -1, -2, 1 << 15, 1 << 23, 1 << 31, (1 << 31) - 1, 1 << 63]
FLOAT_EDGES = [0, 1 << 31, 1, 0x3F800000, 0xBFC00000, 0x40200000, 0x4F000000, 0xCF000001, 0x7F800000, 0x7FC00000]
NOT_FOLDED = re.compile(
    r"approx|full|sync|^(div|rcp|sqrt).*f|^(bar|cvta|isspacep|alloca|createpolicy|mbarrier|clmad|addc|subc|madc)"
)


def test_no_word_has_two_billion_set_bits(sim):
    assert run(sim, "fns.b32 %r1, -1, 5, -2147483648; st.global.u32 [%out], %r1;", threads=1) == [0xFFFFFFFF]


def constant_statements(rng, per_variant):
    """Each instruction on registers of whole words, on constants, with its result in the low bits of %d."""
    for variant in (variant for form in FORMS for variant in sample(form)):
        slots = list(variant.slots.values())
        if not variant.results or len(slots) < 2 or not all(isinstance(s, Value) and s.type.bits <= 64 for s in slots):
            continue
        if NOT_FOLDED.search(variant.spelling) or not variant.needs.met_by(SM_80) or 8 in [s.type.bits for s in slots]:
            continue
        for _ in range(per_variant):
            lines, names = [], []
            for n, slot in enumerate(slots[1:]):
                edges = FLOAT_EDGES if slot.type is f32 else EDGES
                value = rng.choice(slot.allowed or [rng.choice(edges), rng.getrandbits(64)]) % (1 << slot.type.bits)
                value = value or int(variant.name in ("div", "rem"))
                names.append(str(value) if slot.constant_only else f"%{raw(slot.type)}_{n}")
                lines += [] if slot.constant_only else [f"mov.{raw(slot.type)} {names[-1]}, {value};"]
            result = f"%{raw(slots[0].type)}_4"
            widen = {1: "selp.b32 %d, 1, 0, {};", 16: "cvt.u32.u16 %d, {};", 32: "mov.b32 %d, {};"}
            finish = widen.get(slots[0].type.bits, rng.choice(["mov.b64 {{%d, _}}, {};", "mov.b64 {{_, %d}}, {};"]))
            yield " ".join([*lines, f"{variant.spelling} {result}, {', '.join(names)};", finish.format(result)])


SM_80 = Simulator("sm_80").target
REGISTERS = ".reg .pred %pred_<5>; .reg .b16 %b16_<5>; .reg .b32 %b32_<5>, %d; .reg .b64 %b64_<5>, %out;"
HEAD = ".version 8.8\n.target sm_80\n.address_size 64\n"


def entry(name, statements):
    stores = "\n".join(f"{text} st.volatile.global.b32 [%out+{4 * n}], %d;" for n, text in enumerate(statements))
    return f".entry {name}(.param .u64 out) {{ {REGISTERS} ld.param.u64 %out, [out];\n{stores} }}\n"


def unspecified(text, *words):
    """The bits of a NaN are not specified. And ptxas 13.5 folds two sums, both ties, otherwise than IEEE 754 says.

    It also finds bit 0 for an offset of -2^31 in `fns`, even where no bit is set.
    """
    ties = r"1338206980; mov.b32 %b32_1, 3472883713; add|23165710; mov.b32 %b32_1, 1; sub"
    if re.search(rf"6553[45]; cvt.f64.f16|{ties}|2147483648; fns", text):
        return True
    dtype = np.float16 if "cvt.u32.u16" in text else np.float32
    return re.search(r"\.b?f\d", text) and all(np.isnan(np.array([word], "u4").view(dtype)[0]) for word in words)


def folded(statements):
    """What each store of the SASS writes, where that is a constant."""
    known, found = {"RZ": 0}, {}
    for opcode, operands in re.findall(
        r"\*/\s+([@!\w.]+) ([^;]*);", disassemble(assemble(Program(HEAD + entry("a", statements))).cubin)
    ):
        first, *rest = operands.replace(".reuse", "").replace(" ", "").split(",")
        if opcode.startswith("STG"):
            found[int((re.findall(r"\+(\w+)", first) or ["0"])[0], 16) // 4] = known.get(rest[0])
        elif opcode in ("MOV", "IMAD.MOV.U32") and re.fullmatch(r"-?0x\w+|RZ", rest[-1]):
            known[first] = int(rest[-1].replace("RZ", "0"), 16) % 2**32
        else:
            for number in map(int, re.findall(r"(?<!U)R(\d+)", f"{first} {rest[:1] * first.startswith('P')}")):
                known.pop(f"R{number}", None), known.pop(f"R{number + 1}", None)
    return {statements[n]: value for n, value in found.items() if value is not None}


@pytest.mark.parametrize("per_variant", [3, pytest.param(40, marks=pytest.mark.full)])
def test_what_ptxas_folds_has_the_value_that_the_simulator_gives(per_variant):
    statements, theirs = list(constant_statements(random.Random(0), per_variant)), {}
    for start in range(0, len(statements), 400):
        theirs |= folded(statements[start : start + 400])
    sim = Simulator("sm_80")
    sim.load(HEAD + entry("a", theirs)).launch(out := sim.empty(len(theirs), "u32"), grid=1, block=1)
    assert len(theirs) > 300 * per_variant
    pairs = zip(theirs.items(), out.numpy().tolist(), strict=True)
    assert [
        (text, ours, value) for (text, value), ours in pairs if ours != value and not unspecified(text, ours, value)
    ] == []
