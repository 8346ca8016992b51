"""Operations on other libraries' streams and in their graphs. The stand-in driver runs work as late as it may."""

import weakref

import numpy as np
import pytest
import torch
from support.llm import BF16, F32, random
from support.posing import PosingTorch
from support.samples import ByInterface

from ptxgen import get_device, ops
from ptxgen.kernels.llm import launches
from ptxgen.ops.homes import ON_DEVICE
from ptxgen.ops.launching import workspace_for
from ptxgen.ops.product import operands


@pytest.fixture
def gpu(driver):
    """An H100, whose products take tensor maps."""
    driver.state.sm[0] = 90
    return get_device("cuda")


@pytest.fixture
def cuda(gpu, monkeypatch):
    return PosingTorch(gpu, monkeypatch)


def test_weights_from_numpy_are_widened_on_the_stream_of_torchs_rows(cuda, gpu, monkeypatch):
    monkeypatch.setattr(operands, "MANY_ROWS", 1)
    x, w = random(0, 3, 64, dtype=BF16), ops.quantize(random(1, 7, 64, dtype=F32).numpy(), "nvfp4", device=gpu)
    ours = cuda.read(ops.matmul(cuda.tensor(x), w, out_dtype="f32"))
    np.testing.assert_allclose(ours, x.float().numpy() @ ops.dequantize(w).T, atol=1e-4)


def test_scratch_that_another_librarys_graph_uses_is_never_given_out_again(gpu):
    logits, theirs, backend = random(0, 1, 8200, dtype=F32), gpu.stream(), gpu._backend
    borrowed, token = ByInterface(gpu.array(logits), stream=theirs.handle), gpu.zeros(1, "s32")
    backend.begin_capture(theirs.handle)
    ops.argmax(borrowed, out=token)
    graph = backend.end_capture(theirs.handle)
    gpu.trim()
    others = [gpu.array(np.full(4, 7, np.uint32)) for _ in range(3)]
    backend.replay(graph, theirs.handle)
    gpu.synchronize()
    assert token.numpy()[0] == logits.argmax()
    assert all((other.numpy() == 7).all() for other in others)


def test_each_stream_has_one_workspace_of_our_own_memory(cuda, gpu):
    launch = launches.argmax_split(1, 9000, "f32", 0, 100)
    first, again = (workspace_for(gpu, launch, ON_DEVICE)["counters"] for _ in range(2))
    with cuda.stream:
        assert first is again is not workspace_for(gpu, launch, ON_DEVICE)["counters"]


@pytest.mark.parametrize("rows", [3, 130])
def test_a_product_keeps_no_tensor_alive_and_never_waits_for_the_gpu(cuda, gpu, monkeypatch, rows):
    x, w = (cuda.tensor(random(0, count, 256, dtype=BF16)) for count in (rows, 128))
    monkeypatch.setattr(gpu._backend.context, "synchronize", None)
    tensors = [x, w, *(ops.matmul(x, w) for _ in range(3))]
    alive = list(map(weakref.ref, tensors))
    del x, w, tensors
    assert not any(tensor() is not None for tensor in alive)
    monkeypatch.undo()


def test_torch_replays_a_compiled_layer_as_a_cuda_graph(device):
    if not device.name.startswith("cuda") or not torch.cuda.is_available():
        pytest.skip("it needs a GPU and a CUDA build of torch")
    w, weight = ops.quantize(torch.randn(256, 4096, device="cuda"), "nvfp4"), torch.ones(4096, device="cuda").bfloat16()

    def layer(x):
        return ops.matmul(ops.rmsnorm(x, weight), w)

    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for x in torch.randn(5, 40, 4096, device="cuda").bfloat16():
        assert torch.equal(compiled(x), layer(x))
