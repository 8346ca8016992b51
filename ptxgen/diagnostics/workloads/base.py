"""Made-up launches of library kernels, which the self-test checks and `ptxgen bench` times."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from ptxgen.builder.kernel import Kernel
from ptxgen.diagnostics import host
from ptxgen.diagnostics.trial import LibraryTrial, Results
from ptxgen.errors import InputError
from ptxgen.formats import Scheme, to_numpy
from ptxgen.formats.dtypes import as_dtype
from ptxgen.formats.names import FLOAT_NAMES
from ptxgen.isa.chips import Chip
from ptxgen.isa.targets import Target
from ptxgen.kernels.cast.plan import scale_matrix
from ptxgen.kernels.launch import Launch
from ptxgen.ops.buffers import buffers_of

Peer = tuple[str, Callable[[], object]]


@frozen
class Job:
    """A launch record with made-up arguments, and what is known of its result."""

    launch: Launch
    given: Mapping[str, Any]
    """The arguments that the record lacks, by name, with arrays on the host."""
    reference: Callable[[], Results] = dict
    """Computes the expected arrays on the host, by name."""
    tolerance: float = 0
    operations: int = 0
    peer: Callable[..., Peer] | None = None
    """Takes the module torch and, by name, `given` with each array as a tensor. Returns a name and torch's call."""

    def trial(self, target: Target) -> LibraryTrial:
        program, expected = self.launch.build(target), self.reference()
        return LibraryTrial(program, (), expected, tolerance=self.tolerance, launch=self.launch, given=self.given)


@frozen
class Workload:
    """How to make jobs for a kernel, with a small shape to check and a large one to time.

    `make` takes the chip, the kernel's parameters and a shape.
    """

    make: Callable[..., Job]
    to_try: tuple[int, ...]
    to_time: tuple[int, ...]
    variants: Sequence[Mapping[str, Any]] = ()
    """Other parameters to check the kernel with, on the targets that can build them."""

    def job(self, kernel: Kernel, chip: Chip, params: Mapping[str, Any], shape: Sequence[int]) -> Job:
        """Return a job that runs this very kernel, with those of `params` that the shape does not decide."""
        job = self.make(chip, params, *shape)
        return evolve(job, launch=evolve(job.launch, kernel=kernel, params={**params, **job.launch.params}))


def random_values(dtype: str, rows: int, columns: int, seed: int = 0) -> NDArray[Any]:
    if dtype not in FLOAT_NAMES:
        raise InputError(f"Only an input of {', '.join(FLOAT_NAMES)} can be made up, not one of {dtype}.")
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32).astype(as_dtype(dtype))


def outputs_of(scheme: Scheme, shape: tuple[int, ...]) -> list[Any]:
    """Return the buffers of a quantised result: the data, the scales and the tensor's scale."""
    return [*(np.zeros(sizes, as_dtype(dtype)) for sizes, dtype in buffers_of(scheme, shape)), 0][:3]


def random_operand(scheme: Scheme, seed: int, *shape: int) -> tuple[list[Any], Callable[[], NDArray[Any]]]:
    """Return random buffers of a quantised operand, and a function that gives the values they stand for."""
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
