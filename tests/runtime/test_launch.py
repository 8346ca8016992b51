import copy

import numpy as np
import pytest
from support.running import module

from ptxgen import Ptr, Reg, Simulator, f32, get_device, kernel, u32, u64
from ptxgen.errors import InputError


@kernel(block=32)
def fill(k, out: Ptr[f32], value: Reg[f32], count: Reg[u32], unused: Reg[u64]):
    k.shared(f32, 4, dynamic=True)
    k.st(out + k.tid.x, value, when=k.tid.x < count)


def launch(device, **changes):
    out = device.zeros(4, "float32")
    given = {"out": out, "value": np.float32(1.5), "count": np.int64(3), "unused": 0, "grid": 1} | changes
    arguments = [given.pop(name) for name in ("out", "value", "count", "unused")]
    device.load(fill.build(device.target)).launch(*arguments, **given)
    return out.numpy().tolist()


def test_a_launch_takes_numpy_scalars_and_an_empty_grid_does_nothing(device):
    assert launch(device) == [1.5, 1.5, 1.5, 0]
    assert launch(device, grid=0) == [0] * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out": np.zeros(4, "f4")}, "host array; copy it"),
        ({"out": [1.0]}, "pass a device array"),
        ({"out": Simulator().zeros(4, "f32")}, "on another device"),
        ({"count": -1}, r"Argument 2 \(count\) of fill is u32, which holds 0 to 4294967295"),
        ({"count": 2**32}, "holds 0 to 4294967295"),
        ({"count": 1.5}, "must be a whole number"),
        ({"value": 1e39}, "too large for f32"),
        ({"value": "1"}, "must be a number"),
        ({"grid": (1, 65536)}, "out of range"),
        ({"grid": 1.0}, "one to three whole numbers"),
        ({"block": 64}, "must be launched with a block of"),
        ({"shared": 8}, "takes 16 to 101376"),
        ({"shared": 101377}, "takes 16 to 101376"),
    ],
)
def test_a_bad_launch_is_refused(sim, changes, message):
    with pytest.raises(InputError, match=message):
        launch(sim, **changes)


def test_an_array_must_suit_its_argument(sim):
    with pytest.raises(InputError, match="points to f32, but the array holds uint8"):
        launch(sim, out=sim.zeros(16, "u8"))
    with pytest.raises(InputError, match="is a u64 scalar"):
        launch(sim, unused=sim.zeros(1, "u8"))


def test_foreign_ptx_is_checked_by_its_text(sim):
    function = sim.load(module("ret;"))
    with pytest.raises(InputError, match=r"takes 1 arguments \(buffer\); it was given 2"):
        function.launch(0, 0, grid=1, block=1)
    with pytest.raises(InputError, match="does not fix its block size"):
        function.launch(0, grid=1)
    with pytest.raises(InputError, match="has 2048 threads"):
        function.launch(0, grid=1, block=(64, 32))
    with pytest.raises(InputError, match="Did you mean 'test'"):
        sim.load(module("ret;"), "tset")


def test_an_array_cannot_be_used_after_it_is_closed_nor_share_its_memory_with_a_copy(sim):
    array = sim.zeros(4, "f32")
    with pytest.raises(InputError, match="cannot be pickled"):
        copy.copy(array)
    array.close()
    with pytest.raises(InputError, match="has been closed"):
        launch(sim, out=array)


@pytest.mark.parametrize("shape", [-1, (2, 1.5), 2**40])
def test_a_bad_shape_is_refused(sim, shape):
    with pytest.raises(InputError, match="shape"):
        sim.empty(shape, "u8")


def test_the_environment_chooses_the_default_device(monkeypatch):
    assert get_device() is get_device("sim:sm_120a")
    monkeypatch.setenv("PTXGEN_DEVICE", "sim:sm_80")
    assert get_device().target.name == "sm_80"
    assert get_device("sim").target.name == "sm_120a"
