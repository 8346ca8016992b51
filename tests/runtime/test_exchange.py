"""Arrays that cross between libraries without a copy."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from support.posing import Posing
from support.samples import ByDlpack, ByInterface, load

from ptxgen import Ptr, b8, kernel, ops
from ptxgen.errors import InputError, KernelFault
from ptxgen.runtime import dlpack, foreign

DTYPES = "bool uint8 int16 int64 float16 float32 float64 complex64 bfloat16".split()
NARROW = "float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2".split()


@kernel(block=1)
def mark(k, x: Ptr):
    k.st(x.view(b8), 1)


@pytest.mark.parametrize("wrap", [lambda x: x, ByDlpack], ids=["tensor", "dlpack"])
@pytest.mark.parametrize("name", DTYPES + NARROW)
def test_a_kernel_writes_into_a_cpu_tensor_of_any_dtype(sim, name, wrap):
    raw = torch.zeros(32, dtype=torch.uint8)
    tensor = raw[16:].view(getattr(torch, name))
    load(sim, mark).launch(wrap(tensor), grid=1)
    assert raw.nonzero().tolist() == [[16]]
    assert foreign.view_of(wrap(tensor), 0)[:3] == (tensor.data_ptr(), sim.empty(0, name).dtype, tensor.shape)


@pytest.mark.parametrize("name", DTYPES + NARROW)
def test_torch_shares_our_arrays_and_keeps_them_alive(sim, name):
    array = sim.zeros((2, 3), name)
    tensor = torch.from_dlpack(array)
    load(sim, mark).launch(array, grid=1)
    array.close(), gc.collect()
    assert (tensor.dtype, tensor.shape) == (getattr(torch, name), (2, 3))
    assert tensor.view(torch.uint8).nonzero().tolist() == [[0, 0]]


def test_numpy_shares_them_too_and_the_memory_goes_with_the_last_user(sim):
    array = sim.empty(3, "f32")
    memory, shared = weakref.ref(array._memory._memory), np.from_dlpack(array)
    shared[:] = 1, 2, 3
    load(sim).launch(array, array, 1.0, 3, grid=1)
    array.close()
    assert shared.tolist() == [2, 3, 4]
    del shared
    assert memory() is None


def test_numpys_narrow_floats_and_parameters_are_taken_in_place(sim):
    x, parameter = np.zeros(2, ml_dtypes.float8_e4m3fn), torch.nn.Parameter(torch.ones(2))
    load(sim, mark).launch(x, grid=1)
    load(sim).launch(parameter, parameter, 1.0, 2, grid=1)
    assert (x.view("u1").tolist(), parameter.tolist()) == ([1, 0], [2, 2])


def test_the_simulator_guards_borrowed_memory(sim):
    x = np.zeros(8, "f4")
    with pytest.raises(KernelFault, match="past the end of an array of 16 bytes"):
        load(sim).launch(x[:4], x, 1.0, 5, grid=1)
    x.flags.writeable = False
    with pytest.raises(KernelFault, match="writes to an array, which is read-only"):
        load(sim).launch(x, x, 1.0, 1, grid=1)
    assert not x.any()


def test_fp4_that_is_counted_singly_is_read_as_pairs():
    capsule = torch.zeros(3, 8, dtype=torch.uint8).__dlpack__(max_version=(1, 3))
    dlpack._open(capsule)[0].dtype = dlpack.DLDataType(dlpack.Code.Float4_e2m1fn, 4, 1)
    assert dlpack.read(capsule)[2:4] == ((3, 4), (4, 1))
    dlpack._open(capsule)[0].dtype = dlpack.DLDataType(8, 8, 1)
    with pytest.raises(InputError, match=r"\(8, 8, 1\), which has no dtype; view it as uint8"):
        dlpack.read(capsule)


def test_our_gpu_arrays_describe_themselves(gpu, sim):
    x = gpu.empty((2, 3), "f16")
    with gpu.stream() as stream:
        expected = {"version": 3, "data": (x.address, False), "shape": (2, 3), "strides": None, "typestr": "<f2"}
        assert x.__cuda_array_interface__ == expected | {"stream": stream.handle}
    assert (x.__cuda_array_interface__["stream"], x.__dlpack_device__()) == (1, (2, 0))
    assert foreign.view_of(ByInterface(gpu.empty(1, "bf16")), 0).dtype == ml_dtypes.bfloat16
    assert not hasattr(sim.empty(1, "u8"), "__cuda_array_interface__")
    assert np.from_dlpack(gpu.array([1, 2]), device="cpu").tolist() == [1, 2]


def test_a_dlpack_consumers_stream_waits_for_the_work_before(gpu):
    add, x, y, side = load(gpu), gpu.zeros(1, "f32"), gpu.zeros(1, "f32"), gpu.stream()
    add.launch(x, x, 1.0, 1, grid=1)
    add.launch(y, theirs := ByDlpack(x), 1.0, 1, grid=1, stream=side)
    side.synchronize()
    add.launch(y, theirs, 0.0, 0, grid=1)
    assert (y.numpy(), theirs.asked) == (2, [side.handle, 1])


@pytest.mark.parametrize("elsewhere", [False, True])
def test_work_follows_the_stream_that_an_interface_names(gpu, elsewhere):
    add, x, y, theirs, ours = load(gpu), gpu.zeros(1, "f32"), gpu.zeros(1, "f32"), gpu.stream(), gpu.stream()
    borrowed, host = ByInterface(x, stream=theirs.handle), gpu.pinned(1, "f32")
    add.launch(x, x, 1.0, 1, grid=1, stream=theirs)
    add.launch(y, borrowed, 1.0, 1, grid=1, stream=ours if elsewhere else None)
    gpu.copy(host, y, stream := ours if elsewhere else theirs)
    stream.synchronize()
    assert host == 2


def test_a_borrowed_array_lives_until_its_kernel_has_run_and_no_longer(gpu):
    add, y, borrowed = load(gpu), gpu.zeros(1, "f32"), ByInterface(gpu.zeros(1, "f32"))
    alive, event_done = weakref.ref(borrowed), gpu._backend.finish_event
    gpu._backend.finish_event = lambda *_, **__: False
    add.launch(y, borrowed, 1.0, 1, grid=1)
    del borrowed
    assert alive()
    gpu._backend.finish_event = event_done
    gpu.synchronize()
    assert (alive(), y.numpy()) == (None, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strides": (8,), "shape": (2,)}, "not contiguous"),
        ({"typestr": "<i4"}, "holds int32"),
        ({"typestr": ">f4"}, "not a number that a GPU has"),
        ({"mask": object()}, "masked"),
        ({"data": (4096, False)}, "not in any GPU's memory"),
    ],
)
def test_an_unfit_interface_is_refused(gpu, changes, message):
    with pytest.raises(InputError, match=message):
        load(gpu).launch(x := gpu.zeros(4, "f32"), ByInterface(x, **changes), 0.0, 1, grid=1)


def test_an_operation_reads_another_librarys_array_in_place_on_its_stream(driver, gpu):
    x, theirs = gpu.zeros((1, 32), "f32"), gpu.stream()
    borrowed = ByInterface(x, stream=theirs.handle)
    load(gpu).launch(x, x, 6.0, 32, grid=1, stream=theirs)
    restored = ops.dequantize(ops.quantize(borrowed, "nvfp4"))
    gpu.copy(host := gpu.pinned((1, 32), "f32"), restored)
    gpu.stream(0).synchronize()
    np.testing.assert_allclose(host, 6, rtol=1e-6)


def test_tensors_are_launched_on_torchs_current_stream_and_checked_every_time(gpu, monkeypatch):
    add, array, streams, host = load(gpu), gpu.zeros(4, "f32"), [gpu.stream(), gpu.stream()], gpu.pinned(4, "f32")
    x = Posing.of(array, torch.empty(4))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: stream.handle, raising=False)
    stream = streams[0]
    prepared = add.prepare(x, x, 1.0, 4, grid=1)
    for count, stream in enumerate(streams * 2, 1):
        add.launch(x, x, 1.0, 4, grid=1)
        prepared()
        gpu.copy(host, array, stream)
        stream.synchronize()
        assert host.tolist() == [2 * count] * 4
    for unfit, message in [(torch.empty(4)[::2], "not contiguous"), (torch.empty(4).half(), "holds float16")]:
        with pytest.raises(InputError, match=message):
            add.launch(x, Posing.of(array, unfit), 1.0, 2, grid=1)


def test_cuda_tensors_on_a_side_stream_and_in_torchs_graphs(device):
    if not device.name.startswith("cuda") or not torch.cuda.is_available():
        pytest.skip("it needs a GPU and a CUDA build of torch")
    add, x, graph = load(device), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add.launch(x, x, 1.0, 4, grid=1)
        restored = ops.dequantize(ops.quantize(x.repeat(4), "nvfp4"))
    graph.replay(), graph.replay()
    assert x.tolist() == [2] * 4
    assert restored.tolist() == pytest.approx([2] * 16)
    assert torch.from_dlpack(device.array(x)).tolist() == [2] * 4


def test_dlpack_flags_a_copy(sim, gpu):
    def flags(array, **options):
        capsule = array.__dlpack__(max_version=(1, 0), **options)
        return dlpack._open(capsule)[1].flags

    x, on_gpu = sim.zeros(4, "f32"), gpu.zeros(4, "f32")
    assert [flags(x), flags(x, copy=False), flags(x, copy=True)] == [0, 0, 2]
    assert [flags(on_gpu), flags(on_gpu, copy=True), flags(on_gpu, dl_device=(1, 0))] == [0, 2, 2]
