"""Models that their producers' own libraries wrote give the weights of those libraries, and transformers' logits.

compressed-tensors and transformers come with the `dev` extra. The others' cases run where nvidia-modelopt, autoawq and
gptqmodel are installed.
"""

import numpy as np
import pytest
import torch
from support import producers
from support.llms import assert_follows, reference, save_model
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from ptxgen import Simulator, ops
from ptxgen.checkpoints import Checkpoint
from ptxgen.models import Decoder

TOKENS = producers.SAMPLES[0, :6].tolist()
PRESETS = "W4A16_ASYM NVFP4 FP8 FP8_DYNAMIC FP8_BLOCK W8A8 W4A16 W8A16 MXFP4".split()
CASES = [
    *((producers.compressed_tensors, preset) for preset in PRESETS),
    (producers.block_fp8, ""),
    *((producers.modelopt, f"{name}_CFG") for name in ("NVFP4_DEFAULT", "FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN")),
    (producers.autoawq, ""),
    (producers.gptqmodel, {"bits": 4, "group_size": 128, "sym": True}),
    (producers.gptqmodel, {"bits": 4, "group_size": 32, "sym": False}),
    (producers.gptqmodel, {"bits": 8, "group_size": 64, "sym": False, "format": "gptq_v2"}),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save_model(
        tmp_path_factory.mktemp("source"), "llama", num_hidden_layers=1, intermediate_size=256, num_key_value_heads=2
    )
    words = Tokenizer(models.WordLevel({str(number): number for number in range(96)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained(folder)
    return folder


@pytest.mark.full
@pytest.mark.parametrize(("produce", "how"), CASES, ids=lambda each: getattr(each, "__name__", str(each)))
def test_a_producers_own_model_gives_its_weights_and_transformers_logits(source, tmp_path, produce, how):
    theirs, checkpoint = produce(source, folder := tmp_path / "quantised", how), Checkpoint(folder)
    plain = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    assert len(theirs) == 7
    for name, weight in theirs.items():
        np.testing.assert_allclose(ops.dequantize(checkpoint[f"{name}.weight"]), weight.detach(), rtol=2**-7)
        assert (weight - plain.get_submodule(name).weight).norm() < 0.25 * weight.norm()
        plain.get_submodule(name).weight.data = weight.detach().contiguous()
    plain.save_pretrained(tmp_path / "plain")
    decoder = Decoder(checkpoint, activations="bf16", device=Simulator("sm_90a"))
    assert_follows(decoder, TOKENS, 5, *reference(tmp_path / "plain", TOKENS))


@pytest.mark.full
@pytest.mark.parametrize("preset", ["NVFP4", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8"])
def test_a_layers_input_is_quantised_as_compressed_tensors_does(source, tmp_path, runners, preset):
    """Logits are compared loosely: a last-bit change in one layer moves codes in the next, so two libraries drift."""
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    producers.compressed_tensors(source, tmp_path, preset)
    model, name = AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False), "model.layers.0.mlp.down_proj"
    logits, layer = model(torch.tensor([TOKENS])).logits[0, -1].float().numpy(), model.get_submodule(name)
    x = torch.randn(1, 6, 256, generator=torch.Generator().manual_seed(0))
    theirs = forward_quantize(layer, x, "input", layer.quantization_scheme.input_activations)
    ours = ops.dequantize(Checkpoint(tmp_path).activations(f"{name}.weight").quantize(x))
    assert (ours - theirs).norm() < 0.25 * (x - theirs).norm()

    narrow, wide = (Decoder(tmp_path, activations=x, device=Simulator("sm_120a")) for x in ("auto", "bf16"))
    runners.clear()
    found = narrow.feed(TOKENS)
    kernels = [runner.launch.kernel.name for runner in runners]
    assert ("quantize" in kernels, "absmax" in kernels) == (True, False)
    assert np.linalg.norm(found - logits) < 2 * np.linalg.norm(wide.feed(TOKENS) - logits)
