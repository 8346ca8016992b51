"""Trials of `k.convert` between every two formats. The host's reference is ml_dtypes."""

import itertools
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import vector, word_of
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.diagnostics.trial import Trial, Trials
from ptxgen.formats.dtypes import as_dtype
from ptxgen.isa.targets import Target
from ptxgen.isa.types import TYPES

_WIDE = "f32", "f16", "bf16"
_NARROW = "e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "ue8m0"
_THREADS = 128


def conversion_trials(target: Target) -> Trials:
    return {
        f"{source} to {to} ({rounding}), {count} at a time": partial(_trial, target, source, to, rounding, count)
        for source, to in itertools.permutations(_WIDE + _NARROW, 2)
        for rounding in (("rp", "rz") if to == "ue8m0" else ("rn",))
        for count in (1, 2, 8)
    }


def _codes(name: str) -> NDArray[Any]:
    """Return every code of a format.

    For f32, return random codes and all that are at or next to a bf16 value, which include every tie of the narrow
    formats.
    """
    random, dtype = np.random.default_rng(0), as_dtype(name)
    codes = np.arange(1 << min(16, ml_dtypes.finfo(dtype).bits))
    if name == "f32":
        codes = np.concatenate(
            [codes << 16, (codes << 16) + 1, (codes << 16) - 1, random.integers(0, 1 << 32, 1 << 16)]
        )
    return random.permutation(np.resize(codes, max(len(codes), 8 * _THREADS))).astype(f"u{dtype.itemsize}")


def _reference(values: NDArray[np.float32], to: str, rounding: str) -> NDArray[Any]:
    dtype = as_dtype(to)
    if to == "ue8m0":
        fraction, exponent = np.frexp(np.abs(values).astype(np.float64).clip(2.0**-127, 2.0**127))
        return np.where(np.isnan(values), 255, exponent + 126 + ((fraction > 0.5) & (rounding == "rp"))).astype("u1")
    if to in _NARROW:
        largest = np.float32(ml_dtypes.finfo(dtype).max)
        values = np.where(np.isnan(values) & (to not in ("e4m3", "e5m2")), largest, values.clip(-largest, largest))
    return values.astype(dtype).view(f"u{dtype.itemsize}")


def _one_nan(name: str, codes: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        return codes if name == "e2m1" else np.where(np.isnan(codes.view(as_dtype(name))), ~codes.dtype.type(0), codes)


def _trial(target: Target, source: str, to: str, rounding: Any, count: int) -> Trial:
    read, written = (vector(TYPES[name], min(count, word_of(TYPES[name]).lanes)) for name in (source, to))

    @kernel(block=_THREADS)
    def convert(k: Builder, out: Ptr[Any], x: Ptr[Any]) -> None:
        thread = k.ctaid.x * _THREADS + k.tid.x
        x, out = x.view(read) + thread * (count // read.lanes), out.view(written) + thread * (count // written.lanes)
        for i, result in enumerate(
            k.convert(written, [k.ld(x + i) for i in range(count // read.lanes)], rounding=rounding)
        ):
            k.st(out + i, result)

    def stored(codes: NDArray[Any], name: str) -> NDArray[Any]:
        return codes[::2] | codes[1::2] << 4 if name == "e2m1" and count > 1 else codes

    codes = _codes(source)
    with np.errstate(all="ignore"):
        expected = stored(_one_nan(to, _reference(codes.view(as_dtype(source)).astype(np.float32), to, rounding)), to)
    arguments = np.zeros_like(expected), stored(codes, source)
    grid = len(codes) // count // _THREADS
    return Trial(convert.build(target), arguments, {0: expected}, grid, plain=partial(_one_nan, to))
