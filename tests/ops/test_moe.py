"""A mixture of experts, against the same sums in f64 and against transformers' own layers."""

import ml_dtypes
import numpy as np
import pytest
import torch

from ptxgen import Simulator, get_device, ops
from ptxgen.errors import InputError
from ptxgen.kernels.moe import launches
from ptxgen.kernels.moe.launches import Mixture
from ptxgen.ops.launching import Workspace, run

BF16 = ml_dtypes.bfloat16


def normal(seed, *shape, scale=1.0, dtype=BF16):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(dtype)


def stacks_of(count, hidden, width, scheme=None, device=None, dtype=BF16):
    """Gate, up and down. The experts differ in magnitude, so that a tensor scale of the wrong one shows."""
    shapes = (hidden, width), (hidden, width), (width, hidden)
    stacks = [
        np.stack([normal(100 * n + e, *shape, scale=(1 + e % 3) / 16, dtype=dtype) for e in range(count)])
        for n, shape in enumerate(shapes)
    ]
    if scheme is None:
        return stacks
    return [ops.QuantizedTensor.stack(ops.quantize(each, scheme, device=device) for each in stack) for stack in stacks]


def routed(logits, top_k, normalize=True):
    logits = logits.astype("f8")
    chosen = np.argsort(-logits, axis=-1, kind="stable")[..., :top_k]
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    own = np.take_along_axis(odds, chosen, -1)
    return chosen, own / (own if normalize else odds).sum(-1, keepdims=True)


def expected(x, stacks, chosen, weights):
    gate, up, down = (np.asarray(ops.dequantize(w) if hasattr(w, "scheme") else w, "f8") for w in stacks)
    total = np.zeros(x.shape)
    for *token, choice in np.ndindex(chosen.shape):
        if (e := chosen[*token, choice]) < len(gate):
            gated, linear = (w[e] @ x[*token].astype("f8") for w in (gate, up))
            total[*token] += float(weights[*token, choice]) * down[e] @ (gated / (1 + np.exp(-gated)) * linear)
    return total


def assert_close(found, wanted):
    """Each row on its own, to within a few roundings of bf16."""
    found, wanted = (np.asarray(x.float() if torch.is_tensor(x) else x).astype("f8") for x in (found, wanted))
    assert found.shape == wanted.shape
    assert (np.linalg.norm(found - wanted, axis=-1) <= 2**-7 * np.linalg.norm(wanted, axis=-1)).all()


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("experts", "top_k", "normalize"), [(40, 5, False), (128, 8, True), (32, 32, True), (3, 1, True)]
)
def test_routing_takes_the_first_of_the_largest_and_sorts_the_pairs(device, experts, top_k, normalize):
    logits = np.round(normal(0, 19, experts, scale=2, dtype="f4"))  # Whole numbers, so that many are equal.
    logits[1, 1:], logits[2], logits[2, ::2] = -np.inf, 0.0, -0.0
    mixture, (chosen, weights) = Mixture(19, 8, experts, top_k, sort=True), routed(logits, top_k, normalize)
    found = {"choices": device.empty(chosen.shape, "s32"), "ranks": device.empty(chosen.shape, "u32")}
    found |= {"weights": device.empty(chosen.shape, "f32"), "offsets": device.empty(experts, "u32")}
    with Workspace(device):
        for _ in range(2):  # The second finds the counters as the first left them.
            run(device, launches.route(mixture, "f32", normalize=normalize), found | {"scores": device.array(logits)})
    counts = np.bincount(chosen.ravel(), minlength=experts)
    np.testing.assert_array_equal(found["choices"], chosen)
    np.testing.assert_allclose(found["weights"], weights, rtol=1e-5)
    np.testing.assert_array_equal(found["offsets"], counts.cumsum())
    places = (counts.cumsum() - counts)[chosen] + found["ranks"].numpy()
    assert sorted(places.ravel()) == list(range(chosen.size))


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("target", "scheme", "tokens"),
    [
        ("sm_90a", "nvfp4", 1),
        ("sm_90a", "nvfp4", 11),
        ("sm_120a", "mxfp4", 2),
        ("sm_120a", "mxfp4", 11),
        ("sm_90a", None, 11),
        ("sm_80", None, 1),
        ("sm_89", "fp8", 1),
        ("sm_80", "int4", 11),
    ],
)
def test_few_tokens_take_gemvs_and_many_a_grouped_gemm(runners, target, scheme, tokens):
    device = Simulator(target, sanitize="strict", sums="fast")
    x, logits, residual = normal(1, 1, tokens, 128), normal(2, 1, tokens, 8), normal(3, 1, tokens, 128)
    stacks = stacks_of(8, 128, 128, scheme, device)
    runners.clear()
    found = ops.moe(x, *stacks, logits=logits, top_k=2, residual=residual, device=device)
    names = [runner.launch.kernel.name for runner in runners]
    assert names[:-3] + names[-1:] == ["moe_route", *["moe_gather"] * (tokens > 2), "moe_combine"]
    assert all(("offsets" if tokens > 2 else "index") in runner.names for runner in runners[-3:-1])
    assert_close(found, expected(x, stacks, *routed(logits, 2)) + residual)


@pytest.mark.parametrize(("tokens", "id_type"), [(1, "i8"), pytest.param(9, "i4", marks=pytest.mark.full)])
def test_a_graph_follows_the_choices_on_the_device_and_skips_those_of_no_expert(backend, tokens, id_type):
    x, stacks = normal(1, tokens, 40, dtype="f2"), stacks_of(4, 24, 40, dtype="f2")
    chosen, weights = np.zeros((tokens, 3), id_type), normal(2, tokens, 3, dtype="f4")
    arrays = [backend.array(each) for each in (x, *stacks, chosen, weights)]
    out = backend.empty(x.shape, "f32")

    def layer():
        ops.moe(*arrays[:4], experts=arrays[4], weights=arrays[5], out=out)

    layer()
    with backend.capture() as graph:
        layer()
    chosen[:] = np.random.default_rng(0).integers(1, 4, chosen.shape)
    chosen[0, 1], weights[0, 1] = -1, np.nan
    backend.copy(arrays[4], chosen), backend.copy(arrays[5], weights)
    graph.launch()
    assert_close(out, expected(x, stacks, chosen % 5, weights))


@pytest.mark.full
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_repeated_call_on_a_gpu_is_not_planned_again(driver, monkeypatch, tokens):
    driver.state.sm[0] = 90
    gpu, stacks = get_device("cuda"), stacks_of(4, 64, 64)
    arrays, bias = [gpu.array(stack) for stack in stacks], gpu.zeros((4, 64), "f32")
    for seed in range(3):
        x, logits = normal(seed, tokens, 64), normal(seed + 5, tokens, 4)
        if seed == 2:
            monkeypatch.delattr("ptxgen.ops.mixture.layer.run_moe")
        found = ops.moe(gpu.array(x), *arrays, logits=gpu.array(logits), top_k=2, up_bias=bias)
        assert_close(found, expected(x, stacks, *routed(logits, 2)))


@pytest.mark.full
@pytest.mark.parametrize("tokens", [1, 13])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_transformers_own_layer_gives_the_same(family, tokens):
    from transformers import GptOssConfig, Qwen3MoeConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_experts_per_tok": 2}
    if family == "gpt_oss":
        layer = GptOssMLP(GptOssConfig(**sizes, intermediate_size=96, num_local_experts=6))
    else:
        layer = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**sizes, moe_intermediate_size=96, num_experts=6))
    for parameter in layer.requires_grad_(False).parameters():
        parameter.copy_((torch.randn_like(parameter) / 2).bfloat16())  # So large that gpt-oss's limit is reached.
    x, both, down = torch.randn(tokens, 64).bfloat16(), layer.experts.gate_up_proj, layer.experts.down_proj
    if family == "gpt_oss":
        stacks, bias = (both.mT[:, ::2], both.mT[:, 1::2], down.mT), layer.experts.gate_up_proj_bias
        options = {"gate_bias": bias[:, ::2], "up_bias": bias[:, 1::2], "down_bias": layer.experts.down_proj_bias}
        options |= {"activation": "gpt_oss", "logits": layer.router(x.float())[0]}
    else:
        stacks, options = (*both.chunk(2, 1), down), {"normalize": False, "logits": layer.gate(x.float())[0]}
    wanted = layer(x.float()[None])[0].reshape(x.shape)
    assert_close(ops.moe(x, *(each.bfloat16() for each in stacks), top_k=2, **options), wanted)


@pytest.mark.full
def test_torch_compile_takes_it_as_one_operator():
    x, logits = torch.randn(1, 64).bfloat16(), torch.randn(1, 4)
    stacks = [ops.QuantizedTensor.stack(ops.quantize(torch.randn(64, 64), "nvfp4") for _ in range(4)) for _ in range(3)]

    def layer(x):
        return ops.moe(x, *stacks, logits=logits, top_k=2, up_bias=torch.ones(4, 64))

    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_no_tokens_give_no_rows():
    assert ops.moe(normal(0, 0, 16), *stacks_of(2, 8, 16), logits=normal(0, 0, 2), top_k=1).shape == (0, 16)


CHOSEN = {"logits": None, "top_k": None, "experts": np.zeros((3, 2), "i8"), "weights": np.ones((3, 2), "f4")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 5}, "top_k must be a whole number from 1 to 4"),
        ({"top_k": None}, "as logits and top_k, or as experts and weights"),
        ({"logits": normal(0, 3, 5)}, r"logits must be \(3, 4\)"),
        ({"down": normal(0, 4, 8, 16)}, r"down must be \(4, 16, 8\)"),
        ({"up": None}, "up must be an array or a quantised tensor"),
        ({"gate": normal(0, 8, 16)}, r"gate must be \[experts, hidden, width\]"),
        ({"down": normal(0, 4, 16, 8, dtype="f4")}, "down must be quantised, or of bfloat16"),
        ({"up_bias": normal(0, 8)}, r"up_bias must be \(4, 8\)"),
        ({"residual": normal(0, 16)}, r"residual must be \(3, 16\)"),
        ({"activation": "swish"}, "Unknown activation"),
        (CHOSEN | {"weights": np.ones((3, 1), "f4")}, r"must both be \[3, top_k\]"),
        (CHOSEN | {"experts": np.full((3, 2), 5)}, "Each of experts must be a whole number from 0 to 4"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(runners, change, message):
    given = dict(zip(("gate", "up", "down"), stacks_of(4, 8, 16), strict=True)) | {
        "logits": normal(0, 3, 4),
        "top_k": 2,
    }
    with pytest.raises(InputError, match=message):
        ops.moe(normal(0, 3, 16), **given | change)
    assert runners == []
