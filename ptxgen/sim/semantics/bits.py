"""Logic, shifts, bit fields and moves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Values
from ptxgen.isa.types import raw
from ptxgen.sim.semantics.base import Factory, pure, slot_type
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array, numpy_type, uniform, unsigned

_REVERSED = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)

# The selectors that each mode of prmt makes of the two lowest bits.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _always(function: Callable[..., Any]) -> Factory:
    return lambda _: pure(function)


def _amount(amount: Array, of: Array) -> Any:
    """Return a shift's amount for NumPy which, like PTX, shifts everything out when the amount reaches the width."""
    return np.minimum(uniform(amount), 8 * of.itemsize).astype(of.dtype)


def _funnel(variant: Variant) -> Compute:
    def run(a: Array, b: Array, c: Array) -> Any:
        amount = np.minimum(c, 32) if "clamp" in variant.qualifiers else c & 31
        both = b.astype(np.uint64) << 32 | a
        return (both << amount >> 32 if variant.name == "shf.l" else both >> amount).astype(np.uint32)

    return pure(run)


def _lop3(variant: Variant) -> Compute:
    def run(a: Array, b: Array, c: Array, table: Array, q: Array | None = None) -> Any:
        result = np.zeros(len(a), np.uint32)
        for row in range(8):
            if int(table[0]) >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result if q is None else [result, (result != 0) | q if "or" in variant.qualifiers else (result != 0) & q]

    return pure(run)


def _length(a: Array) -> Array:
    """Return the position of the highest set bit, plus one."""
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(a).astype(np.uint32)


def _find(variant: Variant) -> Compute:
    def run(a: Array) -> Any:
        length = _length(unsigned(np.where(a < 0, ~a, a)))
        return (
            np.where(length == 0, ~np.uint32(0), 8 * a.itemsize - length) if len(variant.qualifiers) > 1 else length - 1
        )

    return pure(run)


def _nth_set(mask: Array, base: Array, offset: Array) -> Any:
    steps: Array = base.astype(np.int64)[:, None] + np.where(offset < 0, -1, 1)[:, None] * np.arange(32)
    inside = (steps >= 0) & (steps < 32) & ((offset != 0)[:, None] | (np.arange(32) == 0))
    hits = inside & ((mask[:, None] >> (steps & 31)) & 1 == 1)
    found = hits & (hits.cumsum(axis=1) == np.maximum(np.abs(offset.astype(np.int64)), 1)[:, None])
    return np.where(found.any(axis=1), (steps * found).sum(axis=1), -1).astype(np.uint32)


def _reverse(a: Array) -> Any:
    return _REVERSED[a.byteswap().view(np.uint8)].view(a.dtype)


def _ones(length: Array, like: Array) -> Any:
    return ~(~unsigned(like).dtype.type(0) << _amount(length, unsigned(like)))


def _extract(a: Array, start: Array, length: Array) -> Any:
    mask = _ones(length & 0xFF, a)
    field = unsigned(a >> _amount(start & 0xFF, a)) & mask
    sign = mask ^ (mask >> 1) if a.dtype.kind == "i" else 0
    return ((field ^ sign) - sign).view(a.dtype)


def _insert(a: Array, b: Array, start: Array, length: Array) -> Any:
    shift = _amount(start & 0xFF, a)
    mask = _ones(length & 0xFF, a) << shift
    return (a << shift) & mask | b & ~mask


def _limited(variant: Variant, amount: Array) -> Array:
    return np.minimum(amount, 32) if "clamp" in variant.qualifiers else amount & 31


def _permute(variant: Variant) -> Compute:
    mode = _PERMUTE_MODES.get(variant.qualifiers[-1])

    def run(a: Array, b: Array, selectors: Array) -> Any:
        selectors = np.array(mode, np.uint32)[selectors & 3] if mode else uniform(selectors)
        source = a.astype(np.uint64) | b.astype(np.uint64) << 32
        result = np.zeros(len(a), np.uint32)
        for position in range(4):
            selector = selectors >> (4 * position)
            byte = (source >> (8 * (selector & 7))).astype(np.uint32) & 0xFF
            result |= (np.where(selector & 8, (byte >> 7) * 0xFF, byte) if (selector & 8).any() else byte) << (
                8 * position
            )
        return result

    return pure(run)


def _move(variant: Variant) -> Compute:
    result, source = variant.results["d"], variant.sources["a"]
    dtype = numpy_type(raw(slot_type(result)))
    if isinstance(result, Values) and isinstance(source, Values):
        return lambda _, parts: parts
    if isinstance(result, Values):
        return pure(lambda a: list(np.ascontiguousarray(a).view(dtype).reshape(len(a), -1).T.copy()))
    if isinstance(source, Values):
        return pure(lambda parts: np.stack(parts, axis=1).view(dtype)[:, 0])
    return lambda _, a: a if a.itemsize == dtype.itemsize else a.astype(dtype)


SEMANTICS: dict[str, Factory] = {
    "and": _always(np.bitwise_and),
    "or": _always(np.bitwise_or),
    "xor": _always(np.bitwise_xor),
    "not": _always(np.invert),
    "cnot": _always(lambda a: (a == 0).astype(a.dtype)),
    "lop3": _lop3,
    "shl": _always(lambda a, amount: a << _amount(amount, a)),
    "shr": _always(lambda a, amount: a >> _amount(amount, a)),
    "shf.l": _funnel,
    "shf.r": _funnel,
    "popc": _always(lambda a: np.bitwise_count(a).astype(np.uint32)),
    "clz": _always(lambda a: 8 * a.itemsize - _length(a)),
    "bfind": _find,
    "fns": _always(_nth_set),
    "brev": _always(_reverse),
    "bfe": _always(_extract),
    "bfi": _always(_insert),
    "szext": lambda variant: pure(lambda a, length: _extract(a, np.zeros_like(length), _limited(variant, length))),
    "bmsk": lambda variant: pure(lambda at, length: _ones(_limited(variant, length), at) << _limited(variant, at)),
    "prmt": _permute,
    "mov": _move,
}
