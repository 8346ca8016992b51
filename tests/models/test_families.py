"""What sets Qwen2 and Mistral apart, and which output layer a model has."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.llms import assert_follows, reference, save_model
from transformers import AutoConfig

from ptxgen.models import Decoder
from ptxgen.models.architecture import Architecture

TOKENS = [5, 17, 40, 3, 90, 61, 8]


@pytest.mark.full
def test_a_qwen2_with_its_biases_and_a_window_in_its_last_layer_follows_transformers(tmp_path):
    save_model(tmp_path, "qwen2", use_sliding_window=True, sliding_window=3, max_window_layers=1)
    assert_follows(Decoder(tmp_path), TOKENS, 6, *reference(tmp_path, TOKENS))


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"sliding_window": None}, {"use_sliding_window": True}, {"use_sliding_window": True, "max_window_layers": 0}],
)
def test_a_configuration_without_layer_types_has_the_windows_of_transformers(family, settings):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"num_hidden_layers": 30, "vocab_size": 8, "max_position_embeddings": 8}
    ours, theirs = (
        Architecture.of({"model_type": family, **sizes, **settings}),
        AutoConfig.for_model(family, **sizes, **settings),
    )
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * 30
    expected = [theirs.sliding_window if kind == "sliding_attention" else None for kind in kinds]
    assert [ours.window_of(layer) for layer in range(30)] == expected


def test_a_stored_output_layer_is_kept_though_the_configuration_ties_it(tmp_path):
    path = save_model(tmp_path, "llama", num_hidden_layers=1, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": torch.flip(tensors["model.embed_tokens.weight"], [0])}, tmp_path / "new")
    (tmp_path / "new").replace(path)
    assert_follows(Decoder(tmp_path), TOKENS[:1], 1, *reference(tmp_path, TOKENS[:1]))
