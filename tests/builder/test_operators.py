"""Operators mean what they do in Python, wrapped to the register's width."""

import itertools
import math
import operator

import numpy as np
import pytest
from support.running import apply

from ptxgen import b32, b64, bf16, f16, f32, s8, s16, s32, s64, u8, u16, u32, u64
from ptxgen.isa.types import integer_range

INTEGERS = [s16, s32, s64, u16, u32, u64]
ARITHMETIC = [getattr(operator, name) for name in ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor"]]
COMPARISONS = [getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]]


def edges(type_):
    limits = integer_range(type_)
    return [v for v in (limits[0] + 1, -8, -7, -1, 0, 1, 2, 7, 8, 100, limits[-1]) if v in limits]


def wrap(value, type_):
    low = integer_range(type_)[0]
    return (value - low) % 2**type_.bits + low


def as_number(k, condition):
    return k.selp(k.mov(u32, 1), 0, condition)


@pytest.mark.parametrize("op", ARITHMETIC, ids=lambda op: op.__name__)
@pytest.mark.parametrize("type_", INTEGERS, ids=str)
@pytest.mark.sweep(3)
def test_integer_arithmetic_is_pythons(device, type_, op):
    values, divisors = edges(type_), [v for v in edges(type_) if v]
    a, b = zip(*itertools.product(values, divisors), strict=True)
    result = apply(device, lambda k, x, y: op(x, y), type_, (type_, a), (type_, b))
    assert result.tolist() == [wrap(op(x, y), type_) for x, y in zip(a, b, strict=True)]
    for c in (c for c in (-7, 1, 7, 8) if c in values):
        right = apply(device, lambda k, x, c=c: op(x, c), type_, (type_, values))
        left = apply(device, lambda k, x, c=c: op(c, x), type_, (type_, divisors))
        assert right.tolist() == [wrap(op(x, c), type_) for x in values]
        assert left.tolist() == [wrap(op(c, x), type_) for x in divisors]


@pytest.mark.parametrize("type_", INTEGERS, ids=str)
@pytest.mark.parametrize(
    "expression",
    [lambda x: -x, lambda x: ~x, abs, lambda x: x << 3, lambda x: x >> 3, lambda x: x + -5, lambda x: x & ~3],
)
def test_unary_operators_shifts_and_negative_constants_are_pythons(device, type_, expression):
    result = apply(device, lambda k, x: expression(x), type_, (type_, edges(type_)))
    assert result.tolist() == [wrap(expression(x), type_) for x in edges(type_)]


@pytest.mark.parametrize("op", COMPARISONS, ids=lambda op: op.__name__)
@pytest.mark.parametrize("type_", [s32, u32, s64, f32], ids=str)
def test_comparisons_are_pythons(device, type_, op):
    values = [-math.inf, -0.0, 0.0, 1.5, math.nan] if type_ is f32 else edges(type_)
    a, b = zip(*itertools.product(values, values), strict=True)
    result = apply(device, lambda k, x, y: as_number(k, op(x, y)), u32, (type_, a), (type_, b))
    assert result.tolist() == list(map(op, a, b))


def test_min_and_max_keep_signedness(device):
    assert apply(device, lambda k, x: k.min(k.max(x, -2), 3), s32, (s32, [-9, 0, 9])).tolist() == [-2, 0, 3]
    assert apply(device, lambda k, x: k.max(x, 3), u32, (u32, [2**31, 0])).tolist() == [2**31, 3]


def test_float_operators_round_each_step(device):
    a, b, c = np.random.default_rng(0).normal(size=(3, 500)).astype(np.float32)

    def formula(a, b, c):
        return (a * b + c) / (1 - abs(c)) - np.float32(2.5) * -a + 3 / b

    np.testing.assert_array_equal(
        apply(device, lambda k, *x: formula(*x), f32, (f32, a), (f32, b), (f32, c)), formula(a, b, c)
    )


def test_the_float_functions_are_right(device):
    x = np.array([0.3, 2, 9], np.float32)
    np.testing.assert_array_equal(apply(device, lambda k, x: k.rcp(k.sqrt(x)), f32, (f32, x)), 1 / np.sqrt(x))
    np.testing.assert_allclose(apply(device, lambda k, x: k.ex2(x), f32, (f32, x)), 2**x, rtol=1e-6)


def test_conversions_keep_the_value(device):
    assert apply(device, lambda k, x: k.cvt(s64, x), s64, (s8, [-3, 5])).tolist() == [-3, 5]
    assert apply(device, lambda k, x: k.cvt(f32, x), f32, (u8, [250])).tolist() == [250]
    assert apply(device, lambda k, x: k.cvt(bf16, k.cvt(f32, x)), bf16, (f16, [-1.5])).tolist() == [-1.5]
    assert apply(device, lambda k, x: k.mul_wide(x, -(2**31)), s64, (s32, [6])).tolist() == [-6 * 2**31]


def test_the_first_part_of_a_pack_is_the_lowest(device):
    assert apply(device, lambda k, x: k.pack(k.unpack(x, u8)[::-1]), b32, (u32, [0x11223344])) == 0x44332211
    assert apply(device, lambda k, x: k.pack([x, x + 1]), b64, (u32, [1])) == 2 * 2**32 + 1
    assert apply(device, lambda k, x: k.prmt(x, 0, 0x4401), u32, (u32, [0x11223344])) == 0x4433
