"""Running a grid, a batch of blocks at a time."""

import math
from collections.abc import Sequence

import numpy as np

from ptxgen.isa.targets import Dim3
from ptxgen.sim.batch import Batch, Launch, Observer
from ptxgen.sim.decode import Code
from ptxgen.sim.scheduler import Scheduler
from ptxgen.sim.storage import GlobalMemory

DEFAULT_MAX_STEPS = 2_000_000
"""Instructions that one batch may run before it is taken for an endless loop."""

_BATCH_LANES = 1 << 15
_BATCH_BYTES = 128 << 20


def run_grid(
    code: Code,
    memory: GlobalMemory,
    grid: Dim3,
    block: Dim3,
    dynamic_shared: int,
    arguments: Sequence[bytes],
    observers: Sequence[Observer] = (),
    max_steps: int = DEFAULT_MAX_STEPS,
) -> None:
    params = np.zeros(code.param_bytes, np.uint8)
    for offset, argument in zip(code.param_offsets, arguments, strict=True):
        params[offset : offset + len(argument)] = np.frombuffer(argument, np.uint8)
    launch = Launch(grid, block, params, code.static_shared + dynamic_shared, memory, observers)

    block_bytes = launch.lanes_per_block * sum(dtype.itemsize for dtype in code.register_types) + launch.shared_bytes
    per_batch = max(1, min(_BATCH_LANES // launch.lanes_per_block, _BATCH_BYTES // max(1, block_bytes)))
    blocks = range(math.prod(grid))
    with np.errstate(all="ignore"):  # Overflow and NaN are results like any other, and idle lanes hold garbage.
        for first in blocks[::per_batch]:
            batch = Batch(launch, blocks[first : first + per_batch], code.register_types)
            for observer in observers:
                observer.start(batch)
            Scheduler(code, batch, max_steps).run()
