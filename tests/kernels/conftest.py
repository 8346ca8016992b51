import pytest

from ptxgen import Simulator


@pytest.fixture
def on(device):
    """A function from a target to its device. A GPU runs the cases of its own target."""

    def choose(target):
        if not isinstance(device, Simulator) and device.target.name != target:
            pytest.skip(f"{device} is not {target}")
        return Simulator(target, sanitize="strict") if isinstance(device, Simulator) else device

    return choose
