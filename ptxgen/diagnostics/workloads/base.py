"""A launch to try or to time, and arrays to make one of."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

from ptxgen.diagnostics import host
from ptxgen.diagnostics.trial import Results
from ptxgen.errors import InputError
from ptxgen.formats import Scheme, to_numpy
from ptxgen.formats.dtypes import as_dtype
from ptxgen.formats.names import FLOAT_NAMES
from ptxgen.isa.targets import Dims
from ptxgen.kernels.cast.plan import scale_matrix
from ptxgen.ops.buffers import buffers_of

Peer = tuple[str, Callable[[], object]]


@frozen
class Launch:
    """`peer` takes the module torch and the arguments, with each array as a tensor; it gives a name and a call."""

    arguments: Sequence[object]
    grid: Dims
    params: Mapping[str, Any] = field(factory=dict)
    """Those of the kernel's that follow from the shape."""
    reference: Callable[[], Results] = dict
    tolerance: float = 0
    operations: int = 0
    peer: Callable[..., Peer] | None = None


@frozen
class Workload:
    """`make` takes the chip, the kernel's parameters and a shape."""

    make: Callable[..., Launch]
    to_try: tuple[int, ...]
    to_time: tuple[int, ...]


def random_values(dtype: str, rows: int, columns: int, seed: int = 0) -> NDArray[Any]:
    if dtype not in FLOAT_NAMES:
        raise InputError(f"Only an input of {', '.join(FLOAT_NAMES)} can be made up, not one of {dtype}.")
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32).astype(as_dtype(dtype))


def outputs_of(scheme: Scheme, shape: tuple[int, ...]) -> list[Any]:
    """The data, the scales and the tensor's scale."""
    return [*(np.zeros(sizes, as_dtype(dtype)) for sizes, dtype in buffers_of(scheme, shape)), 0][:3]


def random_operand(scheme: Scheme, seed: int, *shape: int) -> tuple[list[Any], Callable[[], NDArray[Any]]]:
    """Random buffers, and the values that they stand for."""
    random, (data, room, outer) = np.random.default_rng(seed), outputs_of(scheme, shape)
    data.view(np.uint8)[:] = random.integers(0, 256, data.view(np.uint8).shape, np.uint8) & 0xBF  # Never NaN.
    scales = random.uniform(0.5, 4, scale_matrix(scheme, shape)).astype(to_numpy(scheme.scale))
    stored = (
        host.stored(scheme, scales)
        if scheme.layout == "interleaved"
        else np.resize(scales, room.nbytes // scales.itemsize)
    )
    factor = 0.25 if scheme.two_level else 1
    return [
        data,
        stored,
        np.full_like(outer, factor) if scheme.two_level else 0,
    ], lambda: host.restored(scheme, data, scales) * factor
