"""A real model, and a layer of Qwen3-8B's shapes. `make test-models` runs these."""

import numpy as np
import pytest
import torch
from support.llms import assert_follows, reference, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from ptxgen import Simulator, get_device
from ptxgen.checkpoints import Checkpoint
from ptxgen.errors import InputError
from ptxgen.models import Chat, Decoder
from ptxgen.runtime.sim_backend import SimBackend
from ptxgen.toolchain.ptxas import assemble

pytestmark = pytest.mark.full

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Tell me about the capital of France.",
    "Write a Python function that adds two numbers.",
    "Why is the sky blue?",
]
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN3_8B |= {"head_dim": 128, "num_hidden_layers": 1, "max_position_embeddings": 40960}


@pytest.fixture(scope="module")
def checkpoint():
    try:
        return Checkpoint(SMOLLM2)
    except InputError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")


@pytest.fixture
def unsanitised(device):
    return Simulator(sums="fast") if isinstance(device, Simulator) else get_device(device)


def conversation(checkpoint, prompt, new):
    """transformers' own tokens, less the last of its answer; and how many are the prompt."""
    given = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True
    )
    ids = given["input_ids"]
    assert Chat(checkpoint).encode(prompt) == ids
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return model.generate(torch.tensor([ids]), min_new_tokens=new, max_new_tokens=new, do_sample=False)[
        0, :-1
    ].tolist(), len(ids)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_smollm2_follows_transformers_for_16_tokens(unsanitised, checkpoint, prompt):
    tokens, length = conversation(checkpoint, prompt, 16)
    assert_follows(Decoder(checkpoint, context=64, device=unsanitised), tokens, length, *reference(SMOLLM2, tokens))


@pytest.mark.parametrize("activations", ["bf16", "auto"])
def test_smollm2_in_nvfp4_follows_a_model_that_fake_quantises_the_same_tensors(unsanitised, checkpoint, activations):
    tokens, length = conversation(checkpoint, PROMPTS[0], 4)
    narrow = length * (activations == "auto" and unsanitised.target.family == 120)
    model = Decoder(checkpoint, weights="nvfp4", activations=activations, context=64, device=unsanitised)
    assert_follows(model, tokens, length, *reference(SMOLLM2, tokens, nvfp4=True, narrow_prompt=narrow))


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("layer"), "qwen3", **QWEN3_8B)


@pytest.mark.parametrize("weights", ["bf16", "nvfp4"])
def test_a_layer_of_qwen3_8b_follows_transformers(unsanitised, layer, weights):
    tokens, narrows = np.random.default_rng(0).integers(0, 96, 9).tolist(), weights == "nvfp4"
    found = reference(layer, tokens, nvfp4=narrows, narrow_prompt=8 * (narrows and unsanitised.target.family == 120))
    assert_follows(Decoder(layer, weights=weights, device=unsanitised), tokens, 8, *found)


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_90a", "sm_120a"])
@pytest.mark.parametrize("weights", ["bf16", "nvfp4"])
def test_at_those_shapes_nothing_spills_and_32_tokens_or_one_read_each_weight_once(
    layer, monkeypatch, runners, target, weights
):
    """The launches are noted and not run."""
    launched = []
    monkeypatch.setattr(SimBackend, "_submit", lambda _, code, *rest: launched.append(code.program))
    model = Decoder(layer, weights=weights, device=Simulator(target, sums="fast"))
    for count in (32, 1):
        runners.clear()
        launched.clear()
        model.feed([0] * count)
        products = [runner.launch for runner in runners if "n" in runner.launch.arguments]
        assert all(launch.arguments["m"] <= launch.params.get("tile_m", 16) for launch in products)
        assert not {"dequantize", "pad_rows", "relayout_scales"} & {program.manifest.entry for program in launched}
        assert sum(program.manifest.entry.startswith(("gem", "ffn")) for program in launched) == len(products) == 5
        assert_no_spills(launched)
    assert [program.manifest.entry for program in launched[1:6]] == ["gemv", "attention_decode", "gemv", "gemv", "gemv"]
    model.feed([0] * 2048)
    assert_no_spills(launched)


def assert_no_spills(programs):
    assert not [p.manifest for p in set(programs) if assemble(p).usage[p.manifest.entry].spill_bytes]
