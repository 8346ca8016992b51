"""How producers pack integer codes and zero points into words, and the way from each to ptxgen's order.

Every producer counts from the lowest code, and ptxgen's codes are signed. ptxgen packs along K, with the first value
in the lowest bits. Each function here returns words `[N, K / per word]` or signed zero points `[N, groups]`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Unpack = Callable[[NDArray[Any], int], NDArray[Any]]
"""It takes the stored words, and the bits of a code."""

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word AWQ puts each of eight neighbouring columns."""


def _in_each_field(value: int, bits: int) -> np.uint32:
    return np.uint32(sum(value << shift for shift in range(0, 32, bits)))


def _signed(words: NDArray[Any], bits: int) -> NDArray[Any]:
    return np.ascontiguousarray(words).view(np.uint32) ^ _in_each_field(1 << bits - 1, bits)


def _fields(words: NDArray[Any], bits: int) -> NDArray[Any]:
    """Spread each word along the last axis, a byte for each field."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = np.ascontiguousarray(words).view(np.uint8)[..., None] >> shifts & np.uint8((1 << bits) - 1)
    return fields.reshape(len(words), -1)


def _centred(fields: NDArray[Any], bits: int) -> NDArray[Any]:
    return fields.astype(np.int16) - (1 << bits - 1)


def _awq_fields(words: NDArray[Any]) -> NDArray[Any]:
    return _fields(words, 4).reshape(len(words), -1, 8)[..., _AWQ_PLACES].reshape(len(words), -1)


def _awq_codes(words: NDArray[Any], bits: int) -> NDArray[Any]:
    codes = _awq_fields(words)
    return _signed((codes[::2] | codes[1::2] << 4).T, bits)


def _gptq_zeros(words: NDArray[Any], bits: int) -> NDArray[Any]:
    return _centred(_fields(words, bits).T, bits)


def _first_gptq_zeros(words: NDArray[Any], bits: int) -> NDArray[Any]:
    """The first format stores each zero point less one. It subtracts from whole words, so the borrows are undone."""
    return _gptq_zeros(words.view(np.uint32) + _in_each_field(1, bits), bits)


class Packing(NamedTuple):
    """A producer's order of codes. Where `transposed`, its codes and its scales have K as their first axis."""

    codes: Unpack = lambda stored, bits: stored
    zeros: Unpack = lambda stored, bits: stored
    transposed: bool = False
    packed_axis: int = -1
    """Of the stored codes."""


AS_OURS = Packing()
COMPRESSED_TENSORS = Packing(_signed, lambda words, bits: _gptq_zeros(words.T, bits))
AWQ = Packing(_awq_codes, lambda words, bits: _centred(_awq_fields(words).T, bits), transposed=True)
GPTQ = Packing(lambda words, bits: _signed(words.T, bits), _first_gptq_zeros, transposed=True, packed_axis=0)
GPTQ_V2 = GPTQ._replace(zeros=_gptq_zeros)
