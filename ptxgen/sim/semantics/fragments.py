"""How a warp holds a matrix. Below, a lane is `4 * group + member`.

These maps are written from the PTX manual and proven on other compilers' PTX. They share nothing with `ptxgen.layout`,
where one wrong table would otherwise pass every test.
"""

import re
from functools import cache
from typing import Any, cast

import numpy as np

from ptxgen.isa.forms import Variant, role
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Launch
from ptxgen.sim.semantics import codec, exact, tensor_cores
from ptxgen.sim.semantics.adders import Instruction
from ptxgen.sim.semantics.tensor_cores import Operand
from ptxgen.sim.storage import Array

BITS = {"f64": 64, "tf32": 32, "f16": 16, "bf16": 16, "u4": 4, "s4": 4, "b1": 1}
"""The bits of an element, for the types where that is not 8."""


def shape_of(variant: Variant) -> list[int]:
    shape = next(word for word in variant.qualifiers if re.match(r"m\d", word))
    return [int(size) for size in re.findall(r"\d+", shape)]


def type_names(variant: Variant) -> list[str]:
    return [word for word in variant.qualifiers if role(word) == "type"]


def operand_bytes(registers: list[Array], row_halves: int) -> Array:
    """Return the registers of A or B as [warp, row, byte along K].

    Register `row_halves * part + half` holds a part of row `8 * half + group`.
    """
    words = np.array(registers).reshape(-1, row_halves, len(registers[0]) // WARP_SIZE, 8, 4).transpose(2, 1, 3, 0, 4)
    return np.ascontiguousarray(words).view(np.uint8).reshape(len(words), 8 * row_halves, -1)


def to_fragments(matrices: Array) -> Array:
    """Return the matrices C or D as [element, lane].

    A lane holds two neighbouring columns of every 8 rows, for each 8 columns in turn.
    """
    warps, rows, columns = matrices.shape
    tiles = matrices.reshape(warps, rows // 8, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    return tiles.reshape(-1, warps * WARP_SIZE)


def from_fragments(elements: Array, rows: int) -> Array:
    """The inverse of `to_fragments`, for matrices of `rows` rows."""
    warps = elements.shape[1] // WARP_SIZE
    return elements.reshape(-1, rows // 8, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(warps, rows, -1)


@cache
def _table(name: str) -> Array:
    """Return the values that each possible byte holds, lowest bits first."""
    codes = np.arange(256, dtype=np.uint8)
    nibbles = np.stack([codes & 15, codes >> 4], axis=1)
    tables: dict[str, Any] = {
        "u8": codes,
        "s8": codes.view(np.int8),
        "u4": nibbles,
        "s4": (nibbles ^ 8).astype(np.int8) - 8,
        "b1": np.unpackbits(codes[:, None], axis=1, bitorder="little"),
        "e2m1": codec.values_of("e2m1")[nibbles],
        "padded e2m1": codec.values_of("e2m1")[codes >> 2],
    }
    return (tables[name] if name in tables else codec.values_of(name)).astype(np.float64)


def values_of(data: Array, name: str) -> Array:
    """Return the elements in the bytes of the last axis, as f64."""
    if name == "bf16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    if name == "tf32":
        return (data.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(np.float64)
    if name in ("f16", "f64"):
        return data.view(f"f{BITS[name] // 8}").astype(np.float64)
    return _table(name).take(data, axis=0).reshape(*data.shape[:-1], -1)


def spread_sparse(data: Array, metadata: Array, selector: int, name: str) -> Array:
    """Return the bytes of a sparse A with its zeros filled in.

    Two bits of metadata place one unit among four. A unit is a byte, or for wide types 16 bits.
    """
    quads, parts = metadata.reshape(-1, 8, 4), data.shape[2] // 16
    if wide := BITS.get(name, 8) >= 16:  # A member has one part of both row halves.
        words = np.ascontiguousarray(quads[:, :, selector * parts : (selector + 1) * parts])
        fields = words.view(np.uint16).reshape(-1, 8, parts, 2).transpose(0, 3, 1, 2)
    else:  # A member has one part of one row half.
        fields = quads[:, :, 2 * selector : 2 * (selector + parts)].reshape(-1, 8, parts, 2).transpose(0, 3, 1, 2)
    codes = np.ascontiguousarray(fields).view(np.uint8).reshape(len(data), 16, -1, 1)
    places = (codes >> np.array([0, 2, 4, 6], np.uint8) & 3).reshape(len(data), 16, -1, 2)
    units = (data.view(np.uint16) if wide else data).reshape(places.shape)
    dense = np.zeros((*places.shape[:3], 4), units.dtype)
    np.put_along_axis(dense, places, units, axis=3)
    return dense.view(np.uint8).reshape(len(data), 16, -1)


def elements_of(registers: list[Array]) -> Array:
    """Return the registers of C as [element, lane]. Those of f16 come as plain words, with two elements each."""
    stacked = np.array(registers)
    if stacked.dtype != np.uint32:
        return stacked
    return stacked.view(np.float16).reshape(len(stacked), -1, 2).swapaxes(1, 2).reshape(2 * len(stacked), -1)


def registers_of(elements: Array) -> list[Array]:
    """The inverse of `elements_of`."""
    if elements.dtype != np.float16:
        return list(elements)
    halves = elements.view(np.uint16).astype(np.uint32)
    return list(halves[::2] | halves[1::2] << 16)


def multiply_add(launch: Launch, variant: Variant, a: Operand, b: Operand, c: list[Array]) -> list[Array]:
    """Return the registers of D for any `mma`, `wmma` or `wgmma`. A matrix of `wgmma` lies in four warps."""
    instruction, name = cast(Instruction, variant.name.partition(".")[0]), type_names(variant)[0]
    (count, m, _), n, addends = a.values.shape, b.values.shape[1], elements_of(c)
    rows = 16 if instruction == "wgmma" else m
    if name == "f64":
        return _multiply_add_f64(variant, a.scaled, b.scaled, addends)
    if name == "s32":
        left, right = a.scaled, b.scaled.swapaxes(1, 2)
        product = left @ (1 - right) + (1 - left) @ right if "xor" in variant.qualifiers else left @ right
        sums = to_fragments(product.reshape(-1, rows, n)) + addends
        sums = sums.clip(-(2**31), 2**31 - 1) if "satfinite" in variant.qualifiers else sums
        return list(sums.astype(np.int64).astype(np.int32))
    if name == "f32":  # A `wmma` whose C and D differ in type sums in f32, and converts the other.
        addends = addends.astype(np.float32, copy=False)
    matrices = from_fragments(addends, rows).reshape(count, m, n)
    d = tensor_cores.multiply_add(launch, instruction, a, b, matrices, sparse=".sp" in variant.name)
    d = codec.canonical(d.astype(np.float16)) if name == "f16" else d
    return registers_of(to_fragments(d.reshape(-1, rows, n)))


def _multiply_add_f64(variant: Variant, a: Array, b: Array, sums: Array) -> list[Array]:
    """A chain of `fma` along K."""
    rounding = next((word for word in variant.qualifiers if word in codec.ROUNDINGS), "rn")
    for k in range(a.shape[2]):
        left, right = (
            to_fragments(np.array(x)).ravel() for x in np.broadcast_arrays(a[:, :, None, k], b[:, None, :, k])
        )
        sums = exact.fma(rounding, left, right, sums.ravel()).reshape(sums.shape)
    return list(sums)


def widen(data: Array, bits: int) -> Array:
    """Unpack the first 16 elements of each row, each into the low bits of a byte."""
    fields = np.unpackbits(data[:, : 2 * bits], axis=1, bitorder="little").reshape(len(data), 16, bits)
    return np.packbits(fields, axis=2, bitorder="little")[:, :, 0]


def squeeze(data: Array, bits: int) -> Array:
    """The inverse of `widen`."""
    fields = np.unpackbits(data[:, :, None], axis=2, count=bits, bitorder="little")
    return np.packbits(fields.reshape(len(data), -1), axis=1, bitorder="little")
