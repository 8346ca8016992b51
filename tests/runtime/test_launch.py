"""Checked launches. Each mistake follows a right launch, so that it meets the quick way where there is one."""

import copy

import numpy as np
import pytest
import torch
from support.running import module
from support.samples import ByDlpack, add, load

from ptxgen import Ptr, Reg, Simulator, e2m1x2, e4m3, f16, f16x2, f32, get_device, kernel, s32, u8, u32, u64
from ptxgen.errors import InputError, TargetError


@kernel(block=32)
def fill(k, out: Ptr[f32], value: Reg[f32], count: Reg[u32], unused: Reg[u64]):
    k.shared(f32, 4, dynamic=True)
    k.st(out + k.tid.x, value, when=k.tid.x < count)


def launch(device, **changes):
    out, function = device.zeros(4, "float32"), load(device, fill)
    for _ in range(2):
        function.launch(out, 0.0, 0, 0, grid=1)
    given = {"out": out, "value": 1.5, "count": 3, "unused": 0, "grid": 1} | changes
    arguments = [given.pop(name) for name in ("out", "value", "count", "unused")]
    function.launch(*arguments, **given)
    return out.numpy().tolist()


def test_a_launch_takes_numpy_scalars_and_lists_and_an_empty_grid_does_nothing(backend):
    assert launch(backend, value=np.float32(1.5), count=np.int64(3), grid=[1, 1], block=32) == [1.5, 1.5, 1.5, 0]
    assert launch(backend, value=2, count=np.array(1), shared=64) == [2, 0, 0, 0]
    assert launch(backend, grid=0) == [0] * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out": [1.0]}, "pass a device array"),
        ({"out": 1.0}, "pass a device array"),
        ({"out": Simulator().zeros(4, "f32")}, "on another device"),
        ({"count": -1}, r"Argument 2 \(count\) of fill is u32, which holds 0 to 4294967295"),
        ({"count": 2**32}, "holds 0 to 4294967295"),
        ({"count": 2**32, "grid": 0}, "holds 0 to 4294967295"),
        ({"count": 1.5}, "must be a whole number"),
        ({"count": torch.ones((), dtype=torch.int32)}, "is a u32 scalar"),
        ({"value": 1e39}, "too large for f32"),
        ({"value": "1"}, "must be a number"),
        ({"grid": (1, 65536)}, "out of range"),
        ({"grid": 2**31}, "out of range"),
        ({"grid": 1.0}, "one to three whole numbers"),
        ({"block": 64}, "must be launched with a block of"),
        ({"shared": 8}, "takes 16 to"),
        ({"shared": 1 << 18}, "takes 16 to"),
        ({"stream": "default"}, "A stream comes from"),
        ({"stream": -1}, "A stream comes from"),
    ],
)
def test_a_bad_launch_is_refused(backend, changes, message):
    with pytest.raises(InputError, match=message):
        launch(backend, **changes)


@pytest.mark.parametrize("count", [3, 5], ids=["m36", "m38"])
def test_too_few_or_too_many_arguments_are_refused(backend, count):
    function, x = load(backend), backend.zeros(1, "f32")
    function.launch(x, x, 1.0, 1, grid=1)
    with pytest.raises(InputError, match=rf"takes 4 arguments \(out, x, value, count\); it was given {count}"):
        function.launch(*[x, x, 1.0, 1, 1][:count], grid=1)
    assert x.numpy() == 1


def test_m37_an_array_smaller_than_the_kernel_declares_is_refused(backend):
    @kernel(block=64)
    def tile(k, out: Ptr[f32]):
        k.st((out + 1).sized(64) + k.tid.x, 1.0)

    function = load(backend, tile)
    function.launch(backend.zeros(65, "f32"), grid=1)
    with pytest.raises(InputError, match=r"at least 260 bytes, but an array of shape \(8, 8\) has 256"):
        function.launch(backend.zeros((8, 8), "f32"), grid=1)


@pytest.mark.parametrize(
    ("element", "taken", "refused"),
    [
        (u8, "uint8 e4m3 e2m1x2 bool", "float32 int8 uint16"),
        (f32, "float32", "uint32 float16"),
        (s32, "int32", "uint32 int64"),
        (f16, "float16", "bf16 uint16"),
        (f16x2, "float16 uint32", "bf16 float32"),
        (e4m3, "e4m3 uint8", "e5m2 float32 e2m1x2"),
        (e2m1x2, "e2m1x2 uint8", "e2m1 e4m3"),
    ],
    ids=str,
)
def test_m39_an_array_must_hold_what_its_argument_points_to(backend, element, taken, refused):
    @kernel(block=1)
    def typed(k, x: Ptr[element]):
        pass

    function = load(backend, typed)
    for dtype in taken.split():
        function.launch(backend.empty(4, dtype), grid=1)
    for dtype in refused.split():
        with pytest.raises(InputError, match=f"points to {element}, but the array holds"):
            function.launch(backend.empty(4, dtype), grid=1)


@pytest.mark.parametrize("x", [torch.ones(4, 4).T, np.ones(32, "f4")[::2], ByDlpack(np.ones(16, "f4")[::-1])])
def test_m40_an_array_that_is_not_contiguous_is_refused(sim, x):
    with pytest.raises(InputError, match=r"Argument 1 \(x\) of add is not contiguous.*contiguous\(\)"):
        load(sim).launch(sim.empty(16, "f32"), x, 0.0, 16, grid=1)


def test_an_array_must_be_aligned_for_the_widest_access_through_it(sim):
    @kernel(block=1)
    def wide(k, out: Ptr[f32], x: Ptr[f32]):
        walking = k.var(x + 4 * k.tid.x)
        walking += 4
        k.st(out, k.ld(walking, vec=4)[0])

    program, x = wide.build(sim.target), torch.arange(16.0)
    assert [argument.alignment for argument in program.manifest.arguments] == [4, 16]
    sim.load(program).launch(x[1:], x[4:], grid=1)
    assert x[1] == 8
    with pytest.raises(InputError, match="accessed 16 bytes at a time, but the array starts 8 past"):
        sim.load(program).launch(x, x[2:], grid=1)


def test_an_array_is_no_scalar_and_a_gpu_takes_no_host_array(gpu):
    with pytest.raises(InputError, match="is a u64 scalar"):
        launch(gpu, unused=gpu.zeros(1, "u8"))
    for host in (np.zeros(4, "f4"), torch.zeros(4)):
        with pytest.raises(InputError, match="is a host array; copy it to cuda:0"):
            launch(gpu, out=host)


def test_foreign_ptx_is_checked_by_its_text(backend):
    text = module("ret;", "sm_75")
    function = backend.load(text)
    with pytest.raises(InputError, match=r"takes 1 arguments \(buffer\); it was given 2"):
        function.launch(0, 0, grid=1, block=1)
    with pytest.raises(InputError, match="does not fix its block size"):
        function.launch(0, grid=1)
    with pytest.raises(InputError, match="has 2048 threads"):
        function.launch(0, grid=1, block=(64, 32))
    with pytest.raises(InputError, match="Did you mean 'test'"):
        backend.load(text, "tset")
    with pytest.raises(InputError, match="is a pointer; pass a device array"):
        backend.load(text.replace(".u64 buffer", ".u64 .ptr .global .align 8 buffer")).launch(1.0, grid=1, block=1)


def test_an_array_cannot_be_used_after_it_is_closed_nor_share_its_memory_with_a_copy(backend):
    array = backend.zeros(4, "f32")
    with pytest.raises(InputError, match="cannot be pickled"):
        copy.copy(array)
    array.close()
    array.close()
    with pytest.raises(InputError, match="has been closed"):
        launch(backend, out=array)


def test_a_function_takes_arguments_of_changing_kinds(backend):
    function, x = load(backend), backend.zeros(1, "f32")
    early = function.launch
    for _ in range(3):
        function.launch(x, x, 1.0, 1, grid=1)
        function.launch(x.address, ByDlpack(x), 10, np.int64(1), grid=(1, 1))
        function.launch(x, x, np.float32(100), True, grid=1, block=32)
        early(x, x, np.float32(1000).tobytes(), 1, grid=1)
    assert x.numpy() == 3333


def test_a_prepared_launch_is_checked_once_and_keeps_what_it_needs(backend):
    out, x, function = backend.zeros(2, "f32"), backend.array(np.ones(2, "f4")), load(backend)
    with pytest.raises(InputError, match="holds 0 to"):
        function.prepare(out, x, 1.0, -1, grid=1)
    prepared = function.prepare(out, x, 1.0, 2, grid=1)
    x.close(), function.close(), backend.trim()
    assert out.numpy().tolist() == [0, 0]
    prepared(backend.stream())
    assert out.numpy().tolist() == [2, 2]


def test_shared_memory_beyond_48_kib_needs_no_asking(backend):
    @kernel(block=1)
    def large(k, out: Ptr[u32]):
        k.st(fixed := k.shared(u32, 1024), 1)
        k.st(end := k.shared(u32, 12 << 10, dynamic=True) + (12 << 10) - 1, 2)
        k.st(out, k.ld(fixed) + k.ld(end))

    load(backend, large).launch(out := backend.empty(1, "u32"), grid=1)
    assert out.numpy() == 3


@kernel(block=1)
def ranks(k, out: Ptr[u32]):
    k.griddepcontrol("wait")
    k.st(out + k.ctaid.x, k.special("%cluster_ctarank"))


def test_a_launch_chooses_its_clusters(backend):
    if backend.target.sm < 90:
        pytest.skip("clusters need sm_90")
    function, out = load(backend, ranks), backend.empty(6, "u32")
    for size in (3, 2):
        function.launch(out, grid=6, cluster=size, dependent=True)
        assert out.numpy().tolist() == list(range(size)) * (6 // size)
    with pytest.raises(InputError, match="round its grid"):
        function.launch(out, grid=6, cluster=4)
    with pytest.raises(InputError, match="the limit is 8 blocks"):
        function.launch(out, grid=(4, 4), cluster=(4, 4))


def test_the_driver_is_told_of_clusters_and_dependence(driver, gpu):
    function, out = load(gpu, ranks), gpu.empty(2, "u32")
    for options in ({}, {"dependent": True}, {"cluster": 2}, {"cluster": 2, "dependent": True}, {}):
        function.launch(out, grid=2, **options)
    gpu.synchronize()
    seen = [(launch.cluster[0], launch.dependent) for launch in driver.launches]
    assert seen == [(1, False), (1, True), (2, False), (2, True), (1, False)]


@kernel(block=1, grid=1, dependent=True)
def waits(k, out: Ptr[u32]):
    k.griddepcontrol("wait")
    k.st(out, 1)


def test_a_kernel_that_declares_its_wait_is_launched_as_dependent_in_every_way(driver, gpu):
    function, out = load(gpu, waits), gpu.empty(1, "u32")
    for _ in range(3):  # Later launches take the quick path.
        function.launch(out, grid=1)
    function.prepare(out)()
    with gpu.capture() as graph:
        function.launch(out)
    graph.launch()
    function.launch(out, grid=1, dependent=False)
    gpu.synchronize()
    assert [launch.dependent for launch in driver.launches] == [True] * 5 + [False]


@pytest.mark.parametrize("option", [{"cluster": 2}, {"dependent": True}], ids=str)
def test_those_need_hopper(option):
    sim = Simulator("sm_89")
    with pytest.raises(TargetError, match="needs sm_90 or later"):
        sim.load(add.build("sm_89")).launch(0, 0, 0.0, 0, grid=2, **option)


@pytest.mark.parametrize("shape", [-1, (2, 1.5), 2**40])
def test_a_bad_shape_is_refused(sim, shape):
    with pytest.raises(InputError, match="shape"):
        sim.empty(shape, "u8")


def test_the_environment_chooses_the_default_device(monkeypatch):
    assert get_device() is get_device("sim:sm_120a")
    monkeypatch.setenv("PTXGEN_DEVICE", "sim:sm_80")
    assert get_device().target.name == "sm_80"
    assert get_device("sim").target.name == "sm_120a"
