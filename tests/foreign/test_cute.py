"""Each layout of `mma`, `ldmatrix` and `stmatrix` that CUTLASS has an atom for, compiled by nvcc, against NumPy."""

import re
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.launching import Empty, launch
from support.native import CUTLASS, nvcc

from ptxgen import Simulator

NARROW = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue4m3": ml_dtypes.float8_e4m3fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
DTYPES = {"f16": "f2", "bf16": ml_dtypes.bfloat16, "tf32": "f4", "f32": "f4", "f64": "f8", "s32": "i4"} | NARROW
SUB_BYTE = {"u4": 4, "s4": 4, "u1": 1}


class Atom(NamedTuple):
    target: str
    call: str
    shape: tuple
    types: tuple
    """Of C, A and B."""
    sparse: bool = False
    scales: tuple = ()
    """Their type, and how many a row has."""


def classic(name):
    sm, *shape, types = re.match(r"SM(\d+)_(\d+)x(\d+)x(\d+)_([A-Z0-9]+)", name).groups()
    types = re.findall(r"e\dm\d|[a-z]+\d+", types.lower())[:3]
    return Atom(
        "sm_90a" if sm == "90" else "sm_89", f"multiply<{name}, false, false>", tuple(map(int, shape)), tuple(types)
    )


def blackwell(k, a, b, sparse=False, scales=()):
    scope = "SM120::BLOCKSCALED::" * bool(scales) + ("SPARSE::" if scales else "SM120::SPARSE::") * sparse
    name = f"{scope}SM120_{'SPARSE_' * sparse}16x8x{k}_TN{'_VS' * bool(scales)}"
    arguments = f"float_{a}_t, float_{b}_t, float" + (f", float_{scales[0]}_t, {k // scales[1]}" if scales else "")
    call = f"multiply<{name}<{arguments}>, {int(sparse)}, {int(bool(scales))}>"
    return Atom("sm_120a", call, (16, 8, k), ("f32", a, b), sparse, scales)


def hopper(k, name, types, atom):
    options = "<GMMA::Major::K, GMMA::Major::K>" if k == 32 else "_TN<>"
    op = f"SM90::GMMA::SPARSE::GMMA_64x8x{k}_{name}_RS{options}"
    return Atom("sm_90a", f"warpgroup_multiply<{op}, GMMA::Layout_K_{atom}_Atom<uint8_t>>", (64, 8, k), types, True)


# Left out: m16n8k32 on 4 bits, where CuTe's B has two threads hold one element, and m16n8k128, which does not compile.
CLASSIC = [
    *(f"SM70_8x8x4_{sums}F16F16{sums}_{layouts}" for sums in ("F16", "F32") for layouts in ("TN", "NT", "NN", "TT")),
    *(f"SM80_16x8x{k}_{types}_TN" for k in (8, 16) for types in ("F16F16F16F16", "F32F16F16F32", "F32BF16BF16F32")),
    *(f"SM80_16x8x{k}_F32TF32TF32F32_TN" for k in (4, 8)),
    *(f"{shape}_F64F64F64F64_TN" for shape in ("SM80_8x8x4", "SM90_16x8x4", "SM90_16x8x8", "SM90_16x8x16")),
    *(f"SM80_{shape}_S32S8U8S32_TN" for shape in ("8x8x16", "16x8x16", "16x8x32")),
    *(f"SM80_{shape}_S32U4S4S32_TN_SATURATE" for shape in ("8x8x32", "16x8x64")),
    *(f"SM80_{shape}_S32U1U1S32_TN_{op}POPC" for shape in ("8x8x128", "16x8x256") for op in ("XOR", "AND")),
    *("SM89_16x8x32_F32E4M3E5M2F32_TN", "SM89_16x8x32_F16E5M2E4M3F16_TN"),
]
PRODUCTS = [
    *map(classic, CLASSIC),
    hopper(32, "F32F16F16", ("f32", "f16", "f16"), "SW64"),
    hopper(16, "F32TF32TF32", ("f32", "tf32", "tf32"), "INTER"),
    hopper(64, "S32S8S8", ("s32", "s8", "s8"), "SW64"),
    *(
        blackwell(k << sparse, a, b, sparse, scales)
        for sparse in (False, True)
        for k, a, b, scales in [
            (32, "e2m1", "e3m2", ()),
            (32, "e2m3", "e4m3", ()),
            (32, "e5m2", "e2m1", ("ue8m0", 1)),
            (64, "e2m1", "e2m1", ("ue8m0", 2)),
            (64, "e2m1", "e2m1", ("ue4m3", 4)),
        ]
    ),
]
COPIES = [
    *(f"SM75_U32x{n}_LDSM_N" for n in (1, 2, 4)),
    *(f"SM75_U16x{n}_LDSM_T" for n in (2, 4, 8)),
    *(f"SM90_U32x{n}_STSM_N" for n in (1, 2, 4)),
    *(f"SM90_U16x{n}_STSM_T" for n in (2, 4, 8)),
    *(f"SM100_U8x{n}_LDSM_T" for n in (8, 16)),
    *(f"SM100_U8x{n}_STSM_T" for n in (4, 8, 16)),
    *(f"SM100_SU{bits}_DU8x16_x{n}_LDSM_N" for bits in (4, 6) for n in (1, 2, 4)),
]


@cache
def compiled(target):
    calls = {f"product{i}": (atom.call, 6) for i, atom in enumerate(PRODUCTS) if atom.target == target}
    calls |= {
        f"copy_{name}": (f"copy_matrices<{name}, {int('LDSM' in name)}>", 2) for name in COPIES if target == "sm_120a"
    }
    lines = [
        f'#include "{Path(__file__).with_name("atoms.cuh")}"',
        "#include <cute/atom/mma_traits_sm90_gmma_sparse.hpp>",
    ]
    for name, (call, count) in calls.items():
        names = "uvwxyz"[:count]
        lines.append(
            f'extern "C" __global__ void {name}(Bytes {", Bytes ".join(names)}) {{ {call}({", ".join(names)}); }}'
        )
    with tempfile.NamedTemporaryFile("w", suffix=".cu") as file:
        print(*lines, sep="\n", file=file, flush=True)
        return nvcc(Path(file.name), f"-arch={target}", CUTLASS, "--expt-relaxed-constexpr", "-w")


def packed(codes, bits):
    fields = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(fields.ravel(), bitorder="little")


def stored(values, name, in_bytes=False):
    if name == "e2m1":
        codes = values.astype(NARROW[name]).view(np.uint8)
        return codes << 2 if in_bytes else packed(codes, 4)
    return packed(values, SUB_BYTE[name]) if name in SUB_BYTE else values.astype(DTYPES.get(name, "i1"))


def thinned(rng, a, name, in_bytes):
    """A with half of it zeroed, the half that is left, and the metadata."""
    chunk, unit = (2, 1) if name == "tf32" else (4, 2 if name == "e2m1" and not in_bytes else 1)
    groups = a.reshape(len(a), -1, chunk, unit)
    places = np.sort(rng.random(groups.shape[:3]).argsort()[..., : chunk // 2])
    kept, dense = np.take_along_axis(groups, places[..., None], 2), np.zeros_like(groups)
    np.put_along_axis(dense, places[..., None], kept, 2)
    return dense.reshape(a.shape), kept, packed(2 * places + [0, 1] if name == "tf32" else places, 2)


@pytest.mark.parametrize("atom", PRODUCTS, ids=lambda atom: atom.call)
@pytest.mark.sweep(3)
def test_a_product_is_numpys(atom, rng):
    (m, n, k), (c_type, a_type, b_type) = atom.shape, atom.types
    copies, in_bytes = (4,) * ("SM70" in atom.call), k >> atom.sparse == 32
    a, b, c = (
        rng.integers(0 if name[0] == "u" else -3, 2 if name == "u1" else 4, (*copies, *shape)).astype(np.float64)
        for name, shape in [(a_type, (m, k)), (b_type, (n, k)), (c_type, (m, n))]
    )
    a, kept, metadata = thinned(rng, a, a_type, in_bytes) if atom.sparse else (a, a, np.zeros(1))
    operands = stored(c, c_type), stored(kept.astype(int), a_type, in_bytes), stored(b.astype(int), b_type, in_bytes)
    scales = [metadata, metadata]
    if atom.scales:
        factors = [2.0 ** rng.integers(-2, 3, (rows, atom.scales[1])) for rows in (m, n)]
        a, b = (x * np.repeat(factor, k // atom.scales[1], axis=1) for x, factor in zip((a, b), factors, strict=True))
        scales = [stored(factor, atom.scales[0]) for factor in factors]
    product = (a[:, None] != b).sum(axis=2) if "XOR" in atom.call else a @ b.swapaxes(-1, -2)
    sim = Simulator(atom.target, sanitize=True)
    function = sim.load(compiled(atom.target), f"product{PRODUCTS.index(atom)}")
    assert_array_equal(
        launch(sim, function, *operands, metadata, *scales, grid=1, block=128 if m == 64 else 32), product + c
    )


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_moves_each_byte_to_its_place(name, rng):
    sim, (element, count) = Simulator("sm_120a", sanitize=True), re.search(r"U(\d+)(?:x16_)?x(\d+)_[LS]", name).groups()
    bits = int(name[8]) if "_SU" in name else 8
    codes = rng.integers(0, 1 << bits, (8 * int(count) if bits < 8 else int(element) * int(count) // 4, 16), np.uint8)
    rows = np.pad(packed(codes, bits).reshape(len(codes), -1), [(0, 0), (0, 16 - 2 * bits)], constant_values=0xA5)
    out = launch(sim, sim.load(compiled("sm_120a"), f"copy_{name}"), Empty(codes.shape, "u8"), rows, grid=1, block=32)
    assert_array_equal(out, codes)
