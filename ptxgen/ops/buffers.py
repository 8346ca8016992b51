"""The arrays that a quantised tensor is stored in."""

import math
from functools import lru_cache

from ptxgen.formats.elements import ELEMENTS, NAMES
from ptxgen.formats.schemes import Scheme
from ptxgen.kernels.cast.plan import scale_matrix, stored_scale_shape
from ptxgen.layout.scales import PER_WORD

Buffers = tuple[tuple[tuple[int, ...], str], ...]
"""The shape and the dtype of each buffer."""


def scale_dtype(scheme: Scheme) -> str:
    return NAMES[ELEMENTS[scheme.scale].stored_as].numpy


def buffers_of(scheme: Scheme, shape: tuple[int, ...]) -> Buffers:
    """Describe the data, the scales and any tensor scale. fp4 and fp6 are uint8, which every array library has."""
    is_bytes = scheme.store == "pairs" or scheme.storage.bits == 6
    data = scheme.data_shape(shape), "uint8" if is_bytes else NAMES[scheme.storage.name].numpy
    scales = stored_scale_shape(scheme, shape), "int32" if scheme.packed_scales else scale_dtype(scheme)
    with_inverse = scheme.recipe == "compressed-tensors"
    return (data, scales, ((2,) if with_inverse else (), "float32"))[: 2 + scheme.two_level]


known_buffers = lru_cache(maxsize=4096)(buffers_of)
"""`buffers_of` with a cache, for shapes of plain numbers. The symbolic sizes that torch traces cannot be keys."""


def value_shape(scheme: Scheme, data: tuple[int, ...]) -> tuple[int, ...]:
    sizes = list(data)
    if len(sizes) >= -scheme.axis:
        sizes[scheme.axis] *= scheme.per_element
    return tuple(sizes)


def has_padding(scheme: Scheme, shape: tuple[int, ...]) -> bool:
    rows, columns = scale_matrix(scheme, shape)
    stored = math.prod(stored_scale_shape(scheme, shape)) * (PER_WORD if scheme.packed_scales else 1)
    return rows * columns * scheme._per_group < stored
