import json
import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.llms import assert_follows, reference, save_model
from transformers import CompressedTensorsConfig

from ptxgen import Simulator, checkpoints
from ptxgen.checkpoints import uploading
from ptxgen.checkpoints.container import Stored
from ptxgen.errors import InputError
from ptxgen.models import Decoder, decoder, forward
from ptxgen.models.architecture import Architecture
from ptxgen.ops.launching import Runner
from ptxgen.runtime.streams import Event

TOKENS = np.random.default_rng(0).integers(0, 96, 12).tolist()


def test_a_qwen3_follows_transformers(device, qwen3):
    assert_follows(Decoder(qwen3, device=device), TOKENS, 9, *reference(qwen3, TOKENS))


def test_a_llama_follows_transformers_through_a_prompt_in_chunks(llama, monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK", 6)
    monkeypatch.setattr(decoder, "SHORT", 4)
    monkeypatch.setattr(forward, "SHORT", 4)
    assert len(list(llama.glob("*.safetensors"))) > 1
    assert_follows(
        Decoder(llama, device=Simulator("sm_80", sanitize="strict", sums="fast")), TOKENS, 10, *reference(llama, TOKENS)
    )


@pytest.mark.full
@pytest.mark.parametrize("head", [64, 80])
def test_a_mistral_follows_transformers_past_its_sliding_window(tmp_path, head):
    folder = save_model(tmp_path, "mistral", sliding_window=4, head_dim=head, num_hidden_layers=1)
    assert_follows(Decoder(folder), TOKENS, 10, *reference(folder, TOKENS))


@pytest.mark.parametrize(
    ("target", "activations", "narrow"),
    [
        ("sm_120a", "auto", 10),
        pytest.param("sm_120a", "bf16", 0, marks=pytest.mark.full),
        ("sm_90a", "auto", 0),
    ],
)
def test_in_nvfp4_it_follows_a_model_that_fake_quantises_the_same_tensors(qwen3, target, activations, narrow):
    model = Decoder(
        qwen3, weights="nvfp4", activations=activations, device=Simulator(target, sanitize="strict", sums="fast")
    )
    ours = assert_follows(model, TOKENS, 10, *(found := reference(qwen3, TOKENS, nvfp4=True, narrow_prompt=narrow)))
    other = reference(qwen3, TOKENS, nvfp4=True, narrow_prompt=10 - narrow)[0]
    assert np.linalg.norm(ours - found[0][9:]) < np.linalg.norm(ours - other[9:]) / 2


@pytest.mark.parametrize(
    ("scheme", "skip"),
    [
        ("nvfp4", []),
        *(
            pytest.param(name, [], marks=pytest.mark.full)
            for name in ["mxfp4", "mxfp8", "fp8", "fp8_token", "fp8_block"]
        ),
        pytest.param("nvfp4", ["*.k_proj", "*.up_proj"], marks=pytest.mark.full),
    ],
)
def test_a_quantised_checkpoint_follows_transformers(qwen3, tmp_path, scheme, skip):
    checkpoints.quantize(qwen3, scheme, folder := tmp_path / "out", skip=skip)
    loading = {"quantization_config": CompressedTensorsConfig(run_compressed=False)}
    assert_follows(Decoder(folder, activations="bf16"), TOKENS[:4], 3, *reference(folder, TOKENS[:4], **loading))
    with pytest.raises(InputError, match="is stored quantised; leave out the choice"):
        Decoder(folder, weights="bf16")


def test_a_prompt_and_each_step_are_graphs_and_a_step_is_given_before_the_last_is_read(driver, gpu, qwen3, monkeypatch):
    model = Decoder(qwen3, device=gpu)
    expected = list(model.generate([5, 6], 3))
    model.reset()
    called, backend = [], gpu._backend
    for name in "replay", "finish_stream", "synchronize":
        monkeypatch.setattr(backend, name, partial(noted, called, name, getattr(backend, name)))
    monkeypatch.setattr(Event, "synchronize", lambda self, wait=Event.synchronize: noted(called, "read", wait, self))
    monkeypatch.setattr(gpu._pool, "take", None)
    monkeypatch.setattr(Runner, "__call__", None)
    assert list(model.generate([5, 6], 3)) == expected
    assert called == ["replay", "replay", "read", "replay", "read", "read"]
    step = ["embedding", "gemv", "attention_decode", "gemv", "gemv", "gemv", "gemv", "argmax"]
    assert [launch.name for launch in driver.launches[-len(step) :]] == step


def noted(called, name, function, *arguments, **named):
    called.append(name)
    return function(*arguments, **named)


def test_a_step_that_was_given_ahead_leaves_no_trace(gpu, qwen3):
    model = Decoder(qwen3, device=gpu)
    next(tokens := model.generate([5], 4))
    assert model.length == 1
    ours = model.feed([7])
    with pytest.raises(InputError, match="fed or reset while it generated"):
        next(tokens)
    model.reset(), model.feed([5])
    np.testing.assert_array_equal(ours, model.feed([7]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_stream_in_pieces_through_a_ring_of_pinned_buffers(gpu, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(uploading, "PIECE_BYTES", 64)
    save_file({"w": (values := torch.randn(33, 31).to(dtype))}, path := tmp_path / "model.safetensors")
    checkpoint = checkpoints.Checkpoint(path)
    with uploading.Uploader(gpu) as uploader:
        assert (
            checkpoint._read("w", uploader).numpy().tobytes() == values.bfloat16().view(torch.int16).numpy().tobytes()
        )
        os.truncate(path, 1000)
        with pytest.raises(InputError, match="cut short"):
            checkpoint._read("w", uploader)


def test_generating_is_greedy_ends_at_a_stop_or_the_context_and_samples_by_its_seed(qwen3):
    def answer(*arguments, **options):
        model.reset()
        return list(model.generate([5, 6], *arguments, **options))

    model = Decoder(qwen3, context=4, device=Simulator())
    greedy = answer(10)
    assert len(greedy) == 3
    assert greedy == reference(qwen3, [5, 6, *greedy[:2]])[0].argmax(1)[1:].tolist()
    assert answer(10, stop=greedy[:1]) == greedy[:1]
    assert answer(2, temperature=50, seed=1) == answer(2, temperature=50, seed=1) != answer(2, temperature=50, seed=2)
    with pytest.raises(InputError, match="2 tokens after 3 are past the context length of 4"):
        model.feed([1, 2])
    for bad in ([], [264], [-1], [0.5], "text", [[1]]):
        with pytest.raises(InputError, match="each a whole number from 0 to 263"):
            model.generate(bad)


@pytest.fixture
def changed(qwen3, tmp_path, monkeypatch):
    """A copy with other settings, none of whose weights can be read."""
    monkeypatch.setattr(Stored, "read", None)
    monkeypatch.setattr(Stored, "read_into", None)

    def change(**settings):
        folder = shutil.copytree(qwen3, tmp_path / "changed")
        (folder / "config.json").write_text(json.dumps(json.loads((qwen3 / "config.json").read_text()) | settings))
        return folder

    return change


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_type", "gemma"),
        ("attention_bias", True),
        ("mlp_bias", True),
        ("hidden_act", "gelu"),
        ("layer_types", ["sliding_attention"]),
        ("partial_rotary_factor", 0.5),
        ("rope_scaling", {"type": "yarn", "factor": 4}),
        ("rope_scaling", "linear"),
        ("rope_parameters", {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}),
        ("rope_parameters", {"rope_type": "default", "mrope_section": None}),
        ("head_dim", 100),
        ("num_key_value_heads", 3),
        ("intermediate_size", 200),
        ("vocab_size", "many"),
        ("rms_norm_eps", -1),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(changed, name, value):
    with pytest.raises(InputError, match=name):
        Decoder(changed(**{name: value}))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"num_hidden_layers": 2**30, "layer_types": None}, {}, r"lack model\.layers\.1\.input_layernorm"),
        ({"intermediate_size": 64}, {}, r"gate_proj.weight is \(192, 128\), and the model's config.json makes it"),
        ({"model_type": "llama"}, {}, r"has model\.layers\.0\.self_attn\.k_norm\.weight, which is not implemented"),
        ({"model_type": "llama", "sliding_window": 8, "use_sliding_window": None}, {}, "sliding_window is 8"),
        ({}, {"context": 65}, "from 1 to 64, not 65"),
        ({}, {"weights": "nvpf4"}, "Did you mean 'nvfp4'"),
    ],
)
def test_files_that_do_not_fit_the_layers_are_refused_before_any_work(changed, settings, options, message):
    with pytest.raises(InputError, match=message):
        Decoder(changed(**settings), **options)


def test_a_bias_in_the_files_is_not_ignored(changed):
    tensors = load_file(path := (folder := changed()) / "model.safetensors")
    save_file(tensors | {"model.layers.0.mlp.up_proj.bias": tensors["model.norm.weight"].clone()}, folder / "new")
    (folder / "new").replace(path)
    with pytest.raises(InputError, match=r"up_proj\.bias, which is not implemented"):
        Decoder(folder)


def test_a_model_too_large_for_the_device_is_refused_before_any_work(changed, monkeypatch):
    monkeypatch.setattr(Simulator, "memory", lambda _: (400_000, 10**9))
    with pytest.raises(
        InputError, match=r"(?s)needs 0\.00\d+ GB.*has 0\.0004 GB free.*NVFP4 weights, a shorter context"
    ):
        Decoder(changed(), device="sim")


def test_an_older_configuration_gives_the_same_rope(llama):
    config = json.loads((llama / "config.json").read_text())
    rope = dict(config["rope_parameters"])
    older = config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "rope_parameters": None}
    assert Architecture.of(older) == Architecture.of(config)
