"""Streams, events and graphs. The stand-in runs work as late as it may, so a missing order gives wrong numbers."""

import ctypes
import gc

import numpy as np
import pytest
from support.products import varied
from support.samples import ByDlpack, load

from ptxgen import ops
from ptxgen.errors import DriverError, InputError


def ones(device):
    return device.array(np.ones(4, "f4"))


@pytest.mark.parametrize("by", ["event", "stream"])
def test_a_stream_waits_for_another(backend, by):
    add, x, y, first, second = load(backend), ones(backend), ones(backend), backend.stream(), backend.stream()
    add.launch(x, x, 1.0, 4, grid=1, stream=first)
    second.wait(backend.event().record(first) if by == "event" else first)
    with second:
        add.launch(y, x, 10.0, 4, grid=1)
    second.synchronize()
    assert second.done()
    assert y.numpy().tolist() == [12] * 4


def test_on_the_stand_in_a_missing_wait_shows(gpu):
    add, x, y, first, second = load(gpu), ones(gpu), ones(gpu), gpu.stream(), gpu.stream()
    add.launch(x, x, 1.0, 4, grid=1, stream=first)
    add.launch(y, x, 10.0, 4, grid=1, stream=second)
    second.synchronize()
    assert y.numpy().tolist() == [11] * 4


def test_pinned_memory_is_copied_both_ways_in_the_order_of_a_stream(backend):
    host, back, x, stream = (
        backend.pinned((2, 2), "f32"),
        backend.pinned((2, 2), "f32"),
        backend.empty((2, 2), "f32"),
        backend.stream(),
    )
    host[:], y = [[1, 2], [3, 4]], backend.array(np.ones((2, 2), "f4"))
    with stream:
        backend.copy(x, host)
        del host
        load(backend).launch(x, x, 1.0, 4, grid=1)
        backend.clear(y)
        load(backend).launch(x, y, 0.0, 1, grid=1)
        backend.copy(y, x)
        backend.copy(back, y)
        finished = backend.event().record()
    finished.synchronize()
    assert (finished.done(), back.tolist()) == (True, [[0, 3], [4, 5]])


@pytest.mark.parametrize(
    ("destination", "message"),
    [
        (np.empty(5, "f4"), r"source is \(4,\) of float32 and the destination \(5,\)"),
        (np.empty(4, "i4"), "needs them alike"),
        (np.empty(8, "f4")[::2], "contiguous"),
        (np.broadcast_to(np.empty(4, "f4"), 4), "can be written to"),
        ([0.0] * 4, "must be an array, not a list"),
    ],
)
def test_a_bad_copy_is_refused(backend, destination, message):
    with pytest.raises(InputError, match=message):
        backend.copy(destination, ones(backend))


def test_events_time_work_on_a_gpu_alone(gpu, sim):
    add, x, start = load(gpu), ones(gpu), gpu.event(timing=True).record()
    for _ in range(3):
        add.launch(x, x, 1.0, 4, grid=1)
    assert gpu.event(timing=True).record().milliseconds_since(start) == 3  # The stand-in counts launches.
    for unfit in (gpu.event().record(), gpu.event(timing=True)):
        with pytest.raises(InputError, match=r"event\(timing=True\), and be recorded"):
            unfit.milliseconds_since(start)
    with pytest.raises(InputError, match="simulator has no clock"):
        sim.event(timing=True).record().milliseconds_since(sim.event(timing=True).record())


def test_a_graph_runs_only_when_launched_and_keeps_what_it_uses(backend):
    add, x, side = load(backend), ones(backend), backend.stream()
    add.launch(x, x, 0.0, 4, grid=1)
    prepared = add.prepare(x, x, 100.0, 4, grid=1)
    with backend.capture() as graph:
        scratch = backend.zeros(4, "f32")
        add.launch(scratch, x, 1.0, 4, grid=1)
        side.wait(backend.event().record())
        load(backend).launch(x, ByDlpack(scratch), 1.0, 4, grid=1, stream=side)
        backend.stream(backend._thread.stream).wait(side)
        prepared()
        del scratch, prepared
        gc.collect()
    add.close(), backend.trim()
    assert x.numpy().tolist() == [1] * 4
    graph.launch(), graph.launch()
    graph.close(), gc.collect()
    assert x.numpy().tolist() == [205] * 4


def test_operations_are_captured(backend):
    if backend.target.family != 120:
        pytest.skip(f"{backend} is not of the sm_120 family")
    first, second, weights = (varied(np.random.default_rng(seed), 3, 64) for seed in range(3))
    x, w = backend.array(first), ops.quantize(weights, "nvfp4", device=backend)
    with backend.capture() as graph:
        y = ops.matmul(ops.quantize(x, "nvfp4"), w)
    for values in (first, second):
        backend.copy(x, values)
        graph.launch()
        np.testing.assert_array_equal(y.numpy(), ops.matmul(ops.quantize(values, "nvfp4", device=backend), w))


@pytest.mark.parametrize(
    "mistake", [lambda d, x: x.numpy(), lambda d, x: d.synchronize(), lambda d, x: d.event().record().done()]
)
def test_waiting_in_a_capture_is_refused_and_ends_it(backend, mistake):
    x = ones(backend)
    with pytest.raises(InputError, match="capture"), backend.capture() as graph:
        mistake(backend, x)
    with pytest.raises(InputError, match="not complete"):
        graph.launch()
    backend.synchronize()


def test_a_branch_that_is_not_joined_is_named(gpu):
    def branch():
        side.wait(gpu.event().record())
        gpu.clear(x, side)

    x, side = ones(gpu), gpu.stream()
    with pytest.raises(DriverError, match="must wait for each stream that has branched"), gpu.capture():
        branch()
    gpu.synchronize()


def test_loading_allocating_and_dropping_do_not_break_another_librarys_capture(driver, gpu):
    x, stream, cuda = ones(gpu), ctypes.c_void_p(gpu.stream(theirs := gpu.stream()).handle), driver.library
    assert cuda.cuStreamBeginCapture_v2(stream, 0) == 0  # The global mode, as PyTorch uses.
    gpu.empty(64, "u8"), gpu.pinned(1, "u8"), load(gpu), gc.collect()
    (add := load(gpu)).launch(x, ByDlpack(x), 1.0, 4, grid=1, stream=theirs)
    assert cuda.cuStreamEndCapture(stream, ctypes.byref(graph := ctypes.c_void_p())) == 0
    assert cuda.cuGraphInstantiateWithFlags(ctypes.byref(runnable := ctypes.c_void_p()), graph, ctypes.c_uint64()) == 0
    assert cuda.cuGraphLaunch(runnable, stream) == 0
    theirs.synchronize()
    assert (x.numpy().tolist(), add.name) == ([2] * 4, "add")


def test_memory_is_reused_at_once_on_its_stream_and_elsewhere_only_after_a_wait(gpu):
    q, side = ops.quantize(gpu.zeros((1, 64), "f32"), "nvfp4"), gpu.stream()
    address = ops.dequantize(q).address
    assert ops.dequantize(q).address == address
    kept = [gpu.empty(64, "f32")]
    with side:
        kept.append(ops.dequantize(q))
    assert address not in [array.address for array in kept]
    gpu.synchronize()
    assert gpu.empty(64, "f32").address == address


def test_what_is_kept_for_reuse_is_bounded(driver, gpu):
    for size in range(1, 3000):
        gpu.empty(size, "u8")
    assert driver.state.live < 1100
    gpu.trim()
    assert driver.state.live == 0


@pytest.mark.parametrize("make", ["stream", "event"])
def test_a_closed_one_is_refused(backend, make):
    closed = getattr(backend, make)()
    closed.close(), closed.close()
    with pytest.raises(InputError, match=f"This {make} has been closed"):
        closed.synchronize()
