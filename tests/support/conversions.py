"""NVIDIA's conversions compiled for the CPU, and the inputs to hold ours against them on."""

import ctypes
import itertools
import tempfile
from functools import cache

import numpy as np
from nvidia_conversions import BITS, NARROW, PRELUDE, WIDE, expression
from support.native import gxx

CONVERSIONS = [
    (source, to, rounding)
    for source, to in itertools.permutations(WIDE + NARROW, 2)
    for rounding in (("rp", "rz") if to == "ue8m0" else ("rn",))
]


@cache
def _library():
    functions = (
        f'extern "C" void {source}_{to}_{rounding}(unsigned *out, const unsigned *x, int n) '
        f"{{ for (int i = 0; i < n; i++) out[i] = {expression(source, to, 1, 'x[i]', rounding)}; }}\n"
        for source, to, rounding in CONVERSIONS
    )
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        options = "-O1 -w -fno-strict-aliasing -shared -fPIC -x c++ - -o".split()
        gxx(*options, file.name, source=PRELUDE + "".join(functions))
        return ctypes.CDLL(file.name)


def nvidia(source, to, rounding, codes):
    codes, out = np.ascontiguousarray(codes, np.uint32), np.empty(len(codes), np.uint32)
    _library()[f"{source}_{to}_{rounding}"](out.ctypes, codes.ctypes, len(codes))
    return out


@cache
def inputs(source, to):
    """Every code; of f32, each value of `to` and each tie between two, with their neighbours. Seeded, and shuffled."""
    rng = np.random.default_rng(0)
    if source != "f32":
        codes = np.tile(np.arange(1 << BITS[source], dtype=np.uint32), 1 if source in WIDE else 64)
    else:
        values = nvidia(to, "f32", "rn", np.arange(1 << BITS[to])).view(np.float32)
        values = np.unique(np.abs(values[np.isfinite(values)])).astype(np.float64)
        values = np.append(values, 2 * values[-1] - values[-2])
        with np.errstate(over="ignore"):
            edges = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32).view(np.uint32)
        specials = [0, 1 << 22, 1 << 23, 0x7F000000, 0x7F800000, 0x7FC00000, 0x7FFFFFFF, 0x7FFF0000]
        nudges = [0, 1, -1] if to in WIDE else [0, *(sign << bit for bit in range(21) for sign in (1, -1))]
        near = (np.append(edges, specials).astype(np.int64)[:, None] + nudges).ravel()
        codes = np.concatenate([near, near ^ 1 << 31, rng.integers(0, 1 << 32, 1 << 14)]).astype(np.uint32)
    return rng.permutation(np.resize(codes, -(-len(codes) // 1024) * 1024))


def pack(codes, bits):
    """As memory holds them."""
    return (codes[::2] | codes[1::2] << 4).astype(np.uint8) if bits == 4 else codes.astype(f"u{bits // 8}")
