"""A B + C on floats, with the bits that a tensor core gives.

A tensor core sums a fixed number of products and the accumulator in one step:

1. Each product is exact. Its exponent is the sum of its factors' exponents, even where its significand reaches 2.
2. The products and the accumulator are aligned to the largest exponent among those that are not zero, and each is
   truncated toward zero a fixed number of bits below it.
3. These terms are added exactly. An f32 result is truncated, and an f16 result is rounded to nearest even.

Subnormals are kept, infinities and NaN behave as in IEEE addition, and a zero result is +0. With block-scaled fp4, a
term is the exact sum of 16 products, and its exponent is that of its two scales. `adders` has each chip's numbers.

The work is laid out in *tiles*: an array [row tile, column tile, matrix, row, column], whose last three axes NumPy runs
through as one long loop. The accumulator registers of an `mma` are such an array as they stand.
"""

from functools import cached_property

import numpy as np

from ptxgen.sim.batch import Launch
from ptxgen.sim.semantics import codec
from ptxgen.sim.semantics.adders import Adder, Instruction, adder_of
from ptxgen.sim.storage import Array

_LEAST_EXPONENTS = {
    **{"tf32": -126, "bf16": -126, "f16": -14, "e5m2": -14, "e4m3": -6, "e3m2": -2, "e2m3": 0, "e2m1": 0},
    **{"ue8m0": -127, "ue5m3": -14, "ue4m3": -6},
}
"""The exponent of each type's subnormals."""
_ZERO = -1000
"""The exponent given to a zero, so that its product is never the largest."""
_F32_RANGE = 45
"""Factors with exponents within this of 0 can be multiplied and aligned in f32, which is twice as quick as f64."""
_UNIT = 16
"""The number of fp4 products in one term."""
_CHUNK = 1 << 17
"""The number of products that are worked on at a time, so that they stay in the CPU's cache."""


def _exponents(values: Array, least: int) -> Array:
    """Return the exponent of each f32, as a type with subnormals at `least` stores it."""
    fields = (values.view(np.int32) >> 23).astype(np.int16)
    fields &= 0xFF
    fields -= 127
    np.maximum(fields, least, out=fields)
    fields[values == 0] = _ZERO
    return fields


class Operand:
    """A stack of matrices A or B, as floats [matrix, row, K] of the type `name`.

    `scales`, if given, are floats [matrix, row, block along K]. What is derived from them is kept for the next product.
    """

    def __init__(self, values: Array, name: str, scales: Array | None = None, scale_name: str = "") -> None:
        self.values, self.name, self.scales, self.scale_name = values, name, scales, scale_name
        self._tiled: dict[object, tuple[Array, Array]] = {}

    @cached_property
    def scaled(self) -> Array:
        """The values times their scales, in f64."""
        values = self.values.astype(np.float64, copy=False)
        if self.scales is None:
            return values
        return (values.reshape(*self.scales.shape, -1) * self.scales[..., None]).reshape(values.shape)

    def _scale_exponents(self, count: int) -> Array:
        """Return the exponents of the scales, repeated to `count` along K."""
        assert self.scales is not None
        exponents = _exponents(self.scales.astype(np.float32), _LEAST_EXPONENTS[self.scale_name])
        return exponents.repeat(count // exponents.shape[2], axis=2)

    @cached_property
    def units(self) -> tuple[Array, Array]:
        """For each 16 fp4 values: a bit for each that is not zero, and the exponent of their scale."""
        present = np.packbits(self.scaled.ravel() != 0).view(np.uint16).reshape(*self.values.shape[:2], -1)
        return present, np.where(present, self._scale_exponents(present.shape[2]), _ZERO)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """For fp4: exponents of a power of two that divides every scaled value, and of the largest scale."""
        present, exponents = self.units
        lowest = int(exponents.min(where=present != 0, initial=-_ZERO))
        return lowest - (1 if self.scale_name == "ue8m0" else 4), int(exponents.max())

    def tiled(self, shape: tuple[int, ...], *, is_a: bool, name: str) -> tuple[Array, Array]:
        """Return the values and their exponents as `name`, each [K, row tile or 1, column tile or 1, the rest]."""
        if (shape, is_a, name) not in self._tiled:
            values = self.values.astype(np.float32)
            exponents = _exponents(values, _LEAST_EXPONENTS[name])
            if self.scales is not None:
                exponents += self._scale_exponents(values.shape[2])
            magnitudes = np.abs(exponents)
            if ((magnitudes > _F32_RANGE) & (magnitudes < -_ZERO // 2)).any() or not np.isfinite(self.scaled).all():
                values = self.scaled
            elif self.scales is not None:
                values = self.scaled.astype(np.float32)
            self._tiled[shape, is_a, name] = _spread(values, shape, is_a), _spread(exponents, shape, is_a)
        return self._tiled[shape, is_a, name]


def _spread(matrices: Array, shape: tuple[int, ...], is_a: bool) -> Array:
    """Repeat A over a tile's columns, or B over its rows."""
    row_tiles, column_tiles, count, rows, columns = shape
    if is_a:
        by_k = matrices.reshape(count, row_tiles, rows, -1).transpose(3, 1, 0, 2)
        return by_k.repeat(columns).reshape(len(by_k), row_tiles, 1, -1)
    by_k = np.ascontiguousarray(matrices.reshape(count, column_tiles, columns, -1).transpose(3, 1, 0, 2))
    return by_k.reshape(-1, columns).repeat(rows, axis=0).reshape(len(by_k), 1, column_tiles, -1)


def _tiles(matrices: Array, shape: tuple[int, ...]) -> Array:
    """View [..., matrix, row, column] as [..., *shape]."""
    row_tiles, column_tiles, count, rows, columns = shape
    split = matrices.reshape(-1, count, row_tiles, rows, column_tiles, columns)
    return split.transpose(0, 2, 4, 1, 3, 5).reshape(*matrices.shape[:-3], *shape)


def multiply_add(
    launch: Launch, instruction: Instruction, a: Operand, b: Operand, c: Array, *, sparse: bool = False
) -> Array:
    """Return D of one instruction, with the shape [matrix, M, N] and the type, f32 or f16, of `c`.

    A `sparse` A is given with its zeros filled in.
    """
    if not launch.exact_sums:
        return codec.canonical((a.scaled @ b.scaled.swapaxes(1, 2) + c).astype(c.dtype))
    count, m, n = c.shape
    rows, columns = (16 if size % 16 == 0 and size > 16 else 8 for size in (m, n))
    tiles = _tiles(c, (m // rows, n // columns, count, rows, columns))
    d = multiply_add_tiles(launch, instruction, a, b, tiles, sparse=sparse)
    return d.transpose(2, 0, 3, 1, 4).reshape(c.shape)


def multiply_add_tiles(
    launch: Launch, instruction: Instruction, a: Operand, b: Operand, c: Array, *, sparse: bool = False
) -> Array:
    """As `multiply_add`, with C and D in tiles."""
    depth = a.values.shape[2]
    if not launch.exact_sums:
        return codec.canonical((_product(a, b, c.shape) + c).astype(c.dtype))
    if a.scales is not None and depth >> sparse > 32:
        return codec.canonical(_sum_fp4(adder_of(launch.target.sm, instruction, "fp4"), a, b, c))
    adder = adder_of(launch.target.sm, instruction, {"f16": "f16", "bf16": "f16", "tf32": "tf32"}.get(a.name, "fp8"))
    if adder.widens:  # The first MMA has the low half of each register, and C is added afterwards, to nearest.
        half = np.arange(depth) >> (1 + sparse) & 1
        steps = [np.flatnonzero(half == 0), np.flatnonzero(half == 1)]
        return codec.canonical(_sum(adder, a, b, np.zeros_like(c), steps) + c)
    width = adder.products << sparse
    return codec.canonical(_sum(adder, a, b, c, [slice(k, k + width) for k in range(0, depth, width)]))


def _product(a: Operand, b: Operand, shape: tuple[int, ...]) -> Array:
    """Return A B in f64, in tiles."""
    return _tiles(a.scaled @ b.scaled.swapaxes(1, 2), shape)


def _sum(adder: Adder, a: Operand, b: Operand, c: Array, steps: list[slice] | list[Array]) -> Array:
    """Add to `c` the products of each of `steps`, which index K, in turn."""
    left, left_exponents = a.tiled(c.shape, is_a=True, name="f16" if adder.widens else a.name)
    right, right_exponents = b.tiled(c.shape, is_a=False, name="f16" if adder.widens else b.name)
    d = c.reshape(*c.shape[:2], -1).copy()
    length = max(1024, _CHUNK // (adder.products * d.shape[0] * d.shape[1]))
    for start in range(0, d.shape[2], length):
        part = slice(start, start + length)
        for step in steps:
            exponents = left_exponents[step, ..., part] + right_exponents[step, ..., part]
            d[..., part] = _step(adder, left[step, ..., part] * right[step, ..., part], exponents, d[..., part])
    return d.reshape(c.shape)


def _sum_fp4(adder: Adder, a: Operand, b: Operand, c: Array) -> Array:
    if _is_exact(adder, a, b, c):
        return _rounded(adder, _product(a, b, c.shape) + c, c.dtype)
    left, right = (x.scaled.reshape(*x.values.shape[:2], -1, _UNIT).transpose(2, 0, 1, 3) for x in (a, b))
    (in_a, of_a), (in_b, of_b) = ([part.transpose(2, 0, 1) for part in x.units] for x in (a, b))
    # A term counts toward the alignment if any of its products is not zero, even if they cancel.
    exponents = np.where(in_a[..., None] & in_b[:, :, None], of_a[..., None] + of_b[:, :, None], _ZERO)
    return _step(adder, _tiles(left @ right.swapaxes(2, 3), c.shape), _tiles(exponents, c.shape), c)


def _is_exact(adder: Adder, a: Operand, b: Operand, c: Array) -> bool:
    """Whether alignment is sure to truncate no fp4 term and no accumulator, as is usual. The f64 sum is then exact."""
    (low_a, high_a), (low_b, high_b) = a.bounds, b.bounds
    lowest, highest = low_a + low_b, max(high_a + high_b, adder.least_exponents[0])
    if highest - adder.fraction_bits > lowest or not lowest > -90:
        return False
    if not np.abs(c).max() < 2.0 ** min(lowest + adder.fraction_bits + 1, 127):
        return False
    steps = c * np.float32(2.0 ** min(adder.fraction_bits - highest, 127))
    return highest <= adder.fraction_bits and bool((np.trunc(steps) == steps).all())


def _step(adder: Adder, terms: Array, exponents: Array, c: Array) -> Array:
    """Return the sum of `c` and of `terms`, along their first axis. `terms` is overwritten."""
    is_half = c.dtype == np.float16
    largest = np.maximum(exponents.max(axis=0), _exponents(c.astype(np.float32, copy=False), -14 if is_half else -126))
    np.maximum(largest, adder.least_exponents[is_half], out=largest)
    scale = ((1023 + adder.fraction_bits - largest).astype(np.int64) << 52).view(np.float64)
    total = np.trunc(c * scale)
    if terms.dtype == np.float32:  # The conversion to int32 truncates, and 16 terms cannot overflow it.
        terms *= np.minimum(scale, 2.0**127).astype(np.float32)  # A larger scale meets only zeros.
        for first in range(0, len(terms), 16):
            total += terms[first : first + 16].astype(np.int32).sum(axis=0, dtype=np.int32)
    else:
        terms *= scale
        total += np.trunc(terms, out=terms).sum(axis=0)
    total /= scale
    if terms.dtype == np.float64 and not is_half:  # Only these sums can have bits below f32's subnormals.
        total = np.trunc(total * 2.0**149) * 2.0**-149
    return _rounded(adder, total, c.dtype)


def _rounded(adder: Adder, total: Array, dtype: np.dtype[np.floating]) -> Array:
    """Convert exact sums in f64, which are overwritten, to the result's type."""
    if dtype == np.float32:  # An adder with fewer fraction bits than f32 gives a result with as few.
        total.view(np.int64)[...] &= -1 << 52 - min(adder.fraction_bits, 23)
    result = total.astype(dtype)
    result += 0  # -0 becomes +0.
    return result
