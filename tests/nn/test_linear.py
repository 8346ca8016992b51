"""`Linear` and `quantize_`, against torch's own layers with the restored weights."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load, save
from support.paths import ROOT
from support.posing import Posing, PosingTorch

from ptxgen import nn, ops
from ptxgen.errors import InputError


def mlp(seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64)).to(dtype)


X = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(1)).bfloat16()


@pytest.fixture(scope="module")
def model():
    return nn.quantize_(mlp(), "nvfp4").requires_grad_(False)


@pytest.mark.parametrize(
    ("scheme", "activations", "dtype"),
    [
        ("nvfp4", None, torch.bfloat16),
        ("nvfp4", "nvfp4", torch.bfloat16),
        ("fp8", "fp8_token", torch.float16),
        ("mxfp4", None, torch.float32),
        ("q4f,granularity=32,scale=f16,zero_point=true", None, torch.float16),
        ("int8", "int8", torch.bfloat16),
    ],
)
@pytest.mark.sweep(6)
def test_a_layer_is_torchs_on_the_restored_weight(scheme, activations, dtype):
    original, x = mlp(dtype=dtype)[0], X.to(dtype)
    layer = nn.Linear.from_linear(original, scheme, activations=activations)
    weight = ops.dequantize(layer.quantized_weight)
    assert (weight - original.weight).norm() < 0.2 * weight.norm()
    rows = ops.dequantize(ops.quantize(x, activations)) if activations else x.float()
    expected = torch.nn.functional.linear(rows, weight, original.bias.float())
    torch.testing.assert_close(layer(x), expected.to(dtype), atol=1e-3, rtol=2**-7)


def test_a_state_dict_goes_through_safetensors_into_a_new_model(model):
    fresh = torch.nn.Sequential(nn.Linear(64, 64), torch.nn.ReLU(), nn.Linear(64, 64, activations="nvfp4")).bfloat16()
    assert not fresh[0](X).any()
    fresh.load_state_dict(load(save(model.state_dict())))
    assert torch.equal(fresh(X), model(X))
    with torch.device("meta"):
        empty = nn.quantize_(mlp(), "nvfp4")
    empty.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(empty(X), model(X))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: torch.nn.Linear(64, 64), "is not quantised; load it before"),
        (lambda: nn.Linear(64, 64, scheme="int8"), "is in int8, and this layer in fp8_token"),
    ],
)
def test_a_state_dict_of_another_kind_is_refused_and_changes_nothing(source, message):
    layer, state = nn.Linear(64, 64, scheme="fp8_token"), source().state_dict()
    state["bias"] += 1
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert not layer.bias.any()


def test_copies_own_their_memory_and_casts_leave_the_weight_alone(model):
    expected, file = model(X), io.BytesIO()
    torch.save(model, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(X), expected)
    other = copy.deepcopy(model).float().to("cpu", torch.bfloat16)
    assert torch.equal(other(X), expected)
    other[2].weight.zero_()
    assert torch.equal(other(X), other[2].bias.expand_as(expected))
    assert torch.equal(model(X), expected)
    assert other.to("meta")(X.to("meta")).shape == X.shape


def test_autocast_gives_the_input_and_the_result_its_dtype(model):
    with torch.autocast("cpu", torch.bfloat16):
        result = model(X.float())
    assert (result.dtype, torch.equal(result, model(X))) == (torch.bfloat16, True)


def test_gradients_reach_the_input(model):
    x = X.clone().requires_grad_()
    model[0](x).relu_().sum().backward()
    expected = (model[0](X) > 0).float() @ ops.dequantize(model[0].quantized_weight)
    torch.testing.assert_close(x.grad.float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_into_one_graph(model, backend):
    assert torch.equal(torch.compile(model, fullgraph=True, backend=backend)(X), model(X))


@pytest.mark.full
def test_it_compiles_with_quantised_inputs_any_number_of_rows_and_gradients():
    model, x = nn.quantize_(mlp(), "fp8", activations="fp8_token"), X.clone().requires_grad_()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(torch.equal(compiled(rows), model(rows)) for rows in (X, X[:, :2]))
    assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (compiled, model)))


def test_a_captured_layer_reads_its_input_anew_at_each_replay(gpu, model, monkeypatch):
    """On the stand-in driver, with tensors that pose as CUDA's."""

    def view(tensor, dtype):
        return Posing.of(tensor.array, torch.Tensor.view(tensor, dtype))

    layer, expected, posing = copy.deepcopy(model[0]), model[0](X), PosingTorch(gpu, monkeypatch)
    monkeypatch.setattr(Posing, "view", view)
    monkeypatch.delenv("PTXGEN_DEVICE")
    for held in (layer._parameters, layer._buffers):
        held.update({name: posing.tensor(tensor.data) for name, tensor in held.items()})
    layer(x := posing.tensor(torch.zeros_like(X)))
    with gpu.capture() as graph:
        y = layer(x)
    gpu.copy(x.array, gpu.array(X), posing.stream)
    graph.launch(posing.stream)
    torch.testing.assert_close(torch.from_numpy(posing.read(y).astype("f4")), expected.float(), atol=0.01, rtol=0.01)


def test_a_cuda_graph_replays_it(ptx_gpu, model):
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    on_gpu, x, graph = copy.deepcopy(model).cuda(), torch.zeros_like(X).cuda(), torch.cuda.CUDAGraph()
    on_gpu(x)
    with torch.cuda.graph(graph):
        y = on_gpu(x)
    x.copy_(X)
    graph.replay()
    assert torch.equal(y, on_gpu(x))


def test_what_stays_as_it_is():
    shared, table = torch.nn.Linear(32, 32), torch.nn.Embedding(8, 32)
    plain = {name: torch.nn.Linear(32, 8) for name in ("lm_head", "tied", "mine", "gate")}
    mixture = torch.nn.ModuleDict({"gate": torch.nn.Linear(32, 2), "experts": torch.nn.ModuleList([shared])})
    model = torch.nn.ModuleDict(plain | {"odd": torch.nn.Linear(5, 8), "table": table, "mlp": mixture, "again": shared})
    plain["tied"].weight = table.weight
    with pytest.warns(UserWarning, match="odd: For nvfp4 the last axis must be a multiple of 16"):
        assert nn.quantize_(model, skip="m?ne") is model
    swapped = [name for name, x in model.named_modules(remove_duplicate=False) if isinstance(x, nn.Linear)]
    assert (swapped, model["again"] is mixture["experts"][0]) == (["gate", "mlp.experts.0", "again"], True)


@pytest.mark.full
def test_torchs_own_encoder_runs_its_quantised_layers():
    torch.manual_seed(0)
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 1).eval()
    with torch.no_grad():
        expected = encoder(X.float())
        assert 0 < (nn.quantize_(encoder, "int8")(X.float()) - expected).norm() < 0.01 * expected.norm()


def test_mistakes_are_named_and_change_nothing(model):
    broken = mlp()
    broken[2].weight.data[0, 0] = torch.nan
    for mistake, message in [
        (lambda: nn.quantize_(broken), "2 holds NaN"),
        (lambda: nn.quantize_(broken, "nvpf4"), "Did you mean 'nvfp4'"),
        (lambda: nn.quantize_(broken, "int4,granularity=24"), "groups of 16, 32, 64"),
        (lambda: nn.quantize_(broken, skip=None), "skip is a list of shell patterns"),
        (lambda: nn.quantize_(broken[0]), "use Linear.from_linear"),
        (lambda: nn.quantize_(model), "no linear layer or experts left"),
        (lambda: nn.Linear.from_quantized(broken[0].weight), "quantise it first"),
        (
            lambda: nn.Linear.from_quantized(model[0].quantized_weight, torch.ones(3)),
            r"bias must be a tensor of \(64,\)",
        ),
        (lambda: model(X.double()), "not torch.float64"),
        (lambda: model(X[..., :32]), r"w must be \(N, 32\)"),
        (lambda: model(X.to("meta")), "The input is on meta and the layer on cpu"),
    ]:
        with pytest.raises(InputError, match=message):
            mistake()
    assert type(broken[0]) is torch.nn.Linear


@pytest.mark.full
def test_two_processes_shard_it_by_rows_and_by_columns(tmp_path):
    script = ROOT / "tests/nn/two_processes.py"
    ranks = [subprocess.Popen([sys.executable, script, tmp_path / "store", str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
