"""A language model's kernels on each kind of array, and their grids."""

import numpy as np
import pytest
import torch
from support.llm import F16, random

from ptxgen import ops
from ptxgen.diagnostics.workloads.llm import WORKLOADS
from ptxgen.kernels import CATALOGUE
from ptxgen.runtime.array import Array
from ptxgen.toolchain.chips import get_chip


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_declared_grid_is_the_setups_for_one_sequence(name):
    kernel, chip = CATALOGUE[name], get_chip("rtx5090")
    shape = (1, 9000) if name in ("argmax", "sample") else WORKLOADS[name].to_try
    launch = WORKLOADS[name].make(chip, kernel.defaults, *shape)
    manifest = kernel.build(chip.target, **launch.params).manifest
    values = {argument.name: value for argument, value in zip(manifest.arguments, launch.arguments, strict=True)}
    assert manifest.grid.evaluate(values) == [*launch.grid, 1, 1][:3]


def test_each_kind_of_array_gives_its_own_kind(backend):
    def chain(ids, table, weight, cache, **where):
        x = ops.rmsnorm(ops.embedding(ids, table, **where), weight, **where)
        return ops.argmax(ops.fmha_decode(ops.swiglu(x, **where), cache, cache, 2, **where), **where)

    given = (
        torch.tensor([[3, 1]]),
        random(0, 5, 128, dtype=F16),
        random(1, 128, dtype=F16),
        random(2, 1, 1, 3, 64, dtype=F16),
    )
    expected = chain(*given, device=backend)
    on_host, on_device = chain(*(x.numpy() for x in given), device=backend), chain(*map(backend.array, given))
    assert (type(expected), type(on_host), type(on_device)) == (torch.Tensor, np.ndarray, Array)
    assert expected.tolist() == on_host.tolist() == on_device.numpy().tolist()
