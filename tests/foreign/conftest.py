"""Kernels that other compilers build, here, for each target. They show that the simulator reads PTX as a GPU does."""

import numpy as np
import pytest

import ptxgen
from ptxgen.errors import NoGpuError

TARGETS = ["sm_80", "sm_89", "sm_90a", "sm_120a"]


@pytest.fixture(scope="session", params=[*TARGETS, "gpu"])
def each_device(request):
    """The sanitised simulator, so that a false alarm fails too; then a GPU where there is one."""
    if request.param != "gpu":
        return ptxgen.Simulator(request.param, sanitize=True)
    try:
        return ptxgen.get_device("cuda")
    except NoGpuError:
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def sim(ptx_simulator):
    """With the default sanitiser: other compilers leave out fences that the strict one asks for."""
    return ptxgen.Simulator(ptx_simulator.target, sanitize=True)


@pytest.fixture(scope="session")
def fp4_device(fp4_device, sim):
    return sim if isinstance(fp4_device, ptxgen.Simulator) else fp4_device


@pytest.fixture
def rng():
    return np.random.default_rng(0)
