"""CUTLASS's atoms of `tcgen05`, compiled by nvcc, against NumPy. They reach forms that Triton lacks."""

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from foreign.test_cute import NARROW, packed, stored, thinned
from numpy.testing import assert_array_equal
from support.launching import Empty, launch
from support.native import CUTLASS, nvcc

from ptxgen import Simulator

pytestmark = pytest.mark.full

SHARED = 52_000
TYPES = {"f16": "half_t", "bf16": "bfloat16_t", "tf32": "tfloat32_t", "s8": "int8_t"}
PADDED = {"e2m1": 4, "e2m3": 6, "e3m2": 6}


class Atom(NamedTuple):
    name: str
    m: int
    a: str
    b: str
    scale: str = ""
    block: int = 32
    order: str = "K"

    @property
    def sparse(self):
        return "SPARSE" in self.name

    @property
    def is_fp4(self):
        return "MXF4" in self.name

    @property
    def k(self):
        return (64 if self.is_fp4 else {"f16": 16, "bf16": 16, "tf32": 8}.get(self.a, 32)) << self.sparse

    @property
    def scales(self):
        return (self.k >> self.sparse) // self.block * bool(self.scale)

    def type_of(self, name):
        if name in PADDED and not self.is_fp4:
            return f"cutlass::detail::float_{name}_unpacksmem_t"
        return TYPES.get(name, f"float_{name}_t")

    def call(self):
        words = [self.type_of(self.a), self.type_of(self.b), "int32_t" if self.a == "s8" else "float"]
        words += (
            [self.type_of(self.scale)] * bool(self.scale) + [self.m, 32] + [self.block << self.sparse] * self.is_fp4
        )
        op = f"SM100_MMA_{self.name}<{', '.join(map(str, words))}, Major::{self.order}, Major::{self.order}>"
        unit = {"f16": 16, "bf16": 16, "tf32": 32}.get(self.a, 8)
        return f"multiply<{op}, MMA_Traits<{op}>, uint{unit}_t, {int(self.sparse)}, {self.scales}, Major::{self.order}>"


ATOMS = [
    Atom("F16BF16_SS", 64, "bf16", "bf16", order="MN"),
    Atom("TF32_SS", 128, "tf32", "tf32", order="MN"),
    Atom("F16BF16_TS", 64, "f16", "f16"),
    Atom("TF32_2x1SM_TS", 256, "tf32", "tf32"),
    Atom("F16BF16_2x1SM_TS", 128, "f16", "f16"),
    Atom("S8_2x1SM_SS", 128, "s8", "s8"),
    Atom("F8F6F4_TS", 128, "e4m3", "e3m2"),
    Atom("F16BF16_SS_SPARSE", 128, "f16", "f16"),
    Atom("TF32_2x1SM_SS_SPARSE", 256, "tf32", "tf32"),
    Atom("S8_SS_SPARSE", 128, "s8", "s8"),
    Atom("F8F6F4_SS_SPARSE", 128, "e2m1", "e5m2"),
    Atom("MXF8F6F4_SS", 128, "e2m3", "e2m1", "ue8m0"),
    Atom("MXF8F6F4_2x1SM_SS_SPARSE", 256, "e4m3", "e4m3", "ue8m0"),
    Atom("MXF4_2x1SM_SS", 256, "e2m1", "e2m1", "ue4m3", 16),
    Atom("MXF4NVF4_SS_SPARSE", 128, "e2m1", "e2m1", "ue4m3", 16),
]
COPIES = {
    "128dp256bit": (128, 32),
    "128dp128bit": (128, 16),
    "4x32dp128bit": (32, 16),
    "2x64dp128bitlw0213": (64, 16),
    "2x64dp128bitlw0123": (64, 16),
}


@cache
def compiled():
    calls = {f"product{i}": (atom.call(), "uvwxyz") for i, atom in enumerate(ATOMS)}
    for name, (rows, width) in COPIES.items():
        calls[f"copy_{name}"] = f"copy_rows<SM100_UTCCP_{name}_1cta, {rows}, {width}>", "uv"
    lines = [f'#include "{Path(__file__).with_name("tensor_memory.cuh")}"']
    for name, (call, names) in calls.items():
        lines.append(
            f'extern "C" __global__ void {name}(Bytes {", Bytes ".join(names)}) {{ {call}({", ".join(names)}); }}'
        )
    with tempfile.NamedTemporaryFile("w", suffix=".cu") as file:
        print(*lines, sep="\n", file=file, flush=True)
        return nvcc(Path(file.name), "-arch=sm_100a", CUTLASS, "--expt-relaxed-constexpr", "-w", "-DNDEBUG")


def in_memory(atom, values, name):
    if name in PADDED and not atom.is_fp4:
        rows = packed(values.astype(NARROW[name]).view(np.uint8), PADDED[name]).reshape(-1, 2 * PADDED[name])
        return np.pad(rows, [(0, 0), (0, 16 - rows.shape[1])], constant_values=0xA5)
    return stored(values.astype(int), name)


@pytest.fixture
def sim():
    return Simulator("sm_100a", sanitize="strict")


@pytest.mark.parametrize("atom", ATOMS, ids=lambda atom: f"{atom.name}-{atom.m}")
def test_a_product_is_numpys(atom, sim, rng):
    a, b = (rng.integers(-3, 4, (rows, atom.k)).astype(np.float64) for rows in (atom.m, 32))
    a, kept, metadata = thinned(rng, a, atom.a, not atom.is_fp4) if atom.sparse else (a, a, np.zeros(1))
    operands, scales = (in_memory(atom, kept, atom.a), in_memory(atom, b, atom.b), metadata), [metadata, metadata]
    if atom.scale:
        factors = [2.0 ** rng.integers(-2, 3, (len(x), atom.scales)) for x in (a, b)]
        a, b = (x * factor.repeat(atom.k // atom.scales, axis=1) for x, factor in zip((a, b), factors, strict=True))
        scales = [stored(factor, atom.scale) for factor in factors]
    function, blocks = sim.load(compiled(), f"product{ATOMS.index(atom)}"), 1 + ("2x1SM" in atom.name)
    result, shape = Empty((atom.m, 32), "s32" if atom.a == "s8" else "f32"), {"grid": blocks, "cluster": blocks}
    assert_array_equal(launch(sim, function, result, *operands, *scales, block=128, shared=SHARED, **shape), a @ b.T)


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_puts_each_row_in_its_lanes(name, sim, rng):
    rows = rng.integers(0, 256, COPIES[name], np.uint8)
    result, function = Empty((128, rows.shape[1]), "u8"), sim.load(compiled(), f"copy_{name}")
    out = launch(sim, function, result, rows, grid=1, block=128, shared=SHARED)
    assert_array_equal(out, np.tile(rows, (128 // len(rows), 1)))


def test_pairs_that_load_by_tma_signal_their_leaders(sim, rng):
    a, b = (rng.integers(-3, 4, (rows, 32)).astype(np.float16) for rows in (512, 32))
    maps = sim.tensor_map(sim.array(a), (128, 32), swizzle=64), sim.tensor_map(sim.array(b), (8, 32), swizzle=64)
    out = launch(
        sim, sim.load(compiled(), "pairs_by_tma"), Empty((512, 32), "f32"), *maps, grid=4, block=128, shared=SHARED
    )
    assert_array_equal(out, a.astype("f8") @ b.astype("f8").T)
